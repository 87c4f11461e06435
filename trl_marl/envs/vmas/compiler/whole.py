"""The engine that runs a whole step, from actions to observations, as one kernel."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from functools import cached_property, partial

import torch
from torch import Tensor

from trl_marl.envs.base import NeedsHost
from trl_marl.envs.fixed import Same
from trl_marl.envs.vmas.compiler import steps
from trl_marl.envs.vmas.compiler.draws import scripted
from trl_marl.envs.vmas.compiler.engine import CompiledEngine, Variant
from trl_marl.envs.vmas.compiler.explaining import explained
from trl_marl.envs.vmas.compiler.parity import compare_run
from trl_marl.envs.vmas.compiler.physics import PhysicsEngine
from trl_marl.envs.vmas.compiler.plan import Plan
from trl_marl.envs.vmas.compiler.program import Graph, Untraceable
from trl_marl.envs.vmas.compiler.recorder import Recorder
from trl_marl.envs.vmas.compiler.resident import Resident, on_trial
from trl_marl.envs.vmas.compiler.wiring import Wiring
from trl_marl.envs.vmas.constants import Conditions, Reading, Restless
from trl_marl.envs.vmas.engine import Engine, Starts, fits, merged
from trl_marl.envs.vmas.resets.kernels import ResetKernels
from trl_marl.envs.vmas.scratch import find_scratch
from trl_marl.envs.vmas.simulator import Leaves, Simulator
from trl_marl.envs.vmas.state import State
from trl_marl.envs.vmas.survey import Slot


class WholeEngine(CompiledEngine):
    """Moves the state into the kernel's rows, where it stays until someone needs the simulator."""

    traces_scenario = compiles_resets = True
    resident: Resident | None = None
    _stand_by: Engine | None = None
    _rows: Tensor | None = None  # Each resident gets the same, since a graph may hold them.

    @cached_property
    def _slots(self) -> list[Slot]:
        """Restarted slots come first, so that a start state is most often one block of rows."""
        return list(dict.fromkeys([*self.survey.restarted, *self.survey.slots]))

    @cached_property
    def _resets(self) -> ResetKernels:
        return ResetKernels(self.simulator, self.constants, self._slots, self._compiled)

    def key(self, simulator: Simulator) -> Hashable:
        side = self.survey.without_scratch(self.survey.python_side(simulator))
        return frozenset(item for item in side.items() if item[0] not in self.survey.counters)

    def prepare(self) -> Variant:
        with explained(self.simulator):
            if self.survey.unsteady:
                raise Untraceable(self.survey.unsteady)
            if self.survey.reset_changes:
                self.survey.scratch = find_scratch(self.survey)
            self._count_choices()
            reading = self.constants.expected(self.simulator)
        variant = self._first_variant(reading)
        self.takes_every_pair = bool(variant.wiring.inexact)
        self._said.add(f"{self.difference(variant)}.")
        return variant

    def difference(self, variant: Variant) -> str | None:
        """How a kernel's results can differ from VMAS's."""
        if not variant.wiring.inexact:
            return None
        return (
            f"rewards can differ from VMAS's, because world.collides ({variant.wiring.inexact}) "
            "is taken as true for a pair that is apart in every env: test the distance alone, or "
            "set task.compile=false"
        )

    def trace(self, reading: Reading, conditions: Conditions) -> tuple[Graph, Wiring]:
        recorder = Recorder(self.constants, reading, conditions, self.plan, self._slots)
        return steps.trace(recorder, self.survey, steps.stepping, asks=not self.stays_on_device)

    def step(self, actions: Mapping[str, Tensor]) -> Leaves:
        resident = self.resident or self._load()
        if resident is None:
            return self._stand_by.step(actions) if self._stand_by else super().step(actions)
        leaves = resident.run(resident.variant, list(actions.values()))
        if resident.variant.wiring.updates:
            self._count(resident, resident.variant)
        return leaves

    def _count(self, resident: Resident, variant: Variant, times: int = 1) -> None:
        """Python's tests of a counter may now call for another kernel."""
        resident.count(variant.wiring.updates, times)
        following = self._variant(resident.reading)
        if following and resident.follows(following.wiring.writes):
            resident.variant = following
        else:
            self.release()

    def reading(self) -> Reading | None:
        return self.resident.reading if self.resident else super().reading()

    def prepare_resets(self, together: bool) -> str | None:
        try:
            self._resets.get(self.constants.expected(self.simulator), together)
        except Untraceable as reason:
            return str(reason)
        return None

    def ready_to_replay(self, restarts: bool) -> Hashable:
        """Fill what a step reads of Python's numbers; returns all that its launches rest on."""
        if not (resident := self.resident or self._load()):
            raise NeedsHost("its scenario has no kernel for its present settings")
        variants = [resident.variant]
        if resident.variant.wiring.updates:
            raise NeedsHost("its scenario counts steps in Python")
        if restarts:
            if not (observer := self._observer(variants[0], resident.reading, self.survey.large)):
                raise NeedsHost("VMAS computes the observations after a reset")
            variants.append(observer)
        for feed in (x for variant in variants for x in variant.wiring.feeds if not x.is_random):
            feed.first(self.simulator, resident.reading.values)
        return Same(resident.rows, *variants)

    def restart(self, starts: Starts, done: Tensor, seen: Leaves) -> Leaves:
        resident = self.resident
        observer = resident and self._fitting_observer(resident, done, seen)
        if resident and observer and resident.paste(starts):
            return resident.observe(observer, done, seen, only_if=starts.any_taken)
        return super().restart(starts, done, seen)

    def reset(self, done: Tensor, seen: Leaves) -> Leaves | None:
        if not (resident := self.resident or self._load()):
            return None
        count = int(done.count_nonzero())
        together = count == len(done)
        try:
            variant = self._resets.get(resident.reading, together)
        except Untraceable:
            return None
        if not resident.follows(variant.wiring.writes):
            self.release()
            return self.reset(done, seen)
        self._resets.run(resident, variant, None if together else done)
        if variant.wiring.updates:
            self._count(resident, variant, 1 if together else count)
        if self.resident and (observer := self._fitting_observer(resident, done, seen)):
            return resident.observe(observer, done, seen)
        return merged(done, self.release().observe(), seen)

    def _fitting_observer(self, resident: Resident, done: Tensor, seen: Leaves) -> Variant | None:
        observer = self._observer(resident.variant, resident.reading, self.survey.large)
        ports = zip(observer.wiring.keys, observer.kernel.outputs, strict=False) if observer else ()
        return observer if all(fits(seen, key, (len(done), *x.shape)) for key, x in ports) else None

    def release(self) -> Simulator:
        if self.resident is not None:
            self.resident.write_back()
            self.resident = None
        return self.simulator

    def current(self) -> Simulator:
        if self.resident is not None:
            self.resident.write_back()
        return self.simulator

    def notice_changes(self, expected: bool = False) -> None:
        resident = self.resident
        if resident is None or resident.guard.intact():
            return
        if resident.guard.only_parameters_changed():
            reading = self.constants.read_again(resident.reading)
            if reading and self._variant(reading) is resident.variant:
                resident.reading = reading
                return
        if stale := resident.keep_outside_writes():
            self._say(
                f"{stale} was written to while a kernel held its latest values. The elements "
                "that changed were taken over. To see and change the latest, use env.scenario."
            )
        self.release()
        if (loaded := self._load()) and loaded.variant is not resident.variant and not expected:
            self._say("something that its kernel took for constant has changed; it has a new one.")

    def _variant(self, reading: Reading) -> Variant | None:
        """The kernel for the simulator as it is now; None if there cannot be one."""
        if self._pinned:
            return self._pinned
        try:
            self.constants.require_rest()
            variant = self._variants.get(reading)
        except Restless as reason:
            self._say(f"only its physics is compiled from here on, because {reason}.")
            if self._stand_by is None:
                self._stand_by = PhysicsEngine(self.simulator, self.constants, self._back_end)
            return None
        except Untraceable as reason:
            self._say(f"some steps run in plain VMAS, because {reason}.")
            self._stand_by = None
            return None
        if difference := self.difference(variant):
            self._say(f"{difference}.")
        return variant

    def _load(self) -> Resident | None:
        if not self.has_stepped():
            return None
        walk = State(self.simulator)
        reading = self.constants.read(walk)
        if variant := self._variant(reading):
            self.resident = Resident(variant, reading, walk, self.survey, self._rows)
            self._rows = self.resident.rows
        return self.resident

    def _observer(self, variant: Variant, reading: Reading, large: Simulator) -> Variant | None:
        """``large`` is the spare simulator that a new one is checked on."""
        if variant.observer is None:
            variant.observer = False
            with suppress(Untraceable), torch.inference_mode(False), explained(self.simulator):
                variant.observer = self._build_observer(reading, large)
            self.simulator.enter()
        return variant.observer or None

    def _build_observer(self, reading: Reading, large: Simulator) -> Variant:
        """A step has made all the calls that this does, so the step's conditions cover it."""
        survey, plan = self.survey, Plan()
        self.constants.copy(reading, survey.small)
        recorder = Recorder(self.constants, reading, Conditions(reading.values), plan, self._slots)
        looking = partial(steps.looking, shown=survey.small.observe())
        variant = self._compiled(*steps.trace(recorder, survey, looking, not self.stays_on_device))
        if variant.wiring.updates:
            raise Untraceable("its observations count their calls")
        survey.copy_python_side(survey.small, large)
        done = torch.arange(large.num_envs, device=large.blueprint.device)[:, None] % 4 != 3
        blank = {key: x.new_ones(x.shape) for key, x in large.observe().items()}

        def in_kernel() -> Leaves:
            with on_trial(variant, self.constants, large) as resident:
                return resident.observe(variant, done, blank)

        with scripted(large, plan, survey.generator):
            compare_run(survey, large, lambda: merged(done, large.observe(), blank), in_kernel)
        return variant
