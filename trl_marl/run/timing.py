"""Where a run's time goes, and when its next checkpoint is due."""

import time
from collections.abc import Mapping
from typing import Any

import torch

from trl_marl.signals import GRACE_SECONDS

PHASES = ("collect", "update", "evaluate", "checkpoint")

# With no interval given: once a minute, or as rarely as keeps checkpoints to 1% of the time.
_SHORTEST_INTERVAL = 60.0
_CHECKPOINT_SHARE = 0.01
# A signal may not leave the time to finish a longer iteration. So each is saved, if that is cheap.
_LONG_ITERATION, _SHARE_OF_A_LONG_ONE = GRACE_SECONDS * 2 / 3, 0.25


def column_of(phase: str) -> str:
    return f"time/{phase}_seconds"


class Clock:
    """Splits the time into ``PHASES``. The totals go on across a resume."""

    def __init__(self, device: torch.device, checkpoint_interval: float | None) -> None:
        self._device, self._fixed_interval = device, checkpoint_interval
        self._totals = dict.fromkeys(PHASES, 0.0)
        self._row = dict.fromkeys(PHASES, 0.0)
        self._checkpoint_cost = 0.0
        self.start()

    def start(self) -> None:
        self._lapped = self._checkpointed = time.perf_counter()

    def lap(self, phase: str) -> float:
        """Charge the time since the last lap to ``phase``."""
        if self._device.type == "cuda":  # Or queued work would be charged to the next phase.
            torch.cuda.synchronize(self._device)
        before, self._lapped = self._lapped, time.perf_counter()
        seconds = self._lapped - before
        self._totals[phase] += seconds
        self._row[phase] += seconds
        return seconds

    def take_row(self) -> dict[str, float]:
        """The run's ``seconds`` so far, and each phase's time since the last row."""
        row = {column_of(phase): round(seconds, 6) for phase, seconds in self._row.items()}
        self._row = dict.fromkeys(PHASES, 0.0)
        return {"seconds": round(sum(self._totals.values()), 6), **row}

    def checkpoint_is_due(self) -> bool:
        interval = self._fixed_interval
        if interval is None:
            interval = max(_SHORTEST_INTERVAL, self._checkpoint_cost / _CHECKPOINT_SHARE)
        now = time.perf_counter()
        iteration = self._row["collect"] + now - self._lapped
        is_long = iteration > max(_LONG_ITERATION, self._checkpoint_cost / _SHARE_OF_A_LONG_ONE)
        return is_long or now - self._checkpointed >= interval

    def checkpoint_done(self) -> None:
        self._checkpoint_cost = self.lap("checkpoint")
        self._checkpointed = self._lapped

    def summary(self, frames: int) -> str:
        seconds = max(sum(self._totals.values()), 1e-9)
        split = ", ".join(f"{phase} {self._totals[phase] / seconds:.0%}" for phase in PHASES)
        return f"{frames:,} frames in {seconds:.1f} s, {frames / seconds:,.0f} frames/s ({split})"

    def state_dict(self) -> dict[str, Any]:
        return dict(self._totals)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._totals.update(state)
