"""Write a graph as LLVM IR, with one env in each lane of a vector.

The entry point is ``i32 @step(ptr ports, ptr cells, ptr rows, i64 stride, i64 envs)``. For each
block of envs it copies the inputs into ``cells``, a scratch array of vectors, runs the program,
and copies the outputs to their tensors. It returns the largest fault number.
"""

import math
from collections import defaultdict

import torch

from trl_marl.envs.vmas.compiler import vector_math
from trl_marl.envs.vmas.compiler.program import LEAVES, LOGIC, ROWS, Graph, Port
from trl_marl.envs.vmas.compiler.schedule import schedule

_PART = 400  # nodes in a function: LLVM's time grows faster than a function's length
_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "fmod": "frem",
                 "neg": "fneg", "lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq"}  # fmt: skip
_INTRINSICS = {"abs": "fabs", "round": "rint"}
_ARGUMENTS = "ptr noalias %cells, ptr noalias %rows, i64 %stride"
_CALL = "(ptr %cells, ptr %block, i64 %stride)"


def _repeat(name: str, count: str | int, body: list[str], step: int = 1) -> list[str]:
    """Run ``body`` for ``%name`` from 0 up to ``count``, and at least once."""
    return [
        f"br label %{name}.enter",
        f"{name}.enter:",
        f"br label %{name}.body",
        f"{name}.body:",
        f"%{name} = phi i64 [0, %{name}.enter], [%{name}.next, %{name}.latch]",
        *body,
        f"br label %{name}.latch",
        f"{name}.latch:",
        f"%{name}.next = add i64 %{name}, {step}",
        f"%{name}.more = icmp slt i64 %{name}.next, {count}",
        f"br i1 %{name}.more, label %{name}.body, label %{name}.done",
        f"{name}.done:",
    ]


def _function(head: str, body: list[str], result: str = "void") -> str:
    return "\n".join([f"define {head} #0 {{", *body, f"ret {result}", "}"])


