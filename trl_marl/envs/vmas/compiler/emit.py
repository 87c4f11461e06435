"""Cut a graph into functions, and give each value that they share a cell."""

import math
from collections import defaultdict

import numpy as np
import torch

from trl_marl.envs.vmas.compiler.language import Language, Layout
from trl_marl.envs.vmas.compiler.program import LEAVES, ROWS, Graph
from trl_marl.envs.vmas.compiler.schedule import Stage

_PART = 400  # nodes in a function: a compiler's time grows faster than a function's length

Target = tuple[str, int]  # ("cells", number) or ("rows", number)


class Emitter:
    """Turns a graph into the text ``source``, with instructions of its own for each node.

    Attributes:
        records: a table that the code reads.
    """

    def __init__(self, graph: Graph, stages: list[Stage], language: Language) -> None:
        self._program, self._language = graph.program, language
        self._cell_count = graph.rows
        self._presets: dict[int, float] = {}
        self.records = np.zeros(1, np.int32)
        ports = (*graph.inputs, *graph.outputs)
        self._starts = [self._allocate(math.prod(port.shape)) for port in ports]
        fault_cell = self._allocate()

        # Where each node goes once it is known.
        self._targets: dict[int, list[Target]] = defaultdict(list)
        for row, node in graph.updates.items():
            self._targets[node].append(("rows", row))
        for start, nodes in zip(self._starts[len(graph.inputs) :], graph.results, strict=True):
            for column, node in enumerate(nodes):
                self._targets[node].append(("cells", start + column))
        self._targets[graph.fault].append(("cells", fault_cell))

        self._homes: dict[int, int] = {}
        calls = self._body(stages)
        needed = None if graph.needed is None else self._home(graph.needed)
        self.source = language.source(Layout(graph, self._starts, fault_cell, needed), calls)

    def first_cells(self) -> torch.Tensor:
        """``[cells, 1]``: an env's scratch before the first call, which holds some constants."""
        cells = np.zeros((self._cell_count, 1), np.float32)
        cells[list(self._presets), 0] = list(self._presets.values())
        return torch.from_numpy(cells)

    def _allocate(self, count: int = 1) -> int:
        start, self._cell_count = self._cell_count, self._cell_count + count
        return start

    def _home(self, node: int) -> int:
        """The cell from which a function loads a node that it does not compute."""
        if node not in self._homes:
            program = self._program
            op, args = program.ops[node], program.args[node]
            if op == "input":
                return args[1] if args[0] == ROWS else self._starts[args[0]] + args[1]
            if op == "table" and self._lie_in_line(args):
                return self._homes.setdefault(node, self._home(args[0]))
            self._homes[node] = start = self._allocate(len(args) if op == "table" else 1)
            for cell, x in enumerate(args if op == "table" else [node], start):
                if x in program.values:
                    self._presets[cell] = float(program.values[x])
        return self._homes[node]

    def _lie_in_line(self, nodes: tuple[int, ...]) -> bool:
        return all(self._program.ops[x] == "input" for x in nodes) and all(
            self._home(x) == cell for cell, x in enumerate(nodes, self._home(nodes[0]))
        )

    def _filling(self, table: int) -> list[tuple[int, int]]:
        """The entries that must be copied to a table's cells, each with its cell."""
        entries = enumerate(self._program.args[table], self._home(table))
        if self._lie_in_line(self._program.args[table]):
            return []
        return [(node, cell) for cell, node in entries if node not in self._program.values]

    def _split(self, nodes: list[int]) -> list[list[int]]:
        """The parts of a stage. A node that another part uses gets a home."""
        return [nodes[i : i + _PART] for i in range(0, len(nodes), _PART)]

    def _body(self, stages: list[Stage]) -> list[str]:
        program, language = self._program, self._language
        parts = [self._split(stage.nodes) for stage in stages]
        shared = set()
        for stage, own in zip(stages, parts, strict=True):
            for nodes in own:
                shared |= {arg for node in nodes for arg in program.args[node]} - set(nodes)
            if loop := stage.loop:
                shared |= {
                    x[carry] for x in (loop.first, loop.following) for carry in stage.carries
                }
        for node in sorted(shared):
            if program.ops[node] not in LEAVES and program.ops[node] != "table":
                self._targets[node].append(("cells", self._home(node)))

        body = []
        for number, (stage, own) in enumerate(zip(stages, parts, strict=True)):
            calls = [self._computing(nodes) for nodes in own]
            if (loop := stage.loop) is None:
                body += calls
                continue
            first, following = (
                self._moving([(x[carry], ("cells", self._home(carry))) for carry in stage.carries])
                for x in (loop.first, loop.following)
            )
            if loop.busy is None:
                body += [first, *calls]
                if loop.count > 1:
                    body += language.repeated(f"round{number}", loop.count - 1, [following, *calls])
            elif stage.carries:
                busy = self._home(loop.busy)
                body += [first, *language.while_set(f"loop{number}", busy, [*calls, following])]
        leaves = [node for node in self._targets if program.ops[node] in LEAVES]
        moves = [(node, target) for node in leaves for target in self._targets[node]]
        return body + [self._moving(moves[i : i + _PART]) for i in range(0, len(moves), _PART)]

    def _computing(self, nodes: list[int]) -> str:
        """A call that computes ``nodes``, and stores each at its targets."""
        return self._part(nodes, [])

    def _moving(self, moves: list[tuple[int, Target]]) -> str:
        """A call that loads all the nodes, and then stores them: a carry may follow another."""
        return self._part([], moves)

    def _part(self, nodes: list[int], moves: list[tuple[int, Target]]) -> str:
        program, body = self._program, self._language.new_lines()
        present: dict[int, str] = {}

        def value(node: int) -> str:
            is_flag = program.is_boolean[node]
            if node in program.values:
                return body.constant(program.values[node])
            if node not in present:
                home = body.place("cells", self._home(node))
                present[node] = home if program.ops[node] == "table" else body.load(home, is_flag)
            return present[node]

        def store(node: int, target: Target) -> None:
            body.store(value(node), body.place(*target), program.is_boolean[node])

        for node in nodes:
            if program.ops[node] == "table":
                for entry, cell in self._filling(node):
                    store(entry, ("cells", cell))
                continue
            present[node] = body.compute(program.ops[node], [*map(value, program.args[node])])
            for target in self._targets.get(node, ()):
                store(node, target)
        for node, _ in moves:
            value(node)
        for move in moves:
            store(*move)
        return self._language.function(body.lines)
