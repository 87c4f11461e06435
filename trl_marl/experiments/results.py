"""Read the run folders under a directory."""

import csv
import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from trl_marl.errors import UsageError, suggest
from trl_marl.experiments.records import beside, planned_runs, sweep_error
from trl_marl.experiments.settings import read_settings
from trl_marl.run import folder
from trl_marl.run.metrics import as_columns, read_metrics

RETURN = "eval/return"
MOVING = "its own opponents"


@dataclass(eq=False)
class RunResult:
    """One run. `frames`, `seconds` and `returns` have an entry for each evaluation.

    `status` is "finished", "unfinished", "failed", "not started" or "unreadable", and `problem`
    says why the run has no final return, if it has none. `settings` is the flat config.
    `metrics` has each column of `metrics.csv`, `[iterations]`, with NaN where a cell is empty.
    `progress` is None with one team. With several it has, for each that learned, the `column` of
    its return against a fixed opponent, and whom that is `against`.
    """

    path: Path
    status: str
    settings: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    frames: np.ndarray = field(default_factory=lambda: np.empty(0))
    seconds: np.ndarray = field(default_factory=lambda: np.empty(0))
    returns: np.ndarray = field(default_factory=lambda: np.empty(0))
    group_returns: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, np.ndarray] = field(default_factory=dict)
    progress: dict[str, dict[str, str]] | None = None

    def by_team(self) -> list["RunResult"]:
        """With several teams, a run for each that learned, as a task of its own. Else itself."""
        if self.progress is None:
            return [self]
        trained = (x for x in self.group_returns if x not in self.settings.get("frozen", ()))
        moving = {x: {"column": f"{RETURN}/{x}", "against": MOVING} for x in trained}
        runs = []
        for team, own in (self.progress or moving).items():
            name = f"{self.settings['task.name']} as {team} against {own['against']}"
            run = replace(
                self.by(own["column"]),
                settings=self.settings | {"task.name": name, "task.opponent": own.get("source")},
            )
            run.metrics = self.metrics | {RETURN: self.metrics.get(own["column"], np.empty(0))}
            runs.append(replace(run, progress=None))
        return runs

    def averages_opposed_teams(self, metric: str) -> bool:
        by_group = (f"{metric}/{name}" in self.metrics for name in self.group_returns)
        return self.progress is not None and any(by_group)

    def by(self, metric: str) -> "RunResult":
        """This run with another column in the place of the return."""
        if metric == RETURN:
            return self
        values = self.metrics.get(metric, np.empty(0))
        (rows,) = np.nonzero(~np.isnan(values))
        problem = self.problem
        if self.status == "finished":
            problem = None
            if not len(rows):
                problem = f"It has no {metric}."
            elif metric.startswith("eval/") and rows[-1] != len(values) - 1:
                problem = f"Its final evaluation has no {metric}."
            elif not np.isfinite(values[rows]).all():
                problem = f"It has a {metric} that is not finite."
        frames, seconds = (self.metrics.get(x, np.empty(0))[rows] for x in ("frames", "seconds"))
        return replace(self, problem=problem, frames=frames, seconds=seconds, returns=values[rows])


def suggest_column(name: str, columns: Iterable[str]) -> str:
    """A sentence that points to the columns that end in `name`, or else to the closest."""
    columns = list(columns)
    if longer := sorted(column for column in columns if column.endswith(f"/{name}")):
        return f"Did you mean {' or '.join(longer)}?"
    return suggest(name, columns)


def require_column(runs: Iterable[RunResult], name: str) -> None:
    columns = {column for run in runs for column in run.metrics}
    if columns and name not in columns:
        raise UsageError(f"No run has the column '{name}'. {suggest_column(name, columns)}")


def load_runs(directory: str | os.PathLike[str]) -> list[RunResult]:
    """Every run at any depth under `directory`, with those that a sweep has yet to start."""
    root = Path(directory)
    if not root.is_dir():
        raise UsageError(f"{root} is not a folder. Give the `out` of a sweep, or a folder of runs.")
    paths: set[Path] = set()
    seen: set[Path] = set()
    for name, children, files in os.walk(root, followlinks=True):
        path = Path(name)
        children.sort()
        if path.resolve() in seen:
            children.clear()
        elif folder.CONFIG in files and (folder.METRICS in files or folder.RECORD in files):
            paths.add(path)
            children.clear()
        else:
            paths.update(planned_runs(path))
        seen.add(path.resolve())
    if not paths:
        raise UsageError(f"There are no runs under {root}. Give the `out` of a sweep or of a run.")
    runs = [_load(path) for path in sorted(paths)]
    _tell_versions_apart(runs)
    return runs


def _tell_versions_apart(runs: list[RunResult]) -> None:
    """Runs that name one file, which was edited between them, are not seeds of one experiment."""
    users: dict[tuple[str, str], dict[RunResult, str]] = defaultdict(dict)
    for run in runs:
        with suppress(UsageError):
            for setting, source in folder.read_record(run.path).get("sources", {}).items():
                users[setting, source["reference"]][run] = source["sha256"][:8]
    for (setting, _), versions in users.items():
        for run, version in versions.items() if len(set(versions.values())) > 1 else ():
            run.settings |= {f"{setting}.sha256": version} if run.settings else {}


def _load(path: Path) -> RunResult:
    try:
        return _read(path)
    except (OSError, ValueError, KeyError, csv.Error, yaml.YAMLError) as error:
        return RunResult(path, "unreadable", problem=f"{type(error).__name__}: {error}")


def _read(path: Path) -> RunResult:
    error = sweep_error(path)
    if not (path / folder.CONFIG).exists():
        status, why = ("failed", error) if error else ("not started", "No sweep has reached it.")
        return RunResult(path, status, read_settings(beside(path, ".yaml")), why)

    settings = read_settings(path / folder.CONFIG)
    record = folder.read_record(path)
    status = record["status"]
    # Not in the config, but a recipe of one's own or a larger joined batch is another method.
    if record.get("script"):
        settings["script"] = record["script"]
    if record.get("ranks", 1) > 1:
        settings["ranks"] = record["ranks"]
    rows = read_metrics(path / folder.METRICS)
    evaluated = [row for row in rows if row.get(RETURN)]
    frames, seconds, returns = (
        np.array([float(row[column]) for row in evaluated])
        for column in ("frames", "seconds", RETURN)
    )
    groups = {
        column.removeprefix(RETURN + "/"): float(value)
        for row in evaluated[-1:]
        for column, value in row.items()
        if column.startswith(RETURN + "/") and value
    }
    problem = None
    if status == "failed" or (error and status != "finished"):
        status, problem = "failed", error or record.get("error") or "It gave no reason."
    elif status != "finished":
        problem = f"It has got to {rows[-1]['frames'] if rows else 0} frames."
    elif not evaluated or evaluated[-1] is not rows[-1]:
        problem = "Its final policy was not evaluated."
    elif not np.isfinite(returns).all():
        problem = "It has a return that is not finite."
    progress = record.get("progress", {}) if len(groups) > 1 and _is_opposed(path, record) else None
    return RunResult(
        path,
        status,
        settings,
        problem,
        frames,
        seconds,
        returns,
        groups,
        as_columns(rows),
        progress,
    )


def _is_opposed(run: Path, record: dict[str, Any]) -> bool:
    """Format 1 names no teams. But only with one does the best policy come with a return."""
    if "teams" in record:
        return len(record["teams"]) > 1
    from trl_marl.run.tensor_files import DamagedFileError, load_tensors

    with suppress(DamagedFileError, OSError):
        return "return" not in load_tensors(run / folder.BEST_POLICY)
    return False
