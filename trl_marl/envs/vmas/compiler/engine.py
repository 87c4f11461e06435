"""What the two compiled engines share: one checked kernel for each Python-side state."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from trl_marl.envs.vmas.compiler.explaining import explained
from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.parity import require_parity
from trl_marl.envs.vmas.compiler.plan import Plan
from trl_marl.envs.vmas.compiler.program import Graph, Untraceable
from trl_marl.envs.vmas.compiler.wiring import Wiring
from trl_marl.envs.vmas.constants import MAX_VARIANTS, Conditions, Constants, Reading, Traces
from trl_marl.envs.vmas.engine import SurveyedEngine
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.envs.vmas.state import spell

logger = logging.getLogger(__name__)

_COSTLY = 200_000  # calls of torch; a step of so many takes VMAS a second, and is checked only once


def pays(calls: int, elements: int, overhead: int) -> bool:
    """Whether some calls of torch, on so many elements in all, outlast ``overhead`` small calls."""
    return calls + elements / 2000 > overhead


@dataclass
class Variant:
    """A kernel and, if it is a step's and a restart has needed one, another that only observes."""

    kernel: Kernel
    wiring: Wiring
    observer: "Variant | Literal[False] | None" = None


class CompiledEngine(SurveyedEngine, ABC):
    """Runs a kernel whenever it has one for the simulator's present Python-side state.

    Numbers and references are baked into a trace, so each ``key`` has a kernel of its own. The
    very first step is VMAS's, since it makes tensors that the kernel needs.
    """

    def __init__(self, simulator: Simulator, constants: Constants, back_end: type[Kernel]) -> None:
        super().__init__(simulator, constants)
        self.stays_on_device = back_end.stays_on_device
        self._back_end = back_end
        self._variants = Traces(constants, self._build)
        self._pinned: Variant | None = None
        self._said: set[str] = set()
        self.plan = Plan()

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
        if not survey.reset_changes:
            return
        keys: set[Hashable] = set()
        repeats = 0
        while repeats < 4 and len(keys) <= MAX_VARIANTS:
            small.reset()
            if any(slot.read(small) is None for slot in survey.made_by_step):
                survey.warm(small)
            repeats += (key := self.key(small)) in keys
            keys.add(key)
        if len(keys) > MAX_VARIANTS:
            raise Untraceable(
                f"its resets leave over {MAX_VARIANTS} different states in Python "
                f"({spell(survey.reset_changes[0])})"
            )

    def _first_variant(self, reading: Reading) -> Variant:
        variant = self._variants.get(reading)
        # The scenario's code may depend on the number of envs.
        if self.traces_scenario and variant.wiring.calls < _COSTLY:
            with explained(self.simulator):
                self._check(variant, self.survey.batch(self.simulator.num_envs), 1)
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
            if variant.wiring.calls < _COSTLY:
                self._check(variant, self.survey.large, 3)
            else:
                self._check(variant, self.survey.batch(self.simulator.num_envs), 1)
        return variant

    def _compiled(self, graph: Graph, wiring: Wiring) -> Variant:
        simulator = self.simulator
        return Variant(
            self._back_end(graph, simulator.num_envs, simulator.blueprint.device), wiring
        )

    def _check(self, variant: Variant, simulator: Simulator, steps: int) -> None:
        engine = type(self)(simulator, self.constants.fork(), self._back_end)
        engine._pinned, engine.takes_every_pair = variant, bool(variant.wiring.inexact)
        engine.plan = variant.wiring.plan
        require_parity(engine, steps)
