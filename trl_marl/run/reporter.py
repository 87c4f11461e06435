"""Hands each row to ``metrics.csv`` and to the displays, none of which may end a run."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trl_marl.run import folder
from trl_marl.run.loggers import LOGGERS
from trl_marl.run.metrics import MetricsFile
from trl_marl.run.plot import plot_curve
from trl_marl.run.progress import Progress
from trl_marl.run.relay import Relay, close_all

logger = logging.getLogger(__name__)

SECONDS_TO_FIRST_PLOT, SECONDS_BETWEEN_PLOTS = 10.0, 120.0


class Reporter:
    """Everything that a run writes or shows about its metrics.

    Args:
        run: the run folder.
        title: heads the learning curve.
        loggers: names of the external loggers.
        settings: the config, for those loggers.
        shown: by label, the columns to show in place of the return over all agents.
    """

    def __init__(
        self,
        run: Path,
        *,
        title: str,
        loggers: Sequence[str],
        settings: Mapping[str, Any],
        shown: Mapping[str, str] | None = None,
    ) -> None:
        self._run, self._title, self._shown = run, title, shown or {}
        self._loggers, self._settings = loggers, settings
        self._relays: list[Relay] = []
        self._bar: Any = None
        self._plotted, self._has_plot = time.perf_counter(), False
        self._plot_is_stale = False
        self.metrics = MetricsFile(run / folder.METRICS, [])

    def start(self, columns: Sequence[str], frames: int, iterations: int, total: int) -> None:
        self.metrics.columns = list(columns)
        self.metrics.start(frames, iterations)
        self._plot_is_stale = frames > 0
        for kind in self._loggers:
            opener = partial(LOGGERS[kind], self._run.absolute(), self._settings, frames)
            self._relays.append(Relay(f"{kind} logger", opener))
        self._bar = self._attempt("progress bar", partial(Progress, frames, total, self._shown))

    def log(self, row: Mapping[str, float]) -> None:
        self.metrics.append(row)
        self._plot_is_stale = True
        for relay in self._relays:
            relay.log(row)
        if self._bar and self._attempt("progress bar", partial(self._bar.log, row)) is False:
            self._close_bar()
        early = not self._has_plot and "eval/return" in row
        wait = SECONDS_TO_FIRST_PLOT if early else SECONDS_BETWEEN_PLOTS
        if time.perf_counter() - self._plotted > wait:
            self._plot()

    def log_video(self, file: Path, frames: int) -> None:
        for relay in self._relays:
            relay.log_video(file, frames)

    def _plot(self) -> None:
        self._plot_is_stale = False
        self._attempt("learning curve", partial(plot_curve, self._run, self._title, self._shown))
        self._plotted, self._has_plot = time.perf_counter(), True

    def close(self, status: folder.Status) -> None:
        """Only the first call's ``status`` reaches the loggers."""
        self._close_bar()
        relays, self._relays = self._relays, []
        close_all(relays, status)
        if self._plot_is_stale:
            self._plot()

    def _close_bar(self) -> None:
        bar, self._bar = self._bar, None
        if bar:
            self._attempt("progress bar", bar.close)

    def _attempt(self, name: str, action: Callable[[], Any]) -> Any:
        """False if it fails."""
        try:
            return action()
        except Exception as error:
            logger.warning("The %s failed, and the run goes on without it: %r", name, error)
            return False
