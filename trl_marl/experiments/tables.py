"""One table as HTML, CSV and LaTeX. In all three, whatever a user typed stays text."""

import csv
import html
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

from trl_marl.experiments.statistics import Estimate

Cell = str | int | float | Estimate | None

_LATEX = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        # `[` and `*` at the start of a row would be read as arguments of the `\\` before them.
        **{character: "{" + character + "}" for character in "[]*-`"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)


@dataclass(frozen=True)
class Table:
    """`name` is the stem of its files. A column holds cells of one type, or None."""

    name: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def _columns_of(self, kind: type | tuple[type, ...]) -> list[bool]:
        columns = range(len(self.header))
        return [any(isinstance(row[column], kind) for row in self.rows) for column in columns]

    def html(self) -> str:
        numeric = self._columns_of((int, float, Estimate))

        def line(tag: str, cells: Sequence[Cell]) -> str:
            opening = {False: f"<{tag}>", True: f'<{tag} class="number">'}
            return "".join(
                f"{opening[right]}{html.escape(show(cell))}</{tag}>"
                for cell, right in zip(cells, numeric, strict=True)
            )

        lines = [line("th", self.header), *(line("td", row) for row in self.rows)]
        return '<div class="table"><table><tr>' + "</tr>\n<tr>".join(lines) + "</tr></table></div>"

    def csv(self) -> str:
        """Numbers in full; an estimate takes three columns: `X`, `X low` and `X high`."""
        wide = self._columns_of(Estimate)
        header = [
            name + end
            for name, three in zip(self.header, wide, strict=True)
            for end in (("", " low", " high") if three else ("",))
        ]
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(map(_csv_field, header))
        for row in self.rows:
            fields: list[Cell] = []
            for cell, three in zip(row, wide, strict=True):
                fields += (
                    map(float, cell) if isinstance(cell, Estimate) else [cell] * (1 + 2 * three)
                )
            writer.writerow(map(_csv_field, fields))
        return text.getvalue()

    def latex(self) -> str:
        """A `tabular` that needs no package."""
        numeric = self._columns_of((int, float, Estimate))
        header, *rows = (
            " & ".join(map(_latex_field, row)) + r" \\" for row in (self.header, *self.rows)
        )
        begin = r"\begin{tabular}{" + "".join("r" if right else "l" for right in numeric) + "}"
        rule = r"\hline"
        return "\n".join([begin, rule, header, rule, *rows, rule, r"\end{tabular}", ""])


def show(cell: Cell) -> str:
    """A cell for reading. An estimate is `value [low, high]`, all with the same decimals."""
    if cell is None or isinstance(cell, str):
        return cell or ""
    if isinstance(cell, int):
        return str(cell)
    numbers = [float(x) for x in (cell if isinstance(cell, Estimate) else [cell])]
    numbers = [x for x in numbers if math.isfinite(x)]
    if not numbers:
        return ""
    # By the value, or an interval that reaches 1 would cost a success rate of 0.993 a digit.
    largest = max(abs(numbers[0]), max(map(abs, numbers)) / 2) or 1
    decimals = max(0, 2 - math.floor(math.log10(largest)))
    value, *interval = (f"{x:z.{decimals}f}" for x in numbers)
    return f"{value} [{', '.join(interval)}]" if interval else value


def _csv_field(cell: Cell) -> Cell:
    if isinstance(cell, float) and math.isnan(cell):
        return None
    # Spreadsheets run text that starts like a formula, even in quotes.
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + cell
    return cell


def _latex_field(cell: Cell) -> str:
    if isinstance(cell, str):
        printable = "".join(c if c.isprintable() else " " for c in cell)
        return printable.translate(_LATEX)
    return f"${show(cell)}$" if show(cell) else ""
