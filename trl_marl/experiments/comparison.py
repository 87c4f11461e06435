"""Sort runs into methods and tasks, and compare the methods."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from trl_marl.config.code import CODE_SETTINGS, run_wide
from trl_marl.config.text import is_under
from trl_marl.errors import UsageError, suggest
from trl_marl.experiments import statistics
from trl_marl.experiments.results import RETURN, RunResult, require_column
from trl_marl.experiments.settings import (
    OWN_CODE,
    Settings,
    defines_task,
    describe,
    differing,
    distinguishing,
    is_operational,
    spell,
)
from trl_marl.experiments.statistics import Estimate
from trl_marl.run.folder import CONFIG

STATISTICS = {
    "iqm": statistics.interquartile_mean,
    "mean": statistics.mean,
    "median": statistics.median,
}
CURVE_POINTS = 100


class Comparison:
    """Runs pooled over seeds, and over nothing else.

    A task is a task name with its arguments. A method is an algorithm; where two of its runs on
    one task differ in a setting, each value makes a method, as in "mappo (algo.lr=0.001)".

    Args:
        metric: the column of `metrics.csv` that is compared, and that "return" below stands for.
        minimise: whether lower is better, so that the lower bound scores 1.

    Attributes:
        runs: all the runs that were given.
        labels: the method and task of each run whose config could be read.
        left_out: why each run that does not count was left out.
        cells: the runs that count, one for each seed, by `(method, task)`.
        methods, tasks: the sorted names that occur in `cells`.
        bounds: for each task, the returns that score 0 and 1. Unless given, they are the lowest
            and highest of any evaluation on the task.
    """

    def __init__(
        self,
        runs: Iterable[RunResult],
        *,
        bounds: Mapping[str, tuple[float, float]] | None = None,
        metric: str = RETURN,
        minimise: bool = False,
    ) -> None:
        self.metric, self.minimise = metric, minimise
        self.runs = [run.by(metric) for run in runs]
        if metric != RETURN:
            require_column(self.runs, metric)
        self.labels = _label([run for run in self.runs if run.settings])
        self.left_out = {run: run.problem for run in self.runs if run.problem}
        self.cells: dict[tuple[str, str], list[RunResult]] = {}
        for run in self.runs:
            if run.problem:
                continue
            cell = self.cells.setdefault(self.labels[run], [])
            if twins := [other for other in cell if other.settings["seed"] == run.settings["seed"]]:
                self.left_out[run] = f"It repeats {twins[0].path.name}: same settings, same seed."
            else:
                cell.append(run)
        self.methods = sorted({method for method, _ in self.cells})
        self.tasks = sorted({task for _, task in self.cells})
        self.bounds = {task: self._range_of_returns(task) for task in self.tasks}
        for task, (low, high) in (bounds or {}).items():
            if task not in self.tasks:
                raise UsageError(f"There is no task '{task}' to bound. {suggest(task, self.tasks)}")
            if not -np.inf < low < high < np.inf:
                raise UsageError(f"The bounds of {task} must be finite, with the lower one first.")
            self.bounds[task] = (low, high)

    def final_returns(self, method: str, task: str) -> np.ndarray:
        """The last evaluation of each seed, `[seeds]`."""
        return np.array([run.returns[-1] for run in self._cell(method, task)])

    def final_return(self, method: str, task: str) -> Estimate:
        """The interquartile mean of `final_returns`."""
        return statistics.estimate(STATISTICS["iqm"], [self.final_returns(method, task)])

    def ranking(self, task: str) -> dict[str, int]:
        """The place of each method by `final_return`, from 1, best first. Ties share a place."""
        if task not in self.tasks:
            raise UsageError(f"There is no finished run on '{task}'. {suggest(task, self.tasks)}")
        cells = (runs for (_, its_task), runs in self.cells.items() if its_task == task)
        if any(run.averages_opposed_teams(self.metric) for runs in cells for run in runs):
            raise UsageError(
                f"The teams of {task} are opposed, so their mean ranks nothing. Use the metric "
                f"{self.metric}/GROUP, or in Python the runs of RunResult.by_team()."
            )
        sign = 1 if self.minimise else -1
        costs = {
            method: sign * float(self.final_return(method, task).value)
            for method in self.methods
            if (method, task) in self.cells
        }
        order = sorted(costs.values())
        return {m: order.index(costs[m]) + 1 for m in sorted(costs, key=costs.__getitem__)}

    def curve(
        self, method: str, task: str, x: Literal["frames", "seconds"] = "frames"
    ) -> tuple[np.ndarray, Estimate]:
        """Points on the x axis, and the interquartile mean return at each.

        Each run is interpolated between its evaluations, and keeps its last return once it ends.
        """
        if x not in ("frames", "seconds"):
            raise UsageError(f"A curve is against 'frames' or 'seconds', not '{x}'.")
        runs = self._cell(method, task)
        axes = [getattr(run, x) for run in runs]
        grid = np.unique(np.concatenate(axes))
        grid = grid[grid >= max(axis[0] for axis in axes)]
        if len(grid) > CURVE_POINTS:
            grid = np.linspace(grid[0], grid[-1], CURVE_POINTS)
        returns = np.stack([np.interp(grid, getattr(run, x), run.returns) for run in runs], axis=-1)
        return grid, statistics.estimate(STATISTICS["iqm"], [returns])

    def aggregate(
        self, method: str, tasks: Sequence[str] | None = None, statistic: str = "iqm"
    ) -> Estimate:
        """The "iqm", "mean" or "median" score on `tasks`, by default all of them."""
        if statistic not in STATISTICS:
            raise UsageError(f"Unknown statistic '{statistic}'. {suggest(statistic, STATISTICS)}")
        return statistics.estimate(STATISTICS[statistic], self._scores(method, tasks))

    def profile(
        self, method: str, thresholds: ArrayLike, tasks: Sequence[str] | None = None
    ) -> Estimate:
        """The fraction of runs that score above each threshold."""
        return statistics.performance_profile(self._scores(method, tasks), thresholds)

    def improvement(self, method: str, other: str, tasks: Sequence[str] | None = None) -> Estimate:
        """The probability that a run of `method` beats a run of `other`."""
        first, second = self._scores(method, tasks), self._scores(other, tasks)
        return statistics.probability_of_improvement(first, second)

    def _cell(self, method: str, task: str) -> list[RunResult]:
        if (method, task) not in self.cells:
            having = [name for name, its_task in self.cells if its_task == task]
            hint = suggest(method, having) if having else suggest(task, self.tasks)
            raise UsageError(f"There is no finished run of '{method}' on '{task}'. {hint}")
        return self.cells[method, task]

    def _range_of_returns(self, task: str) -> tuple[float, float]:
        cells = [runs for (_, its_task), runs in self.cells.items() if its_task == task]
        returns = np.concatenate([run.returns for runs in cells for run in runs])
        return float(returns.min()), float(returns.max())

    def _scores(self, method: str, tasks: Sequence[str] | None) -> list[np.ndarray]:
        scores = []
        for task in self.tasks if tasks is None else tasks:
            returns, (low, high) = self.final_returns(method, task), self.bounds[task]
            gain = high - returns if self.minimise else returns - low
            scores.append(gain / (high - low) if high > low else returns * 0)
        return scores


def _label(runs: Sequence[RunResult]) -> dict[RunResult, tuple[str, str]]:
    played = {run: _select(run.settings, defines_task) for run in runs}
    tasks = _name_variants(played, "task.name", within=lambda run: None)

    # An operational setting is a method's own if one seed was run with two values of it.
    aims = {run: _select(run.settings, lambda key: not is_operational(key)) for run in runs}
    repeats = _group(runs, lambda run: describe(aims[run], sorted(aims[run])))
    swept = {key for same in repeats for key in differing([run.settings for run in same])}

    def defines_method(key: str) -> bool:
        return key in swept or not (key == "seed" or defines_task(key) or is_operational(key))

    trained = {run: _select(run.settings, defines_method) for run in runs}
    methods = _name_variants(trained, "algo.name", within=tasks.get)
    return {run: (methods[run], tasks[run]) for run in runs}


def _name_variants(
    settings: Mapping[RunResult, Settings], name_key: str, within: Callable[[RunResult], Hashable]
) -> dict[RunResult, str]:
    """Each run's name, with the settings that set it apart from namesakes in the same `within`."""
    names = {}
    for namesakes in _group(settings, lambda run: spell(settings[run], name_key)):
        # A run that never started has not settled its `auto`s, and must not split the others.
        started = [run for run in namesakes if (run.path / CONFIG).exists()]
        keys = distinguishing([[settings[run] for run in runs] for runs in _group(started, within)])
        # Settings may be tuned for each task, but other code is another method on any.
        code = [_select(settings[run], lambda key: is_under(key, OWN_CODE)) for run in started]
        keys = list(dict.fromkeys([*distinguishing([code]), *keys]))
        shown = _without_folders({run: settings[run] for run in namesakes})
        for run in namesakes:
            name = spell(settings[run], name_key)
            names[run] = f"{name} ({describe(shown[run], keys)})" if keys else name
    return names


def _without_folders(settings: Mapping[RunResult, Settings]) -> dict[RunResult, Settings]:
    """The user's files by name alone, where that tells them apart as well as their paths do."""
    short = dict(settings)
    named = {key for its in settings.values() for key in its}
    for key in (key for key in named if run_wide(key) in (*CODE_SETTINGS, "script")):
        paths = {run: str(its[key]) for run, its in settings.items() if its.get(key)}
        names = {run: PurePath(path).name for run, path in paths.items()}
        if len(set(names.values())) == len(set(paths.values())):
            short |= {run: {**short[run], key: name} for run, name in names.items()}
    return short


def _select(settings: Settings, wanted: Callable[[str], bool]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if wanted(key)}


def _group(runs: Iterable[RunResult], by: Callable[[RunResult], Hashable]) -> list[list[RunResult]]:
    groups = defaultdict(list)
    for run in runs:
        groups[by(run)].append(run)
    return list(groups.values())
