"""Write a graph as LLVM IR.

The entry point is ``i32 @step(ports, cells, rows, records, stride, begin, end)``. For each block of
the envs from ``begin`` to ``end`` it copies the inputs into ``cells``, a scratch array of vectors,
runs the program, and copies the outputs to their tensors. It returns the largest fault number.
"""

import math
from collections import defaultdict

import numpy as np

from trl_marl.envs.vmas.compiler import vector_math
from trl_marl.envs.vmas.compiler.instructions import Body, Module, repeat
from trl_marl.envs.vmas.compiler.program import LEAVES, ROWS, Graph, Port
from trl_marl.envs.vmas.compiler.schedule import Stage
from trl_marl.envs.vmas.compiler.transfers import transfer

_PART = 400  # nodes in a function: LLVM's time grows faster than a function's length
ARGUMENTS = "ptr noalias %cells, ptr noalias %rows, i64 %stride"
CALL = "ptr %cells, ptr %block, i64 %stride"

Target = tuple[str, int]  # ("cells", number) or ("rows", number)


class Emitter:
    """Turns a graph into the text ``ir``, with instructions of its own for each node.

    Attributes:
        cell_count: how many vectors of scratch the code needs.
        presets: the cells that must hold a constant before the first call.
        records: a table that the code reads.
    """

    def __init__(self, graph: Graph, stages: list[Stage], lanes: int) -> None:
        self._graph, self._program, self._module = graph, graph.program, Module(lanes)
        self.cell_count = graph.rows
        self.presets: dict[int, float] = {}
        self.records = np.zeros(1, np.int32)
        ports = (*graph.inputs, *graph.outputs)
        self._starts = [self._allocate(math.prod(port.shape)) for port in ports]
        self._fault_cell = self._allocate()

        # Where each node goes once it is known.
        self._targets: dict[int, list[Target]] = defaultdict(list)
        for row, node in graph.updates.items():
            self._targets[node].append(("rows", row))
        for start, nodes in zip(self._starts[len(graph.inputs) :], graph.results, strict=True):
            for column, node in enumerate(nodes):
                self._targets[node].append(("cells", start + column))
        self._targets[graph.fault].append(("cells", self._fault_cell))

        self._homes: dict[int, int] = {}
        self._entry(self._body(stages))
        self.ir = self._module.text()

    def _allocate(self, count: int = 1) -> int:
        start, self.cell_count = self.cell_count, self.cell_count + count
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
                    self.presets[cell] = float(program.values[x])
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
        program = self._program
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
                    body += repeat(f"round{number}", loop.count - 1, [following, *calls])
            elif stage.carries:
                body += [first, *self._while_any(f"loop{number}", loop.busy, [*calls, following])]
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
        program, module, body = self._program, self._module, Body(self._module)
        present: dict[int, str] = {}

        def address(array: str, number: int) -> str:
            if array == "rows":
                return body.address(array, body.emit(f"mul i64 %stride, {number}"))
            return body.address(array, number * module.lanes)

        def value(node: int) -> str:
            is_flag = program.is_boolean[node]
            if node in program.values:
                constant = program.values[node]
                return f"splat (i1 {int(constant)})" if is_flag else vector_math.splat(constant)
            if node not in present:
                home = address("cells", self._home(node))
                present[node] = home if program.ops[node] == "table" else body.load(home, is_flag)
            return present[node]

        def store(node: int, target: Target) -> None:
            body.store(value(node), address(*target), program.is_boolean[node])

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
        name = f"@part{len(module.functions)}"
        module.define(name, f"internal void {name}({ARGUMENTS})", body.lines)
        return f"call void {name}({CALL})"

    def _any_env(self, name: str, node: int) -> tuple[list[str], str]:
        """Whether a leaf is true in some lane that holds an env."""
        module, body = self._module, Body(self._module, f"{name}.t")
        flags = body.load(body.address("cells", self._home(node) * module.lanes), boolean=True)
        count = body.spread("i32", body.emit("trunc i64 %count to i32"))
        is_env = body.emit(f"icmp slt {module.words} {module.counting()}, {count}")
        flags = body.emit(f"and {module.flags} {flags}, {is_env}")
        bits = body.emit(f"bitcast {module.flags} {flags} to i{module.lanes}")
        return body.lines, body.emit(f"icmp ne i{module.lanes} {bits}, 0")

    def _while_any(self, name: str, node: int, body: list[str], once: bool = False) -> list[str]:
        test, answer = self._any_env(name, node)
        return [
            f"br label %{name}.test",
            f"{name}.test:",
            *test,
            f"br i1 {answer}, label %{name}.body, label %{name}.done",
            f"{name}.body:",
            *body,
            f"br label %{name}.{'done' if once else 'test'}",
            f"{name}.done:",
        ]

    def _entry(self, body: list[str]) -> None:
        graph, module = self._graph, self._module
        lanes, floats = module.lanes, module.floats
        ports = (*graph.inputs, *graph.outputs)
        copies = [self._copying(i, port) for i, port in enumerate(ports)]
        copy_row = [
            "%row.start = mul i64 %row, %stride",
            "%row.source = getelementptr float, ptr %block, i64 %row.start",
            f"%row.value = load {floats}, ptr %row.source, align 4",
            f"%row.cell = getelementptr [{lanes} x float], ptr %cells, i64 %row",
            f"store {floats} %row.value, ptr %row.cell, align 4",
        ]
        note_fault = [
            f"%at = getelementptr [{lanes} x float], ptr %cells, i64 {self._fault_cell}, i64 %lane",
            "%fault = load float, ptr %at",
            "%before = load float, ptr %worst",
            "%is.worse = fcmp ogt float %fault, %before",
            "%after = select i1 %is.worse, float %fault, float %before",
            "store float %after, ptr %worst",
        ]
        work = [
            *(repeat("row", graph.rows, copy_row) if graph.rows else []),
            *body,
            *(line for lines in copies[len(graph.inputs) :] for line in lines),
            *repeat("lane", "%count", note_fault),
        ]
        if graph.needed is not None:
            work = self._while_any("needed", graph.needed, work, once=True)
        block = [
            "%left = sub i64 %end, %first",
            f"%is.last = icmp slt i64 %left, {lanes}",
            f"%count = select i1 %is.last, i64 %left, i64 {lanes}",
            "%block = getelementptr float, ptr %rows, i64 %first",
            *(line for lines in copies[: len(graph.inputs)] for line in lines),
            *work,
        ]
        lines = [
            *("%worst = alloca float", "store float 0.0, ptr %worst"),
            *repeat("first", "%end", block, lanes, "%begin"),
            *("%found = load float, ptr %worst", "%number = fptosi float %found to i32"),
        ]
        arguments = "ptr %ports, ptr %cells, ptr %rows, ptr %records"
        head = f"i32 @step({arguments}, i64 %stride, i64 %begin, i64 %end)"
        module.define("step", head, lines, "i32 %number")

    def _copying(self, i: int, port: Port) -> list[str]:
        if not (width := math.prod(port.shape)):
            return []
        function = transfer(self._module, port, inward=i < len(self._graph.inputs))
        start = self._starts[i] * self._module.lanes
        arguments = f"ptr %port{i}, ptr %cells{i}, i64 {width}, i64 %first, i64 %count"
        return [
            f"%entry{i} = getelementptr ptr, ptr %ports, i64 {i}",
            f"%port{i} = load ptr, ptr %entry{i}",
            f"%cells{i} = getelementptr float, ptr %cells, i64 {start}",
            f"call void {function}({arguments})",
        ]
