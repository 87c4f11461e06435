"""Run a study's trials on a pool of workers, and stop those that fall behind."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trl_marl import launch
from trl_marl.config import Config
from trl_marl.errors import UsageError
from trl_marl.experiments import plan
from trl_marl.experiments.pools import Pool
from trl_marl.experiments.records import beside
from trl_marl.experiments.results import suggest_column
from trl_marl.experiments.study import MARKS, Study, Trial
from trl_marl.experiments.worker import Job, Outcome
from trl_marl.run import console, folder
from trl_marl.run.metrics import as_columns, read_metrics
from trl_marl.signals import StopRequest

logger = logging.getLogger(__name__)
POLL_SECONDS = 0.5


def train_until_stopped(arguments: Sequence[str]) -> int:
    """A worker's ``train`` or ``resume``, which ends early once the run's stop file exists."""
    command, first, second, *_ = arguments
    run = Path(first if command == "resume" else arguments[-1].removeprefix("out="))

    def stopped(row: Mapping[str, float]) -> bool:
        return beside(run, ".stop").exists()

    def attempt() -> None:
        if command == "resume":
            launch.resume(first, arguments[2:], callback=stopped)
        else:
            launch.train(arguments[3:], second, callback=stopped)

    return console.run_command(attempt)


class Search:
    """A trial's seeds take turns, so that one which is pruned has cost only part of one run.

    Args:
        configure: gives the config of a point and a seed.
        start: the first trial's point; None leaves it to the study.
        workers: the runs at a time.
    """

    def __init__(
        self,
        study: Study,
        configure: Callable[[Mapping[str, Any], int], Config],
        *,
        start: dict[str, Any] | None,
        seeds: Sequence[int],
        trials: int,
        metric: str,
        prune: bool,
        workers: int,
        retries: int,
    ) -> None:
        self._study, self._configure, self._start = study, configure, start
        self._seeds, self._trials, self._metric, self._prune = seeds, trials, metric, prune
        self._workers, self._retries = workers, retries
        self._busy: dict[Path, Trial] = {}
        self._frames: dict[int, int] = {}
        self._losses: Counter[Path] = Counter()

    def run(self, pool: Pool, stop: StopRequest) -> None:
        while True:
            if stop.number:
                logger.info("Stopping: each run saves a checkpoint. The same command goes on.")
                raise console.Interrupted(stop.status)
            for trial in self._running():
                self._judge(trial)
            while len(self._busy) < self._workers and (chosen := self._next()):
                self._submit(pool, *chosen)
            if not self._busy and not self._running():
                return
            for job, outcome in pool.poll(POLL_SECONDS) if self._busy else ():
                if not (outcome.lost and stop.number):  # Else the signal reached it too.
                    self._ended(job.run, outcome)

    def _running(self) -> list[Trial]:
        return [trial for trial in self._study.trials if trial.state == "running"]

    def _next(self) -> tuple[Trial, int] | None:
        """A trial that has no worker, else a new trial, else a further seed beside the others."""
        waiting = [
            (trial, seed)
            for trial in self._running()
            for seed in self._seeds
            if (run := self._study.run_of(trial, seed)) not in self._busy
            and folder.status(run) != "finished"
        ]
        if idle := [pair for pair in waiting if pair[0] not in self._busy.values()]:
            return idle[0]
        trials = self._study.trials
        if len(trials) < self._trials:
            if point := (None if trials else self._start) or self._study.propose():
                trials.append(Trial(len(trials), point))
                self._study.save()
                return trials[-1], self._seeds[0]
            logger.info("Every combination of the choices has its trial.")
            self._trials = len(trials)
        return waiting[0] if waiting else None

    def _submit(self, pool: Pool, trial: Trial, seed: int) -> None:
        run = self._study.run_of(trial, seed)
        try:
            config = self._configure(trial.point, seed)
        except UsageError as error:  # Values that are each allowed may not go together.
            self._end(trial, "failed", str(error))
            return
        plan.record({run: config})
        beside(run, ".stop").unlink(missing_ok=True)
        self._busy[run] = trial
        pool.submit(Job(run, train_until_stopped, plan.operational(config)))

    def _ended(self, run: Path, outcome: Outcome) -> None:
        trial = self._busy.pop(run)
        if trial.state != "running" or outcome.error is None:
            return
        self._losses[run] += outcome.lost
        if outcome.lost and self._losses[run] <= self._retries:
            logger.info("%s: %s Resuming it.", run.name, outcome.error)
        else:
            self._end(trial, "failed", outcome.error)

    def _judge(self, trial: Trial) -> None:
        """Take in the marks that its runs have passed. A mark's score is a mean over seeds."""
        curves: list[list[float | None]] = []
        progress: list[float | None] = []
        for seed in self._seeds:
            curves.append(self._marks(trial, self._study.run_of(trial, seed)))
            for scores in zip(*curves, strict=False):
                known = [score for score in scores if score is not None]
                progress.append(float(np.mean(known)) if len(known) == len(scores) else None)
            if len(curves[-1]) < MARKS:
                break
        # Mark by mark, so that the verdict does not depend on how often we look.
        for count in range(len(trial.progress) + 1, len(progress) + 1):
            trial.progress, score = progress[:count], progress[count - 1]
            if score is None and count % MARKS == 0:
                return self._fail_unscored(trial, self._seeds[count // MARKS - 1])
            if count == MARKS * len(self._seeds):
                return self._end(trial, "complete")
            if self._prune and score is not None and self._study.should_prune(trial):
                return self._end(trial, "pruned")
            if count == len(progress):
                self._study.save()
        return None

    def _marks(self, trial: Trial, run: Path) -> list[float | None]:
        """The metric's latest value at each mark that the run has passed."""
        finished = folder.status(run) == "finished"  # First, since the run may end meanwhile.
        columns = as_columns(read_metrics(run / folder.METRICS))
        if "frames" not in columns:
            return [None for _ in range(MARKS) if finished]
        if trial.number not in self._frames:
            self._frames[trial.number] = self._configure(trial.point, 0).frames
        frames = columns["frames"]
        values = columns.get(self._metric, frames * np.nan)
        marks = [self._frames[trial.number] * i / MARKS for i in range(1, MARKS)]
        marks = [mark for mark in marks if mark <= frames[-1]] + [np.inf] * finished
        # A mark is passed by the first row at or after it.
        seen = (values[: np.searchsorted(frames, mark) + 1] for mark in marks)
        known = (x[np.isfinite(x)] for x in seen)
        return [float(x[-1]) if len(x) else None for x in known]

    def _fail_unscored(self, trial: Trial, seed: int) -> None:
        """The first time, the metric is probably misspelt; but some appear only in good runs."""
        first = all(each.state == "running" for each in self._study.trials)
        run = self._study.run_of(trial, seed)
        self._end(trial, "failed", f"{run.name} has no finite {self._metric}.")
        columns = as_columns(read_metrics(run / folder.METRICS))
        if first and self._metric not in columns:
            raise UsageError(
                f"{run} has no column '{self._metric}'. {suggest_column(self._metric, columns)} "
                "The study goes on with another --metric, or with this one if other runs have it."
            )

    def _end(self, trial: Trial, state: Any, error: str | None = None) -> None:
        trial.state, trial.error = state, error
        trial.score = None if error else trial.progress[-1]
        self._study.save()
        for run in (run for run, its in self._busy.items() if its is trial and state != "complete"):
            beside(run, ".stop").touch()
        ended = sum(each.state != "running" for each in self._study.trials)
        point = " ".join(f"{key}={value}" for key, value in trial.point.items())
        result = f"failed: {error}" if error else f"{state} at {trial.score:.4g}"
        logger.info("[%d/%d] Trial %d (%s) %s", ended, self._trials, trial.number, point, result)