class Emitter:
    """Turns a graph into the text ``ir``, which needs ``cell_count`` vectors of scratch."""

    def __init__(self, graph: Graph, lanes: int) -> None:
        self._graph, self._program, self._lanes = graph, graph.program, lanes
        self._floats, self._flags = f"<{lanes} x float>", f"<{lanes} x i1>"
        self._math = vector_math.definitions(lanes)
        self._functions: dict[str, str] = {}
        self.cell_count = graph.rows
        self._starts = [self._allocate(port) for port in (*graph.inputs, *graph.outputs)]
        self._fault_cell = self._allocate(Port((), torch.float32))

        # Where each node goes once it is known: ("cells", number) or ("rows", number).
        self._targets: dict[int, list[tuple[str, int]]] = defaultdict(list)
        for row, node in graph.updates.items():
            self._targets[node].append(("rows", row))
        for start, nodes in zip(self._starts[len(graph.inputs) :], graph.results, strict=True):
            for column, node in enumerate(nodes):
                self._targets[node].append(("cells", start + column))
        self._targets[graph.fault].append(("cells", self._fault_cell))

        self._homes: dict[int, int] = {}
        entry = self._entry(self._body())
        attributes = 'attributes #0 = { noinline nounwind "prefer-vector-width"="512" }'
        self.ir = "\n".join([*self._functions.values(), entry, attributes])

    def _allocate(self, port: Port) -> int:
        start, self.cell_count = self.cell_count, self.cell_count + math.prod(port.shape)
        return start

    def _home(self, node: int) -> int:
        """The cell from which a function loads a node that it does not compute."""
        if self._program.ops[node] == "input":
            port, column = self._program.args[node]
            return column if port == ROWS else self._starts[port] + column
        if node not in self._homes:
            self._homes[node] = self._allocate(Port((), torch.float32))
        return self._homes[node]

    def _body(self) -> list[str]:
        program, stages = self._program, schedule(self._graph)
        parts = [
            [stage.nodes[i : i + _PART] for i in range(0, len(stage.nodes), _PART)]
            for stage in stages
        ]
        shared = set()
        for stage, own in zip(stages, parts, strict=True):
            for nodes in own:
                shared |= {arg for node in nodes for arg in program.args[node]} - set(nodes)
            if loop := stage.loop:
                shared |= {
                    x[carry] for x in (loop.first, loop.following) for carry in stage.carries
                }
        for node in sorted(shared):
            if program.ops[node] not in LEAVES:
                self._targets[node].append(("cells", self._home(node)))

        body = []
        for number, (stage, own) in enumerate(zip(stages, parts, strict=True)):
            calls = [self._part(nodes, []) for nodes in own]
            if (loop := stage.loop) is None:
                body += calls
                continue
            first, following = (
                self._part(
                    [], [(x[carry], ("cells", self._home(carry))) for carry in stage.carries]
                )
                for x in (loop.first, loop.following)
            )
            body += [first, *calls]
            if loop.count > 1:
                body += _repeat(f"round{number}", loop.count - 1, [following, *calls])
        leaves = [node for node in self._targets if program.ops[node] in LEAVES]
        moves = [(node, target) for node in leaves for target in self._targets[node]]
        return body + [self._part([], moves[i : i + _PART]) for i in range(0, len(moves), _PART)]

    def _part(self, nodes: list[int], moves: list[tuple[int, tuple[str, int]]]) -> str:
        """Define a function that computes ``nodes`` and makes ``moves``; returns its call."""
        program, floats = self._program, self._floats
        lines: list[str] = []
        present: set[int] = set()

        def emit(instruction: str) -> str:
            lines.append(f"%t{len(lines)} = {instruction}")
            return f"%t{len(lines) - 1}"

        def address(array: str, number: int) -> str:
            offset = emit(f"mul i64 %stride, {number}") if array == "rows" else number * self._lanes
            return emit(f"getelementptr float, ptr %{array}, i64 {offset}")

        def value(node: int) -> str:
            if node in program.values:
                constant = program.values[node]
                is_flag = program.is_boolean[node]
                return f"splat (i1 {int(constant)})" if is_flag else vector_math.splat(constant)
            if node not in present:
                present.add(node)
                load = f"load {floats}, ptr {address('cells', self._home(node))}, align 4"
                if program.is_boolean[node]:
                    load = f"fcmp one {floats} {emit(load)}, zeroinitializer"
                lines.append(f"%v{node} = {load}")
            return f"%v{node}"

        def store(node: int, target: tuple[str, int]) -> None:
            stored = value(node)
            if program.is_boolean[node]:
                one = f"{floats} {vector_math.splat(1.0)}"
                stored = emit(f"select {self._flags} {stored}, {one}, {floats} zeroinitializer")
            lines.append(f"store {floats} {stored}, ptr {address(*target)}, align 4")

        for node in nodes:
            instruction = self._instruction(program.ops[node], [*map(value, program.args[node])])
            lines.append(f"%v{node} = {instruction}")
            present.add(node)
            for target in self._targets.get(node, ()):
                store(node, target)
        for node, _ in moves:  # All loads first: one carry may follow from another.
            value(node)
        for move in moves:
            store(*move)
        name = f"@part{len(self._functions)}"
        self._functions[name] = _function(f"internal void {name}({_ARGUMENTS})", lines)
        return f"call void {name}{_CALL}"

    def _instruction(self, op: str, args: list[str]) -> str:
        floats = self._floats
        if op in _INSTRUCTIONS:
            return f"{_INSTRUCTIONS[op]} {floats} {', '.join(args)}"
        if op in LOGIC:
            op, args = ("xor", [*args, "splat (i1 1)"]) if op == "not" else (op, args)
            return f"{op} {self._flags} {', '.join(args)}"
        if op == "select":
            return f"select {self._flags} {args[0]}, {floats} {args[1]}, {floats} {args[2]}"
        if op in self._math:
            self._functions[op] = self._math[op]
            return f"call fastcc {floats} @vector_{op}({floats} {args[0]})"
        # LLVM has an instruction for some of these, and calls the C library for the rare ones.
        name = f"@llvm.{_INTRINSICS.get(op, op)}.v{self._lanes}f32"
        self._functions[name] = f"declare {floats} {name}({', '.join([floats] * len(args))})"
        return f"call {floats} {name}({', '.join(f'{floats} {arg}' for arg in args)})"

    def _transfer(self, port: Port, inward: bool) -> str:
        """Define the function that copies a tensor's rows to the lanes of cells, or back."""
        dtype, verb = port.dtype, "read" if inward else "reduce" if port.reduced else "write"
        kind = "float" if dtype.is_floating_point else f"i{8 * dtype.itemsize}"
        sign, cell = "s" if dtype.is_signed else "u", f"[{self._lanes} x float]"
        if inward:
            cast = "bitcast" if kind == "float" else f"{sign}itofp"
            copy = [f"%x = load {kind}, ptr %element", f"%y = {cast} {kind} %x to float"]
            copy.append("store float %y, ptr %lane.cell")
        elif port.reduced:
            copy = ["%x = load float, ptr %lane.cell", "%old = load float, ptr %element"]
            copy += ["%is.first = icmp eq i64 %env, 0", "%is.more = fcmp ogt float %x, %old"]
            copy += ["%y = select i1 %is.more, float %x, float %old"]
            copy += ["%z = select i1 %is.first, float %x, float %y", "store float %z, ptr %element"]
        else:
            cast = "bitcast" if kind == "float" else f"fpto{sign}i"
            copy = ["%x = load float, ptr %lane.cell", f"%y = {cast} float %x to {kind}"]
            copy.append(f"store {kind} %y, ptr %element")
        element = [
            f"%position = add i64 {0 if port.reduced else '%row.start'}, %column",
            f"%element = getelementptr {kind}, ptr %tensor, i64 %position",
            f"%lane.cell = getelementptr {cell}, ptr %cells, i64 %column, i64 %lane",
        ]
        row = ["%env = add i64 %first, %lane", "%row.start = mul i64 %env, %width"]
        body = _repeat("lane", "%count", row + _repeat("column", "%width", element + copy))
        name = f"@{verb}_{sign}{kind}"
        arguments = "ptr noalias %tensor, ptr noalias %cells, i64 %width, i64 %first, i64 %count"
        self._functions[name] = _function(f"internal void {name}({arguments})", body)
        return name

    def _entry(self, body: list[str]) -> str:
        graph, lanes, floats = self._graph, self._lanes, self._floats
        setup = ["%worst = alloca float", "store float 0.0, ptr %worst"]
        reads: list[str] = []
        writes: list[str] = []
        for i, port in enumerate((*graph.inputs, *graph.outputs)):
            if width := math.prod(port.shape):
                inward = i < len(graph.inputs)
                call = f"call void {self._transfer(port, inward)}"
                (reads if inward else writes).extend([
                    f"%entry{i} = getelementptr ptr, ptr %ports, i64 {i}",
                    f"%port{i} = load ptr, ptr %entry{i}",
                    f"%cells{i} = getelementptr float, ptr %cells, i64 {self._starts[i] * lanes}",
                    f"{call}(ptr %port{i}, ptr %cells{i}, i64 {width}, i64 %first, i64 %count)",
                ])  # fmt: skip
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
        block = [
            "%left = sub i64 %envs, %first",
            f"%is.last = icmp slt i64 %left, {lanes}",
            f"%count = select i1 %is.last, i64 %left, i64 {lanes}",
            "%block = getelementptr float, ptr %rows, i64 %first",
            *(_repeat("row", graph.rows, copy_row) if graph.rows else []),
            *reads,
            *body,
            *writes,
            *_repeat("lane", "%count", note_fault),
        ]
        finish = ["%found = load float, ptr %worst", "%number = fptosi float %found to i32"]
        head = "i32 @step(ptr %ports, ptr %cells, ptr %rows, i64 %stride, i64 %envs)"
        lines = setup + _repeat("first", "%envs", block, lanes) + finish
        return _function(head, lines, "i32 %number")
