"""A kernel as LLVM IR, with an env in each lane of a vector.

The entry point is ``i32 @step(ports, cells, rows, records, stride, begin, end)``. For each block of
the envs from ``begin`` to ``end`` it copies the inputs into ``cells``, a scratch array of vectors,
runs the program, and copies the outputs to their tensors. It returns the largest fault number.
"""

import math
from collections.abc import Sequence

from trl_marl.envs.vmas.compiler.instructions import Body, Module, repeat
from trl_marl.envs.vmas.compiler.language import Layout
from trl_marl.envs.vmas.compiler.program import Port
from trl_marl.envs.vmas.compiler.transfers import transfer

_ARGUMENTS = "ptr noalias %cells, ptr noalias %rows, i64 %stride"
_CALL = "ptr %cells, ptr %block, i64 %stride"


class LlvmLanguage:
    def __init__(self, lanes: int) -> None:
        self._module = Module(lanes)

    def new_lines(self, prefix: str = "t") -> Body:
        return Body(self._module, prefix)

    def function(self, lines: list[str]) -> str:
        name = f"@part{len(self._module.functions)}"
        self._module.define(name, f"internal void {name}({_ARGUMENTS})", lines)
        return f"call void {name}({_CALL})"

    def repeated(self, name: str, count: int, calls: list[str]) -> list[str]:
        return repeat(name, count, calls)

    def following_records(self, start: int) -> str:
        return f"call void @run({_CALL}, ptr %records, i64 {start})"

    def define_shapes(self, shapes: Sequence[tuple[list[str], int]]) -> None:
        numbers = range(1, len(shapes) + 1)
        following = "".join(f", [%next{i}, %shape{i}]" for i in numbers)
        lines = [
            "enter:",
            "%head = getelementptr i32, ptr %records, i64 %start",
            "br label %choose",
            "choose:",
            f"%record = phi ptr [%head, %enter]{following}",
            "%shape = load i32, ptr %record",
            "switch i32 %shape, label %done [",
            *(f"i32 {i}, label %shape{i}" for i in numbers),
            "]",
        ]
        for i, (body, length) in enumerate(shapes, 1):
            advance = f"%next{i} = getelementptr i32, ptr %record, i64 {length}"
            lines += [f"shape{i}:", *body, advance, "br label %choose"]
        head = f"internal void @run({_ARGUMENTS}, ptr noalias %records, i64 %start)"
        self._module.define("run", head, [*lines, "done:"])

    def while_set(self, name: str, cell: int, calls: list[str], once: bool = False) -> list[str]:
        test, answer = self._any_env(name, cell)
        return [
            f"br label %{name}.test",
            f"{name}.test:",
            *test,
            f"br i1 {answer}, label %{name}.body, label %{name}.done",
            f"{name}.body:",
            *calls,
            f"br label %{name}.{'done' if once else 'test'}",
            f"{name}.done:",
        ]

    def source(self, layout: Layout, calls: list[str]) -> str:
        graph, module = layout.graph, self._module
        lanes, floats = module.lanes, module.floats
        ports = (*graph.inputs, *graph.outputs)
        copies = [self._copying(layout, i, port) for i, port in enumerate(ports)]
        copy_row = [
            "%row.start = mul i64 %row, %stride",
            "%row.source = getelementptr float, ptr %block, i64 %row.start",
            f"%row.value = load {floats}, ptr %row.source, align 4",
            f"%row.cell = getelementptr [{lanes} x float], ptr %cells, i64 %row",
            f"store {floats} %row.value, ptr %row.cell, align 4",
        ]
        note_fault = [
            f"%at = getelementptr [{lanes} x float], ptr %cells, i64 {layout.fault}, i64 %lane",
            "%fault = load float, ptr %at",
            "%before = load float, ptr %worst",
            "%is.worse = fcmp ogt float %fault, %before",
            "%after = select i1 %is.worse, float %fault, float %before",
            "store float %after, ptr %worst",
        ]
        work = [
            *(repeat("row", graph.rows, copy_row) if graph.rows else []),
            *calls,
            *(line for lines in copies[len(graph.inputs) :] for line in lines),
            *repeat("lane", "%count", note_fault),
        ]
        if layout.needed is not None:
            work = self.while_set("needed", layout.needed, work, once=True)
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
        return module.text()

    def _copying(self, layout: Layout, i: int, port: Port) -> list[str]:
        if not (width := math.prod(port.shape)):
            return []
        function = transfer(self._module, port, inward=i < len(layout.graph.inputs))
        start = layout.starts[i] * self._module.lanes
        arguments = f"ptr %port{i}, ptr %cells{i}, i64 {width}, i64 %first, i64 %count"
        return [
            f"%entry{i} = getelementptr ptr, ptr %ports, i64 {i}",
            f"%port{i} = load ptr, ptr %entry{i}",
            f"%cells{i} = getelementptr float, ptr %cells, i64 {start}",
            f"call void {function}({arguments})",
        ]

    def _any_env(self, name: str, cell: int) -> tuple[list[str], str]:
        """Whether a cell is set in some lane that holds an env."""
        module, body = self._module, Body(self._module, f"{name}.t")
        flags = body.load(body.place("cells", cell), boolean=True)
        count = body.spread("i32", body.emit("trunc i64 %count to i32"))
        is_env = body.emit(f"icmp slt {module.words} {module.counting()}, {count}")
        flags = body.emit(f"and {module.flags} {flags}, {is_env}")
        bits = body.emit(f"bitcast {module.flags} {flags} to i{module.lanes}")
        return body.lines, body.emit(f"icmp ne i{module.lanes} {bits}, 0")
