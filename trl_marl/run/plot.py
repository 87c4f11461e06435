"""The learning curve of one run, drawn from its ``metrics.csv``."""

from pathlib import Path

from trl_marl.run import folder
from trl_marl.run.files import atomic_write
from trl_marl.run.metrics import read_metrics


def plot_curve(run: Path, title: str) -> None:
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
