"""A test of the state while one of its sides is being traced, and the pictures taken of it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from trl_marl.envs.vmas.compiler.bytecode import Test
from trl_marl.envs.vmas.compiler.loops import Carries, Counters
from trl_marl.envs.vmas.compiler.pictures import INNER, LOCAL, Picture, variables
from trl_marl.envs.vmas.compiler.program import Untraceable


@dataclass
class Branch:
    """A test that got the answer ``answer``, and whose other side has not been seen yet.

    Attributes:
        idle: the numbers of the tests that a replay answers the idle way; the last is this one's.
        condition: whether an env is busy.
        env: the one env that the code is for, or 0 for a batch.
        given: the conditions that held before it.
        look: takes a picture, with some roots of its own.
        other: the picture that the idle side leaves, or of the loop's last visit.
        end: the picture at the join.
        later_writes: how many writes in place the trace had made by then.
        rounds: for a loop that is kept as one, the picture and the condition at each visit.
        integers: that loop's whole numbers at the first visit, and then its counters.
    """

    frame: FrameType
    test: Test
    answer: bool
    idle: tuple[int, ...]
    condition: int
    env: int
    given: list[int]
    place: tuple[str, int]
    look: Callable[[FrameType, dict[str, Any]], Picture]
    other: Picture | None = None
    end: Picture | None = None
    later_writes: int = 0
    visits: int = 1
    carries: Carries | None = None
    counters: Counters = field(default_factory=Counters)
    rounds: list[tuple[Picture, int]] = field(default_factory=list)
    integers: dict[str, int] = field(default_factory=dict)

    def whole_numbers(self) -> dict[str, int]:
        held = variables(self.frame, self.test.place)
        return {name: value for name, value in held.items() if type(value) is int}

    def at_test(self) -> Picture:
        after = variables(self.frame, self.test.sides[not self.answer].start)
        inner = {k: x for k, x in variables(self.frame, self.test.place).items() if k not in after}
        return self.look(self.frame, {LOCAL: after, INNER: inner})

    def after_idle_side(self) -> Picture:
        """Taken at the test, for an idle side that only jumps or returns."""
        result = None
        for step in self.test.sides[not self.answer].result:
            if "CONST" in step.opname:
                result = step.argval
            elif "FAST" in step.opname:
                result = self.frame.f_locals.get(step.argval)
            else:
                result = getattr(result, step.argval, None)
        return self.at_join(result)

    def at_join(self, result: Any) -> Picture:
        own = variables(self.frame, self.test.join) | {"its result": result}
        return self.look(self.frame, {LOCAL: own})

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Untraceable as reason:
            reason.place = self.place
            raise
