"""The report's section on the columns of `metrics.csv` that it does not rank by."""

import copy
from collections.abc import Sequence

from trl_marl.experiments.comparison import Comparison
from trl_marl.experiments.figures import Painter
from trl_marl.experiments.page import Page
from trl_marl.experiments.results import RETURN, RunResult
from trl_marl.experiments.tables import Cell, Table

TASK_METRICS = ("eval/info/", "eval/info_sum/")
MOST_PLOTS = 12  # for a task, unless they were asked for


def add_section(
    page: Page,
    ranked: Comparison,
    runs: Sequence[RunResult],
    asked: Sequence[str] | None,
    painter: Painter,
) -> None:
    """A table of final values, and curves. Only the runs that `ranked` counts are in them."""
    counted = {run.path for cell in ranked.cells.values() for run in cell}
    present = {name for run in runs if run.path in counted for name in run.metrics}
    usual = [RETURN, *sorted(name for name in present if name.startswith(TASK_METRICS))]
    names = [x for x in dict.fromkeys(asked or usual) if x in present and x != ranked.metric]
    others = {name: _same_cells(ranked, runs, name) for name in names}
    others = {name: other for name, other in others.items() if other.cells}
    if not others:
        return
    page.heading("Other metrics")
    page.paragraph(
        "The last value of each run, as the interquartile mean over seeds. An info column is the "
        "value on an episode's last step, and an info_sum column the sum over the episode."
    )
    rows: list[list[Cell]] = [
        [
            *pair[::-1],
            *(x.final_return(*pair) if pair in x.cells else None for x in others.values()),
        ]
        for pair in sorted(ranked.cells, key=lambda pair: pair[::-1])
    ]
    page.table(Table("metrics", ["Task", "Method", *others], rows))
    fewer = [
        name
        for name, other in others.items()
        if any(len(cell) < len(ranked.cells[pair]) for pair, cell in other.cells.items())
    ]
    if fewer:
        page.warning(f"Some seeds have no final {', '.join(fewer)}, so those rest on fewer.")
    for number, task in enumerate(ranked.tasks, start=1):
        having = {name: other for name, other in others.items() if task in other.tasks}
        shown = list(having)[: None if asked else MOST_PLOTS]
        if not shown:
            continue
        plots = {
            name: {m: having[name].curve(m, t) for m, t in sorted(having[name].cells) if t == task}
            for name in shown
        }
        page.heading(f"On {task}", 3)
        figure = painter.curves(plots, "Frames", "")
        page.figure(f"metrics-curves-{number}", figure, f"Other metrics against frames on {task}")
        if len(shown) < len(having):
            page.paragraph(f"These are {len(shown)} of {len(having)}. Choose others with --plot.")


def _same_cells(ranked: Comparison, runs: Sequence[RunResult], metric: str) -> Comparison:
    """The seeds of `ranked`, under its labels, by another column."""
    by_path = {(run.path, run.settings.get("task.name")): run.by(metric) for run in runs}
    other = copy.copy(ranked)
    other.cells = {
        pair: kept
        for pair, cell in ranked.cells.items()
        for again in [[by_path[run.path, run.settings["task.name"]] for run in cell]]
        if (kept := [run for run in again if not run.problem])
    }
    other.tasks = sorted({task for _, task in other.cells})
    return other
