"""Read from a function's bytecode where the two sides of a test meet, and what is used there."""

import dis
import functools
import inspect
import linecache
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType

import networkx as nx

EXIT = -1  # the place after a function's last instruction
_PASSED_OVER = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN", "PRECALL")
GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_DO_NOTHING = (*GOTOS, "NOP", "POP_TOP", "POP_ITER")
_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


@dataclass(frozen=True)
class Side:
    """What follows one answer to a test, until the other side joins it.

    Attributes:
        region: the places that it can run.
        repeats: whether the test is among them.
        is_empty: whether it only jumps, or returns ``result``.
        result: the instructions that load a constant, a name or its attributes, to return it.
    """

    start: int
    region: frozenset[int]
    repeats: bool
    is_empty: bool
    result: tuple[dis.Instruction, ...]


@dataclass(frozen=True)
class Test:
    """A conditional jump at ``place``. ``sides`` are for the answers no and yes.

    Attributes:
        cycle: the places that lead from it back to it, before the ``join``.
    """

    place: int
    join: int
    sides: tuple[Side, Side]
    cycle: frozenset[int]


class Routine:
    """A function's instructions. A *place* is an index into ``steps``."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self.steps: list[dis.Instruction] = []
        self._preludes: dict[int, int] = {}  # how the stack grows in what is passed over
        self._places: dict[int, int] = {}
        for step in dis.get_instructions(code):
            self._places[step.offset] = place = len(self.steps)
            if step.opname in _PASSED_OVER:
                growth = dis.stack_effect(step.opcode, step.arg)
                self._preludes[place] = self._preludes.get(place, 0) + growth
            else:
                self.steps.append(step)
        self.test = functools.cache(self._test)

    def at(self, offset: int) -> int:
        """The place of an offset; a frame's ``f_lasti`` may point into an instruction's cache."""
        while offset not in self._places:
            offset -= 2
        return self._places[offset]

    def is_test(self, place: int) -> bool:
        name = self.steps[place].opname
        return name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE"))

    def deciding(self, offset: int) -> Test | None:
        """The test that a truth value, which the instruction at ``offset`` asks for, goes to."""
        place = self.at(offset)
        if not self.is_test(place):
            name, source = self.steps[place].opname, self._source(place)
            is_call = name == "CALL" and (source.startswith("bool(") or source.endswith(".item()"))
            if not (is_call or name == "COMPARE_OP"):
                return None
            place += 1
        return self.test(place)

    def answers(self, place: int) -> tuple[int, int]:
        """Where a test goes on after no, and after yes."""
        step = self.steps[place]
        ways = place + 1, self.at(step.argval)
        return ways if step.opname.endswith("TRUE") else ways[::-1]

    def _source(self, place: int) -> str:
        """The expression that an instruction computes, if it is on one line."""
        where = self.steps[place].positions
        if not where or not where.lineno or where.lineno != where.end_lineno:
            return ""
        line = linecache.getline(self._code.co_filename, where.lineno)
        return line.encode()[where.col_offset : where.end_col_offset].decode(errors="replace")

    def following(self, place: int) -> list[int]:
        step = self.steps[place]
        if step.opname.startswith(("RAISE", "RERAISE")):
            return []
        if step.opname in ("RETURN_VALUE", "RETURN_CONST"):
            return [EXIT]
        jumps = [self.at(step.argval)] if step.opcode in dis.hasjrel else []
        return jumps if step.opname in GOTOS else [place + 1, *jumps]

    def region(self, start: int, stops: Iterable[int]) -> frozenset[int]:
        found, waiting = {EXIT, *stops}, [start]
        outside = set(found)
        while waiting:
            if (place := waiting.pop()) not in found:
                found.add(place)
                waiting += self.following(place)
        return frozenset(found - outside)

    def raises_in(self, region: Iterable[int]) -> bool:
        return any(self.steps[place].opname == "RAISE_VARARGS" for place in region)

    def iterates_around(self, test: Test) -> bool:
        """Whether the loop that brings a test back is a ``for``."""
        loops = (place for place in test.cycle if self.steps[place].opname == "FOR_ITER")
        return any(place < test.place < self.at(self.steps[place].argval) for place in loops)

    def live(self, place: int) -> frozenset[str]:
        """The variables whose values may be read from a place on."""
        code = self._code
        if {"locals", "vars", "eval", "exec"} & set(code.co_names):
            return frozenset(code.co_varnames + code.co_cellvars + code.co_freevars)
        return self._live.get(place, frozenset()).union(code.co_cellvars, code.co_freevars)

    @functools.cached_property
    def _live(self) -> dict[int, frozenset[str]]:
        graph, live = self._graph, dict.fromkeys(self._graph, frozenset[str]())
        waiting = [place for place in sorted(graph) if place != EXIT]
        while waiting:
            place = waiting.pop()
            names, step = frozenset().union(*(live[x] for x in graph[place])), self.steps[place]
            if "FAST" in step.opname:
                used = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                kinds = [word for word in step.opname.split("_") if word in ("LOAD", "STORE")]
                for kind, name in reversed(list(zip(kinds, used, strict=False))):
                    names = names | {name} if kind == "LOAD" else names - {name}
            if names != live[place]:
                live[place] = names
                waiting += graph.predecessors(place)
        return live

    @functools.cached_property
    def _graph(self) -> nx.DiGraph:
        graph = nx.DiGraph({place: self.following(place) for place in self.region(0, ())})
        graph.add_node(EXIT)
        return graph

    @functools.cached_property
    def _statements(self) -> set[int]:
        """The places where the stack holds only the iterators of loops, and ``with``'s exits."""
        stacks: dict[int, tuple[bool, ...]] = {0: ()}
        for place, then in nx.bfs_edges(self._graph, 0):
            step, stack = self.steps[place], list(stacks[place])
            if step.opname == "SWAP" and step.arg:
                stack[-1], stack[-step.arg] = stack[-step.arg], stack[-1]
            if step.opname == "BEFORE_WITH":
                stack[-1] = True
            size = len(stack) + self._stack_effect(place, jumps=then != place + 1)
            stack = (stack + [False] * size)[:size]
            if then != EXIT and self.steps[then].opname == "FOR_ITER":
                stack[-1] = True
            stacks[then] = tuple(stack)
        return {place for place, stack in stacks.items() if all(stack)} | {EXIT}

    def _stack_effect(self, place: int, jumps: bool) -> int:
        step = self.steps[place]
        return self._preludes.get(place, 0) + dis.stack_effect(step.opcode, step.arg, jump=jumps)

    def _test(self, place: int) -> Test | None:
        """None if the code is not of a form that can be followed."""
        if self._code.co_flags & _SUSPENDS or not self.is_test(place):
            return None
        for twin in range(place + 1, len(self.steps)):  # Python tests a `while` at both its ends.
            is_twin = self.steps[twin - 1].positions == self.steps[place - 1].positions
            if is_twin and twin in self._graph and (test := self.test(twin)) and test.cycle:
                return test
        always_next = nx.immediate_dominators(self._graph.reverse(), EXIT)
        join = always_next.get(place)
        while join is not None and join not in self._statements:
            join = always_next[join]
        if join is None:
            return None
        no, yes = (self._side(place, start, join) for start in self.answers(place))
        inside = self._graph.subgraph(no.region | yes.region)
        cycle = nx.ancestors(inside, place) | {place} if place in inside else ()
        return Test(place, join, (no, yes), frozenset(cycle))

    def _side(self, test: int, start: int, join: int) -> Side:
        region = self.region(start, [join])
        acts = [self.steps[x] for x in sorted(region) if self.steps[x].opname not in _DO_NOTHING]
        kinds = " ".join(x.opname.replace("_BORROW", "") for x in acts)
        returns = kinds.replace(" LOAD_ATTR", "") in (
            "RETURN_CONST",
            "LOAD_CONST RETURN_VALUE",
            "LOAD_FAST RETURN_VALUE",
        )
        result = tuple(x for x in acts if x.opname != "RETURN_VALUE") if returns else ()
        return Side(start, region, test in region, returns or not acts, result)


@functools.lru_cache(maxsize=256)
def routine(code: CodeType) -> Routine:
    return Routine(code)
