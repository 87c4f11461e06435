"""What all kernels are written with, and those of elementwise loops, reductions and indexing."""

import ast
import math
from collections.abc import Callable, Collection, Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import torch

from trl_marl.learners.codegen.formulas import CONDITIONS, FORMULAS, larger, smaller
from trl_marl.learners.codegen.ir import Function, Vector, joined, where
from trl_marl.learners.codegen.loops import INNER, OUTER, PICKED, Access, Loop, Operand

LONGEST_FLOAT32_SUM = 256  # terms in a row; a longer sum is kept in float64
MOST_UNROLLED = 4


class Registers(NamedTuple):
    """The processor's vector registers."""

    lanes: int  # of float32
    number: int


class Block(NamedTuple):
    """The indices that one vector holds: each operand's address at the first, and their axes."""

    pointers: dict[Access, str]
    lanes: tuple[tuple[int, int], ...] = ()  # each axis with its length, the outermost first

    @property
    def width(self) -> int:
        return math.prod(length for _, length in self.lanes)

    def offsets(self, x: Access) -> list[int]:
        steps = [[i * x.strides[axis] for i in range(length)] for axis, length in self.lanes]
        return list(map(sum, product(*steps)))

    def along(self, axis: int, length: int) -> "Block":
        return Block(self.pointers, ((axis, length), *self.lanes))


Body = Callable[[Block, list[Vector]], Sequence[Vector] | None]


