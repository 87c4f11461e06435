"""Follow ``x[mask]``, whose shape depends on the state.

It is traced as all of ``x``, marked as *selected* by that mask. What is computed from it is marked
too, and can only end up in a write under the same mask. Its number of rows is a stand-in, which
may be used as a size, and to ask whether there are any.
"""

import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from trl_marl.envs.vmas.compiler.cells import MIXES_ENVS, Cells
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.standins import Standin

SHAPE_VARIES = "it has a shape that depends on the state"
_TAKE_SIZES = ["zeros", "ones", "empty", "rand", "randn", "new_zeros", "new_ones", "new_empty",
               "view", "reshape", "expand", "repeat"]  # fmt: skip
_TAKE_A_SHAPE = ["full", "new_full", "randint", "normal", "broadcast_to"]


@dataclass(frozen=True, eq=False)
class Selection:
    """The rows of the batch, or of ``parent``, for which the cells ``mask`` ``[rows]`` are true."""

    mask: np.ndarray
    parent: "Selection | None"


class Count(Standin):
    """A formula of the number of rows of a selection."""

    __slots__ = ()
    # With one of its own, torch would take it for a whole shape in `zeros(count, 2)`.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def item(self) -> "Count":
        return self

    def beside_tensor(self) -> Any:
        raise Untraceable(MIXES_ENVS)


def is_count(value: Any) -> bool:
    return type(value) is Count


class Selections:
    """Which tensors are selected, and by what.

    Args:
        ask: answers whether a selection has any row.
    """

    def __init__(self, cells: Cells, ask: Callable[[Selection, bool], bool]) -> None:
        self._cells, self._ask = cells, ask
        self._marks: dict[int, tuple[Selection, Any]] = {}
        self._known: dict[tuple[bytes, Selection | None], Selection] = {}
        self._guessed: set[Selection] = set()
        self._looks: dict[tuple[FrameType, int], tuple[str, int]] = {}
        #: The selection whose number of rows the present call was given as a size.
        self.sizing: Selection | None = None

    def of(self, tensor: Any) -> Selection | None:
        if not self._marks or not isinstance(tensor, Tensor):
            return None
        entry = self._marks.get(tensor.untyped_storage()._cdata)
        return entry and entry[0]

    def common(self, tensors: Iterable[Any]) -> Selection | None:
        found = {self.sizing, *map(self.of, tensors)} - {None}
        if len(found) > 1:
            raise Untraceable(SHAPE_VARIES)
        return found.pop() if found else None

    def mark(self, tensor: Tensor, selection: Selection) -> None:
        storage = tensor.untyped_storage()
        self._cells.adopt(tensor)
        self._marks[storage._cdata] = selection, storage

    def by(self, mask: Tensor) -> Selection:
        cells, parent = self._cells.of(mask).flatten(), self.of(mask)
        return self._known.setdefault((cells.tobytes(), parent), Selection(cells, parent))

    def as_numbers(self, indices: Sequence[Any]) -> list[Any]:
        """Indices in which a mask of the state has become the selected numbers of its elements."""
        result: list[Any] = []
        for index in indices:
            is_mask = index is not None and index.dtype is torch.bool and self._cells.varies(index)
            result += self.nonzero(index).unbind(1) if is_mask else [index]
        return result

    def nonzero(self, mask: Tensor) -> Tensor:
        numbers = torch.ones(mask.shape, device=mask.device).nonzero()
        self.mark(numbers, self.by(mask))
        return numbers

    def narrowing(self, x: Tensor, indices: Sequence[Any]) -> Selection | None:
        """The selection that ``x[indices]`` makes among the rows of ``x``, if it makes one."""
        selection = self.common(indices)
        if selection is None or selection is self.of(x):
            return None
        if selection.parent is not self.of(x):
            raise Untraceable(SHAPE_VARIES)
        return selection

    def sizes(self, tensor: Tensor) -> tuple[Any, ...]:
        """The shape of a selected tensor, with stand-ins for the sizes that follow its rows."""
        selection, owners = self.of(tensor), self._cells.owners(tensor)
        assert selection
        rows, axes = len(selection.mask), range(tensor.ndim)
        varying = [axis for axis in axes if np.diff(owners, axis=axis).any()]
        if not varying:
            varying = [axis for axis in axes if tensor.shape[axis] % rows == 0]
            self._guessed |= {selection} if len(varying) > 1 else set()
        if any(tensor.shape[axis] % rows for axis in varying):
            raise Untraceable(SHAPE_VARIES)
        count: Any = self.count(selection)
        return tuple(count * (n // rows) if i in varying else n for i, n in enumerate(tensor.shape))

    def count(self, selection: Selection) -> Standin:
        return Count.of(selection, len(selection.mask), self)

    def note(self, number: Standin, look: Callable[[Any], Any]) -> Any:
        """Python looks at a formula of a count, which may only tell none from some."""
        if look is operator.index:  # So does torch, to check a size before the trace sees the call.
            caller = sys._getframe(2)
            self._looks[caller, caller.f_lasti] = caller.f_code.co_filename, caller.f_lineno
            return number.value
        selection, *others = number.sources
        if not others and selection not in self._guessed:
            none, *some = (look(number.formula({selection: n})) for n in (0, *range(1, 66), 2**40))
            if all(answer == some[0] for answer in some):
                if none == some[0]:
                    return none
                if isinstance(none, bool):
                    return self._ask(selection, some[0])
        raise Untraceable(SHAPE_VARIES)

    def require_only_sizes(self, caller: FrameType | None, arguments: Any) -> None:
        """At each call of torch: only that call may have read a count since the last."""
        if self._looks:
            is_sized = caller is not None and any(map(is_count, tree_leaves(arguments)))
            if not is_sized or [*self._looks] != [(caller, caller and caller.f_lasti)]:
                raise Untraceable(SHAPE_VARIES, place=next(iter(self._looks.values())))
            self._looks = {}

    def call_with_counts(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Tensor:
        """Make a call whose sizes hold the number of rows of a selection."""
        name = getattr(func, "__name__", "")
        counts = filter(is_count, tree_leaves((args, kwargs)))
        selection, *others = {source for count in counts for source in count.sources}
        is_in_shape = not any(map(is_count, [*args, *kwargs.values()]))
        if others or not (name in _TAKE_SIZES or (name in _TAKE_A_SHAPE and is_in_shape)):
            raise Untraceable(SHAPE_VARIES)
        args, kwargs = tree_map(lambda x: x.value if is_count(x) else x, (args, kwargs))
        self.sizing = selection
        try:
            result = func(*args, **kwargs)
        finally:
            self.sizing = None
        if self.of(result) is None:
            is_view = name in ("view", "reshape", "expand", "broadcast_to")
            self.mark(result := result.clone() if is_view else result, selection)
        return result
