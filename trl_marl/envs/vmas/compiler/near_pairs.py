"""Compile ``if world.collides(a, b): ...`` so that the answer can switch the body off.

The body is traced as if the answer were yes, and each of its writes becomes a choice between the
new value and the old one. That is right for the usual bodies. A second trace, in which every
answer is no, shows whether it is right for this one.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any

import numpy as np
from torch import Tensor

from trl_marl.envs.vmas.compiler.assuming import Substitution
from trl_marl.envs.vmas.compiler.bytecode import EXIT, GOTOS, routine
from trl_marl.envs.vmas.compiler.cells import Cells
from trl_marl.envs.vmas.compiler.program import Program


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


def agree_when_apart(program: Program, port: int, gated: list[int], apart: list[int]) -> bool:
    """Whether the results of a step whose gates are all shut are those of one with no near pair."""
    flags = [x for x, op in enumerate(program.ops) if op == "input" and program.args[x][0] == port]
    shut = Substitution(program, dict.fromkeys(flags, program.constant(0)))
    pairs = zip(gated, apart, strict=True)
    return all(a == b or program.number(shut(a)) == program.number(b) for a, b in pairs)


@functools.lru_cache(maxsize=256)
def _body(code: CodeType, call: int) -> frozenset[int]:
    """The offsets that run only if the call at this offset returns true; none if unclear."""
    steps = routine(code)
    if not steps.is_test(test := steps.at(call) + 1):
        return frozenset()
    no, yes = steps.answers(test)
    joins = {no, test - 1}
    while steps.steps[no].opname in GOTOS and (no := steps.following(no)[0]) not in joins:
        joins.add(no)
    body = [x for x in steps.region(yes, joins) if steps.following(x) not in ([], [EXIT])]
    return frozenset(
        x for i in body for x in range(steps.steps[i].offset, steps.steps[i + 1].offset)
    )


def _about_to_be_replaced(frame: FrameType) -> Tensor | None:
    """The tensor under the name that ``frame`` gives to the result of its present instruction."""
    steps = routine(frame.f_code)
    following = steps.steps[steps.at(frame.f_lasti) + 1 :][:2]
    match [(x.opname, x.argval) for x in following]:
        case [("STORE_FAST", name), *_]:
            old = frame.f_locals.get(name)
        case [("LOAD_FAST" | "LOAD_DEREF", owner), ("STORE_ATTR", name)]:
            old = getattr(frame.f_locals.get(owner), name, None)
        case _:
            return None
    return old if isinstance(old, Tensor) else None
