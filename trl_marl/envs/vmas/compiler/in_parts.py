"""The engine for a step that cannot be compiled whole: kernels and VMAS's code take turns."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import Any

from torch import Tensor

from trl_marl import keys
from trl_marl.envs.vmas.compiler.engine import pays
from trl_marl.envs.vmas.compiler.explaining import explained
from trl_marl.envs.vmas.compiler.feeds import Parameters
from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.parity import require_parity
from trl_marl.envs.vmas.compiler.parts import Access, Part, Trace, trace_part
from trl_marl.envs.vmas.compiler.physics import PhysicsEngine
from trl_marl.envs.vmas.compiler.plan import Plan
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.compiler.recorder import Recorder, Setup
from trl_marl.envs.vmas.compiler.schedule import live_nodes
from trl_marl.envs.vmas.compiler.tracer import Tracer
from trl_marl.envs.vmas.constants import Conditions, Constants, Reading, Traces
from trl_marl.envs.vmas.engine import SurveyedEngine
from trl_marl.envs.vmas.scratch import attributes_around
from trl_marl.envs.vmas.simulator import MOVE, Leaves, Pieces, Simulator, Stage
from trl_marl.envs.vmas.state import State

_CALLS_TO_START, _CALLS_FOR_A_PORT = 120, 4  # of torch, that take as long as a kernel's overhead
_WORDS = {keys.REWARD: "rewards", keys.OBSERVATION: "observations", keys.INFO: "info"}


@dataclass
class Layout:
    """Runs of stages, each with its kernel if it has one; and kernels by agent and sensor."""

    runs: list[tuple[list[Stage], Part | None]] = field(default_factory=list)
    sensors: dict[tuple[int, int], Part] = field(default_factory=dict)


class PartsEngine(SurveyedEngine):
    """The state stays in the simulator.

    VMAS's code may change anything, so each kernel first looks whether the Python side is still the
    one that it was traced with. Whatever steps or resets are seen to change there is scratch, which
    no kernel may read.

    Args:
        physics: moves the world, if the stage that does so is not compiled.
        always: whether to compile even a part that is quicker in VMAS.
    """

    def __init__(
        self,
        simulator: Simulator,
        constants: Constants,
        back_end: type[Kernel],
        physics: PhysicsEngine | None,
        always: bool = False,
    ) -> None:
        super().__init__(simulator, constants)
        self._back_end, self._physics, self._always = back_end, physics, always
        self._layouts = Traces(constants, self._build)
        self._pinned: Layout | None = None
        self._present: tuple[Access, Layout | None] | None = None
        self.plan = Plan(repeats=False)  # A part must leave the same tensors shared as VMAS.

    def prepare(self) -> str | None:
        """Words for the parts that are compiled; None if that is no more than the physics."""
        survey, before = self.survey, self.survey.scratch
        changes = [*survey.step_changes, *survey.step_writes.rebuilt, *survey.counters]
        walk = State(survey.small)
        survey.scratch = attributes_around(walk, changes + survey.reset_changes)
        unwatched = survey.without_scratch(
            dict.fromkeys(survey.step_changes + survey.reset_changes)
        )
        layout = Layout()
        if not (survey.irregular or unwatched):
            with suppress(Untraceable), explained(self.simulator):
                layout = self._layouts.get(self.constants.expected(self.simulator))
                self._check(layout, survey.batch(self.simulator.num_envs), 1)
                if names := self._names(layout):
                    return names
        survey.scratch = before
        return None

    def _names(self, layout: Layout) -> str | None:
        compiled = [stage for stages, part in layout.runs if part for stage in stages]
        if not (compiled or layout.sensors):
            return None
        names = ["actions"] * (MOVE in compiled) + ["physics"] * bool(
            MOVE in compiled or self._physics
        )
        for kind, word in (_WORDS | {keys.DONE: "done"}).items():
            stages = [stage in compiled for stage in self.simulator.stages() if stage[0] == kind]
            names += [word if all(stages) else f"some {word}"] * any(stages)
        *others, last = names + ["sensors"] * bool(layout.sensors)
        return f"{', '.join(others)} and {last}" if others else last

    def step(self, actions: Mapping[str, Tensor]) -> Leaves:
        simulator, pieces = self.simulator, Pieces()
        present = self._look() if self.has_stepped() else None
        layout = present and present[1]
        for stages, part in layout.runs if layout else [(simulator.stages(), None)]:
            given = list(actions.values()) if MOVE in stages else []
            found = self._run(part, layout, given) if part and layout else None
            pieces |= self._in_vmas(stages, actions, layout) if found is None else found
        return simulator.assemble(pieces)

    def _run(self, part: Part, layout: Layout, given: list[Tensor]) -> Any:
        """None if VMAS must run the part."""
        access, now = self._look(builds=False)
        return part.run(access, given) if now is layout else None

    def _in_vmas(
        self, stages: list[Stage], actions: Mapping[str, Tensor], layout: Layout | None
    ) -> Pieces:
        pieces: Pieces = {}
        if stages[0] == MOVE:
            with self._physics.moving() if self._physics else nullcontext():
                pieces, stages = self.simulator.run(stages[:1], actions), stages[1:]
        with self._sensing(layout) if layout and layout.sensors else nullcontext():
            return pieces | self.simulator.run(stages, actions) if stages else pieces

    @contextmanager
    def _sensing(self, layout: Layout) -> Iterator[None]:
        """Have ``measure`` run a sensor's kernel."""
        agents = self.simulator.world.agents
        sensors = [(agents[a].sensors[i], part) for (a, i), part in layout.sensors.items()]

        def measure(sensor: Any, part: Part, *args: Any, **kwargs: Any) -> Any:
            switch(on=False)  # These are no part of the Python side.
            try:
                found = None if args or kwargs else self._run(part, layout, [])
                return sensor.measure(*args, **kwargs) if found is None else found[()]
            finally:
                switch(on=True)

        def switch(on: bool) -> None:
            for sensor, part in sensors:
                if on:
                    sensor.measure = partial(measure, sensor, part)
                else:
                    del sensor.measure

        switch(on=True)
        try:
            yield
        finally:
            switch(on=False)

    def _look(self, builds: bool = True) -> tuple[Access, Layout | None]:
        """The layout for the Python side as it is now. In the midst of a step, none is built."""
        if self._present and self._present[0].holds():
            return self._present
        if not builds and self._present:
            return self._present[0], None
        walk = State(self.simulator)
        reading, layout = self.constants.read(walk), self._pinned
        with suppress(Untraceable):
            self.constants.require_rest()
            layout = layout or self._layouts.get(reading)
        self._present = Access(walk, reading, self.survey), layout
        return self._present

    def _build(self, reading: Reading, conditions: Conditions) -> Layout:
        survey, small = self.survey, self.survey.small
        self.constants.copy(reading, small)
        recorder = Recorder(
            self.constants, reading, conditions, self.plan, survey.slots, kept=False
        )
        cost = _CALLS_TO_START + Access(State(small), reading, survey).cost

        failures: list[str] = []

        def traced(setup: Setup) -> Trace | None:
            own_draws = self.plan.own_draws
            try:
                with explained(small):
                    return trace_part(recorder, survey, setup)
            except Untraceable as reason:
                self.plan.own_draws = own_draws
                failures.append(str(reason))
                return None

        def compiled(trace: Trace | None) -> Part | None:
            """Only if that is quicker than VMAS's code, by a count of its work."""
            if trace is None:
                return None
            count, device = self.simulator.num_envs, small.blueprint.device
            size = len(live_nodes(trace.graph.program, trace.graph.roots))
            overhead = cost + _CALLS_FOR_A_PORT * trace.ports
            if not (self._always or pays(trace.calls, size * count, overhead)):
                return None
            return Part(trace, lambda graph: self._back_end(graph, count, device))

        def playing(stages: list[Stage], tracer: Tracer) -> Any:
            examples = small.random_actions(survey.generator) if MOVE in stages else {}
            return partial(small.run, stages, {k: tracer.input(x) for k, x in examples.items()})

        layout, works = Layout(), dict[Stage, bool]()
        for _, stages_of_a_kind in groupby(small.stages(), itemgetter(0)):
            failures.clear()
            for stage in stages_of_a_kind:  # If three agents in turn fail alike, so will the rest.
                is_hopeless = len(failures) > 2 and len(set(failures[-3:])) == 1
                works[stage] = not is_hopeless and bool(traced(partial(playing, [stage])))
                failures[:] = [] if works[stage] else failures
        for can, group in groupby(works, works.get):
            stages = list(group)
            layout.runs.append(
                (stages, compiled(traced(partial(playing, stages))) if can else None)
            )
        if any(
            part is None and stage[0] == keys.OBSERVATION for x, part in layout.runs for stage in x
        ):
            for a, agent in enumerate(small.world.agents):
                for i, sensor in enumerate(agent.sensors):
                    trace = traced(lambda _, sensor=sensor: lambda: {(): sensor.measure()})  # type: ignore[misc]
                    # VMAS's code holds the random stream meanwhile.
                    is_fixed = trace and all(isinstance(x, Parameters) for x in trace.wiring.feeds)
                    if "measure" not in vars(sensor) and is_fixed and (part := compiled(trace)):
                        layout.sensors[a, i] = part
        if self._names(layout):
            self._check(layout, survey.large, 3)
        return layout

    def _check(self, layout: Layout, simulator: Simulator, steps: int) -> None:
        engine = PartsEngine(simulator, self.constants.fork(), self._back_end, None)
        engine._pinned, engine.plan = layout, self.plan
        require_parity(engine, steps)
