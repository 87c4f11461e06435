"""The report's figures. They use no pyplot, so they need no display and keep no global state."""

import io
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from trl_marl.experiments.statistics import Estimate

Curve = tuple[np.ndarray, Estimate]
_STYLE: Any = {
    # Names are text, whatever dollar signs they hold.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "pdf.fonttype": 42,
}


@contextmanager
def style() -> Iterator[None]:
    """Draw and render figures inside this."""
    with matplotlib.rc_context(_STYLE):
        yield


def render(figure: Figure, kind: str) -> bytes:
    """The bytes of a `png` or `pdf` file, the same on every call."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=150, metadata={"CreationDate": None})
    return buffer.getvalue()


class Painter:
    """Draws figures in which each method always has the same colour and line."""

    def __init__(self, methods: Sequence[str]) -> None:
        self.lines: dict[str, dict[str, Any]] = {
            method: {"color": f"C{i % 10}", "linestyle": ("-", "--", ":", "-.")[i // 10 % 4]}
            for i, method in enumerate(methods)
        }

    def curves(self, plots: Mapping[str, Mapping[str, Curve]], x: str, y: str) -> Figure:
        """One plot for each title in `plots`, with a line and a band for each method."""
        columns = min(len(plots), 2 if len(plots) == 4 else 3)
        rows = math.ceil(len(plots) / columns)
        methods = [name for name in self.lines if any(name in plot for plot in plots.values())]
        labels = [_wrap(method) for method in methods]
        width = max(6.5, 3.6 * columns, 9 * (columns > 1))
        longest = max(len(line) for label in labels for line in label.splitlines())
        across = max(1, int(width / (0.7 + 0.08 * longest)))
        tallest = max(label.count("\n") + 1 for label in labels)
        legend_height = 0.2 * tallest * math.ceil(len(labels) / across)
        figure = Figure(figsize=(width, 3 * rows + legend_height))
        figure.set_layout_engine("constrained", hspace=0.08)
        for index, (title, plot) in enumerate(plots.items(), start=1):
            axes = figure.add_subplot(rows, columns, index)
            axes.set(title=_wrap(title), xlabel=x, ylabel=y)
            self._draw_curves(axes, plot)
        handles = [Line2D([], [], **self.lines[method]) for method in methods]
        figure.legend(handles, labels, loc="outside lower center", ncols=across, frameon=False)
        return figure

    def _draw_curves(self, axes: Axes, plot: Mapping[str, Curve]) -> None:
        for method, (x, (value, low, high)) in plot.items():
            line = self.lines[method]
            axes.plot(x, value, marker="o" if len(x) == 1 else None, **line)
            axes.fill_between(x, low, high, color=line["color"], alpha=0.15, linewidth=0)
        if axes.get_xlim()[1] > 5000:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)

    def intervals(self, plots: Mapping[str, Mapping[str, Estimate]], x: str) -> Figure:
        """Side by side, one plot for each title, with a point and a bar for each method."""
        methods = list(next(iter(plots.values())))
        labels = [_wrap(method) for method in methods]
        height = 0.9 + sum(0.25 + 0.15 * label.count("\n") for label in labels)
        figure = Figure(figsize=(9, height), layout="constrained")
        grid = figure.subplots(1, len(plots), sharey=True, squeeze=False)[0]
        for axes, (title, plot) in zip(grid, plots.items(), strict=True):
            for row, method in enumerate(methods):
                value, low, high = plot[method]
                color = self.lines[method]["color"]
                axes.plot([low, high], [row, row], color=color, alpha=0.5, linewidth=6)
                axes.plot(value, row, "o", color=color, markeredgecolor="black", markersize=5)
            axes.set(title=title, xlabel=x, ylim=(len(methods) - 0.5, -0.5))
            axes.grid(axis="x", alpha=0.25)
        grid[0].set_yticks(range(len(methods)), labels)
        return figure


def improvement_matrix(methods: Sequence[str], chances: Mapping[tuple[str, str], float]) -> Figure:
    """How likely each row's method is to beat each column's."""
    matrix = np.array([[chances.get((a, b), np.nan) for b in methods] for a in methods])
    labels = [_wrap(method) for method in methods]
    margin = 0.075 * min(40, max(map(len, methods)))
    side = 1.3 + 0.38 * len(methods)
    figure = Figure(figsize=(side + margin, side + 0.7 * margin), layout="constrained")
    axes = figure.add_subplot(title="P(row beats column)")
    axes.imshow(matrix, cmap="RdBu", vmin=-0.5, vmax=1.5, aspect="auto")
    for (row, column), chance in np.ndenumerate(matrix):
        if not np.isnan(chance):
            axes.text(column, row, f"{chance:.2f}", ha="center", va="center", fontsize=8)
    axes.set_xticks(range(len(methods)), labels, rotation=40, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(methods)), labels)
    axes.spines[:].set_visible(False)
    return figure


def _wrap(name: str) -> str:
    return textwrap.fill(name, 40, max_lines=4) or " "
