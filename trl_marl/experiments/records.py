"""What a sweep keeps about each run outside its folder, which the run may never get to make.

In `sweep-logs`, `NAME.yaml` is the config that was asked for, `NAME.log` the output of every
attempt, `NAME.error` why the last one failed, and `NAME.lock` is held during an attempt.
"""

from pathlib import Path

LOGS = "sweep-logs"


def beside(run: Path, suffix: str) -> Path:
    return run.parent / LOGS / (run.name + suffix)


def planned_runs(directory: Path) -> list[Path]:
    """The run folders, made or not, of the sweeps whose `out` is `directory`."""
    return [directory / path.stem for path in (directory / LOGS).glob("*.yaml")]


def sweep_error(run: Path) -> str | None:
    path = beside(run, ".error")
    return path.read_text(encoding="utf-8") if path.exists() else None
