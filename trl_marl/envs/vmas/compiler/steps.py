"""Trace a whole step, or what the envs show after a reset, into a graph on the state's rows."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from trl_marl import keys
from trl_marl.envs.vmas.compiler.feeds import NearPairs
from trl_marl.envs.vmas.compiler.near_pairs import agree_when_apart
from trl_marl.envs.vmas.compiler.program import Graph, Untraceable
from trl_marl.envs.vmas.compiler.recorder import Recorder, Recording, Setup
from trl_marl.envs.vmas.compiler.tracer import Tracer
from trl_marl.envs.vmas.compiler.wiring import Wiring
from trl_marl.envs.vmas.engine import merged
from trl_marl.envs.vmas.simulator import Leaves
from trl_marl.envs.vmas.survey import SMALL, Survey

Play = Callable[[], Leaves]


def stepping(survey: Survey, tracer: Tracer) -> Play:
    examples = survey.small.random_actions(survey.generator)
    return partial(survey.small.step, {name: tracer.input(x) for name, x in examples.items()})


def looking(survey: Survey, tracer: Tracer, shown: Leaves) -> Play:
    """Its inputs are the flags of the envs that restart, and what all showed before."""
    device = survey.small.blueprint.device
    done = tracer.input(torch.ones(SMALL, 1, dtype=torch.bool, device=device))
    seen = {key: tracer.input(x) for key, x in shown.items()}
    return lambda: merged(done, survey.small.observe(), seen)


def trace(
    recorder: Recorder, survey: Survey, what: Callable[[Survey, Tracer], Play], asks: bool
) -> tuple[Graph, Wiring]:
    setup = partial(what, survey)
    recording = recorder.planned(lambda: recorder.record(setup, asks=asks))
    tracer, before, after = recording.tracer, recording.before, recording.for_each_env()
    if what is stepping:
        for tensor in recording.tensors:
            tracer.cells.check_integers(tensor)
    for key, value in recording.leaves.items():
        try:
            tracer.nodes(value)
        except Untraceable as reason:
            raise Untraceable(
                f"{reason} in {key}" if key[1:2] == (keys.INFO,) else reason
            ) from None
    pairs = [pair for slot in before for pair in zip(before[slot], after[slot], strict=True)]
    updates = {row: new for row, (old, new) in enumerate(pairs) if old != new}
    graph = tracer.graph(list(recording.leaves.values()), updates)
    recorder.require_exact(recording, graph, [new for _, new in pairs])
    writes = [slot for slot in before if before[slot] != after[slot]]
    survey.steady = [slot for slot in survey.steady if slot not in writes]
    wiring = Wiring(
        list(before), writes, tracer.feeds, list(recording.leaves), recording.updates, tracer.plan
    )
    wiring.calls = tracer.calls
    wiring.inexact = inexact_pair_test(recorder, recording, setup)
    return graph, wiring


def inexact_pair_test(recorder: Recorder, recording: Recording, setup: Setup) -> str | None:
    """Where the scenario's ``world.collides`` must always get yes, unlike in VMAS; or None."""
    tracer = recording.tracer
    if not tracer.pair_tests:
        return None
    for port, feed in enumerate(tracer.feeds, len(tracer.inputs)):
        if isinstance(feed, NearPairs):
            with suppress(Untraceable, Exception):
                other = recorder.record(setup, all_apart=True, beside=tracer)
                if agree_when_apart(tracer.program, port, _results(recording), _results(other)):
                    return None
            recorder.rewind()
            feed.asked = None
    return tracer.pair_tests[0]


def _results(recording: Recording) -> list[int]:
    shown = map(recording.tracer.nodes, recording.leaves.values())
    return [node for nodes in (*recording.for_each_env().values(), *shown) for node in nodes]
