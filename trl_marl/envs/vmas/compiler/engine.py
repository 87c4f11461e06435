"""What the two compiled engines share: one checked kernel for each Python-side state."""

import logging
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.parity import compare_step, crowd
from trl_marl.envs.vmas.compiler.program import Graph, Untraceable
from trl_marl.envs.vmas.compiler.schedule import live_inputs
from trl_marl.envs.vmas.compiler.substeps import rolled_substeps
from trl_marl.envs.vmas.compiler.tracer import Tracer
from trl_marl.envs.vmas.compiler.wiring import Wiring
from trl_marl.envs.vmas.engine import Engine
from trl_marl.envs.vmas.scenarios import vmas_folder
from trl_marl.envs.vmas.simulator import Leaves, Simulator, spare
from trl_marl.envs.vmas.state import State, spell
from trl_marl.envs.vmas.survey import Slot, Survey, first_difference

logger = logging.getLogger(__name__)

MAX_VARIANTS = 16  # choices that a reset may make in Python, such as which landmark is the goal


Variant = tuple[Kernel, Wiring]


class CompiledEngine(Engine, ABC):
    """Runs a kernel whenever it has one for the simulator's present Python-side state.

    Numbers and references are baked into a trace, so each ``key`` has a kernel of its own. The
    very first step is VMAS's, since it makes tensors that the kernel needs.
    """

    traces_scenario = False

    def __init__(self, simulator: Simulator, survey: Survey, back_end: type[Kernel]) -> None:
        super().__init__(simulator, survey)
        self.stays_on_device = back_end.stays_on_device
        self._back_end = back_end
        self._variants: dict[Hashable, Variant | None] = {}
        self._pinned: Variant | None = None

    @abstractmethod
    def key(self, simulator: Simulator) -> Hashable:
        """All that a trace would take for constant."""

    @abstractmethod
    def trace(self, simulator: Simulator) -> tuple[Graph, Wiring]:
        """Trace a simulator of two envs."""

    def prepare(self) -> Kernel:
        """Build and check the first kernel, or raise ``Untraceable``."""
        survey, small = self.survey, self.survey.small
        with self._explained():
            keys: set[Hashable] = set()
            repeats = 0
            while survey.reset_changes and repeats < 4 and len(keys) <= MAX_VARIANTS:
                small.reset()
                repeats += (key := self.key(small)) in keys
                keys.add(key)
            if len(keys) > MAX_VARIANTS:
                raise Untraceable(
                    f"its resets leave over {MAX_VARIANTS} different states in Python "
                    f"({survey.reset_changes})"
                )
            survey.copy_python_side(self.simulator, small)
            survey.warm(small)
            key = self.key(small)
            variant = self._variants[key] = self._build()
            # The scenario's code may depend on the number of envs, and torch.compile's does.
            if self.traces_scenario or self.stays_on_device:
                self._check(variant, spare(small.blueprint, self.simulator.num_envs), steps=1)
        return variant[0]

    def raise_faults(self) -> None:
        for variant in filter(None, [self._pinned, *self._variants.values()]):
            variant[0].raise_faults()

    def _variant(self) -> Variant | None:
        """The kernel for the simulator as it is now; None if VMAS must take this step."""
        if self._pinned:
            return self._pinned
        key = self.key(self.simulator)
        if key not in self._variants:
            if len(self._variants) >= 4 * MAX_VARIANTS:
                self.raise_faults()
                del self._variants[next(iter(self._variants))]
            try:
                with torch.inference_mode(False), self._explained():
                    self.survey.copy_python_side(self.simulator, self.survey.small)
                    self._variants[key] = self._build()
            except Untraceable as reason:
                if all(self._variants.values()):
                    logger.warning("Some steps run in plain VMAS, because %s.", reason)
                self._variants[key] = None
        return self._variants[key]

    def _has_stepped(self) -> bool:
        return self.survey.made_by_step is None or (
            self.survey.made_by_step.read(self.simulator) is not None
        )

    def _build(self) -> Variant:
        graph, wiring = self.trace(self.survey.small)
        kernel = self._back_end(graph, self.simulator.num_envs, self.simulator.blueprint.device)
        self._check((kernel, wiring), self.survey.large, steps=3)
        return kernel, wiring

    def _check(self, variant: Variant, simulator: Simulator, steps: int) -> None:
        survey = self.survey
        simulator.reset()
        survey.copy_python_side(survey.small, simulator)
        engine = type(self)(simulator, survey, self._back_end)
        engine._pinned = variant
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

    def _trace_part(self, slots: list[Slot], part: Callable[[], Leaves]) -> tuple[Graph, Wiring]:
        """Trace a part of the small simulator's work, for a kernel that keeps no rows."""
        small, tracer = self.survey.small, Tracer()
        tensors = self._make_symbolic(tracer, slots, kept=False)
        before = [tracer.nodes(tensor) for tensor in tensors]
        with self._tracing(tracer), torch.no_grad():
            leaves = part()
        if before != [tracer.nodes(tensor) for tensor in tensors]:
            raise Untraceable("it changes the state in place")
        pairs = zip(slots, before, strict=True)
        writes = [slot for slot, nodes in pairs if tracer.nodes(slot.require(small)) != nodes]
        graph = tracer.graph([*leaves.values(), *(slot.require(small) for slot in writes)], {})
        live = {port for port, _ in live_inputs(graph.program, graph.roots)}
        used = sorted(live.intersection(range(len(slots))))
        graph.keep_inputs([*used, *range(len(slots), len(graph.inputs))])
        return graph, Wiring([slots[port] for port in used], writes, tracer.draws, list(leaves))

    @contextmanager
    def _tracing(self, tracer: Tracer) -> Iterator[None]:
        """Trace the small simulator, and refuse whatever it changes outside its slots."""
        survey, small = self.survey, self.survey.small
        before, generators = survey.python_side(small), small.stream.host_state()
        with rolled_substeps(small.world, tracer), tracer.tracing():
            yield
        if small.stream.host_state() != generators:
            raise Untraceable("it draws from Python's or NumPy's random generator")
        changed = first_difference(before, survey.python_side(small))
        for path, tensor in State(small).tensors.items():
            if path not in survey.per_env and tracer.cells.varies(tensor):
                changed = spell(path)
        if changed:
            raise Untraceable(f"a step changes {changed}, which is not a tensor with an env axis")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Make any failure an ``Untraceable`` that names the scenario's file and line."""
        try:
            yield
        except (Untraceable, Exception) as error:
            reason = str(error)
            if not isinstance(error, Untraceable):
                reason = f"compiling it failed with {type(error).__name__}: {reason.strip()}"
            file = self.simulator.blueprint.file
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if frame.filename == str(file.path)]
            own = own or [
                frame for frame in frames if frame.filename.startswith(str(vmas_folder()))
            ]
            place = f"{own[-1].filename}:{own[-1].lineno}" if own else file.locate(reason)
            raise Untraceable(f"{reason.splitlines()[0]} ({place})") from error
