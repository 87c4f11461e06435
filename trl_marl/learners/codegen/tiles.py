"""Cut a stretch of loops into tiles, and the tiles into shards, which threads share out.

A temporary that only this stretch uses shrinks to one tile. A sum over the rows is taken for each
shard, and the shards are added in order. None of this depends on the threads or the processor.
"""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from trl_marl.learners.codegen.loops import Access, Assignment, Loop
from trl_marl.learners.codegen.rows import Cut

ROWS_IN_A_TILE = 96  # At 64 floats a row, a layer's output then fits in the first cache.
MOST_SHARDS = 64  # as driver.ll has it
CYCLES_FOR_A_SHARD = 30_000  # the least work that repays handing it to another thread
CYCLES_FOR_A_SUMMED_BYTE = 15  # and so much more, so that adding the shards costs little


@dataclass
class Pass:
    """``body`` on each tile, but ``last`` on the last one if that is shorter.

    Each shard begins with ``opening``, and has its own part of the buffer ``sums``. Each thread
    has its own ``private`` buffers, which are given with their bytes.
    """

    body: list[Loop]
    last: list[Loop] = field(default_factory=list)
    opening: list[Loop] = field(default_factory=list)
    tiles: int = 1
    shards: int = 1
    sums: int | None = None
    private: dict[int, int] = field(default_factory=dict)


def _units_in_a_tile(units: int, rows: int, cycles: float) -> int:
    """If it can be, a divisor that gives a number of tiles which threads can share evenly."""
    tiles = rows / ROWS_IN_A_TILE
    if cycles >= 2 * CYCLES_FOR_A_SHARD and rows >= ROWS_IN_A_TILE // 4:
        tiles = max(tiles, 2)
    if tiles < 16:
        tiles = 2 ** math.ceil(math.log2(max(tiles, 1)))
    ideal = -(-units // math.ceil(tiles))
    near = [n for n in range(-(-ideal * 2 // 3), ideal * 4 // 3 + 1) if units % n == 0]
    return min(near, key=lambda n: (units // n % 2, abs(n - ideal)), default=ideal)


def tiled(
    cuts: Sequence[Cut],
    own: Collection[int],
    sizes: dict[int, int],
    new_buffer: Callable[[int], int],
) -> tuple[Pass, list[Loop]] | None:
    """The pass, and the loops that add its shards; None if one tile holds it all.

    Args:
        own: the temporaries that nothing outside this stretch uses.
        sizes: the bytes of each temporary.
        new_buffer: gives the number of a new temporary of so many bytes.
    """
    units = math.gcd(*(cut.size for cut in cuts))
    cycles = sum(cut.loop.cycles for cut in cuts)
    each = _units_in_a_tile(units, max(cut.rows for cut in cuts), cycles)
    if (tiles := -(-units // each)) == 1:
        return None
    starts, summed = {}, 0
    for cut in cuts:
        if cut.sums_tiles and cut.total not in starts:
            starts[cut.total] = cut, summed
            summed += -(-_dense(cut)[1] // 64) * 64
    affordable = cycles / (CYCLES_FOR_A_SHARD + CYCLES_FOR_A_SUMMED_BYTE * summed)
    fewest = 2 if cycles >= 2 * CYCLES_FOR_A_SHARD + summed else 1
    shards = min(tiles, MOST_SHARDS, max(fewest, 2 ** int(math.log2(max(affordable, 1)))))
    result = Pass([], tiles=tiles, shards=shards)
    periods = _private_periods(cuts, own)
    for buffer, period in periods.items():
        result.private[buffer] = -(-sizes[buffer] // period) * (period // units * each)

    sums = {}
    if starts:
        result.sums = new_buffer(shards * summed)
        for total, (cut, start) in starts.items():
            sums[total] = Access(result.sums, start, _dense(cut)[0], total[0].dtype, summed)
        everything = next(iter(sums.values()))
        size, dtype = everything.dtype.itemsize, everything.dtype
        zeros = Assignment(everything.with_strides([size]), "copy", ("0",), dtype)
        result.opening = [Loop((summed // size,), (zeros,))]
    for body, taken in ((result.body, each), (result.last, units % each)):
        for cut in cuts if taken else ():
            part = sums[cut.total] if cut.sums_tiles else None
            body.append(_one_tile(cut, units, each, taken, periods, part))
    return result, [_total(starts[total][0], part, shards) for total, part in sums.items()]


def _private_periods(cuts: Sequence[Cut], own: Collection[int]) -> dict[int, int]:
    periods: dict[int, int | None] = {}
    for cut in cuts:
        for buffer, period in cut.periods.items():
            periods[buffer] = period if periods.get(buffer, period) == period else None
    return {buffer: period for buffer, period in periods.items() if period and buffer in own}


def _dense(cut: Cut) -> tuple[tuple[int, ...], int]:
    """Strides for its result without gaps, and its bytes."""
    out, sizes = cut.loop.head.out, cut.loop.sizes
    strides, size = [0] * len(sizes), out.dtype.itemsize
    for axis in sorted(range(len(sizes)), key=out.strides.__getitem__):
        if out.strides[axis]:
            strides[axis], size = size, size * sizes[axis]
    return tuple(strides), size


def _one_tile(
    cut: Cut, units: int, each: int, taken: int, periods: dict[int, int], part: Access | None
) -> Loop:
    """``taken`` of the ``units``, where a whole tile has ``each``. A sum is added to ``part``."""
    rows = cut.size // units

    def moved(x: Access) -> Access:
        if (period := periods.get(x.buffer)) is None:
            return x._replace(step=x.strides[cut.axis] * rows * each)
        short = period // units * each
        strides = [s if s % period else s // period * short for s in x.strides]
        return Access(
            x.buffer, x.offset // period * short + x.offset % period, (*strides,), x.dtype
        )

    sizes = list(cut.loop.sizes)
    sizes[cut.axis] = rows * taken
    loop = cut.loop.changed(sizes, moved)
    if part is not None:
        head = loop.head._replace(out=part, args=(part, *loop.head.args[1:]))
        loop = Loop(loop.sizes, (head,))
    return loop.simplified()


def _total(cut: Cut, part: Access, shards: int) -> Loop:
    (out, sizes), head = cut.total, cut.loop.head
    total = Loop((), (Assignment(out, "sum", (head.args[0], part), head.dtype),))
    return total.changed(
        (shards, *sizes), lambda x: Access(x.buffer, x.offset, (x.step, *x.strides), x.dtype)
    ).simplified()
