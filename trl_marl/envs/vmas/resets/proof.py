"""Prove that a row of one batch's reset is what VMAS would give an env of another.

A reset is traced with an index and without one, at the batch sizes in question. Each value that it
leaves must be the same formula, in every env and every trace, of that env's own random draws and
of settings; and all else must be left as it was.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trl_marl.envs.vmas.compiler.explaining import explained
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.constants import Conditions, Constants, Reading, standing_in
from trl_marl.envs.vmas.resets import terms
from trl_marl.envs.vmas.resets.flow import USES_INDEX, Flow
from trl_marl.envs.vmas.resets.terms import OWNER, PAST
from trl_marl.envs.vmas.simulator import Simulator, spare
from trl_marl.envs.vmas.state import Path, State, spell
from trl_marl.envs.vmas.survey import Slot, first_difference


@dataclass(frozen=True)
class Proof:
    """What a pool may replace.

    Attributes:
        together: the slots that a reset of the whole batch draws, those of ``alone`` first.
        alone: the slots that a reset of one env draws; None if the pool cannot stand for that.
        why_not_alone: the reason, in that case.
        reads: the parameters and steady slots that start states depend on.
    """

    together: tuple[Slot, ...]
    alone: tuple[Slot, ...] | None
    why_not_alone: str | None
    reads: tuple[Path, ...]


@dataclass
class _Trace:
    """One reset: the terms that it gives each slot that it writes, and the draws' env axes."""

    written: dict[Slot, np.ndarray]
    touches_others: list[Slot]
    axes: list[int | None]


