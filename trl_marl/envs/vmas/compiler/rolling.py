"""Keep the code of a large program small: one loop, over a table of the work to do.

A swarm repeats a few expressions for each pair of entities and each ray. So the program is cut
into *expressions*, trees of nodes that have one user each. The code has each shape of expression
once, whatever the team's size. A *record* names a shape, and the cells that it reads and writes.
"""

from collections import Counter
from itertools import count
from typing import Any

import numpy as np

from trl_marl.envs.vmas.compiler.emit import Emitter, Target
from trl_marl.envs.vmas.compiler.schedule import Stage

_LARGEST = 12  # nodes of an expression; larger ones come in too many shapes
_END = 0

#: A kind of operand, or an operation and the shapes of its arguments.
Shape = Any
_NUMBER, _FLAG, _TABLE = "number", "flag", "table"


class RolledEmitter(Emitter):
    """Gives the very results of ``Emitter``."""

    def _body(self, stages: list[Stage]) -> list[str]:
        self._shapes: dict[tuple[Shape, str, bool], int] = {}
        self._table: list[int] = []
        self._free: list[int] = []
        body = super()._body(stages)
        self.records = np.array(self._table, np.int32)
        self._language.define_shapes([self._case(i, *kind) for kind, i in self._shapes.items()])
        return body

    def _split(self, nodes: list[int]) -> list[list[int]]:
        return [nodes] if nodes else []

    def _computing(self, nodes: list[int]) -> str:
        program, start = self._program, len(self._table)
        ops, args, is_boolean = program.ops, program.args, program.is_boolean
        uses = Counter(arg for node in nodes for arg in args[node])
        # Those of a table are stored one by one.
        kept = {arg for node in nodes if ops[node] == "table" for arg in args[node]}
        pending: dict[int, tuple[Shape, list[int], int]] = {}  # with its operands and its size
        cells: dict[int, int] = {}  # of the values that this stage alone needs

        def record(node: int, shape: Shape, operands: list[int]) -> None:
            sources = [cells[x] if x in cells else self._home(x) for x in operands]
            for x in operands:
                uses[x] -= 1
                if not uses[x] and x in cells:
                    self._free.append(cells.pop(x))
            targets = self._targets.get(node, ())
            if node in self._homes:
                cell = self._homes[node]
            else:
                cell = self._free.pop() if self._free else self._allocate()
                if uses[node]:
                    cells[node] = cell
                else:
                    self._free.append(cell)
            self._record(shape, is_boolean[node], ("cells", cell), sources)
            for target in targets:
                if target != ("cells", cell):
                    self._record(_NUMBER, False, target, [cell])

        for node in nodes:
            if ops[node] == "table":
                for x, cell in self._filling(node):
                    source = cells[x] if x in cells else self._home(x)
                    self._record(_NUMBER, False, ("cells", cell), [source])
                continue
            shape, operands, size = [ops[node]], [], 1
            for arg in args[node]:
                part = pending.pop(arg, None)
                if part and size + part[2] <= _LARGEST:
                    shape.append(part[0])
                    operands += part[1]
                    size += part[2]
                    continue
                if part:
                    record(arg, part[0], part[1])
                shape.append(
                    _FLAG if is_boolean[arg] else _TABLE if ops[arg] == "table" else _NUMBER
                )
                operands.append(arg)
            if uses[node] == 1 and node not in self._targets and node not in kept:
                pending[node] = tuple(shape), operands, size
            else:
                record(node, tuple(shape), operands)
        return self._call(start)

    def _moving(self, moves: list[tuple[int, Target]]) -> str:
        start, written = len(self._table), {target for _, target in moves}
        sources = [self._home(node) for node, _ in moves]
        for i, cell in enumerate(sources):
            if ("cells", cell) in written:
                sources[i] = self._allocate()
                self._record(_NUMBER, False, ("cells", sources[i]), [cell])
        for source, (_, target) in zip(sources, moves, strict=True):
            self._record(_NUMBER, False, target, [source])
        return self._call(start)

    def _record(self, shape: Shape, boolean: bool, target: Target, sources: list[int]) -> None:
        number = self._shapes.setdefault((shape, target[0], boolean), len(self._shapes) + 1)
        self._table += (number, target[1], *sources)

    def _call(self, start: int) -> str:
        self._table.append(_END)
        return self._language.following_records(start)

    def _case(self, number: int, shape: Shape, array: str, boolean: bool) -> tuple[list[str], int]:
        body, fields = self._language.new_lines(f"s{number}."), count(1)

        def value(shape: Shape) -> str:
            if isinstance(shape, tuple):
                return body.compute(shape[0], [*map(value, shape[1:])])
            place = body.place_in_record("cells", next(fields))
            return place if shape == _TABLE else body.load(place, shape == _FLAG)

        target = body.place_in_record(array, next(fields))
        body.store(value(shape), target, boolean)
        return body.lines, next(fields)
