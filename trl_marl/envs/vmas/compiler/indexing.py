"""Lower the ATen operators that only move elements, by letting torch move their cells."""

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


def _choose(c: Cells, which: np.ndarray, options: Sequence[np.ndarray]) -> np.ndarray:
    """An index that depends on the state becomes a chain of selects."""
    chosen = options[0]
    for position, option in enumerate(options[1:], 1):
        chosen = c.where(c.apply("eq", which, position), option, chosen)
    return chosen


def _varying_axis(c: Cells, indices: Sequence[Tensor | None]) -> int | None:
    axes = [axis for axis, index in enumerate(indices) if c.varies(index)]
    if not axes:
        return None
    if len(axes) > 1 or any(index is None or index.dtype is torch.bool for index in indices):
        raise Untraceable("it indexes with the state in a way that the compiler cannot follow")
    return axes[0]


def _with_position(indices: Sequence[Any], axis: int, position: int) -> list[Tensor | None]:
    return _on_cpu(
        [*indices[:axis], torch.full(indices[axis].shape, position), *indices[axis + 1 :]]
    )


def _index(c: Cells, x: Tensor, indices: Sequence[Any]) -> np.ndarray:
    source = _movable(c, x)
    if (axis := _varying_axis(c, indices)) is None:
        return aten.index(source, _on_cpu(indices)).numpy()
    options = [
        aten.index(source, _with_position(indices, axis, position)).numpy()
        for position in range(x.shape[axis])
    ]
    which = _in_range(c, indices[axis], x.shape[axis], wraps=True)
    return _choose(c, which.reshape(which.shape + (1,) * (x.ndim - len(indices))), options)


def _index_put(
    c: Cells, x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool
) -> np.ndarray:
    if accumulate:
        raise Untraceable("it accumulates at indices")
    target = _movable(c, x)
    if (axis := _varying_axis(c, indices)) is None:
        return aten.index_put(target, _on_cpu(indices), _movable(c, values)).numpy()
    which = _in_range(c, indices[axis], x.shape[axis], wraps=True)
    which = which.reshape(which.shape + (1,) * (x.ndim - len(indices)))
    for position in range(x.shape[axis]):
        at = _with_position(indices, axis, position)
        places = aten.index(torch.arange(x.numel()).view(x.shape), at)
        if len(places.unique()) < places.numel():
            raise Untraceable("it writes at several indices that depend on the state")
        written = c.where(c.apply("eq", which, position), values, aten.index(target, at).numpy())
        target = aten.index_put(target, at, torch.from_numpy(written))
    return target.numpy()


def _gather(c: Cells, x: Tensor, dim: int, index: Tensor, _: bool) -> np.ndarray:
    source = _movable(c, x)
    if not c.varies(index):
        return source.gather(dim, index.cpu()).numpy()
    size = x.shape[dim]
    options = [source.gather(dim, torch.full(index.shape, i)).numpy() for i in range(size)]
    return _choose(c, _in_range(c, index, size), options)


def _scatter(c: Cells, x: Tensor, dim: int, index: Tensor, source: Any) -> np.ndarray:
    result = np.moveaxis(c.of(x).copy(), dim, 0)
    values = c.of(source)
    values = values[tuple(map(slice, index.shape))] if values.ndim else values
    which = c.lines(_in_range(c, index, x.shape[dim]), dim)
    for chosen, value in zip(
        which, c.lines(np.broadcast_to(values, index.shape), dim), strict=True
    ):
        for position in range(len(result)):
            region: Any = (position, *map(slice, chosen.shape))
            old = np.asarray(result[region])
            result[region] = c.where(c.apply("eq", chosen, position), value, old)
    return np.moveaxis(result, 0, dim)


def _index_select(c: Cells, x: Tensor, dim: int, index: Tensor) -> np.ndarray:
    return _index(c, x, [*[None] * (dim % x.ndim), index])


MOVES: dict[str, Lowering] = {
    **{name: _moved(getattr(aten, name)) for name in ("cat", "stack", "repeat", "flip", "roll")},
    "clone": lambda c, x, _: c.of(x).copy(),
    "index": _index,
    "index_put": _index_put,
    "index_select": _index_select,
    "gather": _gather,
    "scatter": _scatter,
}
