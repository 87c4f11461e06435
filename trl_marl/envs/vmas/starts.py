"""Start states in bulk, so that restarting some envs is one masked copy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas.engine import Engine
from trl_marl.envs.vmas.simulator import Leaves, Simulator, spare


class StartPool:
    """Start states from whole-batch resets of a second simulator; each is used once.

    Its contents follow from the seed and the number of refills, so a snapshot is three numbers.

    Attributes:
        values: for each of the survey's ``restarted`` slots, ``[size, ...]``.
        observations: the first observations, ``[size, agents, ...]``.
    """

    def __init__(self, engine: Engine, size: int) -> None:
        self._engine, self._survey, self.size = engine, engine.survey, size
        self.values: list[Tensor] = []
        self.observations: Leaves = {}
        self.restore({"seed": engine.simulator.blueprint.seed, "refills": 0, "used": 0})

    def seed(self, seed: int) -> None:
        self._seed, self._refills, self._used, self._drawn = seed, 0, 0, False

    def take(self, done: Tensor) -> tuple[Tensor, Any] | None:
        """The envs that are ``done`` and the start states that they get; None if there are none."""
        envs = done.view(-1).nonzero().view(-1)
        if not (count := envs.shape[0]):
            return None
        self._reserve(count)
        self._used += count
        return envs, slice(self._used - count, self._used)

    def paste(self, current: Tensor, fresh: Tensor, taken: tuple[Tensor, Any]) -> Tensor:
        """A copy of ``current`` ``[envs, ...]`` with the taken rows of ``fresh`` in it."""
        return current.index_copy(0, taken[0], fresh[taken[1]])

    def paste_rows(self, rows: Tensor, taken: tuple[Tensor, Any]) -> None:
        """Write the taken states into the first of a kernel's ``rows`` ``[scalars, envs]``."""
        fresh = self._packed()
        rows[: fresh.shape[1]].index_copy_(1, taken[0], fresh[taken[1]].T)

    def settle(self) -> None:
        """Called between iterations, where reading from the device is allowed."""

    def snapshot(self) -> dict[str, int]:
        return {"seed": self._seed, "refills": self._refills, "used": self._used}

    def restore(self, snapshot: Mapping[str, int]) -> None:
        self.seed(snapshot["seed"])
        self._refills, self._used = snapshot["refills"], snapshot["used"]
        self._simulator: Simulator | None = None

    def _reserve(self, count: int) -> None:
        if self._used + count > self.size:
            self._refills, self._used, self._drawn = self._refills + 1, 0, False
        if not self._drawn:
            self._draw()

    def _draw(self) -> None:
        if self._simulator is None:
            main = self._engine.simulator
            with torch.inference_mode(False):
                self._simulator = spare(main.blueprint, self.size)
                self._survey.copy_python_side(main, self._simulator)
                self._survey.warm(self._simulator)
                self._observe = self._engine.observer()
        entropy = np.random.SeedSequence([self._seed % 2**64, self._refills, 1])
        self._simulator.stream.seed(int(entropy.generate_state(1)[0]))
        with torch.inference_mode(False):
            self.observations = self._simulator.reset(observe=self._observe)
        self.values = [slot.require(self._simulator) for slot in self._survey.restarted]
        self._rows: Tensor | None = None
        self._drawn = True

    def _packed(self) -> Tensor:
        if self._rows is None:
            self._rows = torch.cat([x.reshape(self.size, -1).float() for x in self.values], 1)
        return self._rows


class DeviceStartPool(StartPool):
    """A pool whose ``take`` never reads from the device.

    It assumes that every env restarts at every step, and looks at the true count only in
    ``settle``, or when that assumption has used up the pool.
    """

    def seed(self, seed: int) -> None:
        super().seed(seed)
        self._cursor: Tensor | None = None

    def take(self, done: Tensor) -> tuple[Tensor, Any]:
        done = done.view(-1)
        if self._used + len(done) > self.size:
            self._look()
        self._reserve(len(done))
        if self._cursor is None or not self._used:
            self._cursor = torch.full((), self._used, device=done.device)
        counts = done.cumsum(0) + self._cursor
        self._cursor, self._used = counts[-1], self._used + len(done)
        return done, (counts - 1).clamp(min=0)

    def paste(self, current: Tensor, fresh: Tensor, taken: tuple[Tensor, Any]) -> Tensor:
        mask = taken[0].view(-1, *[1] * (current.ndim - 1))
        return torch.where(mask, fresh[taken[1]], current)

    def paste_rows(self, rows: Tensor, taken: tuple[Tensor, Any]) -> None:
        fresh = self._packed()
        part = rows[: fresh.shape[1]].T
        part.copy_(self.paste(part, fresh, taken))

    def settle(self) -> None:
        self._look()
        self._reserve(self.size - self.size // 8)

    def snapshot(self) -> dict[str, int]:
        used = self._used if self._cursor is None else int(self._cursor)
        return super().snapshot() | {"used": used}

    def _look(self) -> None:
        self._used = self.snapshot()["used"]
