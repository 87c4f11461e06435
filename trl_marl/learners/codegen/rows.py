"""Find each loop's axis of rows: the one along which it can be cut into independent tiles.

A matrix product shows its rows by how its factors lie in memory. From there the choice spreads
to the loops that share its tensors, the largest tensors first.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from trl_marl.learners.codegen.loops import (
    BATCH,
    COLUMN,
    PICKED,
    RIGID,
    ROW,
    TERM,
    Access,
    Loop,
    extent,
)
from trl_marl.learners.codegen.lowering import Statement

FEWEST_ROWS = 8
FEWEST_ENTRIES = 16_384  # of a loop that is cut although no product is near it
ENTRIES_IN_A_ROW = 64  # as which such a loop is counted
MOST_UNLIKE = 8  # the ratio of rows beyond which two loops want tiles of different sizes

# For each statement, earlier ones and the buffer that it shares with each.
Links = list[list[tuple[int, int]]]


@dataclass
class Cut:
    """How a loop can be cut along ``axis``.

    ``periods`` has the bytes that the whole axis spans in each buffer. Loops that agree on a
    buffer's period give each of its entries to the same tile. None means that tiles share entries.
    """

    loop: Loop
    axis: int
    rows: int  # of the product from which the choice has spread
    periods: dict[int, int | None]

    @property
    def size(self) -> int:
        return self.loop.sizes[self.axis]

    @property
    def sums_tiles(self) -> bool:
        return not self.loop.head.out.strides[self.axis]

    @property
    def total(self) -> tuple[Access, tuple[int, ...]]:
        """Its result, and that's size along each axis."""
        out = self.loop.head.out
        return out, tuple(n if s else 1 for n, s in zip(self.loop.sizes, out.strides, strict=True))

    def lines_up_with(self, other: "Cut", buffer: int) -> bool:
        """Whether ``other`` can run on a tile once this loop has, as far as ``buffer`` goes."""
        period, out = self.periods[buffer], other.loop.head.out
        if period is None:
            adds_on = buffer == out.buffer and other.loop.head.args[0] == out
            agree = adds_on and self.sums_tiles and other.sums_tiles and self.total == other.total
        else:
            agree = period == other.periods[buffer]
        return (
            agree
            and math.gcd(self.size, other.size) >= FEWEST_ROWS
            and max(self.rows, other.rows) <= MOST_UNLIKE * min(self.rows, other.rows)
        )


def _period(x: Access, sizes: Sequence[int], axis: int) -> int | None:
    if not (stride := x.strides[axis]):
        return None
    period = sizes[axis] * stride
    if any(i != axis and other >= stride and other % period for i, other in enumerate(x.strides)):
        return None
    return period if x.offset % period + extent(x, sizes, stride) <= stride else None


def _cut(loop: Loop, axis: int, rows: int) -> Cut | None:
    if loop.kind == "add_at" or (loop.kind == "take" and axis != PICKED):
        return None
    if not loop.head.out.strides[axis] and loop.kind not in ("sum", "product"):
        return None
    periods: dict[int, int | None] = {}
    for x in (*loop.writes, *loop.reads):
        period = _period(x, loop.sizes, axis)
        periods[x.buffer] = period if periods.get(x.buffer, period) == period else None
    return Cut(loop, axis, rows, periods)


def _cut_of_product(loop: Loop) -> Cut | None:
    """Along the axis that comes first in memory, as the batch's does."""
    left, right = (x.strides for x in loop.reads[-2:])
    axis = ROW
    if left[TERM] > left[ROW] and loop.sizes[TERM] > 1:
        axis = TERM if right[TERM] > right[COLUMN] else COLUMN
    batch, rows = loop.sizes[BATCH], loop.sizes[axis]
    if batch > rows:
        return _cut(loop, BATCH, batch * rows) if batch >= FEWEST_ROWS else None
    return _cut(loop, axis, rows * min(batch, 2)) if rows >= FEWEST_ROWS else None


def _first_use(loop: Loop, buffer: int) -> Access:
    return next(x for x in (*loop.writes, *loop.reads) if x.buffer == buffer)


def _cut_beside(loop: Loop, neighbour: Cut, buffer: int) -> Cut | None:
    if (period := neighbour.periods[buffer]) is None:
        return None
    x = _first_use(loop, buffer)
    for axis, (size, stride) in enumerate(zip(loop.sizes, x.strides, strict=True)):
        if not stride or period % stride or size % (inner := period // stride) or inner == 1:
            continue
        if size == inner:
            cut = _cut(loop, axis, neighbour.rows)
        elif loop.kind in RIGID or (loop.kind == "argmax" and not loop.head.out.strides[axis]):
            continue
        else:
            sizes = (*loop.sizes[:axis], size // inner, inner, *loop.sizes[axis + 1 :])
            cut = _cut(loop.split(sizes), axis + 1, neighbour.rows)
        if cut is not None and cut.lines_up_with(neighbour, buffer):
            return cut
    return None


def _cut_alone(loop: Loop) -> Cut | None:
    entries = math.prod(loop.sizes)
    if entries < FEWEST_ENTRIES or loop.kind == "product":
        return None
    long_axes = (axis for axis, size in enumerate(loop.sizes) if size >= FEWEST_ROWS)
    cuts = (_cut(loop, axis, entries // ENTRIES_IN_A_ROW) for axis in long_axes)
    return next(filter(None, cuts), None)


def choose_cuts(statements: Sequence[Statement], links: Links) -> list[Cut | None]:
    """None for a statement that runs whole."""
    loops = {i: x for i, x in enumerate(statements) if isinstance(x, Loop)}
    neighbours = defaultdict(list)
    for i in loops:
        for j, buffer in links[i]:
            if j in loops:
                neighbours[i].append((j, buffer))
                neighbours[j].append((i, buffer))
    cuts: list[Cut | None] = [None] * len(statements)
    offers: list[tuple[float, int, int, int]] = []

    def choose(i: int, cut: Cut | None) -> None:
        cuts[i] = cut
        for j, buffer in neighbours[i] if cut else ():
            if cut and cuts[j] is None and cut.periods[buffer]:
                # One step of a loop over time belongs with its own kind, not with the sequence.
                less, more = sorted(x.bytes_of(_first_use(x, buffer)) for x in (loops[i], loops[j]))
                written = buffer in (loops[i].head.out.buffer, loops[j].head.out.buffer)
                heapq.heappush(offers, (-(1 + written) * less * less / more, i, j, buffer))

    def spread() -> None:
        while offers:
            _, i, j, buffer = heapq.heappop(offers)
            if cuts[j] is None and (neighbour := cuts[i]):
                choose(j, _cut_beside(loops[j], neighbour, buffer))

    for i, loop in loops.items():
        if loop.kind == "product":
            choose(i, _cut_of_product(loop))
    spread()
    for i in sorted(loops, key=lambda i: -loops[i].cycles):
        if cuts[i] is None:
            choose(i, _cut_alone(loops[i]))
            spread()
    return cuts
