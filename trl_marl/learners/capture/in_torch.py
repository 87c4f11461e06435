"""An operation of a recording that torch performs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trl_marl.learners.capture.recorder import flattened

aten = torch.ops.aten
# Torch makes each of these by filling a new tensor.
_FILLS = {
    aten.rand: Tensor.uniform_,
    aten.rand_like: Tensor.uniform_,
    aten.randn: Tensor.normal_,
    aten.randn_like: Tensor.normal_,
}
_IN_PLACE = (aten.uniform_, aten.normal_, aten.exponential_)


class InTorch:
    """Calls ``operation``, and copies its results to their ``places``."""

    def __init__(self, operation: partial[Any], places: Sequence[Tensor | None]) -> None:
        self._operation, self._places = operation, places
        self._op: Any = operation.func

    def __call__(self, *_: int) -> None:
        # No tensor here has a gradient. But only so does an LSTM keep what its backward pass needs.
        with torch.enable_grad():
            result = self._operation()
        values = [result] if isinstance(result, Tensor) else flattened(result)
        for place, value in zip(self._places, values, strict=True):
            if place is not None:
                if place.shape != value.shape:
                    raise RuntimeError(
                        f"{self._op} has changed the shape of its result, which a compiled "
                        "update cannot follow. Set compile=false."
                    )
                place.copy_(value)

    @property
    def may_draw(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self._op.tags or self._op.namespace != "aten"

    def as_fill(self) -> tuple[Tensor, Callable[[Tensor], object]] | None:
        """If it only fills a tensor with random numbers: that, and how to fill another alike."""
        name, args, named = self._op.overloadpacket, self._operation.args, self._operation.keywords
        if name in _IN_PLACE and args[0].is_contiguous():
            return args[0], lambda blank: self._op(blank, *args[1:], **named)
        place = self._places[0] if name in _FILLS and named.get("generator") is None else None
        return (place, _FILLS[name]) if place is not None and place.is_contiguous() else None
