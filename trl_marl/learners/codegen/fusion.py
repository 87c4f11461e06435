"""Join elementwise loops with each other, and with the product that they follow.

What one assignment writes and a later one reads then stays in registers.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from trl_marl.learners.codegen.loops import COLUMN, TERM, Loop, common_split, extent, same_or_apart

MOST_ASSIGNMENTS = 24
MOST_OPERANDS = 40  # as driver.ll has it
MOST_AFTER_A_PRODUCT = 4  # Their code is repeated for each register of the product's.
FEWEST_COLUMNS = 16  # Below that, a loop of their own fills its vectors better.


def fused(loops: Sequence[Loop]) -> list[Loop]:
    """Each loop joins the last one that shares its tensors, or else the next one."""
    loops = _sweep(loops, _chain)
    loops = _sweep(loops[::-1], lambda later, earlier: _chain(earlier, later))[::-1]
    loops = _sweep(loops, _chain)  # What did not fit either half may fit the whole.
    return _sweep(loops, _epilogue)  # Last, so that it takes a whole chain or leaves it.


def _sweep(loops: Sequence[Loop], join: Callable[[Loop, Loop], Loop | None]) -> list[Loop]:
    result: list[Loop] = []
    written: dict[int, int] = defaultdict(lambda: -1)  # the last position that did so
    touched: dict[int, int] = defaultdict(lambda: -1)
    for loop in loops:
        reads, writes = ([x.buffer for x in each] for each in (loop.reads, loop.writes))
        earliest = max([*map(touched.__getitem__, writes), *map(written.__getitem__, reads)])
        places = {earliest, *map(touched.__getitem__, reads)}
        for place in sorted(place for place in places if place >= max(earliest, 0)):
            if (both := join(result[place], loop)) is not None:
                result[place] = both
                break
        else:
            place = len(result)
            result.append(loop)
        for buffer in writes:
            written[buffer] = touched[buffer] = place
        for buffer in reads:
            touched[buffer] = max(touched[buffer], place)
    return result


def _saves_a_load(first: Loop, second: Loop) -> bool:
    """Not if they only write to one buffer, as the steps of a ``stack`` do. Numbers always do."""
    return not first.sizes or any(
        x.buffer == y.buffer
        and any(x.strides)
        and abs(x.offset - y.offset) < extent(x, first.sizes)
        for y in second.reads
        for x in (*first.reads, *first.writes)
    )


def _chain(first: Loop, second: Loop) -> Loop | None:
    if first.kind != "map" or second.kind != "map" or not _saves_a_load(first, second):
        return None
    if (sizes := common_split(first.sizes, second.sizes)) is None:
        return None
    return _joined(first.split(sizes), second.split(sizes), MOST_ASSIGNMENTS)


def _epilogue(first: Loop, second: Loop) -> Loop | None:
    if first.kind != "product" or second.kind != "map" or first.sizes[COLUMN] < FEWEST_COLUMNS:
        return None
    if first.head.out.buffer not in {x.buffer for x in second.reads}:
        return None
    result = first.sizes[:TERM]
    if common_split(result, second.sizes) != tuple(size for size in result if size > 1):
        return None
    return _joined(first, second.split((*result, 1)), 1 + MOST_AFTER_A_PRODUCT)


def _joined(first: Loop, second: Loop, most: int) -> Loop | None:
    both = Loop(first.sizes, first.body + second.body)
    if len(both.body) > most or len({*both.reads, *both.writes}) > MOST_OPERANDS:
        return None
    for writer, other in ((first, second), (second, first)):
        for a in writer.writes:
            for b in (*other.reads, *other.writes):
                if a.buffer == b.buffer and not same_or_apart(a, b, both.sizes):
                    return None
    return both
