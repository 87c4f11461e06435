"""The run folder: its file names, its record (``run.json``) and its lock. Needs no torch."""

import json
import os
import platform
import shutil
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from filelock import Timeout

from trl_marl.errors import RunError, UsageError
from trl_marl.run import locks
from trl_marl.run.files import write_text

FORMAT = 2  # Each part that loads a state also reads that of the earlier formats.

CONFIG = "config.yaml"
RECORD = "run.json"
METRICS = "metrics.csv"
CURVE = "curve.png"
POLICY = "policy.pt"
BEST_POLICY = "best_policy.pt"
CHECKPOINTS = "checkpoints"
SOURCES = "sources"
VIDEOS = "videos"
SNAPSHOTS = "snapshots"  # of self-play
PLAYERS = "players"  # copies of the stored policies that play fixed groups
LOCK = ".lock"
_RESULTS = (CONFIG, METRICS, CURVE, POLICY, BEST_POLICY, CHECKPOINTS)
_PACKAGES = ("trl-marl", "torch", "torchrl", "tensordict", "vmas", "numpy")

Status = Literal["absent", "unfinished", "failed", "finished"]


def status(path: str | Path) -> Status:
    """Where a run stands. One that is going on, stopped or killed is ``unfinished``."""
    if not _holds_run(Path(path)):
        return "absent"
    try:
        return read_record(path)["status"]
    except UsageError:
        return "failed"


def _holds_run(path: Path) -> bool:
    return os.path.isfile(path / CONFIG) and os.path.isfile(path / RECORD)


def read_record(path: str | Path) -> dict[str, Any]:
    """The content of ``run.json``; refuses a folder that is no run that we can read."""
    path = Path(path)
    if not _holds_run(path):
        reason = f"it needs {CONFIG} and {RECORD}" if os.path.exists(path) else "it does not exist"
        raise UsageError(f"{path} is not a run folder: {reason}.")
    try:
        record = json.loads((path / RECORD).read_bytes())
        check_format(record["format"], path)
        if record["status"] not in ("unfinished", "failed", "finished"):
            raise ValueError(f"unknown status {record['status']}")
    except UsageError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"{path / RECORD} is damaged: {error!r}.") from None
    return record


def check_format(number: int, path: Path) -> None:
    if number > FORMAT:
        raise UsageError(
            f"{path} has format {number}, newer than the format {FORMAT} that this version of "
            "trl-marl reads. Upgrade trl-marl."
        )


def check_unused(path: str | Path) -> None:
    """Refuse a folder that a new run would overwrite something in. Writes nothing."""
    path = Path(path)
    if _holds_run(path):
        check_unlocked(path)
        raise UsageError(
            f"{path} already holds a run. Continue it with `trl-marl resume`, "
            "or choose another folder with out=."
        )
    if os.path.lexists(path) and not os.path.isdir(path):
        raise UsageError(f"{path} is a file. Choose a folder with out=.")
    taken = [name for name in _RESULTS if os.path.lexists(path / name)]
    if os.path.lexists(path / RECORD) and not _is_our_record(path / RECORD):
        taken.append(RECORD)
    if taken:
        raise UsageError(f"A run would overwrite {path / taken[0]}. Choose another out=.")


def _is_our_record(file: Path) -> bool:
    """A record with no config is left by a run that was killed as it made its folder."""
    try:
        return "trl-marl" in json.loads(file.read_bytes())["versions"]
    except (OSError, ValueError, KeyError, TypeError):
        return False


def check_unlocked(path: Path) -> None:
    if os.path.exists(path / LOCK) or os.path.exists(locks.lease_of(path / LOCK)):
        acquire(path).release()


def acquire(path: Path) -> Any:
    try:
        return locks.acquire(path / LOCK)
    except Timeout:
        raise UsageError(f"Another process is using {path}. Wait for it, or stop it.") from None
    except OSError as error:
        raise UsageError(f"Cannot write in {path}: {error.strerror}.") from None


def remove_later_files(run: Path, frames: int) -> None:
    """For a run that goes back to a checkpoint: these show a training that is undone."""
    for file in (*(run / VIDEOS).glob("*.gif"), *(run / SNAPSHOTS).glob("*.pt")):
        if file.stem.isdecimal() and int(file.stem) > frames:
            file.unlink()


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "trl-marl": "unknown"}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


class RunFolder:
    """The one writer of a run folder. The lock goes with the process, however that ends."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._record: dict[str, Any] = {}
        self._lock: Any = None
        self._made: list[Path] = []

    def create(self, config: str, **facts: Any) -> None:
        """Start a new run from the text of its config; ``facts`` go into the record."""
        check_unused(self.path)
        self._made = [path for path in (self.path, *self.path.parents) if not os.path.exists(path)]
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot make the folder {self.path}: {error.strerror}.") from None
        self._lock = acquire(self.path)
        if _holds_run(self.path):
            raise UsageError(f"Another process has just made a run in {self.path}.")
        self._record = {"format": FORMAT, "versions": versions(), **facts}
        try:
            self.start(config)
        except RunError:
            self.discard()
            raise

    def reopen(self) -> None:
        """Take over an existing run. Nothing changes in it before ``start``."""
        self._lock = acquire(self.path)
        self._record = read_record(self.path)

    def start(self, config: str, **facts: Any) -> None:
        self._record |= {"format": FORMAT, **facts}  # What is written from here on has it.
        self.set_status("unfinished")
        write_text(self.path / CONFIG, config)

    def require_lock(self) -> None:
        if locks.is_lost(self._lock):
            raise RunError(f"Another process has taken {self.path} over, so this one stops.")

    def set_status(self, status: Status, error: str | None = None) -> None:
        self.require_lock()
        self._record |= {"status": status, "error": error}
        write_text(self.path / RECORD, json.dumps(self._record, indent=2) + "\n")

    def discard(self) -> None:
        """Undo ``create``, for a run that is refused before it has any result."""
        if self.path in self._made:
            shutil.rmtree(self.path, ignore_errors=True)
        for name in (CONFIG, RECORD, METRICS, LOCK):
            (self.path / name).unlink(missing_ok=True)
        for source in self._record.get("sources", {}).values():
            shutil.rmtree(self.path / source["copy"], ignore_errors=True)
        for path in (self.path / SOURCES, *self._made):
            with suppress(OSError):
                path.rmdir()

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release()
