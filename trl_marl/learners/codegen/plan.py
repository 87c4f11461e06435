"""From statements to passes that are ready to run, with a place for every temporary."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from trl_marl.learners.capture.calls import Call
from trl_marl.learners.capture.planning import lay_out
from trl_marl.learners.codegen.driver import SHARD, THREAD, Entry, Place, Work
from trl_marl.learners.codegen.fusion import fused
from trl_marl.learners.codegen.kernels import operands_of
from trl_marl.learners.codegen.loops import Loop
from trl_marl.learners.codegen.lowering import Statement
from trl_marl.learners.codegen.running_sums import with_running_sums
from trl_marl.learners.codegen.schedule import schedule
from trl_marl.learners.codegen.tiles import Pass, tiled


@dataclass
class Plan:
    """The temporaries take ``shared`` bytes from their base on, and then ``private`` a thread."""

    stages: list[Work | Call]
    places: dict[int, Place]
    shared: int
    private: int

    def entries(self) -> Iterator[Entry]:
        for stage in self.stages:
            for entries in stage.lists if isinstance(stage, Work) else ():
                yield from entries


def _buffers(statement: Statement) -> set[int]:
    return {x.buffer for x in (*statement.reads, *statement.writes)}


def _users(statements: Iterable[Statement]) -> Counter[int]:
    return Counter(buffer for statement in statements for buffer in _buffers(statement))


def make_plan(
    statements: Sequence[Statement],
    sizes: dict[int, int],
    new_buffer: Callable[[int], int],
    base: int,
) -> Plan:
    """``sizes`` has the bytes of each temporary; ``new_buffer`` adds one to it."""
    passes = list(_passes(with_running_sums(statements, sizes), sizes, new_buffer))
    users = Counter(
        buffer
        for each in passes
        for buffer in (_users(each.body) if isinstance(each, Pass) else _buffers(each))
    )
    stages: list[Work | Call] = []
    uses: list[Iterable[int]] = []  # of shared memory, step by step
    places, private, sums = dict[int, Place](), 0, []
    for each in passes:
        if isinstance(each, Call):
            stages.append(each)
            uses.append(_buffers(each))
            continue
        own = {buffer for buffer in _users(each.body) if users[buffer] == 1 and buffer in sizes}
        opening = [Entry(loop, loop.writes) for loop in each.opening]
        body, last = _entries(each.body, own), _entries(each.last, own)
        stages.append(Work(each.tiles, each.shards, (opening, body, last)))
        steps = [[x.buffer for x in entry.operands] for entry in body + last]
        if each.tiles == 1:
            uses += steps
            continue
        uses.append({buffer for step in steps for buffer in step} - each.private.keys())
        offsets, size = lay_out(steps, each.private)
        places |= {buffer: Place(base, offset, THREAD) for buffer, offset in offsets.items()}
        private = max(private, size)
        sums.append(each.sums)
    offsets, shared = lay_out(uses, sizes)
    places = {k: x._replace(offset=shared + x.offset, step=private) for k, x in places.items()}
    places |= {buffer: Place(base, offset) for buffer, offset in offsets.items()}
    places |= {buffer: places[buffer]._replace(counter=SHARD) for buffer in sums if buffer}
    return Plan([x for x in stages if isinstance(x, Call) or x.lists[1]], places, shared, private)


def _passes(
    statements: Sequence[Statement], sizes: dict[int, int], new_buffer: Callable[[int], int]
) -> Iterator[Pass | Call]:
    users = _users(statements)
    ordered: list[Statement | Pass] = []
    for each in schedule(statements, sizes):
        if not isinstance(each, list):
            ordered.append(each)
            continue
        here = _users(cut.loop for cut in each)
        own = {buffer for buffer in here if here[buffer] == users[buffer] and buffer in sizes}
        if result := tiled(each, own, sizes, new_buffer):
            ordered += [result[0], *result[1]]
        else:
            ordered += [cut.loop.simplified() for cut in each]
    for kind, group in groupby(ordered, type):
        run: list[Any] = list(group)
        yield from [Pass(run)] if kind is Loop else run


def _entries(loops: Sequence[Loop], own: set[int]) -> list[Entry]:
    loops = fused(loops)
    users = _users(loops)
    unseen = {buffer for buffer in own if users[buffer] == 1}
    entries = [Entry(loop, operands_of(loop, unseen)) for loop in loops]
    return [entry for entry in entries if entry.operands]
