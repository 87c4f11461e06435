"""Put the steps of a rollout side by side, with as little new memory as can be."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

#: The keys of a TensorDict, with None for each leaf.
Layout = dict[str, Any]

_FORM = attrgetter("__class__", "shape", "dtype", "requires_grad")
_LARGE = 8192  # bytes of a leaf, from which a copy at each step is quicker than one stack
_ALIGNMENT = 64  # as torch's allocator has it: a product's last bits can depend on it


def new_steps(step: Tensor, dim: int, count: int) -> Tensor:
    """Unfilled CPU memory for ``count`` tensors like ``step``, side by side along ``dim``."""
    # NumPy asks for huge pages. With torch's small ones, the page faults cost more than the copy.
    size = step.nbytes * count
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    flat = torch.from_numpy(memory[start : start + size]).view(step.dtype)
    return flat.view(*step.shape[:dim], count, *step.shape[dim:]).detach()


class Batcher:
    """Stacks ``count`` steps of shape ``[*envs]`` to ``[*envs, count]``.

    A large leaf is copied as it comes, while it is in the cache, and its memory is used again.

    Args:
        otherwise: stacks steps along an axis, if they turn out to differ in keys, shapes or types.
    """

    def __init__(
        self, count: int, otherwise: Callable[[list[TensorDictBase], int], TensorDictBase]
    ) -> None:
        self._count, self._otherwise = count, otherwise
        self._rows: list[list[Tensor]] = []
        self._unlike: list[TensorDictBase] = []
        self._large: dict[int, Tensor] = {}

    def add(self, step: TensorDictBase) -> None:
        if not (self._rows or self._unlike):
            self._begin(step)
        leaves: list[Tensor] = []
        if self._unlike or not self._is_alike(step, leaves):
            self._unlike.append(step)
            return
        for position, columns in self._columns.items():
            leaves[position] = columns[len(self._rows)].copy_(leaves[position])
        self._rows.append(leaves)

    def stacked(self) -> TensorDictBase:
        dim = self._first.ndim
        if self._unlike:
            alike = [_rebuilt(self._first, iter(row), dim, ()) for row in self._rows]
            return self._otherwise([*alike, *self._unlike], dim)
        leaves = (
            self._large[position] if position in self._large else torch.stack(steps, dim)
            for position, steps in enumerate(zip(*self._rows, strict=True))
        )
        return _rebuilt(self._first, leaves, dim, (self._count,))

    def _begin(self, step: TensorDictBase) -> None:
        self._first, self._layout, leaves = step.copy(), _layout_of(step), list[Tensor]()
        self._forms = None
        if _gather(step, self._layout, leaves) and all(type(x) is Tensor for x in leaves):
            self._forms = list(map(_FORM, leaves))
            self._large = {
                position: new_steps(x, step.ndim, self._count)
                for position, x in enumerate(leaves)
                if x.is_cpu and not x.requires_grad and x.nbytes >= _LARGE
            }
        self._columns = {i: x.unbind(step.ndim) for i, x in self._large.items()}

    def _is_alike(self, step: TensorDictBase, leaves: list[Tensor]) -> bool:
        return (
            self._forms is not None
            and _gather(step, self._layout, leaves)
            and list(map(_FORM, leaves)) == self._forms
        )


def stack_steps(steps: Sequence[TensorDictBase], dim: int) -> TensorDict:
    """``torch.stack`` without its checks of every step's keys, which cost more than the copy.

    Info that only some of the steps have is zero, and marked as absent, in the others.
    """
    shape = steps[0].batch_size
    contents = [entries_of(step) for step in steps]
    stacked = {}
    # An env never drops a key of its info, so the last step has them all.
    for key, last in contents[-1].items():
        is_leaf = isinstance(last, Tensor)
        values: list[Any] = [content.get(key) for content in contents]
        if values[0] is None:
            blank = torch.zeros_like(last) if is_leaf else last.empty()
            values = [blank if value is None else value for value in values]
        stacked[key] = torch.stack(values, dim) if is_leaf else stack_steps(values, dim)
    return TensorDict(stacked, (*shape[:dim], len(steps), *shape[dim:]), device=steps[0].device)


def entries_of(data: TensorDictBase) -> Mapping[str, Any]:
    """The top level of a TensorDict, to read only; a plain one gives it without a copy."""
    return data._tensordict if type(data) is TensorDict else dict(data.items())


def _layout_of(data: TensorDictBase) -> Layout:
    return {
        k: _layout_of(x) if type(x) is TensorDict else None for k, x in entries_of(data).items()
    }


def _gather(data: Any, layout: Layout, leaves: list[Tensor]) -> bool:
    """Add the leaves of ``data`` in the layout's order; False if it has another."""
    if type(data) is not TensorDict or (entries := data._tensordict).keys() != layout.keys():
        return False
    for key, inner in layout.items():
        if inner is None:
            if not isinstance(leaf := entries[key], Tensor):
                return False
            leaves.append(leaf)
        elif not _gather(entries[key], inner, leaves):
            return False
    return True


def _rebuilt(like: TensorDictBase, leaves: Any, dim: int, steps: tuple[int, ...]) -> TensorDict:
    """With the next of ``leaves`` for each of its own, and ``steps`` as new axes at ``dim``."""
    entries = {
        key: _rebuilt(x, leaves, dim, steps) if type(x) is TensorDict else next(leaves)
        for key, x in entries_of(like).items()
    }
    size = torch.Size([*like.batch_size[:dim], *steps, *like.batch_size[dim:]])
    return TensorDict._new_unsafe(entries, size, like.device, nested=False)
