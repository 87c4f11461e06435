"""The engine that runs a whole step, from actions to observations, as one kernel."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.engine import CompiledEngine, Variant
from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.parity import TOLERANCE
from trl_marl.envs.vmas.compiler.program import ROWS, Graph, Untraceable
from trl_marl.envs.vmas.compiler.schedule import live_inputs
from trl_marl.envs.vmas.compiler.tracer import Tracer
from trl_marl.envs.vmas.compiler.wiring import Wiring
from trl_marl.envs.vmas.simulator import Leaves, Simulator
from trl_marl.envs.vmas.starts import StartPool
from trl_marl.envs.vmas.state import spell
from trl_marl.envs.vmas.survey import Slot


class WholeEngine(CompiledEngine):
    """Moves the state into the kernel's rows, where it stays until someone needs the simulator."""

    traces_scenario = True
    _as_surveyed = False
    _loaded: tuple[Variant, Tensor] | None = None

    def key(self, simulator: Simulator) -> Hashable:
        return frozenset(self.survey.python_side(simulator).items())

    def prepare(self) -> Kernel:
        with self._explained():
            if self.survey.unsteady:
                raise Untraceable(self.survey.unsteady)
        return super().prepare()

    def trace(self, simulator: Simulator) -> tuple[Graph, Wiring]:
        survey, tracer = self.survey, Tracer()
        # Restarted slots come first, so that a start state is a block of rows.
        slots = list(dict.fromkeys([*survey.restarted, *survey.slots]))
        tensors = self._make_symbolic(tracer, slots, kept=True)
        before = {slot: tracer.nodes(tensor) for slot, tensor in zip(slots, tensors, strict=True)}
        versions = [tensor._version for tensor in tensors]
        examples = simulator.random_actions(survey.generator)
        actions = {name: tracer.input(action) for name, action in examples.items()}
        with self._tracing(tracer):
            leaves = simulator.step(actions)
        for tensor in tensors:
            tracer.cells.check_integers(tensor)

        after = {slot: tracer.nodes(slot.require(simulator)) for slot in slots}
        if resized := [slot for slot in slots if len(after[slot]) != slot.size]:
            raise Untraceable(f"a step changes the shape of {spell(resized[0].path)}")
        pairs = [pair for slot in slots for pair in zip(before[slot], after[slot], strict=True)]
        updates = {row: new for row, (old, new) in enumerate(pairs) if old != new}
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
        return graph, Wiring(slots, writes, tracer.draws, list(leaves))

    def step(self, actions: Mapping[str, Tensor]) -> Leaves:
        if self._loaded is None and not self._load():
            return super().step(actions)
        assert self._loaded is not None
        (kernel, wiring), rows = self._loaded
        inputs = [*actions.values(), *(wiring.draw(self.simulator) if wiring.draws else ())]
        return dict(zip(wiring.keys, kernel(self.simulator.num_envs, rows, inputs), strict=True))

    def observer(self) -> Callable[[Simulator], Leaves]:
        """Observing, lidar above all, is most of what a start state costs, so it gets a kernel."""
        survey, small, large = self.survey, self.survey.small, self.survey.large
        if self.stays_on_device:
            return super().observer()
        try:
            with self._explained():
                survey.copy_python_side(self.simulator, small)
                survey.warm(small)
                graph, wiring = self._trace_part(survey.slots, small.observe)
                kernel = self._back_end(graph, large.num_envs, large.blueprint.device)
                survey.copy_python_side(small, large)
                seen = []
                for observe in (Simulator.observe, functools.partial(wiring.run, kernel)):
                    large.stream.seed(0)
                    seen.append(large.reset(observe=observe))
        except Untraceable:
            return super().observer()
        agree = all(x.allclose(seen[1][key], TOLERANCE, TOLERANCE) for key, x in seen[0].items())
        return functools.partial(wiring.run, kernel) if agree else super().observer()

    def can_use_pool(self, done: Tensor) -> bool:
        return super().can_use_pool(done) if self._loaded is None else self._as_surveyed

    def restart(self, pool: StartPool, taken: tuple[Tensor, Any]) -> None:
        if self._loaded is None:
            super().restart(pool, taken)
        else:
            pool.paste_rows(self._loaded[1], taken)

    def release(self) -> Simulator:
        if self._loaded is not None:
            (_, wiring), rows = self._loaded
            self._loaded = None
            survey, count = self.survey, self.simulator.num_envs
            changed: set[Slot] = {*wiring.writes, *(() if survey.own_resets else survey.restarted)}
            parts = rows[:, :count].split([slot.size for slot in wiring.reads])
            for slot, part in zip(wiring.reads, parts, strict=True):
                if slot in changed:
                    value = part.T.to(slot.dtype, memory_format=torch.contiguous_format, copy=True)
                    in_place = slot.path not in survey.rebound
                    slot.write(self.simulator, value.view(count, *slot.shape), in_place)
        return self.simulator

    def _load(self) -> bool:
        if not self._has_stepped() or (variant := self._variant()) is None:
            return False
        kernel, wiring = variant
        count = self.simulator.num_envs
        parts = [slot.require(self.simulator).reshape(count, slot.size) for slot in wiring.reads]
        rows = kernel.new_rows(count)
        rows[:, :count] = torch.cat([part.float() for part in parts], 1).T
        self._loaded = variant, rows
        survey = self.survey
        self._as_surveyed = not survey.own_resets and survey.resets_as_surveyed(self.simulator)
        return True
