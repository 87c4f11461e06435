"""A pool of start states that a GPU can take from without asking the host."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trl_marl.envs.vmas.constants import Constants
from trl_marl.envs.vmas.engine import Starts
from trl_marl.envs.vmas.resets.pool import StartPool
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.envs.vmas.survey import Slot

_STEPS_BETWEEN_LOOKS = 8


class RingPool(StartPool):
    """Start states form one endless line, of blocks that follow from the seed and their number.

    A cursor on the device counts those taken, and a ring of fixed memory holds the next ones.
    The host assumes that every env restarts at every step, and grows the ring to cover that. So
    no state is used twice, and neither the ring's size nor the time of a refill changes a result.

    Attributes:
        ring: ``[states, scalars]``.
    """

    ring: Tensor | None = None

    def __init__(self, constants: Constants, simulator: Simulator) -> None:
        self._cursor = torch.zeros((), dtype=torch.int64, device=simulator.blueprint.device)
        super().__init__(constants, simulator)

    @property
    def size(self) -> int:
        """Of a block."""
        return 16 * self._main.num_envs + 64

    def take(self, done: Tensor) -> Starts | None:
        done = done.view(-1)
        if self.proof is None or (self.proof.alone is None and not done.all()):
            return None
        if self._left < len(done):
            self.reserve(_STEPS_BETWEEN_LOOKS)
        assert self.ring is not None
        self._left -= len(done)
        counts = done.cumsum(0) + self._cursor
        self._cursor.copy_(counts[-1])
        offered = self.ring.index_select(0, (counts - 1) % len(self.ring))
        return _Offered(offered, self.proof.together, self.proof.alone or (), done, done.any())

    def reserve(self, steps: int) -> None:
        """Read the cursor, and make sure that ``take`` need not for so many steps."""
        used, size, count = int(self._cursor), self.size, steps * self._main.num_envs
        capacity = (count // size + 2) * size
        if self.ring is not None and len(self.ring) < capacity:
            self.ring, self._filled = None, 0
        for block in range(max(used // size, self._filled), -(-(used + count) // size)):
            with torch.inference_mode(False):
                self._fill(block, capacity)
            self._main.enter()
        self._left = self._filled * size - used

    def lose_count(self) -> None:
        """States have been taken behind the host's back, as by a graph."""
        self._left = 0

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._start_at(0)

    def snapshot(self) -> dict[str, int]:
        blocks, used = divmod(int(self._cursor), self.size)
        return {"seed": self._seed, "refills": self._refills + blocks, "used": used}

    def restore(self, snapshot: Any) -> None:
        super().restore(snapshot)
        self._start_at(snapshot["used"])

    def _discard(self) -> None:
        self._refills += -(-int(self._cursor) // self.size)
        self._start_at(0)

    def _start_at(self, used: int) -> None:
        self._cursor.fill_(used)
        self._filled = self._left = 0  # the blocks drawn so far, and the states surely at hand

    def _fill(self, block: int, capacity: int) -> None:
        states = self._draw(self._refills + block)
        fits_float32 = all(x.dtype in (torch.float32, torch.bool) for x in states.values())
        kind = torch.float32 if fits_float32 else torch.float64
        fresh = torch.cat([x.reshape(len(x), -1).to(kind) for x in states.values()], 1)
        if self.ring is None or (self.ring.shape[1], self.ring.dtype) != (fresh.shape[1], kind):
            self.ring = fresh.new_zeros(capacity, fresh.shape[1])
        start = block * self.size % len(self.ring)
        self.ring[start : start + self.size], self._filled = fresh, block + 1


@dataclass
class _Offered:
    """A start state for every env. The slots beyond ``alone`` change only if all envs take it."""

    states: Tensor
    slots: tuple[Slot, ...]
    alone: tuple[Slot, ...]
    done: Tensor
    any_taken: Tensor | None

    def pasted(self, slot: Slot, current: Tensor) -> Tensor:
        mask = self.done if slot in self.alone else self.done & self.done.all()
        fresh = self.states.split([x.size for x in self.slots], 1)[self.slots.index(slot)]
        fresh = fresh.reshape(current.shape).to(current.dtype)
        return torch.where(mask.view(-1, *[1] * (current.ndim - 1)), fresh, current)

    def paste_rows(self, rows: Tensor) -> None:
        fresh, rows = self.states.T.float(), rows[:, : len(self.done)]
        count = sum(slot.size for slot in self.alone)
        torch.where(self.done, fresh[:count], rows[:count], out=rows[:count])
        if count < len(rows):
            torch.where(self.done.all(), fresh[count:], rows[count:], out=rows[count:])
