"""Lagged copies of networks."""

from copy import deepcopy
from typing import TypeVar

from torch import nn

from trl_marl.modules.normalisers import RunningMoments

Module = TypeVar("Module", bound=nn.Module)


def target_copy(module: Module) -> Module:
    """A copy with weights of its own, which take no gradient, and the original's normalisers."""
    shared = {id(part): part for part in module.modules() if isinstance(part, RunningMoments)}
    return deepcopy(module, shared).requires_grad_(False)
