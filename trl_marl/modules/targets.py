"""Lagged copies of networks."""

from copy import deepcopy
from typing import Any, TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def target_copy(module: Module) -> Module:
    """A copy with weights of its own, which take no gradient.

    It shares with the original whatever a part lists in ``shared_with_target()``: normalisers.
    """
    parts: list[Any] = [m for m in module.modules() if hasattr(type(m), "shared_with_target")]
    shared = {id(thing): thing for part in parts for thing in part.shared_with_target()}
    return deepcopy(module, shared).requires_grad_(False)