class Kernel(Function):
    """The function of one loop. It takes the addresses of ``operands``; 1 means a bad index.

    Any other tensor of the loop lives in registers only.
    """

    def __init__(self, loop: Loop, operands: Sequence[Access], registers: Registers) -> None:
        super().__init__()
        self.loop, self.sizes, self.registers = loop, loop.sizes, registers
        addresses = [self.moved("%operands", 8 * i) for i in range(len(operands))]
        pointers = [self.emit(f"load ptr, ptr {address}") for address in addresses]
        self.origin = Block(dict(zip(operands, pointers, strict=True)))

    def shifted(self, at: Block, axis: int, by: int, index: str | None = None) -> Block:
        """``by`` steps along ``axis``, times ``index`` if there is one."""
        pointers = {}
        for x, pointer in at.pointers.items():
            distance: int | str = by * x.strides[axis]
            if index and distance:
                distance = self.emit(f"mul nuw nsw i64 {index}, {distance}")
            pointers[x] = self.moved(pointer, distance)
        return Block(pointers, at.lanes)

    def steps(
        self,
        at: Block,
        axis: int,
        count: int,
        size: int,
        body: Body,
        carried: Sequence[Vector] = (),
    ) -> list[Vector]:
        """``body`` at ``count`` places, ``size`` apart along ``axis``."""
        if count <= 1:
            return list(body(at, list(carried)) or ()) if count else list(carried)
        return self.repeat(count, lambda i, x: body(self.shifted(at, axis, size, i), x), carried)

    def each(
        self, at: Block, axes: Sequence[int], body: Body, carried: Sequence[Vector] = ()
    ) -> list[Vector]:
        """``body`` at every index of ``axes``."""
        if not axes:
            return list(body(at, list(carried)) or ())
        axis, rest = axes[0], axes[1:]
        if rest or not carried or self.sizes[axis] > MOST_UNROLLED:
            return self.steps(
                at, axis, self.sizes[axis], 1, lambda at, x: self.each(at, rest, body, x), carried
            )
        for i in range(self.sizes[axis]):
            carried = body(self.shifted(at, axis, i), list(carried)) or ()
        return list(carried)

    def blocks(
        self, at: Block, axes: Sequence[int], width: int, body: Body, carried: Sequence[Vector] = ()
    ) -> list[Vector]:
        """``body`` on blocks of at most ``width`` lanes, which together cover ``axes``."""
        axes = list(axes)
        while axes and at.width * self.sizes[axes[-1]] <= width:
            at = at.along(axes[-1], self.sizes[axes.pop()])
        if not axes:
            return list(body(at, list(carried)) or ())
        axis, length = axes.pop(), 2 ** int(math.log2(width // at.width))
        count, rest = divmod(self.sizes[axis], length)

        def row(at: Block, carried: list[Vector]) -> Sequence[Vector] | None:
            carried = self.steps(at.along(axis, length), axis, count, length, body, carried)
            if not rest:
                return carried
            return body(self.shifted(at, axis, count * length).along(axis, rest), carried)

        return self.each(at, axes, row, carried)

    def read(self, x: Operand, at: Block, dtype: torch.dtype) -> Vector:
        if isinstance(x, str):
            number = float(x) if x.lstrip("-") in ("inf", "nan") else ast.literal_eval(x)
            return self.constant(number, dtype, at.width)
        return self.load(at.pointers[x], at.offsets(x), x.dtype).to(dtype)

    def write(self, x: Access, at: Block, value: Vector) -> None:
        self.store(at.pointers[x], at.offsets(x), value.to(x.dtype))

    def assign(self, at: Block, first: Vector | None = None) -> None:
        """Run the loop's body on a block. ``first`` is the result of its head, if that is known."""
        known: dict[Operand, Vector] = {}
        last_write = {each.out: i for i, each in enumerate(self.loop.body)}
        for i, (out, formula, args, dtype) in enumerate(self.loop.body):
            if i == 0 and first is not None:
                known[out] = first
            else:
                values = []
                for position, x in enumerate(args):
                    wanted = torch.bool if CONDITIONS.get(formula) == position else dtype
                    if isinstance(x, Access) and x not in known:
                        known[x] = self.read(x, at, x.dtype)
                    values.append(known[x].to(wanted) if x in known else self.read(x, at, wanted))
                known[out] = FORMULAS[formula](*values).to(out.dtype)
            if out in at.pointers and last_write[out] == i:
                self.write(out, at, known[out])


def operands_of(loop: Loop, unseen: Collection[int]) -> list[Access]:
    """The tensors that go through memory. Nothing else uses the buffers in ``unseen``."""
    fetched, written = [], set()
    for each in loop.body:
        fetched += [x for x in each.args if isinstance(x, Access) and x not in written]
        written.add(each.out)
    fetched_from = {x.buffer for x in fetched}
    in_registers = loop.kind in ("map", "product")
    stored = [
        x
        for x in loop.writes
        if not in_registers or x.buffer not in unseen or x.buffer in fetched_from
    ]
    return list(dict.fromkeys([*fetched, *stored]))


def elementwise(kernel: Kernel) -> None:
    # With two registers to a value, one's long chain of operations hides the other's waits.
    width = 2 * kernel.registers.lanes
    kernel.blocks(kernel.origin, range(len(kernel.sizes)), width, lambda at, _: kernel.assign(at))


def reduction(kernel: Kernel) -> None:
    out, name, (start, x), dtype = kernel.loop.head
    assert isinstance(x, Access)
    sizes, lanes = kernel.sizes, kernel.registers.lanes
    kept = [axis for axis, stride in enumerate(out.strides) if stride]
    reduced = [axis for axis in range(len(sizes)) if axis not in kept]
    # Lanes run along the last axis if that is long enough, even if they then have to be combined.
    across = bool(reduced) and reduced[-1] == len(sizes) - 1 and name != "argmax"
    across = across and sizes[-1] >= lanes
    width = min(4 * lanes, 2 ** int(math.log2(sizes[-1]))) if across else 1
    is_long = math.prod(sizes[axis] for axis in reduced) > LONGEST_FLOAT32_SUM * width
    if name == "sum" and dtype == torch.float32 and is_long:
        dtype = torch.float64
    combine = {"sum": Vector.__add__, "amin": smaller}.get(name, larger)
    highest = math.inf if dtype.is_floating_point else torch.iinfo(dtype).max
    neutral = {"sum": 0, "amin": highest}.get(name, -highest - 1)

    def add_term(at: Block, carried: list[Vector]) -> list[Vector]:
        term, total = kernel.read(x, at, dtype), carried[0]
        if missing := total.lanes - term.lanes:
            term = joined([term, kernel.constant(neutral, dtype, missing)])
        return [combine(total, term)]

    def note_best(at: Block, carried: list[Vector]) -> list[Vector]:
        term, (top, best, index) = kernel.read(x, at, dtype), carried
        better = (term > top) | (term.differs(term) & top.equals(top))  # NaN wins, as in torch.
        return [where(better, term, top), where(better, index, best), index + 1]

    def one_result(at: Block, _: list[Vector]) -> None:
        total = kernel.constant(neutral, dtype, width if across else at.width)
        if name == "argmax":
            zero = kernel.constant(0, torch.int32, at.width)
            return kernel.write(
                out, at, kernel.each(at, reduced, note_best, [total, zero, zero])[1]
            )
        if across:
            (total,) = kernel.blocks(at, reduced, width, add_term, [total])
            while (half := total.lanes // 2) > 0:
                total = reduce(combine, [total.shuffled(range(i, i + half)) for i in (0, half)])
        else:
            (total,) = kernel.each(at, reduced, add_term, [total])
        if name == "sum" and start != "0":
            total = total + kernel.read(start, at, dtype)
        return kernel.write(out, at, total)

    if across:
        kernel.each(kernel.origin, kept, one_result)
    else:
        dense = bool(kept) and x.strides[kept[-1]] == x.dtype.itemsize and len(kept) == 1
        kernel.blocks(kernel.origin, kept, 8 * lanes if dense else lanes, one_result)


def indexing(kernel: Kernel) -> None:
    out, name, (source, indices, rows), dtype = kernel.loop.head
    assert isinstance(source, Access) and isinstance(indices, Access)
    indexed, row_bytes = source if name == "take" else out, kernel.sizes[INNER] * dtype.itemsize

    def row_of(at: Block) -> tuple[str, str]:
        index = kernel.emit(f"load i64, ptr {at.pointers[indices]}")
        distance = kernel.emit(f"mul i64 {index}, {row_bytes}")
        return index, kernel.moved(at.pointers[indexed], distance)

    def check(at: Block, _: list[Vector]) -> None:
        index, row = row_of(at)
        kernel.return_unless(kernel.emit(f"icmp ult i64 {index}, {rows}"), "i32 1")
        kernel.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        for line in (*range(0, min(row_bytes, 512), 64), row_bytes - 1):
            address = kernel.moved(row, line)
            kernel.lines.append(f"call void @llvm.prefetch.p0(ptr {address}, i32 0, i32 3, i32 1)")

    def move(at: Block, _: list[Vector]) -> None:
        value = kernel.read(source, at, dtype)
        kernel.write(out, at, value if name == "take" else value + kernel.read(out, at, dtype))

    def move_row(at: Block, _: list[Vector]) -> None:
        at = Block(at.pointers | {indexed: row_of(at)[1]})
        kernel.blocks(at, [INNER], 2 * kernel.registers.lanes, move)

    kernel.each(kernel.origin, [PICKED], check)
    kernel.each(kernel.origin, [OUTER, PICKED], move_row)
