"""The engine that runs a whole step, from actions to observations, as one kernel."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from trl_marl import keys
from trl_marl.envs.vmas.compiler.engine import CompiledEngine, Variant
from trl_marl.envs.vmas.compiler.explaining import explained
from trl_marl.envs.vmas.compiler.feeds import NearPairs
from trl_marl.envs.vmas.compiler.near_pairs import agree_when_apart
from trl_marl.envs.vmas.compiler.parity import TOLERANCE
from trl_marl.envs.vmas.compiler.physics import PhysicsEngine
from trl_marl.envs.vmas.compiler.program import ROWS, Graph, Untraceable
from trl_marl.envs.vmas.compiler.resident import Resident
from trl_marl.envs.vmas.compiler.schedule import live_inputs
from trl_marl.envs.vmas.compiler.tracer import Tracer
from trl_marl.envs.vmas.compiler.wiring import Wiring
from trl_marl.envs.vmas.constants import Conditions, Reading, Restless
from trl_marl.envs.vmas.engine import Engine, Starts, fits, merged
from trl_marl.envs.vmas.simulator import Leaves, Simulator, spare
from trl_marl.envs.vmas.state import State, spell
from trl_marl.envs.vmas.survey import SMALL


class WholeEngine(CompiledEngine):
    """Moves the state into the kernel's rows, where it stays until someone needs the simulator."""

    traces_scenario = True
    _loaded: Resident | None = None
    _stand_by: Engine | None = None

    def key(self, simulator: Simulator) -> Hashable:
        return frozenset(self.survey.python_side(simulator).items())

    def prepare(self) -> Variant:
        with explained(self.simulator):
            if self.survey.unsteady:
                raise Untraceable(self.survey.unsteady)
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
        return self._trace_exactly(reading, conditions, steps=True)

    def _trace_exactly(
        self, reading: Reading, conditions: Conditions, steps: bool
    ) -> tuple[Graph, Wiring]:
        """With VMAS's answers to the scenario's own ``world.collides``, if they can be had."""
        tracer = Tracer(asks=not self.stays_on_device)
        graph, wiring = self._trace(tracer, reading, conditions, steps)
        if not tracer.pair_tests:
            return graph, wiring
        gates = [feed for feed in wiring.feeds if isinstance(feed, NearPairs)]
        if gates:
            saved = State(self.survey.small).snapshot()
            with suppress(Untraceable, Exception):
                other, its = self._trace(Tracer(all_apart=True), reading, conditions, steps)
                if agree_when_apart((graph, wiring.feeds), (other, its.feeds)):
                    return graph, wiring
            State(self.survey.small).restore(saved)
            gates[0].asked = None
        wiring.inexact = tracer.pair_tests[0]
        return graph, wiring

    def _trace(
        self, tracer: Tracer, reading: Reading, conditions: Conditions, steps: bool
    ) -> tuple[Graph, Wiring]:
        """Trace a step, or else only what the simulator shows after a reset."""
        survey, simulator = self.survey, self.survey.small
        shown = {} if steps else simulator.observe()
        # Restarted slots come first, so that a start state is most often one block of rows.
        slots = list(dict.fromkeys([*survey.restarted, *survey.slots]))
        tensors = self._make_symbolic(tracer, slots, kept=True)
        before = {slot: tracer.nodes(tensor) for slot, tensor in zip(slots, tensors, strict=True)}
        versions = [tensor._version for tensor in tensors]
        play = self._step_of_inputs(tracer) if steps else self._look_of_inputs(tracer, shown)
        with self._tracing(tracer, reading, conditions):
            leaves = play()
        for tensor in tensors if steps else ():
            tracer.cells.check_integers(tensor)

        after = {slot: tracer.nodes(slot.require(simulator)) for slot in slots}
        if resized := [slot for slot in slots if len(after[slot]) != slot.size]:
            raise Untraceable(f"a step changes the shape of {spell(resized[0].path)}")
        pairs = [pair for slot in slots for pair in zip(before[slot], after[slot], strict=True)]
        updates = {row: new for row, (old, new) in enumerate(pairs) if old != new}
        for key in (key for key in leaves if key[1:2] == (keys.INFO,)):
            try:
                tracer.nodes(leaves[key])
            except Untraceable as reason:
                raise Untraceable(f"{reason} in {key}") from None
        graph = tracer.graph(list(leaves.values()), updates)

        # The trace gave each slot a tensor of its own, whereas a write reaches all names of one.
        live = live_inputs(graph.program, [*graph.roots, *(new for _, new in pairs)])
        owners = [slot.path for slot in slots for _ in range(slot.size)]
        edited = {
            s.path for s, x, v in zip(slots, tensors, versions, strict=True) if x._version != v
        }
        involved = edited | {owners[row] for port, row in live if port == ROWS}
        for paths in survey.aliases:
            if paths & edited and len(names := sorted(map(spell, paths & involved))) > 1:
                raise Untraceable(f"a step writes to {names[0]}, which is also {names[1]}")
        writes = [slot for slot in slots if before[slot] != after[slot]]
        survey.steady = [slot for slot in survey.steady if slot not in writes]
        return graph, Wiring(slots, writes, tracer.feeds, list(leaves))

    def _step_of_inputs(self, tracer: Tracer) -> Callable[[], Leaves]:
        examples = self.survey.small.random_actions(self.survey.generator)
        return partial(self.survey.small.step, {k: tracer.input(x) for k, x in examples.items()})

    def _look_of_inputs(self, tracer: Tracer, examples: Leaves) -> Callable[[], Leaves]:
        """Its inputs are the flags of the envs that restart, and what all showed before."""
        done = tracer.input(
            torch.ones(SMALL, 1, dtype=torch.bool, device=self.simulator.blueprint.device)
        )
        seen = {key: tracer.input(x) for key, x in examples.items()}
        return lambda: merged(done, self.survey.small.observe(), seen)

    def step(self, actions: Mapping[str, Tensor]) -> Leaves:
        resident = self._loaded or self._load()
        if resident is None:
            return self._stand_by.step(actions) if self._stand_by else super().step(actions)
        return resident.run(resident.variant, list(actions.values()))

    def reading(self) -> Reading | None:
        return self._loaded.reading if self._loaded else super().reading()

    def prepare_restarts(self) -> None:
        if self.stays_on_device:  # torch.compile builds a kernel at its first call at full size.
            reading = self.constants.expected(self.simulator)
            batch = spare(self.simulator.blueprint, self.simulator.num_envs)
            self._observer(self._variants.get(reading), reading, batch)

    def restart(self, starts: Starts, done: Tensor, seen: Leaves) -> Leaves:
        resident = self._loaded
        observer = resident and self._observer(
            resident.variant, resident.reading, self.survey.large
        )
        if resident and observer:
            ports = zip(observer.wiring.keys, observer.kernel.outputs, strict=False)
            takes_seen = all(fits(seen, key, (done.shape[0], *x.shape)) for key, x in ports)
            if takes_seen and resident.paste(starts):
                inputs = [done, *map(seen.__getitem__, observer.wiring.keys)]
                return resident.run(observer, inputs, only_if=starts.any_taken)
        return super().restart(starts, done, seen)

    def release(self) -> Simulator:
        if self._loaded is not None:
            self._loaded.write_back()
            self._loaded = None
        return self.simulator

    def current(self) -> Simulator:
        if self._loaded is not None:
            self._loaded.write_back()
        return self.simulator

    def notice_changes(self, expected: bool = False) -> None:
        resident = self._loaded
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
            self._loaded = Resident(variant, reading, walk, self.survey)
        return self._loaded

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
        small = self.survey.small
        self.constants.copy(reading, small)
        variant = self._compiled(*self._trace_exactly(reading, Conditions(reading.values), False))
        large.reset()
        self.survey.copy_python_side(small, large)
        walk = State(large)
        resident = Resident(variant, self.constants.fork().read(walk), walk, self.survey)
        large.stream.seed(0)
        done = torch.arange(large.num_envs, device=large.blueprint.device)[:, None] % 4 != 3
        seen = large.observe()
        expected = merged(
            done, seen, blank := {key: x.new_ones(x.shape) for key, x in seen.items()}
        )
        large.stream.seed(0)
        for key, x in resident.run(variant, [done, *blank.values()]).items():
            if not x.float().allclose(expected[key].float(), TOLERANCE, TOLERANCE, equal_nan=True):
                raise Untraceable(f"its kernel and VMAS disagree on {key}")
        return variant
