"""The tables and files that commands give."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from trl_marl.errors import UsageError


def aligned(cells: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, line, widths)) for line in cells)


def check_outputs(table: Path | None, plot: Path | None) -> None:
    """Refuse, before any episode is played, what could not be written afterwards."""
    if plot and plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise UsageError(f"--plot must end in .png, .pdf or .svg, but it is '{plot}'.")
    for out in filter(None, (table, plot)):
        if out.is_dir():
            raise UsageError(f"Cannot write {out}: it is a folder. Name a file.")
        with writing(out):
            pass


@contextlib.contextmanager
def writing(out: Path) -> Iterator[None]:
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror or error}.") from None
