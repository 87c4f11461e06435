"""The plots of one run: its learning curve, and its return under other task arguments."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_marl.run import folder
from trl_marl.run.files import atomic_write
from trl_marl.run.metrics import read_metrics


def plot_curve(run: Path, title: str, shown: Mapping[str, str] | None = None) -> None:
    """Write ``curve.png``. A bare ``Figure`` needs no display and leaves pyplot alone."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    rows = read_metrics(run / folder.METRICS)
    groups = [name for name in (rows[0] if rows else ()) if name.startswith("eval/return/")]
    curves: dict[str, dict] = {
        "train/return": {"label": "training", "color": "0.65", "linewidth": 1},
        "eval/return": {"label": "evaluation", "marker": "o", "markersize": 4},
    }
    for name in groups if len(groups) > 1 else ():
        label = name.replace("eval/return/", "evaluation: ")
        curves[name] = {"label": label, "marker": ".", "linestyle": "--"}
    if shown:
        curves = {name: {"label": label, "marker": "o"} for label, name in shown.items()}

    figure = Figure(figsize=(7, 4.2))
    figure.subplots_adjust(left=0.11, right=0.97, bottom=0.12, top=0.92)
    axes = figure.subplots()
    for name, style in curves.items():
        if points := [(int(row["frames"]), float(row[name])) for row in rows if row.get(name)]:
            axes.plot(*zip(*points, strict=True), **style)
    axes.set(xlabel="frames", ylabel="return", xlim=(0, None))
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend()
    with atomic_write(run / folder.CURVE) as file:
        figure.savefig(file, format="png")


def plot_transfer(
    lines: Mapping[str, Sequence[tuple[Any, float, float]]], setting: str, out: Path
) -> None:
    """Plot return against a setting. Each line is (value, mean, standard error), by its label."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    values = [value for points in lines.values() for value, _, _ in points]
    numeric = all(type(value) in (int, float) for value in values)
    for label, points in lines.items():
        shown = sorted(points) if numeric else [(str(value), *rest) for value, *rest in points]
        x, mean, error = zip(*shown, strict=True)
        style = "o-" if numeric else "o"
        axes.errorbar(x, mean, error, fmt=style, markersize=5, capsize=3, label=label)
    if numeric and len(set(values)) <= 12:
        axes.set_xticks(sorted(set(values)))
    axes.set_xlabel(setting, parse_math=False)
    axes.set_ylabel("return (mean and standard error)")
    axes.grid(alpha=0.3)
    if len(lines) > 1:
        axes.legend()
    figure.savefig(out, dpi=120)


def plot_matrix(
    values: Sequence[Sequence[float]], names: Sequence[str], labels: Sequence[str], out: Path
) -> None:
    """A heat map with its numbers. ``labels`` say what the rows, columns and values are."""
    from matplotlib.figure import Figure

    side = 2.6 + 0.55 * len(names)
    figure = Figure(figsize=(side + 1.2, side), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(values, cmap="viridis")
    low, high = image.get_clim()
    for i, row in enumerate(values):
        for j, value in enumerate(row):
            colour = "black" if value > low + 0.6 * (high - low) else "white"
            axes.text(j, i, f"{value:.3g}", ha="center", va="center", color=colour, size=9)
    axes.set_xticks(range(len(names)), names, rotation=30, ha="right", parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(ylabel=labels[0], xlabel=labels[1])
    figure.colorbar(image, label=labels[2], shrink=0.8)
    figure.savefig(out, dpi=120)
