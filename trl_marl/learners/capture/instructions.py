"""Encode an operation for ``kernels.c``, whose structs and constants this file mirrors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trl_marl.learners.capture.formulas import FORMULAS
from trl_marl.learners.capture.recorder import Call

AXES, OPERANDS, CHUNK, ROWS = 8, 7, 1024, 6
TYPES = {torch.float32: 0, torch.bool: 1, torch.int64: 2}
PRODUCT, TAKE, ADD_AT = -1, -6, -7
REDUCTIONS = {"sum": -2, "amax": -3, "amin": -4, "argmax": -5}
KINDS = {name: kind for kind, name in enumerate(FORMULAS)}
# From this much work on, an operation repays waking the other threads.
THREADED_ENTRIES, THREADED_PRODUCTS = 40_000, 2_000_000

Axes = list[tuple[int, int]]


@dataclass
class Instruction:
    kind: int
    pieces: int
    threaded: bool
    numbers: Sequence[int]
    operands: Sequence[tuple[Tensor, Axes]]  # each with its sizes and strides; the output first

    def words(self) -> list[int]:
        words = [
            self.kind,
            self.pieces,
            self.threaded and self.pieces > 1,
            *_padded(self.numbers, 4),
        ]
        for x, axes in self.operands:
            words += [x.data_ptr(), TYPES.get(x.dtype, -1), len(axes)]
            words += _padded([size for size, _ in axes], AXES) + _padded(
                [step for _, step in axes], AXES
            )
        return _padded(words, 7 + OPERANDS * (3 + 2 * AXES))


def _padded(numbers: Sequence[int], length: int) -> list[int]:
    return [*numbers, *[0] * (length - len(numbers))]


def encode(call: Call) -> Instruction | None:
    """None if the kernels cannot do it, and torch has to."""
    name, arguments = call.op.overloadpacket.__name__.removesuffix("_"), call.arguments
    if call.op.namespace != "aten" or len(call.writes) != 1 or "out" in call.op._overloadname:
        return None
    if not all(x.numel() for x in (*call.reads, *call.writes)):
        return None
    out = call.writes[0]
    if name in KINDS:
        return _elementwise(KINDS[name], out, arguments)
    if name in ("index_select", "index_add"):
        return _indexing(out, *arguments)
    if any(x.dtype != torch.float32 for x in call.reads):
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


def _elementwise(kind: int, out: Tensor, arguments: Sequence[Any]) -> Instruction | None:
    if out.dtype not in (torch.float32, torch.bool) or out.ndim > AXES:
        return None
    # The kernels work in float32, which is what torch does too unless it compares integers.
    allowed = TYPES if out.dtype == torch.float32 else (torch.float32, torch.bool)
    operands = [out]
    for value in arguments:
        if isinstance(value, bool | int | float):
            value = torch.tensor(value, dtype=torch.float32)
        if not isinstance(value, Tensor) or value.dtype not in allowed:
            return None
        operands.append(value.expand(out.shape))
    if kind == KINDS["copy"]:
        operands[1] = operands.pop()  # The old values are not read, so they need not be fetched.
    order = sorted(range(out.ndim), key=out.stride().__getitem__, reverse=True)
    size, placed = out.numel(), [(x, _merged(x, order)) for x in operands]
    return Instruction(
        kind, -(-size // CHUNK), size >= THREADED_ENTRIES, (size, len(placed)), placed
    )


def _reduction(kind: int, out: Tensor, x: Tensor, dims: Any) -> Instruction | None:
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    reduced = sorted(axis % x.ndim for axis in dims if x.ndim and x.shape[axis] > 1) or [x.ndim]
    first, end = reduced[0], reduced[-1] + 1
    outer, size, inner = map(math.prod, (x.shape[:first], x.shape[first:end], x.shape[end:]))
    if outer * inner != out.numel() or not (x.is_contiguous() and out.is_contiguous()):
        return None
    if out.dtype != (torch.int64 if kind == REDUCTIONS["argmax"] else torch.float32):
        return None
    threaded = x.numel() >= THREADED_ENTRIES
    return Instruction(kind, outer, threaded, (outer, size, inner), [(out, []), (x, [])])


def _indexing(
    out: Tensor, whole: Tensor, dim: int, index: Tensor, *added: Any
) -> Instruction | None:
    source = added[0] if added else whole
    if added and (
        added[1] != 1 or out.dtype != torch.float32 or out.data_ptr() != whole.data_ptr()
    ):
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
    operands = [(x, Axes()) for x in (out, source, index)]
    threaded = not added and out.numel() >= THREADED_ENTRIES  # Indices may repeat in a sum.
    kind = ADD_AT if added else TAKE
    return Instruction(kind, outer * index.numel(), threaded, numbers, operands)


def _product(out: Tensor, bias: Tensor, x: Tensor, y: Tensor) -> Instruction:
    parts = (out, x, y, bias.expand(out.shape))
    operands = [(part, list(zip(part.shape, part.stride(), strict=True))) for part in parts]
    threaded = out.numel() * x.shape[2] >= THREADED_PRODUCTS
    return Instruction(PRODUCT, len(out) * -(-out.shape[1] // ROWS), threaded, (), operands)
