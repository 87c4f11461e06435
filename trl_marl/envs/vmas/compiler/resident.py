"""A simulator's state while it lives in a kernel's rows."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trl_marl.envs.vmas import state
from trl_marl.envs.vmas.compiler.engine import Variant
from trl_marl.envs.vmas.constants import Constants, Reading
from trl_marl.envs.vmas.engine import Starts
from trl_marl.envs.vmas.guard import Guard
from trl_marl.envs.vmas.simulator import Leaves, Simulator
from trl_marl.envs.vmas.standins import Standin
from trl_marl.envs.vmas.state import Path, State, spell
from trl_marl.envs.vmas.survey import Slot, Survey


class Resident:
    """The rows ``[scalars, envs]``, and the simulator's tensors, which fall behind them.

    Attributes:
        guard: tells whether anyone else has changed the simulator.
        is_behind: whether the rows have changed since ``write_back``.
    """

    def __init__(
        self,
        variant: Variant,
        reading: Reading,
        walk: State,
        survey: Survey,
        rows: Tensor | None = None,
    ) -> None:
        self.variant, self.reading = variant, reading
        self._simulator = simulator = reading.simulator
        self._count, self._slots = simulator.num_envs, variant.wiring.reads
        with torch.inference_mode(False):
            self.rows = variant.kernel.new_rows(self._count) if rows is None else rows
        tensors = {slot: walk.tensors[slot.path].movedim(slot.axis, 0) for slot in self._slots}
        parts = [x.reshape(self._count, slot.size).float() for slot, x in tensors.items()]
        self.rows[:, : self._count] = torch.cat(parts, 1).T

        # A step or a reset would give these a new tensor, so none may share one with another.
        self._moving = dict.fromkeys([*survey.restarted, *variant.wiring.writes])
        shared = {path for paths in walk.aliases() for path in paths}
        separate = [
            slot
            for slot in self._moving
            if (slot.path in shared and slot.path in survey.rebound)
            or 0 in tensors[slot].stride()
            or tensors[slot].is_inference()
        ]
        with torch.inference_mode(False):
            for slot in separate:
                tensors[slot] = tensors[slot].clone(memory_format=torch.contiguous_format)
                slot.write(simulator, tensors[slot])
        self._tensors = tensors
        self._targets = [tensors[slot] for slot in self._moving]
        views = self._views(self.rows)
        self._sources = [views[slot].view_as(tensors[slot]) for slot in self._moving]
        self._written_back = self.rows.clone()
        self.is_behind = False
        self._pasted: tuple[Slot, ...] | None = None
        self._paste_at: slice | Tensor | None = None
        self.guard = Guard(
            State(simulator) if separate else walk, survey.per_env, reading.parameters
        )

    def run(self, variant: Variant, inputs: list[Tensor], only_if: Tensor | None = None) -> Leaves:
        """Run a kernel on the rows, which keep its changes unless ``only_if`` is false."""
        self.is_behind, wiring = True, variant.wiring
        before = None if only_if is None else self.rows.clone()
        outputs = wiring.call(
            variant.kernel, self._simulator, self.reading.values, self.rows, inputs
        )
        if only_if is not None and before is not None:
            torch.where(only_if, self.rows, before, out=self.rows)
        return dict(zip(wiring.keys, outputs, strict=False))

    def observe(
        self, observer: Variant, done: Tensor, seen: Leaves, only_if: Tensor | None = None
    ) -> Leaves:
        """What the envs show now if they are ``done``, and else what they were ``seen`` to."""
        return self.run(observer, [done, *map(seen.__getitem__, observer.wiring.keys)], only_if)

    def follows(self, writes: Iterable[Slot]) -> bool:
        """Whether ``write_back`` covers some slots."""
        return all(slot in self._moving for slot in writes)

    def count(self, updates: Mapping[Path, Any], times: int = 1) -> None:
        """Change the simulator's counters as a kernel's code would have."""
        reading = self.reading
        values = reading.values.copy()
        for _ in range(times):
            values |= {
                p: x.formula(values) if isinstance(x, Standin) else x for p, x in updates.items()
            }
        with self.guard.changing_numbers():
            for path in updates:
                state.write(self._simulator, path, values[path])
        self.reading = replace(reading, values=values)

    def paste(self, starts: Starts) -> bool:
        """Write start states into the rows; False if they are for slots that were to stay still."""
        if starts.slots is not self._pasted:
            self._pasted, self._paste_at = starts.slots, self._rows_of(starts.slots)
        if (at := self._paste_at) is None:
            return False
        self.is_behind = True
        starts.paste_rows(block := self.rows[at])
        if isinstance(at, Tensor):
            self.rows[at] = block
        return True

    def height_of(self, slots: tuple[Slot, ...]) -> int | None:
        """How many rows some restarted slots fill, if those are the first rows."""
        at = self._rows_of(slots)
        return at.stop if isinstance(at, slice) else None

    def write_back(self) -> None:
        """Bring the simulator's tensors up to date."""
        if self.is_behind:
            torch._foreach_copy_(self._targets, self._sources)
            self._written_back.copy_(self.rows)
            self.guard.accept_writes()
            self.is_behind = False

    def keep_outside_writes(self) -> str | None:
        """Keep ``write_back`` from undoing them; names a tensor that was behind when written to."""
        stale = None
        latest, seen = self._views(self.rows), self._views(self._written_back)
        for slot in self._moving if self.is_behind else ():
            if self.guard.was_written(slot.path):
                value = self._tensors[slot].reshape(latest[slot].shape).float()
                changed = value != seen[slot]
                latest[slot].copy_(value.where(changed | ~changed.any(), latest[slot]))
                stale = spell(slot.path)
        return stale

    def _views(self, rows: Tensor) -> dict[Slot, Tensor]:
        parts = rows[:, : self._count].split([slot.size for slot in self._slots])
        return {slot: part.T for slot, part in zip(self._slots, parts, strict=True)}

    def _rows_of(self, slots: tuple[Slot, ...]) -> slice | Tensor | None:
        if not self.follows(slots):
            return None
        if list(slots) == self._slots[: len(slots)]:
            return slice(sum(slot.size for slot in slots))
        numbers = torch.arange(len(self.rows), device=self.rows.device)
        parts = dict(zip(self._slots, numbers.split([x.size for x in self._slots]), strict=True))
        return torch.cat([parts[slot] for slot in slots])


@contextmanager
def on_trial(variant: Variant, constants: Constants, spare: Simulator) -> Iterator[Resident]:
    """Move a spare simulator's state into a new kernel's rows, and back."""
    walk = State(spare)
    resident = Resident(variant, constants.fork().read(walk), walk, constants.survey)
    yield resident
    resident.write_back()
