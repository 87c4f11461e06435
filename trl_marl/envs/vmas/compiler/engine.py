"""What the two compiled engines share: one checked kernel for each Python-side state."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from trl_marl.envs.vmas.compiler.explaining import explained
from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.parity import compare_step, crowd
from trl_marl.envs.vmas.compiler.program import Graph, Untraceable
from trl_marl.envs.vmas.compiler.substeps import rolled_substeps
from trl_marl.envs.vmas.compiler.tracer import Tracer
from trl_marl.envs.vmas.compiler.wiring import Wiring
from trl_marl.envs.vmas.constants import (
    MAX_VARIANTS,
    Conditions,
    Constants,
    Reading,
    Traces,
    standing_in,
)
from trl_marl.envs.vmas.engine import SurveyedEngine
from trl_marl.envs.vmas.simulator import Simulator, spare
from trl_marl.envs.vmas.standins import Standin
from trl_marl.envs.vmas.state import State, spell
from trl_marl.envs.vmas.survey import Slot, first_difference

logger = logging.getLogger(__name__)


@dataclass
class Variant:
    """A step's kernel and, once a restart has needed it, one that only observes."""

    kernel: Kernel
    wiring: Wiring
    observer: "Variant | Literal[False] | None" = None


class CompiledEngine(SurveyedEngine, ABC):
    """Runs a kernel whenever it has one for the simulator's present Python-side state.

    Numbers and references are baked into a trace, so each ``key`` has a kernel of its own. The
    very first step is VMAS's, since it makes tensors that the kernel needs.
    """

    traces_scenario = False

    def __init__(self, simulator: Simulator, constants: Constants, back_end: type[Kernel]) -> None:
        super().__init__(simulator, constants)
        self.stays_on_device = back_end.stays_on_device
        self._back_end = back_end
        self._variants = Traces(constants, self._build)
        self._pinned: Variant | None = None
        self._said: set[str] = set()

    @abstractmethod
    def key(self, simulator: Simulator) -> Hashable:
        """All that a trace would take for constant."""

    @abstractmethod
    def trace(self, reading: Reading, conditions: Conditions) -> tuple[Graph, Wiring]:
        """Trace the survey's simulator of two envs, which agrees with the reading."""

    @abstractmethod
    def prepare(self) -> Variant:
        """Build and check the first kernel, or raise ``Untraceable``."""

    def raise_faults(self) -> None:
        for variant in filter(None, [self._pinned, *self._variants]):
            variant.kernel.raise_faults()
            if variant.observer:
                variant.observer.kernel.raise_faults()

    def _count_choices(self) -> None:
        survey, small = self.survey, self.survey.small
        keys: set[Hashable] = set()
        repeats = 0
        while survey.reset_changes and repeats < 4 and len(keys) <= MAX_VARIANTS:
            small.reset()
            repeats += (key := self.key(small)) in keys
            keys.add(key)
        if len(keys) > MAX_VARIANTS:
            raise Untraceable(
                f"its resets leave over {MAX_VARIANTS} different states in Python "
                f"({spell(survey.reset_changes[0])})"
            )

    def _first_variant(self, reading: Reading) -> Variant:
        variant = self._variants.get(reading)
        # The scenario's code may depend on the number of envs, and torch.compile's does.
        if self.traces_scenario or self.stays_on_device:
            with explained(self.simulator):
                self._check(variant, spare(self.simulator.blueprint, self.simulator.num_envs), 1)
        return variant

    def _say(self, message: str) -> None:
        """Once for each env."""
        if message not in self._said:
            self._said.add(message)
            logger.warning("%s: %s", self.simulator.blueprint.file.name, message)

    def _build(self, reading: Reading, conditions: Conditions) -> Variant:
        with explained(self.simulator):
            self.constants.copy(reading, self.survey.small)
            variant = self._compiled(*self.trace(reading, conditions))
            self._check(variant, self.survey.large, 3)
        return variant

    def _compiled(self, graph: Graph, wiring: Wiring) -> Variant:
        simulator = self.simulator
        return Variant(
            self._back_end(graph, simulator.num_envs, simulator.blueprint.device), wiring
        )

    def _check(self, variant: Variant, simulator: Simulator, steps: int) -> None:
        survey = self.survey
        simulator.reset()
        survey.copy_python_side(survey.small, simulator)
        engine = type(self)(simulator, self.constants.fork(), self._back_end)
        engine._pinned, engine.takes_every_pair = variant, bool(variant.wiring.inexact)
        for step in range(steps):
            if step == 1:
                crowd(engine.release(), survey.generator)
            actions = simulator.random_actions(survey.generator)
            if culprit := compare_step(engine, actions, survey.generator).culprit:
                raise Untraceable(f"its kernel and VMAS disagree on {culprit}")

    def _make_symbolic(self, tracer: Tracer, slots: list[Slot], kept: bool) -> list[Tensor]:
        """Give each slot of the small simulator a symbolic tensor of its own."""
        tensors = [tracer.input(slot.require(self.survey.small), kept) for slot in slots]
        for slot, tensor in zip(slots, tensors, strict=True):
            slot.write(self.survey.small, tensor)
        return tensors

    @contextmanager
    def _tracing(self, tracer: Tracer, reading: Reading, conditions: Conditions) -> Iterator[None]:
        """Trace the small simulator, and refuse whatever it changes outside its slots."""
        survey, small = self.survey, self.survey.small
        before, generators = survey.python_side(small), small.stream.host_state()
        tracer.has_standins = bool(reading.parameters)
        with standing_in(small, reading, conditions) as tensors:
            for path, tensor in tensors.items():
                tracer.parameter(tensor, Standin.of(path, reading.values[path], conditions))
            with rolled_substeps(small.world, tracer), tracer.tracing(small.stream):
                yield
        if small.stream.host_state() != generators:
            raise Untraceable("it draws from Python's or NumPy's random generator")
        changed = first_difference(before, survey.python_side(small))
        for path, tensor in State(small).tensors.items():
            if path in survey.per_env or tensor is tensors.get(path):
                continue
            if tracer.cells.of_an_env(tensor):
                changed = spell(path)
            else:
                tracer.pin(tensor)
        if changed:
            raise Untraceable(f"a step changes {changed}, which is not a tensor with an env axis")
