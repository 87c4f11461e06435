"""Progress on stderr: a bar on a terminal, and plain lines anywhere else."""

import logging
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 5.0


class Progress:
    """Shows frames, frames/s, the latest returns and the time left."""

    def __init__(
        self, frames: int, total_frames: int, shown: Mapping[str, str] | None = None
    ) -> None:
        self._shown = shown or {"return": "train/return", "evaluated": "eval/return"}
        self._first_frames, self._total_frames = frames, total_frames
        self._started = time.perf_counter()
        self._next_line = 0.0
        self._returns: dict[str, float] = {}
        self._exits = ExitStack()
        self._bar = None
        if sys.stderr.isatty():
            self._bar = self._exits.enter_context(
                tqdm(total=total_frames, initial=frames, unit=" frames", unit_scale=True)
            )
            if (ours := logging.getLogger("trl_marl")).handlers:
                self._exits.enter_context(logging_redirect_tqdm([ours]))

    def log(self, row: Mapping[str, float]) -> None:
        for label, column in self._shown.items():
            if column in row:
                self._returns[label] = row[column]
        returns = [f"{label} {value:.4g}" for label, value in self._returns.items()]
        frames = int(row["frames"])
        if self._bar is not None:
            self._bar.set_postfix_str(", ".join(returns), refresh=False)
            self._bar.update(frames - self._bar.n)
            return
        elapsed = time.perf_counter() - self._started
        if elapsed < self._next_line and frames < self._total_frames:
            return
        self._next_line = elapsed + SECONDS_BETWEEN_LINES
        rate = (frames - self._first_frames) / elapsed
        left = tqdm.format_interval((self._total_frames - frames) / rate)
        done = f"{frames:,}/{self._total_frames:,} frames"
        logger.info(" | ".join([done, f"{rate:,.0f} frames/s", *returns, f"{left} left"]))

    def close(self) -> None:
        with suppress(OSError):  # The terminal may be gone.
            self._exits.close()
