"""Answer Python's tests of the state.

``if mask.any():`` is traced on its *busy* side. Where the two sides join, all that the code can
reach must be as the idle side leaves it, in an env whose mask is off; then it does not matter which
side VMAS takes. An idle side that does more than jump is traced in a *replay*.

A reset of one env may also test that env alone. Each *path* through such tests gets a trace.
"""

import functools
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch

from trl_marl.envs.vmas.compiler.assuming import given_false
from trl_marl.envs.vmas.compiler.bytecode import Test, routine
from trl_marl.envs.vmas.compiler.cells import Cells
from trl_marl.envs.vmas.compiler.follower import BRANCHES
from trl_marl.envs.vmas.compiler.forks import Branch
from trl_marl.envs.vmas.compiler.loops import LOOPS, Carries, keep_unless, require_idle
from trl_marl.envs.vmas.compiler.pictures import INNER, Picture, named
from trl_marl.envs.vmas.compiler.plan import Again, Plan, site_of
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.compiler.selections import Selections
from trl_marl.envs.vmas.placements import blamed_line, never_placed
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.envs.vmas.state import Path

_MOST_UNROLLED = 128  # rounds of a loop that gives up after so many


class Joined(Untraceable):
    """A replay has come to the end of its idle side."""


class Control:
    """The tests of one trace.

    Args:
        idle: for a replay, as in ``Branch``.
        choices: the answers to the first tests of one env; later ones are no.

    Attributes:
        unproved: the branches that need a replay.
        path: for each test of one env, its answer and the node that says that it is right.
        writes: the storage of each write in place.
        twins: sets of the simulator's paths that share memory after only one side of a branch.
    """

    def __init__(
        self,
        cells: Cells,
        selections: Selections,
        simulator: Simulator | None,
        plan: Plan,
        idle: tuple[int, ...] = (),
        choices: tuple[bool, ...] = (),
    ) -> None:
        self._cells, self._program, self._selections = cells, cells.program, selections
        self._simulator, self._plan, self._idle, self._choices = simulator, plan, idle, choices
        self._open: list[Branch] = []
        self._tests = self._carries = 0
        self._stuck = self._nowhere = self._program.constant(False)
        self._outer_trace = sys.gettrace()
        self._rebinding: dict[str, Any] = {}
        self._frozen: list[tuple[Branch, Path]] = []
        self.unproved: list[Branch] = []
        self.path: list[tuple[bool, int]] = []
        self.writes: list[int] = []
        self.twins: list[set[Path]] = []
        self.replayed: Picture | None = None

    @property
    def is_inside(self) -> bool:
        """Whether the present code runs for some envs only, or more than once."""
        return bool(self._open)

    def round(self) -> int:
        """The node that counts the rounds of the loops that are running."""
        counts = [
            x.carries.round if x.carries else self._program.constant(x.visits)
            for x in self._open
            if x.test.cycle
        ]
        add = functools.partial(self._program, "add")
        return functools.reduce(add, counts, self._program.constant(0))

    def new_carry(self, boolean: bool = False) -> int:
        self._carries += 1
        answers = tuple(answer for answer, _ in self.path)
        return self._program.node("carry", (self._carries, answers), boolean)

    def require_no_loop(self) -> None:
        if any(branch.carries for branch in self._open):
            raise Untraceable(f"{LOOPS} around another loop or test of it")

    def pause(self) -> None:
        """Watching frames would slow the trace's own code."""
        if self._open:
            sys.settrace(self._outer_trace)

    def resume(self) -> None:
        if self._open:
            sys.settrace(_no_new_frames)

    def stop(self) -> None:
        while self._open:
            self._close(self._open[-1])

    def branch(self, frame: FrameType, condition: int, busy: bool) -> bool:
        """Answer a test that gives ``busy`` if and only if ``condition`` holds in any env."""
        test = routine(frame.f_code).deciding(frame.f_lasti)
        if test is None or self._simulator is None or test.sides[not busy].repeats:
            raise Untraceable(BRANCHES)
        with _unfollowed():
            return self._visit(frame, test, condition, busy, env=0)

    def choose(self, frame: FrameType, condition: int, env: int) -> bool:
        """Answer a test of ``condition`` in the one env that is being reset."""
        program, test = self._program, routine(frame.f_code).deciding(frame.f_lasti)
        if test and test.sides[0].repeats != test.sides[1].repeats:
            repeats = test.sides[1].repeats
            with _unfollowed():
                busy = condition if repeats else program("not", condition)
                return self._visit(frame, test, busy, repeats, env)
        for _, holds in self.path:
            condition = given_false(program, program("not", holds))(condition)
        if condition in program.values:
            return bool(program.values[condition])
        if self._open:
            raise Untraceable(f"{LOOPS} around another loop or test of it")
        answer = len(self.path) < len(self._choices) and self._choices[len(self.path)]
        self.path.append((answer, condition if answer else program("not", condition)))
        self._cells.given = [*self._cells.given, self.path[-1][1]]
        return answer

    def prove(self, branch: Branch, idle: Picture) -> None:
        """Raise unless a branch did nothing in an env that is not busy."""
        assert branch.end
        with branch.blamed(), _unfollowed():
            if path := branch.end.difference(idle, given_false(self._program, branch.condition)):
                raise Untraceable(
                    f"{BRANCHES}, and the branch changes {named(path)} in envs whose test is false"
                )
            self._note_sharing(branch, branch.end, idle)

    def require_no_shared_writes(self) -> None:
        """A write would reach a tensor's second name after one side of a branch only."""
        for branch, path in self._frozen:
            assert branch.end
            if branch.end.tensors[path].storage in self.writes[branch.later_writes :]:
                with branch.blamed():
                    raise Untraceable(
                        f"{BRANCHES}, and later writes to {named(path)}, which has a second name "
                        "after only one side"
                    )

    def _note_sharing(self, branch: Branch, a: Picture, b: Picture) -> None:
        for paths in a.sharing() ^ b.sharing():
            self._frozen += [(branch, path) for path in paths]
            self.twins.append(set(paths))

    def _visit(self, frame: FrameType, test: Test, condition: int, busy: bool, env: int) -> bool:
        self._tests += 1
        branch = self._open[-1] if self._open else None
        if branch and branch.frame is frame and branch.test is test:
            branch.visits += 1
            with branch.blamed():
                goes_on = self._revisit(branch, condition)
            return goes_on == busy
        if any(x.frame is frame and x.test is test for x in self._open):
            raise Untraceable(f"{LOOPS} around another loop or test of it")
        place = frame.f_code.co_filename, frame.f_lineno
        idle = (*(x for x in self._idle if x < self._tests), self._tests)
        # On the idle side of an earlier test, its condition holds in no env.
        known = self._program("or", condition, self._nowhere)
        branch = Branch(
            frame, test, busy, idle, known, env, self._cells.given, place, self._picture
        )
        if test.cycle:
            self._plan.loops[site_of(frame, test.place)] = busy
        if self._tests in self._idle:
            self._nowhere = self._program("or", self._nowhere, condition)
            branch.answer, condition = not busy, self._program("not", condition)
        elif self._is_rolled(branch):
            self.require_no_loop()
            branch.rounds.append((branch.at_test(), condition))
            branch.integers = branch.whole_numbers()
        elif test.sides[not busy].is_empty:
            branch.other = branch.after_idle_side()
        elif test.cycle:
            raise Untraceable(f"{LOOPS} for a few rounds, and does more than leave the loop")
        else:
            self.require_no_loop()
        self._cells.given = [*branch.given, condition]
        self._open.append(branch)
        frame.f_trace, frame.f_trace_opcodes = self._watch, True
        return branch.answer

    def _is_rolled(self, branch: Branch) -> bool:
        frame, test = branch.frame, branch.test
        if not test.cycle or site_of(frame, test.place) in self._plan.unrolled:
            return False
        return not routine(frame.f_code).iterates_around(test)

    def _revisit(self, branch: Branch, condition: int) -> bool:
        """Whether the trace runs a further round."""
        program, cells = self._program, self._cells
        if branch.other is None:
            return self._roll(branch, condition)
        if branch.visits > _MOST_UNROLLED:
            raise Untraceable(f"{LOOPS} with `for`, for over {_MOST_UNROLLED} rounds")
        now = branch.after_idle_side()
        if branch.env:
            keep_unless(cells, branch.condition, branch.env, branch.other, now)
            now, condition = (
                branch.after_idle_side(),
                program("and", branch.condition, condition),
            )
        else:
            require_idle(cells, (branch.other, branch.condition), (now, condition))
        self._require_same_sharing(branch.other, now)
        branch.other, branch.condition = now, condition
        cells.given = [*branch.given, condition]
        return True

    def _roll(self, branch: Branch, condition: int) -> bool:
        cells, now = self._cells, (branch.at_test(), condition)
        self._require_same_sharing(branch.rounds[-1][0], now[0], inner=branch.visits > 2)
        if branch.carries is None:
            self._start_body(branch, now)
            return True
        carries, (_, second, start, *_) = branch.carries, branch.rounds
        if branch.visits == 3:
            limit = self._limit(branch, start[0], now[0])
            complaint = never_placed(*blamed_line(list(traceback.walk_stack(branch.frame))), limit)
            stuck = carries.close(start[0], now[0], condition, limit, complaint)
            self._stuck = self._program("or", self._stuck, stuck)
            if not branch.env:
                require_idle(cells, second, now, carries.at_first())
                branch.rounds.append(now)
                return True
        else:
            require_idle(cells, branch.rounds[-1], now)
        carries.leave(start[0], now[0])
        self._close(branch)
        return False

    def _start_body(self, branch: Branch, now: tuple[Picture, int]) -> None:
        program, cells, first = self._program, self._cells, branch.rounds[0]
        if branch.env:
            keep_unless(cells, first[1], branch.env, first[0], now[0])
        else:
            require_idle(cells, first, now)
        # Once a placement has failed, the later ones need not be tried.
        needs = [*cells.given, now[1], program("not", self._stuck)]
        busy = functools.reduce(functools.partial(program, "and"), needs)
        branch.carries = Carries(cells, self.new_carry, branch.env, busy)
        branch.carries.take_over(first[0], now[0])
        branch.rounds += [now, (branch.at_test(), branch.carries.busy)]
        cells.given = [branch.carries.busy]
        self._rebinding = {
            name: branch.counters.standin(name, branch.integers[name], value)
            for name, value in branch.whole_numbers().items()
            if branch.integers.get(name, value) != value
        }
        branch.integers = dict.fromkeys(self._rebinding, 0)

    def _limit(self, branch: Branch, start: Picture, end: Picture) -> int:
        counted = {(INNER, name) for name in branch.integers}
        unlike = [path for path in end.unlike_in_python(start, inner=True) if path not in counted]
        if unlike or not branch.counters.have_counted(branch.frame.f_locals):
            name = named(min(unlike or counted))
            raise Untraceable(f"{LOOPS}, and a round changes {name} in Python")
        limit, steps = branch.counters.limit(), routine(branch.frame.f_code)
        if limit < _MOST_UNROLLED and not steps.raises_in(branch.test.sides[branch.answer].region):
            self._unroll(branch)
        return limit

    def _unroll(self, branch: Branch) -> None:
        self._plan.unrolled.add(site_of(branch.frame, branch.test.place))
        raise Again

    def _require_same_sharing(self, a: Picture, b: Picture, inner: bool = False) -> None:
        if unlike := a.sharing(inner) ^ b.sharing(inner):
            name = min(named(path) for paths in unlike for path in paths)
            raise Untraceable(f"{LOOPS}, and a round gives {name} a second name")

    def _picture(self, frame: FrameType, own: dict[str, Any]) -> Picture:
        assert self._simulator
        return Picture(self._simulator, self._cells, self._selections, frame, own)

    def _watch(self, frame: FrameType, event: str, result: Any) -> Any:
        """Python's trace function, for the frames that have an open branch."""
        if self._rebinding:
            frame.f_locals.update(self._rebinding)
            self._rebinding = {}
        steps = routine(frame.f_code)
        place = steps.at(frame.f_lasti)
        if event == "exception" and steps.steps[place].opname != "FOR_ITER":
            if not isinstance(result[1], Untraceable):
                raise Untraceable(f"{BRANCHES}, and the branch raises {result[0].__name__}")
            self.stop()
        while self._open and (branch := self._open[-1]).frame is frame:
            if event == "return" or (event == "opcode" and place == branch.test.join):
                self._join(branch, result)
            else:
                return self._watch
        return None

    def _join(self, branch: Branch, result: Any) -> None:
        if branch.rounds:
            self._unroll(branch)
        self._close(branch)
        with _unfollowed(), branch.blamed():
            branch.end, branch.later_writes = branch.at_join(result), len(self.writes)
            if branch.idle == self._idle:
                self.replayed = branch.end
                raise Joined
            if branch.env and branch.other:
                keep_unless(self._cells, branch.condition, branch.env, branch.other, branch.end)
                self._require_same_sharing(branch.other, branch.end)
            elif branch.idle[-1] > max(self._idle, default=0):  # Else an earlier trace saw it.
                self.prove(branch, branch.other) if branch.other else self.unproved.append(branch)

    def _close(self, branch: Branch) -> None:
        self._open.pop()
        self._cells.given = branch.given
        if not any(other.frame is branch.frame for other in self._open):
            branch.frame.f_trace, branch.frame.f_trace_opcodes = None, False
        if not self._open:
            sys.settrace(self._outer_trace)


def _no_new_frames(frame: FrameType, event: str, arg: Any) -> None:
    """Python calls a frame's own trace function only while some global one is set."""


@contextmanager
def _unfollowed() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
