"""Trace a piece of the small simulator's code, as often as its branches and loops need."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.cells import of_one_env
from trl_marl.envs.vmas.compiler.control import Joined
from trl_marl.envs.vmas.compiler.follower import BRANCHES
from trl_marl.envs.vmas.compiler.plan import Again, Plan
from trl_marl.envs.vmas.compiler.program import ROWS, Graph, Untraceable
from trl_marl.envs.vmas.compiler.schedule import live_inputs
from trl_marl.envs.vmas.compiler.selections import SHAPE_VARIES
from trl_marl.envs.vmas.compiler.substeps import rolled_substeps
from trl_marl.envs.vmas.compiler.tracer import Tracer
from trl_marl.envs.vmas.constants import Conditions, Constants, Reading, standing_in
from trl_marl.envs.vmas.scratch import watching_reads
from trl_marl.envs.vmas.standins import Standin
from trl_marl.envs.vmas.state import Path, State, spell
from trl_marl.envs.vmas.survey import SMALL, Slot, first_difference

_MOST_REPLAYS = 64

T = TypeVar("T")
#: Makes a tracer's further inputs, and returns the code to trace.
Setup = Callable[[Any], Callable[[], Mapping[Any, Tensor] | None]]


@dataclass
class Recording:
    """What one trace did.

    Attributes:
        tensors: what each slot held at the start.
        before: the nodes of each slot, for one env.
        after: its cells, for both.
        edited: the slots that were written to in place.
        updates: the number or stand-in that each changed counter becomes.
    """

    tracer: Tracer
    tensors: list[Tensor]
    before: dict[Slot, list[int]]
    after: dict[Slot, np.ndarray]
    edited: set[Path]
    leaves: Mapping[Any, Tensor]
    updates: dict[Path, Any]

    def for_each_env(self) -> dict[Slot, list[int]]:
        return {slot: of_one_env(cells) for slot, cells in self.after.items()}


class Recorder:
    """Traces the survey's simulator of two envs, which agrees with ``reading``.

    Args:
        slots: those that the code may use.
        kept: whether they are the kernel's rows, or else its first inputs.
        is_reset: whether the code may change the survey's scratch.
    """

    def __init__(
        self,
        constants: Constants,
        reading: Reading,
        conditions: Conditions,
        plan: Plan,
        slots: list[Slot],
        kept: bool = True,
        is_reset: bool = False,
    ) -> None:
        self._survey, self._small = constants.survey, constants.survey.small
        self._reading, self._conditions, self._plan = reading, conditions, plan
        self._slots, self._kept, self._is_reset = slots, kept, is_reset
        self._go_back, self._is_used = State(self._small).bookmark(), False

    def planned(self, traces: Callable[[], T]) -> T:
        """Call ``traces`` until it has no more to learn for the plan."""
        while True:
            try:
                return traces()
            except Again:
                continue
            except (Untraceable, Exception):
                self.rewind()
                raise

    def rewind(self) -> None:
        if self._is_used:
            self._go_back()
        self._is_used = False

    def record(self, setup: Setup, kind: Callable[..., Tracer] = Tracer, **how: Any) -> Recording:
        """``how`` are arguments for the tracer."""
        how |= {"simulator": self._small, "plan": self._plan}
        recording = self._run(tracer := kind(**how), setup)
        waiting = [(tracer, branch) for branch in tracer.control.unproved]
        tracers, go_to_end = [tracer], State(self._small).bookmark() if waiting else None
        for owner, branch in waiting:
            if len(tracers) > _MOST_REPLAYS:
                raise Untraceable(f"{BRANCHES} with an `else` over {_MOST_REPLAYS} times")
            tracers.append(replay := kind(**how | {"beside": tracer, "idle": branch.idle}))
            try:
                self._run(replay, setup)
            except Joined:
                assert replay.control.replayed
                owner.control.prove(branch, replay.control.replayed)
            else:
                raise Untraceable(f"{BRANCHES}, and runs otherwise each time")
            waiting += [(replay, inner) for inner in replay.control.unproved]
            tracer.cells.faults |= replay.cells.faults
        for each in tracers:
            each.control.require_no_shared_writes()
        if go_to_end:
            go_to_end()
        return recording

    def require_exact(self, recording: Recording, graph: Graph, after: list[int]) -> None:
        """Refuse what a trace would get wrong; ``after`` are the nodes of all slots."""
        # The trace gave each slot a tensor of its own, whereas a write reaches all names of one.
        aliases = [*self._survey.aliases, *recording.tracer.control.twins]
        shared = [paths for paths in aliases if paths & recording.edited]
        doubles = [slot for slot in self._slots if slot.dtype is torch.float64]
        if not (shared or doubles):
            return
        live = live_inputs(graph.program, [*graph.roots, *after])
        owners = [slot.path for slot in self._slots for _ in range(slot.size)]
        read = {
            owners[row] if self._kept else self._slots[port].path
            for port, row in live
            if (port == ROWS if self._kept else port < len(self._slots))
        }
        for paths in shared:
            if len(names := sorted(map(spell, paths & (read | recording.edited)))) > 1:
                raise Untraceable(f"a step writes to {names[0]}, which is also {names[1]}")
        for slot in doubles:
            is_written = (recording.after[slot] >> 2 != recording.before[slot]).any()
            if slot.path in read and is_written:
                raise Untraceable(f"it keeps {spell(slot.path)} in float64, and kernels in float32")

    def _run(self, tracer: Tracer, setup: Setup) -> Recording:
        self.rewind()
        self._is_used, small = True, self._small
        tensors = {slot: tracer.input(slot.require(small), self._kept) for slot in self._slots}
        for slot, tensor in tensors.items():
            slot.write(small, tensor)
        before = {slot: tracer.nodes(tensor) for slot, tensor in tensors.items()}
        play, updates = setup(tracer), dict[Path, Any]()
        with self._tracing(tracer, updates):
            leaves = play()
        written = set(tracer.control.writes)
        edited = {s.path for s, x in tensors.items() if x.untyped_storage()._cdata in written}
        after, lasting = {}, self._survey.without_scratch({slot.path: slot for slot in tensors})
        for slot, tensor in tensors.items():
            tensor = tensor if self._is_reset and slot.path not in lasting else slot.require(small)
            if tensor.numel() != SMALL * slot.size or tracer.selections.of(tensor):
                varies = tracer.selections.of(tensor)
                raise Untraceable(
                    SHAPE_VARIES if varies else f"it changes the shape of {spell(slot.path)}"
                )
            after[slot] = tracer.cells.of(tensor).reshape(SMALL, -1).copy()
        return Recording(
            tracer, list(tensors.values()), before, after, edited, leaves or {}, updates
        )

    @contextmanager
    def _tracing(self, tracer: Tracer, updates: dict[Path, Any]) -> Iterator[None]:
        """Refuse whatever the code changes outside the slots and counters."""
        survey, small, reading = self._survey, self._small, self._reading
        before, generators = self._python_side(), small.stream.host_state()
        if reading.parameters:
            tracer.take_parameters()
        with standing_in(small, reading, self._conditions, updates) as tensors:
            for path, tensor in tensors.items():
                tracer.parameter(tensor, Standin.of(path, reading.values[path], self._conditions))
            with (
                watching_reads(small, survey.scratch, _refuse_scratch),
                rolled_substeps(small.world, tracer),
                tracer.tracing(small.stream),
            ):
                yield
        if small.stream.host_state() != generators:
            raise Untraceable("it draws from Python's or NumPy's random generator")
        changed = first_difference(before, self._python_side())
        for path, tensor in State(small).tensors.items():
            if path in survey.per_env or tensor is tensors.get(path):
                continue
            if tracer.cells.of_an_env(tensor):
                changed = spell(path)
            else:
                tracer.pin(tensor)
        if self._plan.excused and self._survey.unsteady:
            return  # The survey has the names.
        if changed and self._is_reset:
            raise Untraceable(f"it changes {changed}, which all envs share")
        if changed:
            raise Untraceable(f"a step changes {changed}, which is not a tensor with an env axis")

    def _python_side(self) -> dict[Path, Any]:
        side = self._survey.python_side(self._small)
        return self._survey.without_scratch(side) if self._is_reset else side


def _refuse_scratch(path: Path) -> None:
    raise Untraceable(f"it reads {spell(path)}, which keeps changing in Python")
