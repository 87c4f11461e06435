"""Restate recorded operations as loops. Those that cannot be are left to torch."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from trl_marl.learners.capture.calls import Call, View
from trl_marl.learners.codegen import formulas
from trl_marl.learners.codegen.ir import TYPES
from trl_marl.learners.codegen.loops import (
    BATCH,
    COLUMN,
    REDUCTIONS,
    ROW,
    Access,
    Assignment,
    Loop,
    Operand,
    same_or_apart,
)

Statement = Loop | Call
OUT = -1
_FILLED_WITH = {
    f"{prefix}{name}{suffix}": value
    for name, value in (("zeros", 0), ("ones", 1), ("full", None))
    for prefix, suffix in (("", ""), ("new_", ""), ("", "_like"))
}
_ALIASES = {"any": "amax", "all": "amin"}


class Lowering:
    """Called on a recording, gives its statements.

    Args:
        new_buffer: gives the number of a new temporary of so many bytes.
        uniform: the one value that all of a tensor always has, if there is one.
    """

    def __init__(
        self,
        new_buffer: Callable[[int], int],
        uniform: Callable[[View], float | None],
    ) -> None:
        self._new_buffer, self._uniform = new_buffer, uniform
        # A loop over time repeats a few operations very often, on other memory.
        self._templates: dict[Any, Loop | None] = {}
        self._versions: Counter[int] = Counter()
        self._copies: dict[Any, Access] = {}

    def __call__(self, calls: Iterable[Call]) -> Iterator[Statement]:
        for call in calls:
            loop = self._loop(call)
            if loop is not None and loop.kind == "product":
                yield from self._with_dense_rows(loop)
            else:
                yield loop or call
            self._versions.update(x.buffer for x in call.writes)

    def _loop(self, call: Call) -> Loop | None:
        if len(call.writes) != 1 or call.op.namespace != "aten" or "out" in call.op._overloadname:
            return None
        values = [*call.arguments, *call.writes]
        key = (call.op, *(id(x.like) if isinstance(x, View) else _text(x) for x in values))
        if key not in self._templates:
            likes = [x.like if isinstance(x, View) else x for x in values]
            self._templates[key] = _template(call, likes)
        if (template := self._templates[key]) is None:
            return None

        def placed(x: Access) -> Access:
            return Access(values[x.buffer].buffer, values[x.buffer].offset, x.strides, x.dtype)

        def operand(x: Operand, may_fold: bool) -> Operand:
            if isinstance(x, str):
                return x
            number = self._uniform(values[x.buffer]) if may_fold else None
            return placed(x) if number is None else repr(number)

        head, kind = template.head, template.kind
        args = tuple(
            operand(x, kind == "map" or (kind == "product" and i == 0))
            for i, x in enumerate(head.args)
        )
        loop = Loop(template.sizes, (Assignment(placed(head.out), head.formula, args, head.dtype),))
        if call.changed and not all(
            same_or_apart(loop.head.out, x, loop.sizes) for x in loop.reads
        ):
            return None
        return loop.simplified()

    def _with_dense_rows(self, loop: Loop) -> Iterator[Loop]:
        """The product, after a copy of its right factor if vectors cannot be loaded from either."""
        out, _, (start, left, right), dtype = loop.head
        assert isinstance(left, Access) and isinstance(right, Access)
        _, rows, columns, terms = loop.sizes
        by_rows = left.strides[ROW] == 4 and rows >= min(columns, 8)
        if columns == 1 or right.strides[COLUMN] == 4 or by_rows:
            yield loop
            return
        batch = loop.sizes[BATCH] if right.strides[BATCH] else 1
        key = right, self._versions[right.buffer], batch, columns, terms
        if key not in self._copies:
            matrix = 4 * terms * columns
            strides = (matrix if batch > 1 else 0, 0, 4, 4 * columns if terms > 1 else 0)
            self._copies[key] = Access(self._new_buffer(batch * matrix), 0, strides, dtype)
            copy = Assignment(self._copies[key], "copy", (right,), dtype)
            yield Loop((batch, 1, columns, terms), (copy,)).simplified()
        args = (start, left, self._copies[key])
        yield Loop(loop.sizes, (Assignment(out, "product", args, dtype),))


def _text(x: Any) -> str:
    """No loop takes a list of tensors, so those need not be told apart."""
    return "tensors" if isinstance(x, tuple) and any(isinstance(v, View) for v in x) else repr(x)


def _template(call: Call, values: Sequence[Any]) -> Loop | None:
    """The loop, with the positions of its tensors among ``values`` in place of their buffers."""
    name = call.op.overloadpacket.__name__.removesuffix("_")
    tensors = [x for x in values if isinstance(x, Tensor)]
    if not all(x.numel() for x in tensors):
        return None
    if name == "index_select" or (name == "index_add" and call.changed):
        return _indexing(values[OUT], *values[:OUT])
    if not all(x.dtype in TYPES for x in tensors):
        return None
    if name in _FILLED_WITH:
        value = _FILLED_WITH[name]
        value = values[2 if name == "new_full" else 1] if value is None else value
        return _elementwise("copy", values, {0: value})
    if name == "copy":
        return _elementwise(name, values, {1: values[1]})
    if name.startswith("gelu") and values[OUT - 1] == "none":  # the exact one
        return _elementwise(name, values, dict(enumerate(values[: OUT - 1])))
    if name in formulas.FORMULAS:
        return _elementwise(name, values, dict(enumerate(values[:OUT])))
    if name in _ALIASES and values[0].dtype != torch.bool:
        return None
    if (name := _ALIASES.get(name, name)) in REDUCTIONS:
        return _reduction(name, values[OUT], values[0], values[1] if len(values) > 2 else None)
    if name == "baddbmm" and values[3:OUT] == [1, 1] and values[OUT].dtype == torch.float32:
        return _product(values[OUT], *values[:3])
    return None


def _access(position: int, x: Tensor, axes: Iterable[int | None] | None = None) -> Access:
    """``axes`` names the tensor's axis for each of the loop's, or None where it has none."""
    axes = range(x.ndim) if axes is None else axes
    strides = [0 if i is None or x.shape[i] == 1 else x.stride(i) * x.itemsize for i in axes]
    return Access(position, 0, tuple(strides), x.dtype)


def _elementwise(name: str, values: Sequence[Any], args: dict[int, Any]) -> Loop | None:
    out: Tensor = values[OUT]
    if not all(isinstance(x, Tensor | bool | int | float) for x in args.values()):
        return None
    if formulas.FORMULAS[name].__code__.co_argcount != len(args):
        return None
    if (dtype := _working_type(name, out, list(args.values()))) is None:
        return None
    operands = tuple(
        _access(i, x.expand(out.shape)) if isinstance(x, Tensor) else repr(x)
        for i, x in args.items()
    )
    return Loop(tuple(out.shape), (Assignment(_access(OUT, out), name, operands, dtype),))


def _working_type(name: str, out: Tensor, args: Sequence[Any]) -> torch.dtype | None:
    if name in formulas.CHOICES:
        return out.dtype
    if name in formulas.ON_BOOLEANS:
        return torch.bool if "logical" in name or out.dtype == torch.bool else None
    if name in formulas.COMPARISONS:
        dtype = torch.result_type(*args)
    else:  # In place, an argument with axes may be wider than the result.
        wide = [x.dtype for x in args if isinstance(x, Tensor) and (x.ndim or not out.ndim)]
        dtype = reduce(torch.promote_types, wide if out.is_floating_point() else [], out.dtype)
    if name in formulas.ON_FLOAT32:
        return dtype if dtype == torch.float32 else None
    if name in formulas.ON_FLOATS:
        return dtype if dtype.is_floating_point else None
    return torch.int32 if dtype == torch.bool else dtype


def _reduction(name: str, out: Tensor, x: Tensor, dims: Any) -> Loop | None:
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    reduced = {axis % x.ndim for axis in dims if x.ndim}
    kept = [axis for axis in range(x.ndim) if axis not in reduced and x.shape[axis] > 1]
    own = [axis for axis in range(out.ndim) if out.shape[axis] > 1]
    if [x.shape[axis] for axis in kept] != [out.shape[axis] for axis in own]:
        return None
    if name == "argmax" and sum(x.shape[axis] > 1 for axis in reduced) > 1:
        return None
    target = _access(OUT, out, map(dict(zip(kept, own, strict=True)).get, range(x.ndim)))
    dtype = out.dtype if name == "sum" else x.dtype
    dtype = torch.int32 if dtype == torch.bool and name != "sum" else dtype
    if dtype == torch.bool:
        return None
    return Loop(tuple(x.shape), (Assignment(target, name, ("0", _access(0, x)), dtype),))


def _indexing(out: Tensor, whole: Tensor, dim: int, index: Tensor, *added: Any) -> Loop | None:
    source = added[0] if added else whole
    if added and (added[1] != 1 or out.dtype != torch.float32):
        return None
    dense = all(x.is_contiguous() for x in (out, source, index))
    if index.dtype != torch.int64 or not whole.ndim or not dense or out.dtype not in TYPES:
        return None
    dim %= whole.ndim
    rows, count, size = whole.shape[dim], index.numel(), whole.itemsize
    outer, inner = math.prod(whole.shape[:dim]), math.prod(whole.shape[dim + 1 :])

    def access(position: int, strides: Sequence[int], dtype: torch.dtype = out.dtype) -> Access:
        steps = zip((outer, count, inner), strides, strict=True)
        return Access(position, 0, tuple(stride if n > 1 else 0 for n, stride in steps), dtype)

    indexed, part = (rows * inner * size, 0, size), (count * inner * size, inner * size, size)
    target, read = access(OUT, part), access(0, indexed)
    if added:
        target, read = access(OUT, indexed), access(3, part)
    args = (read, access(2, (0, 8, 0), torch.int64), repr(rows))
    name = "add_at" if added else "take"
    return Loop((outer, count, inner), (Assignment(target, name, args, out.dtype),))


def _product(out: Tensor, start: Tensor, left: Tensor, right: Tensor) -> Loop:
    args = (
        _access(0, start.expand(out.shape), (0, 1, 2, None)),
        _access(1, left, (0, 1, None, 2)),
        _access(2, right, (0, None, 2, 1)),
    )
    assignment = Assignment(_access(OUT, out, (0, 1, 2, None)), "product", args, out.dtype)
    return Loop((*out.shape, left.shape[2]), (assignment,))
