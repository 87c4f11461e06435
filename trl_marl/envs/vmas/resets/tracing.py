"""Trace ``reset_world_at`` into a graph on a step's rows.

VMAS resets the whole batch in one call, and anything less env by env. Those are two graphs. The
second has two inputs: each env's turn (0 if it is not done, 2 if it is the last that is, else 1),
and its index.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trl_marl.envs.vmas.compiler.assuming import Substitution
from trl_marl.envs.vmas.compiler.cells import ENVS, MIXES_ENVS, UNLIKE
from trl_marl.envs.vmas.compiler.feeds import Parameters
from trl_marl.envs.vmas.compiler.program import Graph, Program, Untraceable
from trl_marl.envs.vmas.compiler.recorder import Recorder, Recording
from trl_marl.envs.vmas.compiler.schedule import live_nodes
from trl_marl.envs.vmas.compiler.wiring import Wiring
from trl_marl.envs.vmas.constants import Conditions
from trl_marl.envs.vmas.resets.one_env import OneEnvTracer
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.envs.vmas.state import Path, spell
from trl_marl.envs.vmas.survey import SMALL, Slot

_MOST_PATHS = 16


def trace_together(recorder: Recorder, small: Simulator) -> tuple[Graph, Wiring]:
    recording = recorder.record(lambda tracer: small.reset)
    after = [node for nodes in recording.for_each_env().values() for node in nodes]
    return _finished(recorder, recording, after, None)


@dataclass
class _Outcome:
    """Of the reset of one env, over all its paths: each row in that env, and in the others."""

    first: Recording
    own: list[int]
    others: list[int]


def trace_alone(
    recorder: Recorder, small: Simulator, conditions: Conditions
) -> tuple[Graph, Wiring]:
    outcome = _outcome(recorder, small, 0, None)
    recording, program = outcome.first, outcome.first.tracer.program
    again = _outcome(recorder, small, 1, recording)
    if (outcome.own, outcome.others) != (again.own, again.others):
        raise Untraceable(UNLIKE)
    _require_same_each_time(program, recording, outcome)
    _require_unseen_updates(recording, conditions)
    flag = program.node("input", (0, 0))
    is_last, rows = program("eq", flag, program.constant(2)), _rows(recording)
    later = Substitution(program, dict(zip(rows, outcome.own, strict=True)))
    after = [
        program.select(
            flag, program.select(is_last, own, own if other == row else later(other)), other
        )
        for row, own, other in zip(rows, outcome.own, outcome.others, strict=True)
    ]
    return _finished(recorder, recording, after, flag if outcome.others == rows else None)


def _outcome(recorder: Recorder, small: Simulator, index: int, like: Recording | None) -> _Outcome:
    def setup(tracer: OneEnvTracer) -> Callable[[], None]:
        turns = tracer.input(torch.ones(SMALL))
        tracer.take_indices(tracer.input(torch.arange(SMALL)))
        tracer.cells.given = [tracer.program.truth(*tracer.nodes(turns))]
        return functools.partial(small.reset, [tracer.env_index])  # type: ignore[list-item]

    outcome: _Outcome | None = None
    waiting: list[tuple[bool, ...]] = [()]
    for choices in waiting:
        if len(waiting) > _MOST_PATHS:
            raise Untraceable(f"it takes over {_MOST_PATHS} paths through its tests of one env")
        beside = like.tracer if like else None
        path = recorder.record(setup, OneEnvTracer, index=index, beside=beside, choices=choices)
        like, tracer = like or path, path.tracer
        answers = tuple(answer for answer, _ in tracer.control.path)
        waiting += [(*answers[:i], True) for i in range(len(choices), len(answers))]
        cells = np.concatenate(list(path.after.values()), 1)
        if (cells & 3 & ~ENVS[:, None]).any():
            raise Untraceable(MIXES_ENVS)
        own, others = (cells[[index, 1 - index]] >> 2).tolist()
        if tracer.pair_tests or any(feed.questions(tracer.program) for feed in tracer.feeds):
            raise Untraceable("it calls torch.topk or world.collides")
        if outcome is None:
            outcome = _Outcome(path, own, others)
            continue
        if others != outcome.others or _texts(path.updates) != _texts(like.updates):
            raise Untraceable("it lets one env decide what changes outside that env")
        program = tracer.program
        holds = functools.reduce(
            functools.partial(program, "and"), [x for _, x in tracer.control.path]
        )
        outcome.own = [program.select(holds, *pair) for pair in zip(own, outcome.own, strict=True)]
        outcome.first.tracer.cells.faults |= tracer.cells.faults
        outcome.first.edited |= path.edited
    assert outcome
    return outcome


def _require_same_each_time(program: Program, recording: Recording, outcome: _Outcome) -> None:
    """VMAS resets envs in turn, so what a reset does to the others happens to each many times."""
    rows = _rows(recording)
    if not (changed := {a: b for a, b in zip(rows, outcome.others, strict=True) if a != b}):
        return
    used = live_nodes(program, changed.values())
    varies = any(program.ops[node] in ("random", "carry") for node in used)
    pairs = zip(rows, outcome.own, strict=True)
    used |= live_nodes(program, [own for row, own in pairs if row != own or row in changed])
    owners = [slot for slot in recording.before for _ in range(slot.size)]
    for slot, row in zip(owners, rows, strict=True):
        if row in changed and (varies or row in used):
            raise Untraceable(f"it changes {spell(slot.path)} in the other envs too")


def _require_unseen_updates(recording: Recording, conditions: Conditions) -> None:
    """The second env of a batch would see a counter as the first has left it."""
    feeds = [feed for feed in recording.tracer.feeds if isinstance(feed, Parameters)]
    read = conditions.reads.union(*(x.sources for feed in feeds for x in feed.standins))
    if seen := read & recording.updates.keys():
        raise Untraceable(
            f"it reads and changes {spell(min(seen, key=spell))}, which all envs share"
        )


def _finished(
    recorder: Recorder, recording: Recording, after: list[int], needed: int | None
) -> tuple[Graph, Wiring]:
    tracer, rows = recording.tracer, _rows(recording)
    number = tracer.program.number
    updates = {row: new for row, new in enumerate(after) if number(new) != number(rows[row])}
    graph = tracer.graph([], updates, needed)
    if tracer.pair_tests:
        raise Untraceable("it calls world.collides")
    recorder.require_exact(recording, graph, after)
    slots: list[Slot] = list(recording.before)
    owners = [slot for slot in slots for _ in range(slot.size)]
    writes = list(dict.fromkeys(owners[row] for row in updates))
    return graph, Wiring(slots, writes, tracer.feeds, [], recording.updates, tracer.plan)


def _rows(recording: Recording) -> list[int]:
    return [node for nodes in recording.before.values() for node in nodes]


def _texts(updates: dict[Path, Any]) -> dict[Path, str]:
    return {path: x.text if hasattr(x, "formula") else repr(x) for path, x in updates.items()}