class Prover:
    """Makes the traces of one proof, which holds for a reading under ``conditions``."""

    def __init__(self, constants: Constants, reading: Reading, conditions: Conditions) -> None:
        self._constants, self._survey = constants, constants.survey
        self._reading, self._conditions = reading, conditions

    def prove(self, source: Simulator, num_envs: int) -> Proof:
        """Raises ``Untraceable`` if not even the resets of a whole batch can be pooled."""
        pooled = self._trace(source)
        with explained(source, "following it"):
            batch = spare(source.blueprint, num_envs)
        own = self._trace(batch, axes=pooled.axes)
        if unlike := _unlike(own.written | pooled.written, own, pooled):
            raise Untraceable(f"it makes {unlike} depend on the number of envs")
        try:
            alone, why = (*(self._alone(batch, pooled) if num_envs > 1 else pooled.written),), None
        except Untraceable as reason:
            alone, why = None, str(reason)
        together = tuple(dict.fromkeys([*(alone or ()), *pooled.written]))
        return Proof(together, alone, why, tuple(sorted(self._conditions.reads, key=spell)))

    def _alone(self, batch: Simulator, pooled: _Trace) -> Collection[Slot]:
        large = self._survey.large
        with _kept(large):
            first = self._trace(large, 0)
        traces = [first]
        for index in {batch.num_envs - 1} | ({0} if batch.num_envs <= 3 else set()):
            traces.append(self._trace(batch, index, first.axes))
        for trace in traces:
            if unlike := _unlike(first.written | trace.written, trace, pooled):
                raise Untraceable(f"it sets {unlike} otherwise for one env than for the batch")
        touched = {slot for trace in traces for slot in trace.touches_others}
        if changed := self._not_only_recomputed(touched, first):
            name = min(spell(slot.path) for slot in changed)
            raise Untraceable(f"it changes {name} in the other envs too")
        return first.written

    def _not_only_recomputed(self, slots: set[Slot], first: _Trace) -> set[Slot]:
        """Less those that get, in the other envs, the very values that the last step left there."""
        large = self._survey.large
        for end_of_step in (large.outcome, large.observe, large.after_physics):
            if slots:
                with suppress(Untraceable), _kept(large):
                    again = self._trace(large, 0, first.axes, end_of_step)
                    slots = slots - (set(first.touches_others) - set(again.touches_others))
        return slots

    def _trace(
        self,
        simulator: Simulator,
        index: int | None = None,
        axes: list[int | None] | None = None,
        before: Callable[[], Any] | None = None,
    ) -> _Trace:
        survey, count = self._survey, simulator.num_envs
        flow = Flow(count, index, self._conditions, axes)

        def cells() -> dict[Slot, np.ndarray]:
            held = ((slot, slot.require(simulator)) for slot in survey.slots)
            return {slot: flow.cells.of(x).reshape(count, -1).copy() for slot, x in held}

        with explained(simulator, "following it"), self._watched(simulator, flow):
            if before:
                flow.before_reset = True
                with flow.tracing(simulator.stream):
                    before()
                flow.before_reset = False
            old = cells()
            flow.cells.touched.clear()
            with flow.tracing(simulator.stream):
                simulator.reset(None if index is None else [flow.env_index])  # type: ignore[list-item]
            self._conditions.reads |= flow.settings_read()
            new = cells()
            if flow.uses_index:
                raise Untraceable(USES_INDEX)
        trace = _Trace({}, [], flow.axes)
        aliased = {
            x for paths in survey.step_writes.aliases for x in paths
        } & survey.reset_writes.replaced
        envs = np.arange(count) if index is None else np.array([index])
        for slot in survey.slots:
            if new[slot].shape != old[slot].shape:
                raise Untraceable(f"it changes the shape of {spell(slot.path)}")
            changed = (new[slot] != old[slot]).any(1)
            if changed.sum() > changed[envs].sum():
                trace.touches_others.append(slot)
            # A slot that is given another's tensor again looks unchanged, until a step parts them.
            is_named_anew = index is None and slot.path in aliased
            if (changed[envs].any() or is_named_anew) and not before:
                trace.written[slot] = self._fresh(slot, new[slot][envs], envs)
        return trace

    def _fresh(self, slot: Slot, cells: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """The terms of a slot's rows, if they are alike and owe nothing to other episodes."""
        name, owners = spell(slot.path), terms.owner_codes(envs)[:, None]
        rows = terms.without_owner(cells)
        if (rows != rows[0]).any():
            raise Untraceable(f"it makes {name} depend on the env's index")
        if slot in self._survey.steady:
            raise Untraceable(f"it sets {name}, which a first reset of the batch leaves alone")
        if (cells & PAST).any():
            raise Untraceable(f"it makes {name} depend on the episode before")
        if (cells & OWNER & ~owners).any():
            raise Untraceable(f"it gives {name} a value that several envs share")
        return rows[0]

    @contextmanager
    def _watched(self, simulator: Simulator, flow: Flow) -> Iterator[None]:
        """Mark the state for ``flow``, and refuse what a reset changes outside the slots."""
        survey, reading = self._survey, self._reading
        survey.imitate_step(simulator)  # A step decides which names share a tensor.
        self._constants.copy(reading, simulator)
        self._constants.copy_values(reading, [slot.path for slot in survey.steady], simulator)
        walk = State(simulator)
        side, generators = walk.python_side(survey.per_env), simulator.stream.host_state()
        versions = {p: (x, x._version) for p, x in walk.tensors.items() if p not in survey.per_env}
        with standing_in(simulator, reading, self._conditions) as tensors:
            for slot in survey.steady:
                flow.setting(slot.path, slot.require(simulator), simulator.num_envs)
            for slot in (slot for slot in survey.slots if slot not in survey.steady):
                flow.past(slot.path, slot.require(simulator))
            for path, tensor in tensors.items():
                flow.setting(path, tensor, 1)
            yield
        if simulator.stream.host_state() != generators:
            raise Untraceable("it draws from Python's or NumPy's random generator")
        walk = State(simulator)
        changed = first_difference(side, walk.python_side(survey.per_env))
        for path, (tensor, version) in versions.items():
            now = walk.tensors.get(path)
            if tensor._version != version or (now is not tensor and flow.cells.varies(now)):
                changed = spell(path)
        if changed:
            raise Untraceable(f"it changes {changed}, which all envs share")


def _unlike(slots: Collection[Slot], a: _Trace, b: _Trace) -> str | None:
    for slot in slots:
        if slot not in a.written or not np.array_equal(a.written[slot], b.written.get(slot, ())):
            return spell(slot.path)
    return None


@contextmanager
def _kept(simulator: Simulator) -> Iterator[None]:
    """A trace leaves made-up values behind."""
    saved = State(simulator).snapshot()
    try:
        yield
    finally:
        with torch.inference_mode(False):
            State(simulator).restore(saved)
