"""Encode an operation for ``kernels.c``, whose structs and constants this file mirrors."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_marl.learners.capture.formulas import FORMULAS
from trl_marl.learners.capture.recorder import Call, View

AXES, OPERANDS, CHUNK, ROWS = 8, 7, 1024, 6
LAYOUT_WORDS = 7 + OPERANDS * (3 + 2 * AXES)
OUT = -1
TYPES = {torch.float32: 0, torch.bool: 1, torch.int64: 2}
PRODUCT, TAKE, ADD_AT = -1, -6, -7
REDUCTIONS = {"sum": -2, "amax": -3, "amin": -4, "argmax": -5}
KINDS = {name: kind for kind, name in enumerate(FORMULAS)}
# From this much work on, an operation repays waking the other threads.
THREADED_ENTRIES, THREADED_PRODUCTS = 40_000, 2_000_000

Axes = list[tuple[int, int]]


class Instruction(NamedTuple):
    layout: int  # its row in the encoder's table
    operands: list[View | int]  # a Python number is given by its offset in the encoder's numbers


@dataclass
class Layout:
    """All of an instruction but its addresses. The tensors here are on the meta device."""

    kind: int
    pieces: int
    threaded: bool
    numbers: Sequence[int]
    # Each with its position among the arguments, or OUT, and its sizes and strides.
    operands: Sequence[tuple[int, torch.dtype, Axes]]

    def words(self) -> list[int]:
        words = [
            self.kind,
            self.pieces,
            self.threaded and self.pieces > 1,
            *_padded(self.numbers, 4),
        ]
        for _, dtype, axes in self.operands:
            words += [0, TYPES.get(dtype, -1), len(axes)]
            words += _padded([size for size, _ in axes], AXES) + _padded(
                [step for _, step in axes], AXES
            )
        return _padded(words, LAYOUT_WORDS)


def _padded(numbers: Sequence[int], length: int) -> list[int]:
    return [*numbers, *[0] * (length - len(numbers))]


class Encoder:
    """Keeps each layout once, since a loop over time repeats a few of them very often."""

    def __init__(self) -> None:
        self.layouts = array("q")
        self.numbers: list[float] = []
        self._known: dict[Any, tuple[int, list[int]] | None] = {}
        self._offsets: dict[str, int] = {}

    def encode(self, call: Call) -> Instruction | None:
        """None if the kernels cannot do it, and torch has to."""
        if len(call.writes) != 1:
            return None
        values = [*call.arguments, *call.writes]
        key = (call.op, *(id(x.like) if isinstance(x, View) else _text(x) for x in values))
        if key not in self._known:
            self._known[key] = None
            likes = [x.like if isinstance(x, View) else x for x in values]
            if layout := _layout(call, likes[OUT], likes[:OUT]):
                row = len(self.layouts) // LAYOUT_WORDS
                self._known[key] = row, [position for position, _, _ in layout.operands]
                self.layouts.extend(layout.words())
        if (known := self._known[key]) is None:
            return None
        return Instruction(known[0], [self._operand(values[i]) for i in known[1]])

    def _operand(self, x: View | float) -> View | int:
        if isinstance(x, View):
            return x
        if repr(x) not in self._offsets:
            self._offsets[repr(x)] = 4 * len(self.numbers)
            self.numbers.append(x)
        return self._offsets[repr(x)]


def _text(x: Any) -> str:
    """No kernel takes a list of tensors, so those need not be told apart."""
    return "tensors" if isinstance(x, tuple) and any(isinstance(v, View) for v in x) else repr(x)


def _layout(call: Call, out: Tensor, arguments: Sequence[Any]) -> Layout | None:
    name = call.op.overloadpacket.__name__.removesuffix("_")
    if call.op.namespace != "aten" or "out" in call.op._overloadname:
        return None
    if not all(x.like.numel() for x in (*call.reads, *call.writes)):
        return None
    if name in KINDS:
        return _elementwise(KINDS[name], out, arguments)
    if name == "index_select" or (name == "index_add" and call.changed):
        return _indexing(out, *arguments)
    if any(x.like.dtype != torch.float32 for x in call.reads):
        return None
    if name in REDUCTIONS and call.op._overloadname in ("default", "dim_IntList"):
        return _reduction(REDUCTIONS[name], out, *arguments[:2])
    if name == "baddbmm" and arguments[3:] == [1, 1] and (out.stride(2) == 1 or out.shape[2] == 1):
        return _product(out, *arguments[:3])
    return None


def _merged(x: Tensor, order: Sequence[int]) -> Axes:
    """The axes in this order, with neighbours that lie end to end made one."""
    axes: Axes = []
    for size, stride in ((x.shape[axis], x.stride(axis)) for axis in order if x.shape[axis] > 1):
        if axes and axes[-1][1] == size * stride:
            size *= axes.pop()[0]
        axes.append((size, stride))
    return axes or [(1, 1)]


def _elementwise(kind: int, out: Tensor, arguments: Sequence[Any]) -> Layout | None:
    if out.dtype not in (torch.float32, torch.bool) or out.ndim > AXES:
        return None
    # The kernels work in float32, which is what torch does too unless it compares integers.
    allowed = TYPES if out.dtype == torch.float32 else (torch.float32, torch.bool)
    operands = [(OUT, out)]
    for position, value in enumerate(arguments):
        if isinstance(value, bool | int | float):
            value = out.new_empty((), dtype=torch.float32)
        if not isinstance(value, Tensor) or value.dtype not in allowed:
            return None
        operands.append((position, value.expand(out.shape)))
    if kind == KINDS["copy"]:
        operands[1] = operands.pop()  # The old values are not read, so they need not be fetched.
    order = sorted(range(out.ndim), key=out.stride().__getitem__, reverse=True)
    size, placed = out.numel(), [(i, x.dtype, _merged(x, order)) for i, x in operands]
    return Layout(kind, -(-size // CHUNK), size >= THREADED_ENTRIES, (size, len(placed)), placed)


def _reduction(kind: int, out: Tensor, x: Tensor, dims: Any) -> Layout | None:
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    reduced = sorted(axis % x.ndim for axis in dims if x.ndim and x.shape[axis] > 1) or [x.ndim]
    first, end = reduced[0], reduced[-1] + 1
    outer, size, inner = map(math.prod, (x.shape[:first], x.shape[first:end], x.shape[end:]))
    if outer * inner != out.numel() or not (x.is_contiguous() and out.is_contiguous()):
        return None
    if out.dtype != (torch.int64 if kind == REDUCTIONS["argmax"] else torch.float32):
        return None
    threaded = x.numel() >= THREADED_ENTRIES
    operands = [(OUT, out.dtype, Axes()), (0, x.dtype, Axes())]
    return Layout(kind, outer, threaded, (outer, size, inner), operands)


def _indexing(out: Tensor, whole: Tensor, dim: int, index: Tensor, *added: Any) -> Layout | None:
    source = added[0] if added else whole
    if added and (added[1] != 1 or out.dtype != torch.float32):
        return None
    if (
        index.dtype != torch.int64
        or not whole.ndim
        or not all(x.is_contiguous() for x in (out, source, index))
    ):
        return None
    dim %= whole.ndim
    outer, row = math.prod(whole.shape[:dim]), math.prod(whole.shape[dim + 1 :])
    numbers = (outer, whole.shape[dim], row * whole.element_size(), index.numel())
    operands = [(i, out.dtype, Axes()) for i in (OUT, 3 if added else 0, 2)]
    threaded = not added and out.numel() >= THREADED_ENTRIES  # Indices may repeat in a sum.
    kind = ADD_AT if added else TAKE
    return Layout(kind, outer * index.numel(), threaded, numbers, operands)


def _product(out: Tensor, bias: Tensor, x: Tensor, y: Tensor) -> Layout:
    parts = ((OUT, out), (1, x), (2, y), (0, bias.expand(out.shape)))
    operands = [(i, m.dtype, list(zip(m.shape, m.stride(), strict=True))) for i, m in parts]
    threaded = out.numel() * x.shape[2] >= THREADED_PRODUCTS
    return Layout(PRODUCT, len(out) * -(-out.shape[1] // ROWS), threaded, (), operands)
