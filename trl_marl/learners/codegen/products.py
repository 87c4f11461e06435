"""The kernel of a matrix product, with the elementwise operations that follow it.

A patch of the result stays in registers while all its terms are added. One factor gives vectors,
and the other single numbers. Either can have either role, whichever lies better in memory.
"""

import math
from collections.abc import Sequence

import torch

from trl_marl.learners.codegen.ir import Vector, joined
from trl_marl.learners.codegen.kernels import Block, Kernel
from trl_marl.learners.codegen.loops import BATCH, COLUMN, ROW, TERM, Access

TALLEST_PATCH = 12
LARGEST_PANEL = 128 << 10  # bytes on the stack
# Of a common first-level cache: the bytes of a line, its sets, and the lines of each that are ours.
LINE, SETS, WAYS = 64, 64, 6


class _Product:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.sizes, self.lanes = kernel, kernel.sizes, kernel.registers.lanes
        self.out, _, (self.start, left, right), _ = kernel.loop.head
        assert isinstance(left, Access) and isinstance(right, Access)
        roles = [(COLUMN, ROW, right, left), (ROW, COLUMN, left, right)]
        self.wide, self.tall, self.vectors, self.numbers = min(roles, key=lambda x: self._cost(*x))

    def _cost(self, wide: int, tall: int, vectors: Access, _: Access) -> float:
        if self.sizes[wide] > 1 and vectors.strides[wide] != 4:
            return math.inf
        stores = self.sizes[wide] * 4 if self.out.strides[wide] > 4 else 0
        return self.sizes[tall] * (-(-self.sizes[wide] // self.lanes) * self.sizes[TERM] + stores)

    def write(self) -> None:
        kernel = self.kernel
        width = self.lanes * kernel.registers.number // 8
        count, rest = divmod(self.sizes[self.wide], width)
        self.panel = None
        if self._evicts_itself(width):
            self.panel = kernel.emit(f"alloca i8, i64 {4 * width * self.sizes[TERM]}, align 64")

        def matrix(at: Block, _: list[Vector]) -> None:
            kernel.steps(at, self.wide, count, width, lambda at, _: self._strip(at, width))
            if rest:
                self._strip(kernel.shifted(at, self.wide, count * width), rest)

        kernel.each(kernel.origin, [BATCH], matrix)

    def _evicts_itself(self, width: int) -> bool:
        """Whether a strip of the factor falls into too few sets of the cache to stay there."""
        stride, terms = self.vectors.strides[TERM], self.sizes[TERM]
        if stride % LINE or stride <= 4 * width or 4 * width * terms > LARGEST_PANEL:
            return False
        reached = SETS // math.gcd(stride // LINE, SETS)
        return self.sizes[self.tall] >= 2 * TALLEST_PATCH and terms > reached * WAYS

    def _strip(self, at: Block, width: int) -> None:
        """``width`` columns of the result, in patches of nearly equal heights."""
        kernel, vectors = self.kernel, self.vectors
        widths = [min(self.lanes, width - first) for first in range(0, width, self.lanes)]
        if self.panel is not None:
            vectors = Access(-1, 0, (0, 0, 0, 4 * width), torch.float32)
            at = Block(at.pointers | {vectors: self.panel})

            def pack(at: Block, _: list[Vector]) -> None:
                row = kernel.read(self.vectors, at.along(self.wide, width), torch.float32)
                kernel.store(at.pointers[vectors], range(0, 4 * width, 4), row)

            kernel.each(at, [TERM], pack)
        rows = self.sizes[self.tall]
        patches = -(-rows // min(TALLEST_PATCH, kernel.registers.number * 3 // 4 // len(widths)))
        short, taller = divmod(rows, patches)
        for first, count, height in ((0, taller, short + 1), (taller, patches - taller, short)):

            def patch(at: Block, _: list[Vector], height: int = height) -> None:
                self._patch(at, height, widths, vectors)

            top = kernel.shifted(at, self.tall, first * (short + 1))
            kernel.steps(top, self.tall, count, height, patch)

    def _patch(self, at: Block, height: int, widths: Sequence[int], vectors: Access) -> None:
        kernel, terms, numbers = self.kernel, self.sizes[TERM], self.numbers
        rows = [
            kernel.shifted(at, self.tall, i).along(self.wide, sum(widths)) for i in range(height)
        ]
        places = [range(i * self.lanes, i * self.lanes + n) for i, n in enumerate(widths)]
        starts = [kernel.read(self.start, row, torch.float32) for row in rows]
        unrolled = next(n for n in (4, 3, 2, 1) if terms % n == 0)

        def add_terms(at: Block, sums: list[Vector]) -> list[Vector]:
            for k in range(unrolled):
                first = k * vectors.strides[TERM]
                loaded = [
                    kernel.load(at.pointers[vectors], [first + 4 * j for j in place], torch.float32)
                    for place in places
                ]
                for i in range(height):
                    offset = k * numbers.strides[TERM] + i * numbers.strides[self.tall]
                    number = kernel.load(at.pointers[numbers], [offset] * widths[0], torch.float32)
                    for j, vector in enumerate(loaded, i * len(widths)):
                        sums[j] = number.shuffled(range(vector.lanes)).fma(vector, sums[j])
            return sums

        factors = Block({x: at.pointers[x] for x in (vectors, numbers)})
        sums = [start.shuffled(place) for start in starts for place in places]
        sums = kernel.steps(factors, TERM, terms // unrolled, unrolled, add_terms, sums)
        for i, row in enumerate(rows):
            kernel.assign(row, joined(sums[i * len(widths) : (i + 1) * len(widths)]))


def _dot_products(kernel: Kernel) -> None:
    """For so few columns that they would leave a vector nearly empty: its lanes are terms."""
    _, _, (start, left, right), dtype = kernel.loop.head
    (_, rows, columns, terms), lanes = kernel.sizes, kernel.registers.lanes

    def patch(at: Block, height: int) -> None:
        def add_terms(at: Block, sums: list[Vector]) -> list[Vector]:
            at = at.along(TERM, lanes)
            xs = [kernel.read(left, kernel.shifted(at, ROW, i), dtype) for i in range(height)]
            both = kernel.read(
                right, Block(at.pointers).along(COLUMN, columns).along(TERM, lanes), dtype
            )
            ys = [both.shuffled(range(j, lanes * columns, columns)) for j in range(columns)]
            pairs = [(x, y) for x in xs for y in ys]
            return [x.fma(y, total) for (x, y), total in zip(pairs, sums, strict=True)]

        sums = [kernel.constant(0, dtype, lanes)] * (height * columns)
        totals = joined(kernel.steps(at, TERM, terms // lanes, lanes, add_terms, sums))
        while totals.lanes > len(sums):
            even, odd = (totals.shuffled(range(i, totals.lanes, 2)) for i in (0, 1))
            totals = even + odd
        block = at.along(COLUMN, columns).along(ROW, height)
        kernel.assign(block, totals + kernel.read(start, block, dtype))

    def matrix(at: Block, _: list[Vector]) -> None:
        height = 8 // columns
        count, rest = divmod(rows, height)
        kernel.steps(at, ROW, count, height, lambda at, _: patch(at, height))
        if rest:
            patch(kernel.shifted(at, ROW, count * height), rest)

    kernel.each(kernel.origin, [BATCH], matrix)


def product(kernel: Kernel) -> None:
    (_, _, columns, terms), left = kernel.sizes, kernel.loop.head.args[1]
    assert isinstance(left, Access)
    if columns <= 2 and left.strides[TERM] == 4 and terms % kernel.registers.lanes == 0:
        _dot_products(kernel)
    else:
        _Product(kernel).write()
