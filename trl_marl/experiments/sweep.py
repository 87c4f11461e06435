"""Run the product of some overrides, and bring every run to its end."""

import logging
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from trl_marl.config import Config
from trl_marl.errors import RunError, UsageError
from trl_marl.experiments import plan
from trl_marl.experiments.pools import Pool, stoppable_pool
from trl_marl.experiments.records import beside
from trl_marl.experiments.resources import Workers
from trl_marl.experiments.worker import Command, Job
from trl_marl.run import folder
from trl_marl.run.console import Interrupted
from trl_marl.run.files import write_text
from trl_marl.run.metrics import read_metrics
from trl_marl.signals import StopRequest

logger = logging.getLogger(__name__)
POLL_SECONDS = 1.0


def sweep(
    overrides: Sequence[str],
    *,
    command: Command,
    file: str | Path | None = None,
    workers: Workers = Workers(),  # noqa: B008 (frozen)
) -> None:
    """Skip the finished runs, and start or resume the rest through `command`, the CLI's `main`.

    Raises:
        RunError: once all runs have ended, if any failed.
    """
    if workers.ray_address and workers.count is not None:
        raise UsageError("A cluster is sized by --cpus-per-run and --gpus-per-run, not --workers.")
    configs = plan.plan(overrides, file)
    share = workers.allot(configs.values())
    out = next(iter(configs)).parent
    states = {run: folder.status(run) for run in configs}
    to_do = {run: config for run, config in configs.items() if states[run] != "finished"}
    new = list(states.values()).count("absent")
    logger.info(
        "Runs in %s: %d already finished, %d to resume, %d to start.",
        *(out, len(configs) - len(to_do), len(to_do) - new, new),
    )
    failures = {}
    if to_do:
        with stoppable_pool(workers, share) as (pool, stop):
            plan.record(to_do)
            for run, config in to_do.items():
                pool.submit(Job(run, command, plan.operational(config)))
            with closing(_Progress(configs)) as progress:
                failures = _drive(pool, progress, stop, workers.retries)
    if failures:
        lines = [f"  {run.name}: {why}\n    {beside(run, '.log')}" for run, why in failures.items()]
        raise RunError(
            f"{len(failures)} of {len(configs)} runs failed. The same command tries them again.\n"
            + "\n".join(lines)
        )
    logger.info("All runs have finished. Compare them with: trl-marl report %s", out)


def _drive(pool: Pool, progress: "_Progress", stop: StopRequest, retries: int) -> dict[Path, str]:
    losses: Counter[Path] = Counter()
    failures = {}
    while progress.pending:
        if stop.number:
            progress.say("Stopping: each run saves a checkpoint. The same command goes on from it.")
            raise Interrupted(stop.status)
        for job, outcome in pool.poll(POLL_SECONDS):
            if outcome.lost and stop.number:  # The signal reached it too.
                continue
            losses[job.run] += outcome.lost
            if outcome.lost and losses[job.run] <= retries:
                progress.say(f"{job.run.name}: {outcome.error} Resuming it.")
                pool.submit(job)
                continue
            if outcome.error:
                failures[job.run] = outcome.error
                write_text(beside(job.run, ".error"), outcome.error)
            progress.end(job.run, failed=bool(outcome.error))
        progress.refresh()
    return failures


class _Progress:
    """A line for each run that ends and, on a terminal, a bar over the frames of all runs."""

    def __init__(self, configs: Mapping[Path, Config]) -> None:
        self.pending = {run for run in configs if folder.status(run) != "finished"}
        self._frames = {run: config.frames for run, config in configs.items()}
        self._failed = 0
        self._bar = tqdm(
            total=sum(self._frames.values()),
            initial=self._frames_done(),
            unit=" frames",
            unit_scale=True,
            smoothing=0,
            disable=None,
            leave=False,
        )

    def say(self, message: str) -> None:
        with tqdm.external_write_mode(file=sys.stderr):
            logger.info(message)

    def end(self, run: Path, *, failed: bool) -> None:
        self.pending.remove(run)
        self._failed += failed
        self.say(f"[{self._count()}] {run.name} {'failed' if failed else 'finished'}.")

    def refresh(self) -> None:
        if not self._bar.disable:
            self._bar.n = self._frames_done()
            self._bar.set_description(f"{self._count()} runs, {self._failed} failed")

    def close(self) -> None:
        self._bar.close()

    def _count(self) -> str:
        return f"{len(self._frames) - len(self.pending)}/{len(self._frames)}"

    def _frames_done(self) -> int:
        done = 0
        for run, frames in self._frames.items():
            if run not in self.pending:
                done += frames
            elif rows := read_metrics(run / folder.METRICS):
                done += min(frames, int(rows[-1]["frames"]))
        return done
