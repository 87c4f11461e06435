"""Compile ``if world.collides(a, b): ...`` so that the answer can switch the body off.

The body is traced as if the answer were yes, and each of its writes becomes a choice between the
new value and the old one. That is right for the usual bodies. A second trace, in which every
answer is no, shows whether it is right for this one.
"""

import dis
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor

from trl_marl.envs.vmas.compiler.branches import instructions, is_truth_test
from trl_marl.envs.vmas.compiler.cells import Cells
from trl_marl.envs.vmas.compiler.feeds import Feed, NearPairs, Parameters
from trl_marl.envs.vmas.compiler.program import ROWS, Graph, Program
from trl_marl.envs.vmas.compiler.schedule import live_nodes

_ENDS = ("RETURN", "RAISE", "RERAISE")
_GOTOS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


@dataclass
class _Gate:
    """One answer, which holds while ``frame`` runs an instruction of ``body``."""

    frame: FrameType
    body: frozenset[int]
    flag: int
    effects: list[int] = field(default_factory=list)
    made: dict[int, Any] = field(default_factory=dict)  # storages that are the body's own


class Gates:
    def __init__(self, cells: Cells) -> None:
        self._cells = cells
        self._open: list[_Gate] = []

    def open(self, frame: FrameType, flag: int) -> list[int]:
        """``frame`` is about to get the answer ``flag``; the list will get the body's effects."""
        self.any_open()
        self._cells.has_inputs_of_no_env = True
        self._open.append(_Gate(frame, _body(frame.f_code, frame.f_lasti), flag))
        return self._open[-1].effects

    def any_open(self) -> bool:
        self._open = [gate for gate in self._open if gate.frame.f_lasti in gate.body]
        return bool(self._open)

    @contextmanager
    def around(self, target: Tensor | None) -> Iterator[list[Any]]:
        """Around an operator that writes to ``target``, or else puts its result in the list."""
        results: list[Any] = []
        old = None if target is None else self._cells.of(target).copy()
        yield results
        if target is not None and old is not None:
            storage = target.untyped_storage()._cdata
            self._choose(target, old, [gate for gate in self._open if storage not in gate.made])
        elif isinstance(results[0], Tensor):
            storage = results[0].untyped_storage()
            for gate in self._open:
                gate.made[storage._cdata] = storage

    def after_call(self, result: Any, args: Any, caller: FrameType) -> None:
        """``total = total + fine`` is a write too."""
        if not (self._open and isinstance(result, Tensor) and self.any_open()):
            return
        old = _about_to_be_replaced(caller)
        if old is None or old is result or not any(old is x for x in args):
            return
        storage = result.untyped_storage()._cdata
        if old.shape == result.shape and all(storage in gate.made for gate in self._open):
            before = old.untyped_storage()._cdata
            gates = [gate for gate in self._open if before not in gate.made]
            self._choose(result, self._cells.of(old).copy(), gates)
            for gate in gates:
                del gate.made[storage]

    def _choose(self, target: Tensor, old: np.ndarray, gates: list[_Gate]) -> None:
        cells = self._cells
        for gate in gates:
            cells.adopt(target)
            new = cells.of(target).copy()
            same = cells.apply("eq", new[new != old], old[new != old]) >> 2
            gate.effects += [cells.program("not", x) for x in dict.fromkeys(same.tolist())]
            cells.write(target, cells.where(np.array(4 * gate.flag), new, old))


def agree_when_apart(gated: tuple[Graph, list[Feed]], apart: tuple[Graph, list[Feed]]) -> bool:
    """Whether a step with its gates shut is the step in which no pair was near."""
    common = Program()
    return _replay(*gated, common) == _replay(*apart, common)


def _replay(graph: Graph, feeds: list[Feed], common: Program) -> tuple[Any, ...]:
    """What a graph computes with its gates shut, as nodes of ``common``."""
    program, start = graph.program, len(graph.inputs) - len(feeds)
    others = [id(feed) for feed in feeds if not isinstance(feed, NearPairs | Parameters)]
    carries = [carry for loop in program.loops for carry in loop.first]
    results = graph.results[: min([x.asked.start for x in feeds if x.asked], default=None)]
    loops = [x for loop in program.loops for x in (*loop.first.values(), *loop.following.values())]
    roots = [*graph.updates.values(), *(x for nodes in results for x in nodes), *loops]
    new: dict[int, int] = {}
    for node in sorted(live_nodes(program, roots)):
        op, args = program.ops[node], program.args[node]
        feed = feeds[args[0] - start] if op == "input" and args[0] >= start else None
        if op == "constant" or isinstance(feed, NearPairs):
            new[node] = common.constant(program.values.get(node, 0))
        elif isinstance(feed, Parameters):
            new[node] = common.node("parameter", (feed.standins[args[1]].text,))
        elif feed:
            new[node] = common.node("feed", (others.index(id(feed)), args[1]))
        elif op in ("input", "carry"):
            new[node] = common.node(op, args if op == "input" else (carries.index(node),))
        elif op == "select":
            new[node] = common.select(*(new[x] for x in args))
        else:
            new[node] = common(op, *(new[x] for x in args))
    rows = {row: common.number(new[node]) for row, node in graph.updates.items()}
    changed = {row: x for row, x in rows.items() if common.args[x] != (ROWS, row)}
    outputs = [[common.number(new[x]) for x in nodes] for nodes in results]
    return changed, outputs, [new[x] for x in loops]


@functools.lru_cache(maxsize=256)
def _body(code: CodeType, call: int) -> frozenset[int]:
    """The offsets that run only if the call at this offset returns true; none if unclear."""
    steps = instructions(code)

    def at(offset: int) -> int:
        return next(i for i, step in enumerate(steps) if step.offset >= offset)

    test = at(call + 1)
    if not is_truth_test(steps[test]):
        return frozenset()
    ways = [test + 1, at(steps[test].argval)]
    yes, no = ways[::-1] if steps[test].opname.endswith("TRUE") else ways
    joins = {no, test - 1}
    while steps[no].opname in _GOTOS and (no := at(steps[no].argval)) not in joins:
        joins.add(no)
    body, waiting = set(), [yes]
    while waiting:
        i = waiting.pop()
        if i not in body and i not in joins and not steps[i].opname.startswith(_ENDS):
            body.add(i)
            waiting += [at(steps[i].argval)] if steps[i].opcode in dis.hasjrel else []
            waiting += [] if steps[i].opname in _GOTOS else [i + 1]
    return frozenset(x for i in body for x in range(steps[i].offset, steps[i + 1].offset))


def _about_to_be_replaced(frame: FrameType) -> Tensor | None:
    """The tensor under the name that ``frame`` gives to the result of its present instruction."""
    following = [x for x in instructions(frame.f_code) if x.offset > frame.f_lasti][:2]
    match [(x.opname, x.argval) for x in following]:
        case [("STORE_FAST", name), *_]:
            old = frame.f_locals.get(name)
        case [("LOAD_FAST" | "LOAD_DEREF", owner), ("STORE_ATTR", name)]:
            old = getattr(frame.f_locals.get(owner), name, None)
        case _:
            return None
    return old if isinstance(old, Tensor) else None
