"""What the report of a folder of runs says, section by section."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from trl_marl.errors import UsageError, import_extra
from trl_marl.experiments import figures, other_columns
from trl_marl.experiments.comparison import Comparison
from trl_marl.experiments.page import Page
from trl_marl.experiments.results import MOVING, RETURN, RunResult, load_runs, require_column
from trl_marl.experiments.settings import defines_task, differing, spell
from trl_marl.experiments.statistics import RESAMPLES, Estimate
from trl_marl.experiments.tables import Cell, Table, show

logger = logging.getLogger(__name__)
AGGREGATES = {"iqm": "Interquartile mean", "median": "Median", "mean": "Mean"}
FEW_SEEDS = 5


def write_report(
    directory: str | Path,
    out: str | Path | None = None,
    *,
    metric: str = RETURN,
    minimise: bool = False,
    plot: Sequence[str] | None = None,
) -> Path:
    """Write the report of the runs under `directory`, by default in its folder `report`.

    Methods are ranked by the column `metric`. The columns in `plot` are shown beside it; by
    default those are the return and the evaluations' info.
    """
    import_extra("scipy", "report")
    directory = Path(directory).expanduser()
    runs = load_runs(directory)
    if metric == RETURN:  # The mean over opposed teams says nothing of who is better.
        runs = [each for run in runs for each in run.by_team()]
    comparison = Comparison(runs, metric=metric, minimise=minimise)
    for column in plot or ():
        require_column(runs, column)
    page = Page(f"Report: {directory.resolve().name}")
    # The methods that appear in the most plots get the clearest lines.
    counts = Counter(method for method, _ in sorted(comparison.cells))
    painter = figures.Painter([method for method, _ in counts.most_common()])
    with figures.style():
        _summary(page, comparison)
        _left_out(page, comparison, directory)
        if comparison.cells:
            _final_returns(page, comparison)
            _curves(page, comparison, painter)
            other_columns.add_section(page, comparison, runs, plot, painter)
            _scores(page, comparison, painter)
            _settings(page, comparison)
        _all_runs(page, comparison, directory)
    out = Path(out).expanduser() if out else directory / "report"
    try:
        return page.write(out)
    except OSError as error:
        raise UsageError(f"Cannot write to {out} ({error}). Choose a folder with --out.") from None


def _noun(comparison: Comparison) -> str:
    """What is compared, for the middle of a sentence."""
    return "return" if comparison.metric == RETURN else comparison.metric


def _title(comparison: Comparison) -> str:
    return "Return" if comparison.metric == RETURN else comparison.metric


def _summary(page: Page, comparison: Comparison) -> None:
    counts = Counter({run.path: run.status for run in comparison.runs}.values())
    states = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    page.paragraph(
        f"Runs: {states}. Methods: {len(comparison.methods)}. Tasks: {len(comparison.tasks)}. "
        f"Brackets, bands and bars are 95% intervals from {RESAMPLES} bootstrap resamples of the "
        "seeds, stratified by task."
    )
    own_code = {
        task: Path(str(code)).name
        for (_, task), runs in sorted(comparison.cells.items())
        if (code := runs[0].settings.get("task.scenario") or runs[0].settings.get("task.factory"))
    }
    if named := [f"{task} is {code}." for task, code in own_code.items() if code not in task]:
        page.paragraph("The task " + " The task ".join(named))
    for warning in _warnings(comparison):
        logger.warning(warning)
        page.warning(warning)


def _warnings(comparison: Comparison) -> list[str]:
    warnings = []
    left_out, runs = (
        len({x.path for x in each}) for each in (comparison.left_out, comparison.runs)
    )
    if left_out:
        warnings.append(
            f"{left_out} of {runs} runs are left out of every "
            "figure and statistic. If runs failed by diverging, the rest flatter their method."
        )
    if any(MOVING in task for task in comparison.tasks):
        warnings.append(
            "Some runs share no fixed opponent, so a higher return may only mean a weaker one. "
            "Compare those with `trl-marl crossplay`."
        )
    seeds = min(map(len, comparison.cells.values()), default=FEW_SEEDS)
    if seeds < FEW_SEEDS:
        warnings.append(
            f"Some results rest on as few as {seeds} seed{'s' * (seeds > 1)}. With one seed there "
            f"is no interval, and with under {FEW_SEEDS} a task's interval is too narrow."
        )
    pooled = [differing([run.settings for run in runs]) for runs in comparison.cells.values()]
    if keys := sorted({key for keys in pooled for key in keys} - {"seed"}):
        warnings.append(
            f"Seeds were pooled although they differ in {', '.join(keys)}. This can change their "
            "speed and noise, so read the curves against time with care."
        )
    return warnings


def _identity(comparison: Comparison, run: RunResult, directory: Path) -> list[Cell]:
    method, task = comparison.labels.get(run, (None, None))
    name = os.path.relpath(run.path, directory)
    return [name, task, method, run.settings.get("seed"), run.status]


def _left_out(page: Page, comparison: Comparison, directory: Path) -> None:
    if not comparison.left_out:
        return
    page.heading("Runs left out")
    rows = [
        [*_identity(comparison, run, directory), why] for run, why in comparison.left_out.items()
    ]
    page.table(Table("left-out", ["Run", "Task", "Method", "Seed", "Status", "Reason"], rows))


def _final_returns(page: Page, comparison: Comparison) -> None:
    missing = Counter(comparison.labels.get(run) for run in comparison.left_out)
    places = {task: comparison.ranking(task) for task in comparison.tasks}
    rows: list[list[Cell]] = []
    for method, task in sorted(set(comparison.labels.values()), key=lambda pair: pair[::-1]):
        runs = comparison.cells.get((method, task), [])
        results: list[Cell] = [None] * 5
        if runs:
            results = [
                comparison.final_return(method, task),
                float(np.median(comparison.final_returns(method, task))),
                int(runs[0].frames[-1]),
                float(np.median([run.seconds[-1] for run in runs])),
                places[task][method],
            ]
        rows.append([task, method, len(runs), missing[method, task], *results])
    page.heading("Final returns" if comparison.metric == RETURN else f"Final {comparison.metric}")
    page.paragraph(
        f"The last {_noun(comparison)} of each run, as the interquartile mean over seeds, which "
        "for up to 3 seeds is the mean. Seconds is the median wall time of a run. Rank 1 is the "
        f"{'lowest' if comparison.minimise else 'highest'} on its task."
    )
    header = ["Task", "Method", "Seeds", "Left out", _title(comparison), "Median", "Frames"]
    page.table(Table("returns", [*header, "Seconds", "Rank"], rows))


def _curves(page: Page, comparison: Comparison, painter: figures.Painter) -> None:
    page.heading("Learning curves")
    page.paragraph(
        f"The interquartile mean {_noun(comparison)} over seeds. A run that has ended keeps its "
        "last value."
    )
    for x in ("frames", "seconds"):
        plots = {
            task: {
                method: comparison.curve(method, task, x)
                for method in comparison.methods
                if (method, task) in comparison.cells
            }
            for task in comparison.tasks
        }
        page.heading(f"Against {x}", 3)
        figure = painter.curves(plots, x.capitalize(), _title(comparison))
        page.figure(f"curves-{x}", figure, f"{_title(comparison)} against {x} on each task")


def panels(comparison: Comparison) -> list[tuple[list[str], list[str]]]:
    """Sets of tasks, largest first, each with the methods that have results on all of them."""
    covered = {
        method: frozenset(task for name, task in comparison.cells if name == method)
        for method in comparison.methods
    }
    sets = {*covered.values(), frozenset.intersection(*covered.values())} - {frozenset()}
    return [
        (sorted(tasks), [method for method in covered if tasks <= covered[method]])
        for tasks in sorted(sets, key=lambda tasks: (-len(tasks), sorted(tasks)))
    ]


def _scores(page: Page, comparison: Comparison, painter: figures.Painter) -> None:
    page.heading("Scores")
    page.paragraph(
        f"A score is a final {_noun(comparison)} rescaled so that the worst and best at any time "
        "on its task are 0 and 1. Tasks weigh the same, and methods are compared only on tasks "
        "that they all have."
    )
    bounds: list[list[Cell]] = [
        [task, *sorted(ends, reverse=comparison.minimise)]
        for task, ends in comparison.bounds.items()
    ]
    page.table(
        Table("bounds", ["Task", "Score 0", "Score 1"], bounds), "The values that score 0 and 1"
    )
    for number, (tasks, methods) in enumerate(panels(comparison), start=1):
        suffix = f"-{number}" if number > 1 else ""
        page.heading("On " + ", ".join(tasks), 3)
        plots = {
            title: {method: comparison.aggregate(method, tasks, key) for method in methods}
            for key, title in AGGREGATES.items()
        }
        page.figure(f"scores{suffix}", painter.intervals(plots, "Score"), "Aggregate scores")
        rows: list[list[Cell]] = [[m, *(plot[m] for plot in plots.values())] for m in methods]
        page.table(Table(f"scores{suffix}", ["Method", *plots], rows))

        thresholds = np.linspace(0, 1, 101)
        profiles = {m: (thresholds, comparison.profile(m, thresholds, tasks)) for m in methods}
        figure = painter.curves(
            {"Performance profiles": profiles}, "Score", "Fraction of runs above"
        )
        page.figure(f"profiles{suffix}", figure, "The fraction of runs above each score")
        if len(methods) > 1:
            _improvement(page, comparison, tasks, methods, f"improvement{suffix}")


def _improvement(
    page: Page, comparison: Comparison, tasks: Sequence[str], methods: Sequence[str], name: str
) -> None:
    chances = {}
    for first, second in itertools.combinations(methods, 2):
        value, low, high = chances[first, second] = comparison.improvement(first, second, tasks)
        chances[second, first] = Estimate(1 - value, 1 - high, 1 - low)
    page.paragraph(
        "Probability of improvement: the chance that a run of one method beats a run of another "
        "on a random task, by however little."
    )
    matrix = figures.improvement_matrix(methods, {k: float(v.value) for k, v in chances.items()})
    page.figure(name, matrix, "The probability that each method beats each other")
    rows: list[list[Cell]] = [[*pair, chances[pair]] for pair in sorted(chances)]
    table = Table(name, ["Method", "Other", "Probability of improvement"], rows)
    page.table(table, "With intervals" if len(rows) > 6 else None)


def _settings(page: Page, comparison: Comparison) -> None:
    """Show what a method's name hides: its settings on one task need not be those on another."""
    cells = {pair: comparison.cells[pair][0].settings for pair in sorted(comparison.cells)}

    def rows_for(side: int) -> list[list[Cell]]:
        rows: list[list[Cell]] = []
        for name in (comparison.methods, comparison.tasks)[side]:
            others = {pair[1 - side]: cell for pair, cell in cells.items() if pair[side] == name}
            for key in differing(list(others.values())):
                if key not in ("seed", "algo.name") and not defines_task(key):
                    values = [
                        f"{other}: {spell(cell, key)}"
                        for other, cell in others.items()
                        if key in cell
                    ]
                    rows.append([name, key, "; ".join(values)])
        return rows

    page.heading("Settings")
    if rows := rows_for(0):
        page.paragraph(
            "These methods have different settings on different tasks, and their scores pool "
            f"those: {', '.join(dict.fromkeys(str(row[0]) for row in rows))}."
        )
        table = Table("settings-by-task", ["Method", "Setting", "Value on each task"], rows)
        page.table(table, "Settings that differ between tasks")
    else:
        page.paragraph("Each method has the same settings on all its tasks.")
    if rows := rows_for(1):
        table = Table("settings-by-method", ["Task", "Setting", "Value for each method"], rows)
        page.table(table, "Settings that differ between methods")


def _all_runs(page: Page, comparison: Comparison, directory: Path) -> None:
    rows = []
    for run in comparison.runs:
        last: list[Cell] = [None] * 3
        if len(run.returns):
            last = [int(run.frames[-1]), float(run.seconds[-1]), float(run.returns[-1])]
        groups = "; ".join(f"{name}: {show(value)}" for name, value in run.group_returns.items())
        rows.append([*_identity(comparison, run, directory), *last, groups])
    header = ["Run", "Task", "Method", "Seed", "Status", "Frames", "Seconds", _title(comparison)]
    header.append("By group" if comparison.metric == RETURN else "Return by group")
    page.heading("All runs")
    page.table(Table("runs", header, rows), "Each run at its last evaluation")
