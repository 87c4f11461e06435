"""The compiler's language: float32 and boolean operations on the scalars of one env."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from trl_marl.envs.vmas.compiler import counter_random

MAX_OPERATIONS = 4_000_000  # a trace stops here, at about 2 GB
ROWS = -1  # the port number of the state that a kernel keeps between steps

#: Every operation, with the NumPy function that defines it.
MEANING: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "fmod": np.fmod,
    "pow": np.power, "atan2": np.arctan2, "neg": np.negative, "abs": np.abs, "sqrt": np.sqrt,
    "floor": np.floor, "trunc": np.trunc, "round": np.rint, "sin": np.sin, "cos": np.cos,
    "tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atan": np.arctan, "tanh": np.tanh,
    "exp": np.exp, "log": np.log, "log2": np.log2, "log10": np.log10,
    "softplus_tail": lambda gap: np.log1p(np.exp(-gap)),
    "lt": np.less, "le": np.less_equal, "eq": np.equal,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not,
    "copy": np.copy, "random": counter_random.uniform,
}  # fmt: skip
LOGIC = frozenset({"and", "or", "not"})
BOOLEAN_OPS = LOGIC | {"lt", "le", "eq"}
_NEUTRAL = {"add": 0.0, "sub": 0.0, "mul": 1.0, "div": 1.0, "and": True, "or": False}
_LONGEST_CHAIN = 16  # entries that are quicker to choose among than to look up
COMMUTATIVE = frozenset({"add", "mul", "and", "or", "eq"})
#: Nodes that are not computed. Their ``args`` are a value, (port, column), or a serial number.
LEAVES = frozenset({"constant", "input", "carry"})


class Untraceable(BaseException):
    """Why a step cannot be compiled. Not an ``Exception``, which a scenario might swallow."""

    def __init__(self, *reason: object, place: tuple[str, int] | None = None) -> None:
        super().__init__(*reason)
        #: The file and line to blame, if they are not the ones that were running.
        self.place = place


@dataclass
class Loop:
    """The nodes from ``start`` to ``end`` run ``count`` times.

    Each carry node is its ``first`` value in the first round, and then its ``following`` one.
    With a carry ``busy``, they run instead for as long as that is true in any env. What follows
    such a loop may then use nothing of it but a ``copy`` of a carry.
    """

    count: int
    start: int
    end: int = 0
    first: dict[int, int] = field(default_factory=dict)
    following: dict[int, int] = field(default_factory=dict)
    busy: int | None = None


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
        self._constants: dict[tuple[type, Any], int] = {}
        self._puts: dict[tuple[int, ...], tuple[tuple[int, ...], int, int]] = {}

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
        key = type(value), value or repr(value)  # -0.0 equals 0.0
        if (index := self._constants.get(key)) is None:
            boolean = isinstance(value, bool | np.bool_)
            with np.errstate(all="ignore"):
                value = bool(value) if boolean else float(np.float32(value))
            self._constants[key] = index = self.node("constant", (repr(value),), boolean)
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
            if args[0] in values and op != "random":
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
            if self.values.get(a):
                return self("or", condition, b)
            return self("or", self("and", condition, a), self("and", self("not", condition), b))
        return self.node("select", (condition, self.number(a), self.number(b)))

    def pick(self, entries: Sequence[int], position: int) -> int:
        """The entry at a position that varies. Outside the table, it is the first."""
        if position in self.values and 0 <= self.values[position] < len(entries):
            return entries[int(self.values[position])]
        if len(entries) <= _LONGEST_CHAIN or len(set(entries)) == 1:
            chosen = entries[0]
            for i, entry in enumerate(entries[1:], 1):
                chosen = self.select(self("eq", position, self.constant(i)), entry, chosen)
            return chosen
        if (entries := tuple(entries)) in self._puts:
            before, at, value = self._puts[entries]
            return self.select(self("eq", position, at), value, self.pick(before, position))
        zero, size = self.constant(0), self.constant(len(entries))
        inside = self("and", self("le", zero, position), self("lt", position, size))
        return self.node("pick", (self.node("table", entries), self.select(inside, position, zero)))

    def put(self, entries: Sequence[int], position: int, value: int) -> tuple[int, ...]:
        """The entries, with ``value`` at a position that varies."""
        after = tuple(
            self.select(self("eq", position, self.constant(i)), value, entry)
            for i, entry in enumerate(entries)
        )
        if after != tuple(entries):
            self._puts.setdefault(after, (tuple(entries), position, value))
        return after

    def rebuilt(self, op: str, args: Sequence[int]) -> int:
        """The node of any operation but a leaf, from the arguments that ``args`` lists for one."""
        if op == "select":
            return self.select(*args)
        if op in MEANING:
            return self(op, *args)
        return self.node(op, tuple(args), op.endswith("over envs"))

    def add_loop(self, loop: Loop) -> None:
        """It ends here. Another trace of the same code finds the loop that the first has added."""
        carry = next(iter(loop.first), None)
        known = next((other for other in self.loops if carry in other.first), None)
        if known is None:
            loop.end = len(self.ops)
            self.loops.append(loop)
        elif (known.first, known.following) != (loop.first, loop.following):
            raise Untraceable("it has a loop that depends on the env's index, or on a branch")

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
        needed: an input; the program changes nothing in an env where that is false.
    """

    program: Program
    rows: int
    updates: dict[int, int]
    inputs: list[Port]
    outputs: list[Port]
    results: list[list[int]]
    fault: int
    faults: list[str]
    needed: int | None = None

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
