"""Lower the ATen operators that move elements. Fixed moves are made by torch, on the cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.cells import Cells
from trl_marl.envs.vmas.compiler.operators import Lowering
from trl_marl.envs.vmas.compiler.program import Untraceable

aten = torch.ops.aten


def _movable(c: Cells, x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [_movable(c, part) for part in x]
    return torch.from_numpy(c.of(x).copy())


def _on_cpu(indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [None if index is None else index.cpu() for index in indices]


def _moved(operator: Any) -> Lowering:
    return lambda c, x, *rest: operator(_movable(c, x), *rest).numpy()


def _in_range(c: Cells, index: Tensor, size: int, wraps: bool = False) -> np.ndarray:
    cells = c.of(index)
    if wraps:
        cells = c.where(c.apply("lt", cells, 0), c.apply("add", cells, size), cells)
    outside = c.apply("or", c.apply("lt", cells, 0), c.apply("le", size, cells))
    c.forbid(outside, f"The scenario used an index outside an axis of size {size}.")
    return cells


def _addressed(c: Cells, x: Tensor, indices: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """For each element of ``x[indices]``: where in ``x`` it can lie, and which of those it is.

    The places are offsets into ``x``, along a last axis; the choice is a cell.
    """
    axes: list[Any] = []
    for index in indices:
        if index is not None and index.dtype is torch.bool:
            if c.varies(index):
                raise Untraceable(
                    "it indexes with the state in a way that the compiler cannot follow"
                )
            axes += index.nonzero().unbind(1)
        else:
            axes.append(index)
    given = [axis for axis, index in enumerate(axes) if index is not None]
    shape = np.broadcast_shapes(*(axes[axis].shape for axis in given))
    places = torch.arange(x.numel(), device="cpu").view(x.shape)
    position, offsets = c.of(0), np.zeros(1, np.int64)
    for axis in (axis for axis in given if c.varies(axes[axis])):
        size = x.shape[axis]
        position = c.apply("mul", position, size)
        position = c.apply("add", position, _in_range(c, axes[axis], size, wraps=True))
        offsets = (offsets[:, None] + places.stride(axis) * np.arange(size)).ravel()
        axes[axis] = torch.zeros(axes[axis].shape, dtype=torch.int64, device="cpu")
    first = aten.index(places, _on_cpu(axes)).numpy()
    # The indices' axes come first, unless they stand side by side.
    before = given[0] if given[-1] - given[0] < len(given) else 0
    after = first.ndim - before - len(shape)
    position = np.broadcast_to(position, shape).reshape(shape + (1,) * after)
    return first[..., None] + offsets, np.broadcast_to(position, first.shape)


def _index(c: Cells, x: Tensor, indices: Sequence[Any]) -> np.ndarray:
    if not any(map(c.varies, indices)):
        return aten.index(_movable(c, x), _on_cpu(indices)).numpy()
    places, position = _addressed(c, x, indices)
    return c.pick(c.of(x).ravel()[places], position)


def _index_put(
    c: Cells, x: Tensor, indices: Sequence[Any], values: Any, accumulate: bool = False
) -> np.ndarray:
    if not accumulate and not any(map(c.varies, indices)):
        return aten.index_put(_movable(c, x), _on_cpu(indices), _movable(c, values)).numpy()
    return write_where(c, x, indices, c.of(True), values, accumulate)


def write_where(
    c: Cells, x: Tensor, indices: Sequence[Any], mask: np.ndarray, values: Any, accumulate: bool
) -> np.ndarray:
    """``x`` after ``x[indices] = values``, made only for the elements where ``mask`` holds."""
    places, position = _addressed(c, x, indices)
    position, mask, values = (y.ravel() for y in np.broadcast_arrays(position, mask, c.of(values)))
    places = places.reshape(-1, places.shape[-1])
    target, waiting = c.of(x).flatten(), np.arange(len(places))
    while len(waiting):  # Writes to one table take turns, in torch's order on a CPU.
        turn = waiting[np.unique(places[waiting, 0], return_index=True)[1]]
        tables = target[places[turn]]
        old = tables[:, 0] if tables.shape[1] == 1 else c.pick(tables, position[turn])
        new = c.apply("add", old, values[turn]) if accumulate else values[turn]
        new = c.where(mask[turn], new, old)
        target[places[turn]] = (
            new[:, None] if tables.shape[1] == 1 else c.put(tables, position[turn], new)
        )
        waiting = waiting[:0] if len(turn) == len(waiting) else np.setdiff1d(waiting, turn)
    return target.reshape(x.shape)


def _along(index: Tensor, dim: int) -> list[Tensor]:
    """The indices that take ``index`` along one axis, and each element's own place on the rest."""
    index = torch.atleast_1d(index)
    ranges = [torch.arange(size, device="cpu") for size in index.shape]
    indices = list(torch.meshgrid(*ranges, indexing="ij"))
    indices[dim] = index
    return indices


def _scatter(c: Cells, x: Tensor, dim: int, index: Tensor, source: Any, adds: bool) -> np.ndarray:
    values = c.of(source)
    values = values[tuple(map(slice, index.shape))] if values.ndim else values
    _in_range(c, index, x.shape[dim])
    return _index_put(c, x, _along(index, dim), values, adds)


def _gather(c: Cells, x: Tensor, dim: int, index: Tensor, _: bool) -> np.ndarray:
    _in_range(c, index, x.shape[dim])
    return _index(c, x, _along(index, dim))


def _search(c: Cells, edges: Tensor, x: Any, right: bool) -> np.ndarray:
    """How many edges lie below each value. A NaN lies above all."""
    rows = c.of(edges)[..., None, :] if edges.ndim > 1 else c.of(edges)
    return c.total(c.apply("not", c.apply("lt" if right else "le", c.of(x)[..., None], rows)), -1)


def _searchsorted(
    c: Cells, edges: Tensor, x: Any, _: bool, right: bool, side: str | None, sorter: Any
) -> np.ndarray:
    return _search(c, edges, x, right or side == "right")  # A count needs no ``sorter``.


def _index_select(c: Cells, x: Tensor, dim: int, index: Tensor) -> np.ndarray:
    return _index(c, x, [*[None] * (dim % x.ndim), index])


MOVES: dict[str, Lowering] = {
    **{name: _moved(getattr(aten, name)) for name in ("cat", "stack", "repeat", "flip", "roll")},
    "clone": lambda c, x, _: c.of(x).copy(),
    "index": _index,
    "index_put": _index_put,
    "index_select": _index_select,
    "gather": _gather,
    "scatter": lambda c, x, dim, index, source: _scatter(c, x, dim, index, source, adds=False),
    "scatter_add": lambda c, x, dim, index, source: _scatter(c, x, dim, index, source, adds=True),
    "bucketize": lambda c, x, edges, _, right: _search(c, edges, x, right),
    "searchsorted": _searchsorted,
}
