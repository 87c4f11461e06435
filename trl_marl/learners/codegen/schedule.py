"""Reorder statements so that as many as possible run on a tile of rows while it is cached.

Each gets a turn. In even turns statements run whole, and in odd ones tile by tile. A statement
that needs all tiles of another, as a mean does, has a later turn than that.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from trl_marl.learners.capture.calls import Call
from trl_marl.learners.codegen.loops import Loop
from trl_marl.learners.codegen.lowering import Statement
from trl_marl.learners.codegen.rows import Cut, Links, choose_cuts

# As if buffers. Draws write the first, and so keep their order. Assertions write the second, and a
# change that lasts reads it, so that it does not overtake one that fails.
DRAWS, ASSERTIONS = -1, -2


class Wait(NamedTuple):
    statement: int
    buffer: int
    turns: int  # that must lie between the two


Waits = list[list[Wait]]


def schedule(
    statements: Sequence[Statement], temporaries: Collection[int]
) -> Iterator[Statement | list[Cut]]:
    """An order with the same result. A list is a *stretch*: loops that share their tiles."""
    for opaque, group in groupby(statements, _is_opaque):
        run = list(group)
        yield from run if opaque else _reordered(run, temporaries)


def _is_opaque(x: Statement) -> bool:
    """The Python of a custom operator may read any tensor, so nothing moves past it."""
    return isinstance(x, Call) and x.op.namespace != "aten"


def _dependencies(statements: Sequence[Statement], temporaries: Collection[int]) -> Links:
    writer: dict[int, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    waits_for = []
    for i, statement in enumerate(statements):
        read, written = ({x.buffer for x in each} for each in (statement.reads, statement.writes))
        if isinstance(statement, Call) and statement.has_effect:
            written.add(DRAWS if statement.draws else ASSERTIONS)
        if not all(x.buffer in temporaries for x in statement.writes):
            read.add(ASSERTIONS)
        waits = [(writer[buffer], buffer) for buffer in sorted(read | written) if buffer in writer]
        for buffer in sorted(written):
            waits += [(j, buffer) for j in readers.pop(buffer, ())]
            writer[buffer] = i
        for buffer in read - written:
            readers[buffer].append(i)
        waits_for.append(waits)
    return waits_for


def _neighbours(statements: Sequence[Statement], waits_for: Links) -> Links:
    """For each statement, those that it waits for, and the last reader of each thing it reads."""
    reader: dict[int, int] = {}
    neighbours = []
    for i, (statement, waits) in enumerate(zip(statements, waits_for, strict=True)):
        read = sorted({x.buffer for x in statement.reads})
        neighbours.append(waits + [(reader[buffer], buffer) for buffer in read if buffer in reader])
        reader.update(dict.fromkeys(read, i))
    return neighbours


def _reordered(
    statements: Sequence[Statement], temporaries: Collection[int]
) -> Iterator[Statement | list[Cut]]:
    waits_for = _dependencies(statements, temporaries)
    neighbours = _neighbours(statements, waits_for)
    cuts = choose_cuts(statements, neighbours)
    gaps = [
        [Wait(j, buffer, _gap(cuts[j], cut, buffer)) for j, buffer in waits]
        for cut, waits in zip(cuts, waits_for, strict=True)
    ]
    turns = _latest_turns(cuts, gaps)
    # What was not needed early is brought forward if nothing is the worse for it.
    used_up = _used_up(cuts, gaps, _brought_forward(cuts, gaps, turns, lambda *_: True))
    readers = defaultdict(list)
    for i, statement in enumerate(statements):
        for buffer in {x.buffer for x in statement.reads}:
            readers[buffer].append(i)

    def pays(i: int, cached: Collection[int], turns: Sequence[int], turn: int) -> bool:
        freed = [
            buffer
            for buffer in cached
            if all(turns[j] <= turn or j == i for j in reversed(readers[buffer]))
        ]
        return used_up[i] or _shrinks(statements[i], freed)

    turns = _brought_forward(cuts, gaps, turns, pays)
    for turn, members in groupby(
        sorted(range(len(cuts)), key=turns.__getitem__), turns.__getitem__
    ):
        if turn % 2 == 0:
            yield from (statements[i] for i in members)
        else:
            for stretch in _connected(list(members), cuts, neighbours):
                yield [cut for i in stretch if (cut := cuts[i])]


def _gap(before: Cut | None, after: Cut | None, buffer: int) -> int:
    if before is None or after is None:
        return int(before is not after)
    return 0 if before.lines_up_with(after, buffer) else 2


def _latest_turns(cuts: Sequence[Cut | None], gaps: Waits) -> list[int]:
    """Late, so that a forward pass waits for what its backward pass needs, and then joins it."""
    turns = [0 if cut is None else -1 for cut in cuts]
    for i in reversed(range(len(cuts))):
        for j, _, gap in gaps[i]:
            turns[j] = min(turns[j], turns[i] - gap)
    return turns


def _brought_forward(
    cuts: Sequence[Cut | None],
    gaps: Waits,
    turns: Sequence[int],
    pays: Callable[[int, set[int], list[int], int], bool],
) -> list[int]:
    """Whole statements run as early as they can. So do others if it ``pays`` for what is cached."""
    turns, first = list(turns), min(turns) // 2 * 2
    for i, cut in enumerate(cuts):
        earliest = max([first, *(turns[j] + gap for j, _, gap in gaps[i])])
        cached = {buffer for j, buffer, gap in gaps[i] if not gap and turns[j] == earliest}
        if cut is None or (cached and pays(i, cached, turns, earliest)):
            turns[i] = earliest
    return turns


def _used_up(cuts: Sequence[Cut | None], gaps: Waits, turns: Sequence[int]) -> list[bool]:
    """For each statement, whether all that follows from it in its turn ends in sums."""
    used_up = [True] * len(cuts)
    for i in reversed(range(len(cuts))):
        used_up[i] = (cut := cuts[i]) is not None and (used_up[i] or cut.sums_tiles)
        for j, buffer, _ in gaps[i]:
            if (source := cuts[j]) and source.loop.head.out.buffer == buffer:
                used_up[j] &= used_up[i] and turns[j] == turns[i]
    return used_up


def _shrinks(loop: Statement, freed: Collection[int]) -> bool:
    """Whether its result is no larger than the buffers that it is the last to need."""
    assert isinstance(loop, Loop)
    read = sum(loop.bytes_of(x) for x in set(loop.reads) if x.buffer in freed)
    return loop.bytes_of(loop.head.out) <= read


def _connected(
    members: Sequence[int], cuts: Sequence[Cut | None], neighbours: Links
) -> list[list[int]]:
    leaders = {i: i for i in members}

    def leader(i: int) -> int:
        while leaders[i] != i:
            leaders[i] = leaders[leaders[i]]
            i = leaders[i]
        return i

    for i in members:
        for j, buffer in neighbours[i]:
            if j in leaders and not _gap(cuts[j], cuts[i], buffer):
                leaders[leader(i)] = leader(j)
    groups = defaultdict(list)
    for i in members:
        groups[leader(i)].append(i)
    return list(groups.values())
