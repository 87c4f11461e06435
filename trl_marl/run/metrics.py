"""``metrics.csv``: one whole row an iteration, under a header that grows when it must."""

import csv
import io
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from trl_marl.run.files import explain_write_errors, write_text

logger = logging.getLogger(__name__)


def read_metrics(path: Path) -> list[dict[str, str]]:
    """The complete rows; a last line that a crash cut short is left out."""
    content = path.read_bytes() if path.exists() else b""
    text = content[: content.rfind(b"\n") + 1].decode("utf-8-sig", errors="replace")
    rows = csv.DictReader(io.StringIO(text, newline=""))
    return [row for row in rows if None not in row and None not in row.values()]


def as_columns(rows: Sequence[Mapping[str, str]]) -> dict[str, np.ndarray]:
    """Each column of numbers, ``[rows]``, with NaN for an empty cell."""
    columns = {}
    for name in rows[0] if rows else ():
        with suppress(ValueError):  # Someone may have added a column of notes.
            columns[name] = np.array([float(row[name] or "nan") for row in rows])
    return columns


class MetricsFile:
    """Appends rows, and keeps none in memory. ``columns`` come first, in their order."""

    def __init__(self, path: Path, columns: Sequence[str]) -> None:
        self.path = path
        self.columns = list(columns)

    def start(self, frames: int, iterations: int) -> None:
        """Keep the rows of the ``iterations`` up to ``frames``; later ones will be made again."""
        rows = read_metrics(self.path)
        rows = [r for r in rows if r.get("frames", "").isdecimal() and int(r["frames"]) <= frames]
        if len(rows) < iterations:
            lost = iterations - len(rows)
            logger.warning("%s was changed outside this run, and lacks %d rows.", self.path, lost)
        self._add_columns(name for row in rows for name, value in row.items() if value)
        self._rewrite(rows)

    def append(self, row: Mapping[str, float]) -> None:
        if self._add_columns(row):
            self._rewrite([*read_metrics(self.path), row])
            return
        line = self._format([row]).encode()
        with explain_write_errors(self.path), open(self.path, "ab", buffering=0) as file:
            size = file.tell()
            try:
                while line:
                    line = line[file.write(line) :]
            except OSError:
                file.truncate(size)
                raise

    def sync(self) -> None:
        """Put the rows on the disk, as must happen before a checkpoint that counts on them."""
        with explain_write_errors(self.path), open(self.path, "ab") as file:
            os.fsync(file.fileno())

    def _add_columns(self, names: Iterable[str]) -> bool:
        before = len(self.columns)
        self.columns = list(dict.fromkeys([*self.columns, *names]))
        return len(self.columns) > before

    def _rewrite(self, rows: Iterable[Mapping[str, Any]]) -> None:
        write_text(self.path, self._format([{name: name for name in self.columns}, *rows]))

    def _format(self, rows: Iterable[Mapping[str, Any]]) -> str:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, extrasaction="ignore", lineterminator="\n")
        writer.writerows(rows)
        return text.getvalue()
