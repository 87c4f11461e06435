"""The context that a recipe opens around its training loop."""

import logging
import math
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.data.collector import TeamCollector
from trl_marl.envs.payoffs import reward_warnings
from trl_marl.errors import RunError, UsageError
from trl_marl.run import faults, info, ranks
from trl_marl.run.assessment import Assessment
from trl_marl.run.callback import OnRow, asks_to_stop
from trl_marl.run.checkpoints import Checkpoints
from trl_marl.run.console import Interrupted
from trl_marl.run.folder import RunFolder, remove_later_files
from trl_marl.run.policies import PolicyFiles
from trl_marl.run.reporter import Reporter
from trl_marl.run.resuming import find_edits, keep_old_best, load_parts, report_edits
from trl_marl.run.returns import EpisodeReturns, return_columns
from trl_marl.run.seeds import Generators, Stream, derive_seed, seed_globally
from trl_marl.run.sources import Sources
from trl_marl.run.timing import PHASES, Clock, column_of
from trl_marl.signals import Overdue, StopRequest
from trl_marl.team import Roster

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schedule:
    """How long a run is, and how often it is saved."""

    frames: int
    checkpoint_interval: float | None  # seconds; None adapts it to what a checkpoint costs
    checkpoints_kept: int


class Run:
    """Yields batches to train on. Between two, it checks, evaluates, logs and checkpoints.

    Args:
        path: the run folder.
        config: the text of its ``config.yaml``.
        facts: further entries for its ``run.json``.
        sources: the user's own code, which is recorded, and compared on resume.
        resume: whether the folder holds this run already.
        parts: everything else with a ``state_dict`` that training changes, by name.
        assessment: its evaluations and videos.
        counted: the envs whose episodes make the ``train/`` columns; by default all.
        own_returns: whether each agent learns its own return, for the warnings about rewards.
        on_row: gets each row once it is written. If it returns True, the loop ends.
        on_open: may add files to the folder, on the first rank, before training starts.
    """

    def __init__(
        self,
        path: Path,
        *,
        config: str,
        facts: Mapping[str, Any],
        sources: Sources,
        resume: bool,
        seed: int,
        schedule: Schedule,
        roster: Roster,
        policy: nn.Module,
        collector: TeamCollector,
        parts: Mapping[str, Any],
        assessment: Assessment,
        reporter: Reporter,
        counted: slice | None = None,
        own_returns: bool = False,
        on_row: OnRow | None = None,
        on_open: Callable[[], None] = lambda: None,
    ) -> None:
        self.path = path
        self.frames = 0  # Collected so far by all ranks, the current batch included.
        num_envs = collector.env.batch_size.numel()
        self._batch_frames = num_envs * collector.steps * ranks.count()
        self.total_frames = math.ceil(schedule.frames / self._batch_frames) * self._batch_frames
        self._config, self._facts, self._resume, self._seed = config, facts, resume, seed
        self._schedule, self._roster, self._sources = schedule, roster, sources
        self._policy, self._collector = policy, collector
        self._assessment, self._reporter, self._own_returns = assessment, reporter, own_returns
        self._counted, counted_envs = counted, len(range(num_envs)[counted or slice(None)])
        self._envs_per_counted = num_envs / max(counted_envs, 1)
        self._on_row, self._on_open, self._told_to_stop = on_row, on_open, False
        self._warned: set[str] = set()
        self._device = torch.device(collector.env.device or "cpu")
        self._writes = ranks.rank() == 0

        self._columns = _own_columns(roster)
        self._folder = RunFolder(path)
        self._checkpoints = Checkpoints(path, schedule.checkpoints_kept)
        self._clock = Clock(self._device, schedule.checkpoint_interval)
        known = getattr(collector.base_env, "info_keys", None)
        self._returns = EpisodeReturns(roster, counted_envs, self._device, known)
        self._policies = PolicyFiles(path, policy, ranked=len(roster.teams) == 1)
        self._generators = Generators(self._device)
        self._parts = {"policy": policy, "collector": collector, **parts}
        self._parts |= {
            "run.returns": self._returns,
            "run.policies": self._policies,
            "run.budget": assessment.budget,
            "run.clock": self._clock,
            "run.generators": self._generators,  # Last: loading another part may draw.
        }
        self._stop = StopRequest(has_deadline=True)
        self._exits = ExitStack()
        self._saved_frames = self._logged_frames = 0
        # The iteration in progress.
        self._entries: faults.Entries = {}
        self._readings: dict[str, Tensor] = {}
        self._metrics: dict[str, Any] = {}
        self._info: dict[info.Figure, Tensor] = {}
        self._unassessed: dict[str, float] = {}  # its row, while the policy is evaluated

    @property
    def progress(self) -> float:
        """The share of the run that was done before the current batch: 0 first, and below 1."""
        return max(self.frames - self._batch_frames, 0) / self.total_frames

    def log(self, metrics: Mapping[str, Tensor | float]) -> None:
        """Add scalars to this iteration's row. Tensors stay on the device until it ends."""
        for name, value in metrics.items():
            if isinstance(value, Tensor) and value.numel() != 1:
                raise UsageError(f"The metric '{name}' has shape {list(value.shape)}, not [].")
            if name in self._columns:
                raise UsageError(f"The run logs '{name}' itself. Give the metric another name.")
        self._metrics.update(metrics)

    def __enter__(self) -> "Run":
        with ExitStack() as exits:
            exits.callback(self._release)
            exits.enter_context(self._stop)
            try:
                self._open()
            except Overdue:
                raise self._left() from None
            self._exits = exits.pop_all()
        self._clock.start()
        return self

    def _open(self) -> None:
        seed_globally(derive_seed(self._seed, Stream.TRAINING, ranks.rank()))
        if self._resume:
            ranks.on_first(self._folder.reopen)
            self._restore()
        # Else no new setting is ever used.
        if self.frames < self.total_frames or self._unassessed:
            ranks.on_first(self._record_start)
        with self._generators.preserved():  # Some loggers draw a name.
            ranks.on_first(self._start_writing)

    def __iter__(self) -> Iterator[TensorDictBase]:
        if self._unassessed:
            with self._stop.shielded():
                self._write_row(self._unassessed)
                self._save(again=True)
        batches = self._collector.iterator()
        while self.frames < self.total_frames and not self._told_to_stop:
            self._collector.set_progress(self.frames / self.total_frames)
            batch = next(batches)
            self.frames += self._batch_frames
            self._entries = faults.watched_entries(batch)
            counted = batch if self._counted is None else batch[self._counted]
            self._readings = {
                "episodes": self._returns.add(counted),
                "batch": faults.probe(self._entries.values()),
            }
            self._info = self._returns.info.add(counted.get(keys.NEXT)) if len(counted) else {}
            self._watch_rewards(batch)
            self._clock.lap("collect")
            yield batch
            del batch, counted
            self._end_iteration()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._stop.lift_deadline()
        with self._exits:
            try:
                if error is None:
                    self._finish()
            except Exception as failure:
                error = failure
            # A signal to a whole job may have ended another rank first.
            if isinstance(error, Overdue) or (self._stop.number and ranks.is_lost_contact(error)):
                raise self._left() from None
            if isinstance(error, Exception):
                raise self._fail(error)

    def _left(self) -> Interrupted:
        """Stop in the middle of an iteration."""
        if self._unassessed and ranks.count() == 1:  # Evaluating has changed nothing.
            self._save()
        kept = f"The checkpoint at {self._saved_frames:,} frames is kept"
        logger.warning(
            "Stopped in the middle of an iteration, which there was no time to finish. %s. To go "
            "on: %s",
            *(kept if self._saved_frames else "There is no checkpoint yet", self._resume_command()),
        )
        return Interrupted(self._stop.status)

    def _record_start(self) -> None:
        facts = {**self._facts, "sources": self._sources.describe()}
        (self._folder.start if self._resume else self._folder.create)(self._config, **facts)
        self._sources.copy_into(self.path)

    def _watch_rewards(self, batch: TensorDictBase) -> None:
        """On iterations 1, 2, 4, ...: some rewards are paid only once the agents have learnt."""
        if self._writes and (self.frames // self._batch_frames).bit_count() == 1:
            for finding, warning in reward_warnings(batch, self._roster, self._own_returns).items():
                if finding not in self._warned:
                    self._warned.add(finding)
                    logger.warning(warning)

    def _start_writing(self) -> None:
        remove_later_files(self.path, self.frames)
        self._on_open()
        iterations = self.frames // self._batch_frames - bool(self._unassessed)
        self._reporter.start(
            self._columns, iterations * self._batch_frames, iterations, self.total_frames
        )
        if self.frames:
            self._policies.save(self.frames)
        else:
            self._policies.remove()

    def _restore(self) -> None:
        state = self._checkpoints.load()
        if state is None:
            logger.info("%s has no checkpoint yet: starting again from its config.", self.path)
            return
        # A run may end where its checkpoint is only if that row had the final evaluation.
        if state["frames"] > self.total_frames - (not state["last"]):
            raise UsageError(f"{self.path} is at {state['frames']:,} frames. Ask for more frames.")
        edits = {}
        if state["frames"] < self.total_frames:
            edits = ranks.on_first(lambda: find_edits(self._sources, state, self.path))
        load_parts(self._parts, state["parts"], edits, self.path)
        self.frames = self._saved_frames = self._logged_frames = state["frames"]
        self._unassessed = state.get("unassessed", {})
        logger.info("Resuming at %s frames.", f"{self.frames:,}")
        if edits:
            report_edits(edits)
            if any(setting.startswith("task.") for setting in edits):
                ranks.on_first(lambda: keep_old_best(self.path, self.frames))
                self._policies.load_state_dict({"best": None})
        elif self._collector.lost_episodes:
            logger.warning(
                "This environment's state cannot be saved: its episodes restart, and the ones "
                "that were cut count as truncated."
            )
        if self._collector.lost_episodes:
            self._collector.set_progress(self.frames / self.total_frames)
            self._collector.restart(derive_seed(self._seed, Stream.ENV, ranks.rank(), self.frames))
            for part in self._parts.values():
                if hasattr(part, "mark_cut"):
                    part.mark_cut()

    def _end_iteration(self) -> None:
        readings, metrics = self._read_device()
        self._check(readings, metrics)
        self._entries, self._readings, self._metrics = {}, {}, {}
        self._clock.lap("update")
        last = self.frames >= self.total_frames
        # Ranks may have seen different keys, so these travel as objects, and only if there are any.
        seen = ranks.on_each(lambda: info.totals(self._info)) if any(readings["info"]) else []
        row: dict[str, float] = {}
        if self._writes:
            episodes, *sums = readings["episodes"]
            self._assessment.budget.count_training(round(episodes * self._envs_per_counted))
            row = {"frames": self.frames}
            if episodes:
                row |= return_columns("train", [x / episodes for x in sums], self._roster)
            row |= {f"train/{figure}": value for figure, value in info.means(seen).items()}
            row |= metrics
        with self._stop.shielded():
            self._write_row(row)
            # Alone, it need not wait an iteration to hear of a signal during the evaluation.
            asked = any(readings["stop"]) or (self._stop.number and ranks.count() == 1)
            if (stopping := asked and not last) or any(readings["checkpoint"]):
                self._save()
            if stopping:
                logger.info("Stopped and saved. To go on: %s", self._resume_command())
                raise Interrupted(self._stop.status)
            if last:
                self._stop.lift_deadline()

    def _write_row(self, row: dict[str, float]) -> None:
        if self._writes:
            self._folder.require_lock()
            self._unassessed = row
            with self._stop.shielded(False):
                evaluated = self._assess()
            self._unassessed = {}
            self._clock.lap("evaluate")
            row = {"frames": self.frames} | evaluated | self._clock.take_row() | row
            self._reporter.log(row)
        self._logged_frames = self.frames
        if self._on_row is not None:
            self._call_back(self._on_row, row)

    def _call_back(self, on_row: OnRow, row: dict[str, float]) -> None:
        try:
            self._told_to_stop = ranks.on_first(lambda: asks_to_stop(on_row, row, self._generators))
        except Exception:
            if ranks.count() == 1:  # The run itself is sound, so none of it need be lost.
                self._save()
            raise
        self._clock.lap("evaluate")
        if self._told_to_stop and self.frames < self.total_frames:
            logger.info("The callback stopped the run. To go on: %s", self._resume_command())

    def _read_device(self) -> tuple[dict[str, list[float]], dict[str, float]]:
        """The iteration's one read from the device, and the ranks' one exchange of news."""
        readings = {
            **self._readings,
            "weights": faults.probe(self._policy.parameters()),
            "info": bool(self._info),
            "stop": bool(self._stop.number),
            "checkpoint": self._writes and self._clock.checkpoint_is_due(),
        }
        tensors = [
            torch.as_tensor(value, dtype=torch.float64, device=self._device).detach().reshape(-1)
            for value in (*readings.values(), *self._metrics.values())
        ]
        numbers = iter(ranks.total(torch.cat(tensors)).tolist())
        sizes = zip(readings, map(len, tensors), strict=False)
        sums = {name: [next(numbers) for _ in range(size)] for name, size in sizes}
        return sums, {name: next(numbers) / ranks.count() for name in self._metrics}

    def _check(self, readings: Mapping[str, list[float]], metrics: Mapping[str, float]) -> None:
        if not math.isfinite(readings["batch"][0]):
            found = ranks.on_each(lambda: faults.explain_entries(self._entries))
            rank, problem = next((rank, text) for rank, text in enumerate(found) if text)
            raise self._diverged(f"{problem} of rank {rank}" if len(found) > 1 else problem)
        faults.raise_env_faults(self._collector.base_env)
        if metric := faults.explain_metrics(metrics):
            raise self._diverged(metric)
        if not math.isfinite(readings["weights"][0]):
            raise self._diverged("The update left non-finite weights (NaN or inf) in the policy")

    def _diverged(self, problem: str) -> RunError:
        kept = f"The last good checkpoint, at {self._saved_frames:,} frames, is kept."
        return faults.NonFiniteError(
            f"{problem}, in the iteration after {self._logged_frames:,} frames. "
            + (kept if self._saved_frames else "There is no checkpoint yet.")
        )

    def has_passed(self, interval: int) -> bool:
        """Whether the current batch reaches a multiple of so many frames."""
        return self.frames // interval > (self.frames - self._batch_frames) // interval

    def _assess(self) -> dict[str, float]:
        def is_due(interval: int) -> bool:
            return self.frames >= self.total_frames or self.has_passed(interval)

        if file := self._assessment.film(self.path, self.frames, self.progress, is_due):
            self._reporter.log_video(file, self.frames)
        columns = self._assessment.evaluate(self.frames, self.total_frames, self.progress, is_due)
        if columns:
            self._policies.consider(self.frames, columns["eval/return"])
        return columns

    def _save(self, again: bool = False) -> None:
        if self._saved_frames == self.frames and not again:
            return
        ranks.on_first(self._folder.require_lock)
        ranks.on_first(self._reporter.metrics.sync)
        parts = {name: part.state_dict() for name, part in self._parts.items()}
        state = {"frames": self.frames, "last": self.frames >= self.total_frames, "parts": parts}
        state |= {"unassessed": self._unassessed} if self._unassessed else {}
        self._checkpoints.save(state | {"sources": self._sources.describe()}, self.frames)
        self._saved_frames = self.frames
        ranks.on_first(lambda: self._policies.save(self.frames))
        self._clock.checkpoint_done()

    def _finish(self) -> None:
        if self._readings:  # The recipe left the loop early.
            self._end_iteration()
        self._save()
        if self._writes:
            if self.frames >= self.total_frames:
                self._folder.set_status("finished")
            self._reporter.close("finished" if self.frames >= self.total_frames else "unfinished")
            logger.info("%s. The run is in %s", self._clock.summary(self.frames), self.path)

    def _fail(self, error: Exception) -> Exception:
        """Record the failure, and give the error that explains it best."""
        if ranks.is_lost_contact(error):
            error = RunError(
                f"Lost contact with another rank, which died or hung: {str(error).splitlines()[0]}"
            )
        elif not isinstance(error, faults.NonFiniteError):
            # A NaN often makes a simulator or a distribution raise before our own check is read.
            current = faults.watched_entries(self._collector.current_step)
            problem = faults.explain_entries(self._entries)
            if problem := problem or faults.explain_entries(current, has_time=False):
                error = self._diverged(problem)
        if not self._writes:
            return error
        self._reporter.close("failed")
        if isinstance(error, UsageError) and not (self._resume or self._logged_frames):
            self._folder.discard()
        else:
            with suppress(RunError):  # The disk may be full.
                self._folder.set_status("failed", str(error) or repr(error))
        return error

    def _release(self) -> None:
        self._reporter.close("unfinished")
        self._assessment.close()
        self._folder.release()
        self._collector.shutdown(raise_on_error=False)

    def _resume_command(self) -> str:
        script = self._facts.get("script")
        command = ["python", script, "--resume"] if script else ["trl-marl", "resume"]
        return shlex.join([*command, str(self.path)])


def _own_columns(roster: Roster) -> list[str]:
    evaluated, trained = (return_columns(x, [0] * len(roster), roster) for x in ("eval", "train"))
    times = map(column_of, PHASES)
    return ["frames", "seconds", *evaluated, "eval/episode_length", *trained, *times]
