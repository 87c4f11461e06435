"""A kernel as CUDA C, with one thread an env.

The entry point is ``step_envs(envs, stride, cells, rows, records, fault, *ports)``. ``cells`` and
``rows`` are ``[scalars, stride]``, so that a warp reads and writes neighbouring numbers. The text
includes no header, and with CUDA's few keywords defined it is C++ too.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from trl_marl.envs.vmas.compiler import counter_random
from trl_marl.envs.vmas.compiler.language import Layout
from trl_marl.envs.vmas.compiler.program import BOOLEAN_OPS

ENTRY = "step_envs"
THREADS = 32  # of a block: a few thousand envs then reach every multiprocessor

_FORMS = {
    "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "div": "{} / {}", "neg": "-{}",
    "lt": "{} < {}", "le": "{} <= {}", "eq": "{} == {}", "and": "{} & {}", "or": "{} | {}",
    "not": "!{}", "select": "{} ? {} : {}", "abs": "fabsf({})", "sqrt": "sqrtf({})",
    "floor": "floorf({})", "trunc": "truncf({})", "round": "rintf({})",
    "pick": "(&{})[(long long){} * stride]",
}  # fmt: skip
_TYPES = {
    torch.float32: "float", torch.float64: "double", torch.bool: "bool",
    torch.uint8: "unsigned char", torch.int8: "signed char", torch.int16: "short",
    torch.int32: "int", torch.int64: "long long",
}  # fmt: skip
_BODIES = {"softplus_tail": ["return log1pf(expf(-x0));"], "random": counter_random.in_c()}
_ARGUMENTS = "float* __restrict__ cells, float* __restrict__ rows, long long stride"
_CALL = "cells, rows, stride"
_RECORDS = "const int* __restrict__ records"


class CudaLanguage:
    def __init__(self) -> None:
        self._functions: dict[str, str] = {}

    def new_lines(self, prefix: str = "t") -> "_Lines":
        return _Lines(self)

    def function(self, lines: list[str]) -> str:
        name = f"part{len(self._functions)}"
        self._define(f"void {name}({_ARGUMENTS})", lines)
        return f"{name}({_CALL});"

    def mathematical(self, op: str, arity: int) -> str:
        """The name of a function for it. Inlined at each use, these would take long to build."""
        names = [f"x{i}" for i in range(arity)]
        body = _BODIES.get(op, [f"return {op}f({', '.join(names)});"])
        self._define(f"float call_{op}({', '.join(f'float {x}' for x in names)})", body)
        return f"call_{op}"

    def repeated(self, name: str, count: int, calls: list[str]) -> list[str]:
        return [
            "#pragma unroll 1",
            f"for (int {name} = 0; {name} < {count}; ++{name}) {{",
            *calls,
            "}",
        ]

    def while_set(self, name: str, cell: int, calls: list[str]) -> list[str]:
        return [f"while (cells[{cell} * stride] != 0) {{", *calls, "}"]

    def following_records(self, start: int) -> str:
        return f"follow({_CALL}, records + {start});"

    def define_shapes(self, shapes: Sequence[tuple[list[str], int]]) -> None:
        lines = ["for (;;) switch (*records) {"]
        for number, (body, length) in enumerate(shapes, 1):
            lines += [f"case {number}: {{", *body, f"records += {length};", "break;", "}"]
        self._define(f"void follow({_ARGUMENTS}, {_RECORDS})", [*lines, "default: return;", "}"])

    def source(self, layout: Layout, calls: list[str]) -> str:
        graph, declared, copies = layout.graph, list[str](), list[str]()
        for i, port in enumerate((*graph.inputs, *graph.outputs)):
            kind, width = _TYPES[port.dtype], math.prod(port.shape)
            element, cell = (
                f"port{i}[env * {width} + i]",
                f"cells[({layout.starts[i]} + i) * stride]",
            )
            copy = (
                f"{cell} = (float){element}"
                if i < len(graph.inputs)
                else f"{element} = ({kind}){cell}"
            )
            declared.append(f"{kind}* port{i}")
            copies.append(f"for (int i = 0; i < {width}; ++i) {copy};")
        arguments = ["long long envs, long long stride, float* cells, float* rows", _RECORDS]
        arguments += ["int* fault", *declared]
        skip = (
            [] if layout.needed is None else [f"if (cells[{layout.needed} * stride] == 0) return;"]
        )
        return "\n".join([
            *self._functions.values(),
            f'extern "C" __global__ void __launch_bounds__({THREADS})',
            f"{ENTRY}({', '.join(arguments)}) {{",
            f"const long long env = blockIdx.x * {THREADS}LL + threadIdx.x;",
            "if (env >= envs) return;",
            "cells += env;",
            "rows += env;",
            *copies[: len(graph.inputs)],
            *skip,
            f"for (int i = 0; i < {graph.rows}; ++i) cells[i * stride] = rows[i * stride];",
            *calls,
            *copies[len(graph.inputs) :],
            f"const float number = cells[{layout.fault} * stride];",
            "if (number > 0) atomicMax(fault, (int)number);",
            "}",
        ])  # fmt: skip

    def _define(self, head: str, lines: list[str]) -> None:
        text = [f"static __device__ __noinline__ {head} {{", *lines, "}"]
        self._functions.setdefault(head, "\n".join(text))


class _Lines:
    """``language.Lines`` in CUDA C. A place is an element of an array."""

    def __init__(self, language: CudaLanguage) -> None:
        self._language, self.lines = language, list[str]()

    def constant(self, value: float | bool) -> str:
        if isinstance(value, bool):
            return str(value).lower()
        if math.isfinite(value):
            return f"({value.hex()}f)"
        return f"__uint_as_float({np.float32(value).view(np.uint32)}u)"

    def place(self, array: str, number: int) -> str:
        return f"{array}[{number} * stride]"

    def place_in_record(self, array: str, field: int) -> str:
        return f"{array}[records[{field}] * stride]"

    def load(self, address: str, boolean: bool = False) -> str:
        return self._named("bool", f"{address} != 0") if boolean else self._named("float", address)

    def store(self, value: str, address: str, boolean: bool = False) -> None:
        self.lines.append(f"{address} = {value};")

    def compute(self, op: str, args: Sequence[str]) -> str:
        if op == "copy":
            return args[0]
        if op not in _FORMS:
            name = self._language.mathematical(op, len(args))
            return self._named("float", f"{name}({', '.join(args)})")
        return self._named("bool" if op in BOOLEAN_OPS else "float", _FORMS[op].format(*args))

    def _named(self, kind: str, text: str) -> str:
        name = f"t{len(self.lines)}"
        self.lines.append(f"const {kind} {name} = {text};")
        return name
