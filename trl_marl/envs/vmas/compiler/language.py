"""What an emitter needs of the language that it writes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from trl_marl.envs.vmas.compiler.program import Graph


@dataclass
class Layout:
    """Where a kernel's values lie in ``cells``, its scratch. The rows are copied to the first.

    Attributes:
        starts: the first cell of each input, and then of each output.
        fault: the cell of the graph's ``fault``.
        needed: that of its ``needed``, if it has one.
    """

    graph: Graph
    starts: list[int]
    fault: int
    needed: int | None


class Lines(Protocol):
    """Code without branches. An ``array`` is "cells" or "rows"; both hold a flag as 0 or 1."""

    lines: list[str]

    def constant(self, value: float | bool) -> str: ...

    def place(self, array: str, number: int) -> str: ...

    def place_in_record(self, array: str, field: int) -> str:
        """The place whose number is that field of the present record."""

    def load(self, address: str, boolean: bool = False) -> str: ...

    def store(self, value: str, address: str, boolean: bool = False) -> None: ...

    def compute(self, op: str, args: Sequence[str]) -> str:
        """For ``pick``, the arguments are the place of the table and the position."""


class Language(Protocol):
    """Collects the functions of one kernel."""

    def new_lines(self, prefix: str = "t") -> Lines: ...

    def function(self, lines: list[str]) -> str:
        """Define one, and return a call of it."""

    def repeated(self, name: str, count: int, calls: list[str]) -> list[str]: ...

    def while_set(self, name: str, cell: int, calls: list[str]) -> list[str]: ...

    def following_records(self, start: int) -> str:
        """A call that carries out the records from there on, up to one of shape 0."""

    def define_shapes(self, shapes: Sequence[tuple[list[str], int]]) -> None:
        """For shape 1 and each after it: its lines, and the length of its records."""

    def source(self, layout: Layout, calls: list[str]) -> str:
        """The whole text, whose entry point makes ``calls`` for each env."""
