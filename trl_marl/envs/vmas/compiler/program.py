"""The compiler's language: float32 and boolean operations on the scalars of one env."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

MAX_OPERATIONS = 150_000  # a trace stops here, within seconds
ROWS = -1  # the port number of the state that a kernel keeps between steps

#: Every operation, with the NumPy function that defines it.
MEANING: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "fmod": np.fmod,
    "pow": np.power, "atan2": np.arctan2, "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt,
    "floor": np.floor, "trunc": np.trunc, "round": np.rint, "sin": np.sin, "cos": np.cos,
    "tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "tanh": np.tanh,
    "exp": np.exp, "log": np.log, "softplus_tail": lambda gap: np.log1p(np.exp(-gap)),
    "lt": np.less, "le": np.less_equal, "eq": np.equal,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not,
}  # fmt: skip
LOGIC = frozenset({"and", "or", "not"})
BOOLEAN_OPS = LOGIC | {"lt", "le", "eq"}
_NEUTRAL = {"add": 0.0, "sub": 0.0, "mul": 1.0, "div": 1.0, "and": True, "or": False}
COMMUTATIVE = frozenset({"add", "mul", "and", "or", "eq"})
#: Nodes that are not computed. Their ``args`` are a value, (port, column), or a serial number.
LEAVES = frozenset({"constant", "input", "carry"})


class Untraceable(BaseException):
    """Why a step cannot be compiled. Not an ``Exception``, which a scenario might swallow."""


@dataclass
class Loop:
    """The nodes from ``start`` to ``end`` run ``count`` times.

    Each carry node is its ``first`` value in the first round, and then its ``following`` one.
    """

    count: int
    start: int
    end: int = 0
    first: dict[int, int] = field(default_factory=dict)
    following: dict[int, int] = field(default_factory=dict)


class Program:
    """Numbered nodes, each after its arguments. Constants are folded and repeats are shared.

    Nothing is reassociated or fused, so every CPU rounds a sum or a product alike.
    """

    def __init__(self) -> None:
        self.ops: list[str] = []
        self.args: list[tuple[Any, ...]] = []
        self.is_boolean: list[bool] = []
        self.values: dict[int, Any] = {}
        self.loops: list[Loop] = []
        self._known: dict[tuple[Any, ...], int] = {}

    def node(self, op: str, args: tuple[Any, ...], boolean: bool = False) -> int:
        index = self._known.setdefault((op, args), len(self.ops))
        if index == len(self.ops):
            if index > MAX_OPERATIONS:
                raise Untraceable(f"it takes over {MAX_OPERATIONS:,} operations an env")
            self.ops.append(op)
            self.args.append(args)
            self.is_boolean.append(boolean)
        return index

    def constant(self, value: Any) -> int:
        boolean = isinstance(value, bool | np.bool_)
        with np.errstate(all="ignore"):
            value = bool(value) if boolean else float(np.float32(value))
        index = self.node("constant", (repr(value),), boolean)
        self.values[index] = value
        return index

    def number(self, x: int) -> int:
        return self.select(x, self.constant(1), self.constant(0)) if self.is_boolean[x] else x

    def truth(self, x: int) -> int:
        return x if self.is_boolean[x] else self("not", self("eq", x, self.constant(0)))

    def __call__(self, op: str, *args: int) -> int:
        """The node for an operation, whose arguments are converted to the type that it takes."""
        args = tuple(map(self.truth if op in LOGIC else self.number, args))
        values = self.values
        if op in COMMUTATIVE and (args[0] in values, args[0]) > (args[1] in values, args[1]):
            args = args[::-1]
        if args[-1] in values:
            if args[0] in values:
                with np.errstate(all="ignore"):
                    return self.constant(MEANING[op](*(np.float32(values[x]) for x in args)))
            if op in _NEUTRAL and values[args[1]] == _NEUTRAL[op]:
                return args[0]
            if op in LOGIC:
                return args[1]
        if op in ("not", "neg") and self.ops[args[0]] == op:
            return self.args[args[0]][0]
        return self.node(op, args, op in BOOLEAN_OPS)

    def select(self, condition: int, a: int, b: int) -> int:
        condition = self.truth(condition)
        if condition in self.values or a == b:
            return a if self.values.get(condition) else b
        if self.is_boolean[a] and self.is_boolean[b]:
            return self("or", self("and", condition, a), self("and", self("not", condition), b))
        return self.node("select", (condition, self.number(a), self.number(b)))

    def is_nan(self, x: int) -> int:
        return self("not", self("eq", x, x))

    def minimum(self, a: int, b: int) -> int:
        """As in torch, a NaN on either side gives NaN."""
        a, b = (b, a) if a in self.values else (a, b)
        return self.select(self("or", self("lt", b, a), self.is_nan(b)), b, a)

    def maximum(self, a: int, b: int) -> int:
        a, b = (b, a) if a in self.values else (a, b)
        return self.select(self("or", self("lt", a, b), self.is_nan(b)), b, a)


@dataclass(frozen=True)
class Port:
    """A contiguous tensor ``[envs, *shape]`` that a kernel reads or writes.

    Attributes:
        reduced: whether it is ``[*shape]`` instead, with each element's largest value in any env.
            Only the CPU's kernels have such outputs.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    reduced: bool = False


@dataclass
class Graph:
    """A program with its inputs and outputs: all that a back end needs.

    Attributes:
        rows: how many scalars of each env the kernel keeps between steps.
        updates: the node that each changed row becomes.
        results: for each output, the node of each of its scalars.
        fault: a node that is 0, or one more than the index in ``faults`` of a failed assertion.
    """

    program: Program
    rows: int
    updates: dict[int, int]
    inputs: list[Port]
    outputs: list[Port]
    results: list[list[int]]
    fault: int
    faults: list[str]

    def keep_inputs(self, ports: list[int]) -> None:
        """Drop the other inputs, which no result may depend on."""
        numbers, args = {port: i for i, port in enumerate(ports)}, self.program.args
        for node, op in enumerate(self.program.ops):
            if op == "input" and args[node][0] in numbers:
                args[node] = numbers[args[node][0]], args[node][1]
        self.inputs = [self.inputs[port] for port in ports]

    @property
    def roots(self) -> list[int]:
        return [*self.updates.values(), *(x for nodes in self.results for x in nodes), self.fault]
