"""An operation as a loop over an index space, in which each operand is an offset and strides."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, compress, pairwise
from operator import mul
from typing import NamedTuple

import torch

REDUCTIONS = ("sum", "amax", "amin", "argmax")
# The axes of these have fixed meanings, so they are never split or merged.
BATCH, ROW, COLUMN, TERM = range(4)  # of a product
OUTER, PICKED, INNER = range(3)  # of `take` and `add_at`
RIGID = ("product", "take", "add_at")


class Access(NamedTuple):
    """Where an operand lies in a buffer, in bytes. From tile to tile it moves on by ``step``."""

    buffer: int
    offset: int
    strides: tuple[int, ...]
    dtype: torch.dtype
    step: int = 0

    def with_strides(self, strides: Sequence[int]) -> "Access":
        return Access(self.buffer, self.offset, tuple(strides), self.dtype, self.step)


# A number is kept as its text, which tells 0.0 from -0.0 and is equal to itself if it is NaN.
Operand = Access | str


class Assignment(NamedTuple):
    """``out = formula(*args)``, computed in ``dtype``.

    A reduction's arguments are its start and its terms, and ``out`` has no stride along the axes
    that it reduces. A product's are its start and both factors. Those of ``take`` and ``add_at``
    are the source, the indices, and the number of rows that they index.
    """

    out: Access
    formula: str
    args: tuple[Operand, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Loop:
    """All of ``body`` but its first assignment is elementwise."""

    sizes: tuple[int, ...]
    body: tuple[Assignment, ...]

    @property
    def head(self) -> Assignment:
        return self.body[0]

    @cached_property
    def kind(self) -> str:
        formula = self.head.formula
        return formula if formula in RIGID or formula in REDUCTIONS else "map"

    @cached_property
    def reads(self) -> list[Access]:
        return [x for each in self.body for x in each.args if not isinstance(x, str)]

    @cached_property
    def writes(self) -> list[Access]:
        return [each.out for each in self.body]

    @property
    def cycles(self) -> float:
        """Roughly. The same on every machine, since it decides the order of sums."""
        entries = math.prod(self.sizes)
        return entries / 16 if self.kind == "product" else entries * len(self.body) / 2

    def bytes_of(self, x: Access) -> int:
        return math.prod(compress(self.sizes, x.strides)) * x.dtype.itemsize

    def changed(self, sizes: Sequence[int], change: Callable[[Access], Access]) -> "Loop":
        def changed(each: Assignment) -> Assignment:
            args = tuple([x if isinstance(x, str) else change(x) for x in each.args])
            return Assignment(change(each.out), each.formula, args, each.dtype)

        return Loop(tuple(sizes), tuple(map(changed, self.body)))

    def simplified(self) -> "Loop":
        """With the axes in the order of memory, and as few as every operand allows."""
        if self.kind in RIGID:
            return self
        leader = (self.writes[0] if self.kind == "map" else self.reads[-1]).strides
        order = [axis for axis, size in enumerate(self.sizes) if size > 1]
        order.sort(key=lambda axis: -leader[axis])
        patterns = {x.strides for x in (*self.reads, *self.writes)}
        sizes: list[int] = []
        axes: list[int] = []
        for axis in order:
            size = self.sizes[axis]
            if axes and all(each[axes[-1]] == size * each[axis] for each in patterns):
                size *= sizes.pop()
                axes.pop()
            sizes.append(size)
            axes.append(axis)
        if axes == list(range(len(self.sizes))):
            return self
        return self.changed(sizes, lambda x: x.with_strides([x.strides[axis] for axis in axes]))

    def split(self, sizes: Sequence[int]) -> "Loop":
        """The same loop with these sizes, which are its own, cut into factors and padded with 1."""
        if tuple(sizes) == self.sizes:
            return self
        parts = list(_parts(self.sizes, sizes))
        return self.changed(
            sizes, lambda x: x.with_strides([n and n * x.strides[axis] for axis, n in parts])
        )


def _parts(coarse: Sequence[int], fine: Sequence[int]) -> Iterator[tuple[int, int]]:
    """For each fine axis, its coarse one and how far one step goes along that."""
    axis, left = -1, 1
    for size in fine:
        if size > 1 and left == 1:
            axis += 1
            left = coarse[axis]
        left //= size
        yield axis, left if size > 1 else 0


def common_split(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    """The fewest axes into which both shapes can be split, if there are any."""
    if math.prod(first) != math.prod(second):
        return None
    marks = sorted({1, *accumulate(first, mul), *accumulate(second, mul)})
    if any(high % low for low, high in pairwise(marks)):
        return None
    return tuple(high // low for low, high in pairwise(marks))


def extent(x: Access, sizes: Sequence[int], below: float = math.inf) -> int:
    """The bytes from its first entry to the end of its last, along strides under ``below``."""
    steps = zip(sizes, x.strides, strict=True)
    return x.dtype.itemsize + sum([(n - 1) * stride for n, stride in steps if stride < below])


def same_or_apart(a: Access, b: Access, sizes: Sequence[int]) -> bool:
    """Whether no entry is touched at two different indices, one by each."""
    if a.buffer != b.buffer or a == b:
        return True
    if a.step != b.step:
        return False
    if a.offset + extent(a, sizes) <= b.offset or b.offset + extent(b, sizes) <= a.offset:
        return True
    # They may be different columns of the same rows.
    strides = {*a.strides, *b.strides} - {0}
    return any(
        extent(a, sizes, row) <= (b.offset - a.offset) % row <= row - extent(b, sizes, row)
        for row in strides
        if all(stride < row or stride % row == 0 for stride in strides)
    )
