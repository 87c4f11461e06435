"""Checkpoints: a folder each, with one file a rank and a manifest of their checksums.

TorchRL's ``Checkpoint`` has no checksums and no ranks, and does not wait for the disk.
"""

import json
import logging
import shutil
from pathlib import Path
from typing import Any

from trl_marl.errors import RunError, UsageError
from trl_marl.run import folder, ranks
from trl_marl.run.files import PARTIAL, explain_write_errors, sync_folder, write_text
from trl_marl.run.tensor_files import DamagedFileError, check_sha256, load_tensors, save_tensors

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"
DAMAGED = ".damaged"


class Checkpoints:
    """The checkpoints of one run, named by their frame count. All ranks call each method."""

    def __init__(self, run: Path, keep: int = 2) -> None:
        self.path = run / folder.CHECKPOINTS
        self.keep = keep

    def newest_first(self) -> list[Path]:
        whole = (path for path in self.path.glob("*") if path.name.isdecimal())
        return sorted(whole, key=lambda path: (int(path.name), len(path.name)), reverse=True)

    def save(self, state: dict[str, Any], frames: int) -> None:
        """It appears whole or not at all, and older ones go only after that."""
        name = f"{frames:012d}"
        # A later one of the same frames cannot take the other's place in one step.
        final = self.path / ranks.on_first(lambda: "0" * (self.path / name).exists() + name)
        partial = final.with_suffix(PARTIAL)
        try:
            ranks.on_first(lambda: self._begin(partial))
            checksums = ranks.on_each(lambda: save_tensors(state, partial / _file(ranks.rank())))
            ranks.on_first(lambda: self._commit(partial, final, checksums))
        except RunError:
            shutil.rmtree(partial, ignore_errors=True)
            raise

    def _begin(self, partial: Path) -> None:
        with explain_write_errors(partial):
            self._remove_partial()
            partial.mkdir(parents=True, exist_ok=True)

    def _commit(self, partial: Path, final: Path, checksums: list[str]) -> None:
        files = {_file(rank): checksum for rank, checksum in enumerate(checksums)}
        manifest = {"format": folder.FORMAT, "sha256": files}
        write_text(partial / MANIFEST, json.dumps(manifest, indent=2) + "\n")
        with explain_write_errors(final):
            partial.rename(final)
            sync_folder(self.path)
            for old in self.newest_first()[self.keep :]:
                old.rename(old.with_suffix(PARTIAL))  # Half removed, it would look damaged.
            self._remove_partial()

    def _remove_partial(self) -> None:
        for leftover in self.path.glob(f"*{PARTIAL}"):
            # A network file system keeps a file that is still mapped; it goes next time.
            shutil.rmtree(leftover, ignore_errors=True)

    def load(self) -> dict[str, Any] | None:
        """This rank's part of the newest whole checkpoint, or None if there never was one."""
        damaged: dict[Path, str] = {}
        state: dict[str, Any] = {}
        for name in ranks.on_first(lambda: [path.name for path in self.newest_first()]):
            path = self.path / name
            problems = ranks.on_each(lambda path=path: _read_into(state, path))  # type: ignore[misc]
            if not any(problems):
                ranks.on_first(lambda path=path: _set_aside(damaged, path))  # type: ignore[misc]
                return state
            damaged[path] = next(filter(None, problems))
        if damaged:
            details = "; ".join(f"{path.name}: {problem}" for path, problem in damaged.items())
            raise UsageError(
                f"Every checkpoint in {self.path} is damaged ({details}). Restore one from a "
                "copy, or start a new run with `trl-marl train --config` and another out."
            )
        return None


def _file(rank: int) -> str:
    return f"rank{rank}.pt"


def _read_into(state: dict[str, Any], checkpoint: Path) -> str | None:
    """Fill ``state`` from this rank's file, or say what is wrong with it."""
    state.clear()
    file = checkpoint / _file(ranks.rank())
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        folder.check_format(manifest["format"], checkpoint)
        check_sha256(file, manifest["sha256"][file.name])
        state.update(load_tensors(file, mmap=True))
    except UsageError:
        raise
    except DamagedFileError as error:
        return str(error)
    except (OSError, ValueError, KeyError, TypeError):
        return f"cannot read {MANIFEST}"
    return None


def _set_aside(damaged: dict[Path, str], used: Path) -> None:
    for path, problem in damaged.items():
        logger.warning("Checkpoint %s is damaged: %s. Using %s instead.", path, problem, used.name)
        aside = path.with_suffix(DAMAGED)
        with explain_write_errors(aside):
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
