"""Turn a rejection loop into one that a kernel runs until every env has left it.

The first round is traced as it is. At the second visit of the loop's test, each value that changes
becomes a carry, and the next round is the body.

Code for a batch repeats while *any* env is busy, whereas a kernel stops sooner. So a round must be
shown to leave an idle env idle, with the values that are used after the loop unchanged. Rounds one
and two are checked for that, and a third, which stands for all later ones. Code for one env needs
no proof: a round's results count only while the env is busy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from trl_marl.envs.vmas.compiler.assuming import Substitution, given_false
from trl_marl.envs.vmas.compiler.cells import ENVS, Cells, of_one_env
from trl_marl.envs.vmas.compiler.pictures import INNER, Held, Picture, named
from trl_marl.envs.vmas.compiler.program import Loop, Untraceable
from trl_marl.envs.vmas.placements import MOST_TRIES
from trl_marl.envs.vmas.standins import Standin
from trl_marl.envs.vmas.state import Path

LOOPS = "it loops on the state"


def require_idle(
    cells: Cells,
    before: tuple[Picture, int],
    after: tuple[Picture, int],
    first: Callable[[int], int] = int,
) -> None:
    """Of one round, by the picture and the condition at the test before it and after it."""
    idle = given_false(cells.program, before[1])
    if path := after[0].difference(before[0], idle, first):
        raise Untraceable(f"{LOOPS}, and a round changes {named(path)} in envs that are finished")
    if cells.program.values.get(idle(first(after[1])), True):
        raise Untraceable(f"{LOOPS}, and an env that is finished can be busy again")


def keep_unless(cells: Cells, condition: int, env: int, before: Picture, now: Picture) -> None:
    """Undo what one env's code has done since ``before``, unless ``condition`` holds."""
    if unlike := now.hidden or now.unlike_in_python(before):
        raise Untraceable(f"{LOOPS}, and a round changes {named(unlike[0])} in Python")
    wanted = {}
    for path in now.changed(before):
        old, new = before.cells(path), now.cells(path).copy()
        new[new != old] = cells.where(
            np.array(4 * condition + env), new[new != old], old[new != old]
        )
        wanted[path] = new
        cells.adopt(now.tensors[path].tensor)
        cells.write(now.tensors[path].tensor, new)
    written = {now.tensors[path].storage for path in wanted}
    for path, held in now.tensors.items():
        is_touched = path[0] != INNER and held.storage in written
        if is_touched and (cells.of(held.tensor) != wanted.get(path, now.cells(path))).any():
            raise Untraceable(f"{LOOPS}, and a round gives {named(path)} a second name")


class Counters:
    """The Python integers that count a loop's rounds, and the first round that they alter."""

    def __init__(self) -> None:
        self._steps: dict[str, tuple[int, int]] = {}
        self._looks: list[tuple[Standin, Callable[[Any], Any], Any]] = []

    def standin(self, name: str, before: int, now: int) -> Standin:
        self._steps[name] = now, now - before
        return Standin.of(name, now, self)

    def note(self, number: Standin, look: Callable[[Any], Any]) -> Any:
        self._looks.append((number, look, look(number.value)))
        return self._looks[-1][2]

    def _after(self, rounds: int) -> dict[str, int]:
        return {name: start + rounds * step for name, (start, step) in self._steps.items()}

    def have_counted(self, variables: dict[str, Any]) -> bool:
        return all(
            isinstance(x := variables.get(name), Standin) and x.formula(self._after(n)) == value
            for n in (0, 1, MOST_TRIES)
            for name, value in self._after(n + 1).items()
        )

    def limit(self) -> int:
        """How many rounds run alike, from the second on."""
        for rounds in range(1, MOST_TRIES) if self._looks else ():
            values = self._after(rounds)
            if any(look(x.formula(values)) != result for x, look, result in self._looks):
                return rounds
        return MOST_TRIES


class Carries:
    """The loop itself, from the second visit of its test to the third.

    Args:
        new_carry: makes a carry node, which is boolean or not.
        env: the one env that the code is for, or 0 for a batch.
        busy: whether an env needs the second round.

    Attributes:
        round: the node that counts the rounds.
    """

    def __init__(self, cells: Cells, new_carry: Callable[[bool], int], env: int, busy: int) -> None:
        self._cells, self._program, self._env = cells, cells.program, env
        self._new_carry = new_carry
        self.loop = Loop(0, len(cells.program.ops))
        self.loop.busy = self.busy = self._carry(busy, boolean=True)
        self.round = self._carry(cells.program.constant(2))
        self._faults = dict(cells.faults)
        self._ends: dict[int, int] = {}  # the cell that each carry's cell is after the loop
        self._storages: dict[int, Held] = {}  # those that hold carries

    def _carry(self, first: int, boolean: bool = False) -> int:
        self.loop.first[carry := self._new_carry(boolean)] = first
        return carry

    def take_over(self, before: Picture, now: Picture) -> None:
        """Put carries in each tensor that the first round has changed or written to."""
        paths = set(now.changed(before, inner=True)) | (now.tensors.keys() - before.tensors.keys())
        for path in now.tensors.keys() & before.tensors.keys():
            a, b = before.tensors[path], now.tensors[path]
            paths |= {path} if a.storage != b.storage or a.version != b.version else set()
        ordered = [held for path, held in now.tensors.items() if path in paths]
        self._storages = {held.storage: held for held in ordered}
        for held in self._storages.values():
            self._cells.adopt(held.tensor)
            whole, is_flag = self._cells.whole(held.tensor), held.tensor.dtype is torch.bool
            if self._env:
                firsts, envs = (whole >> 2).tolist(), np.where(whole & 3, whole & 3, self._env)
            elif len(whole) % len(ENVS):
                raise Untraceable(f"{LOOPS}, and a round changes a tensor with no env axis")
            else:
                firsts, envs = of_one_env(whole), ENVS[:, None]
            carries = 4 * np.array([self._carry(first, is_flag) for first in firsts], np.int64)
            new = (carries + envs).ravel()
            self._ends |= dict(zip(new.tolist(), whole.tolist(), strict=True))
            whole[:] = new

    def close(self, start: Picture, end: Picture, again: int, limit: int, complaint: str) -> int:
        """Finish the body; returns a node that says whether an env was still busy at the limit."""
        program, following = self._program, dict[int, int]()
        for path in [*self._carrying(start), *end.changed(start, inner=True)]:
            self._follow(path, start.cells(path), end.cells(path), following)
        for cell in self._ends:
            carry = cell >> 2
            new = following.get(carry, carry)
            self.loop.following[carry] = program.select(self.busy, new, carry) if self._env else new

        again = program("and", self.busy, again)
        has_time = program("lt", self.round, program.constant(limit + 1))
        self.loop.following[self.busy] = program("and", again, has_time)
        self.loop.following[self.round] = program("add", self.round, program.constant(1))
        faults = {x: text for x, text in self._cells.faults.items() if x not in self._faults}
        faults[program("and", again, program("not", has_time))] = complaint
        ever = {self._carry(program.constant(False), boolean=True): x for x in faults}
        self.loop.following |= {carry: program("or", carry, x) for carry, x in ever.items()}
        program.add_loop(self.loop)

        self._faults |= {self._result(carry): faults[x] for carry, x in ever.items()}
        for cell in self._ends:
            if self.loop.following[cell >> 2] != cell >> 2:
                self._ends[cell] = 4 * self._result(cell >> 2) + (cell & 3)
        return self._result(next(reversed(ever)))

    def _follow(self, path: Path, old: np.ndarray, new: np.ndarray, found: dict[int, int]) -> None:
        for a, b in zip(old.ravel().tolist(), new.ravel().tolist(), strict=True):
            fits = found.setdefault(a >> 2, b >> 2) == b >> 2 if a in self._ends else a == b
            if not fits or (a ^ b) & 3 == 3:
                raise Untraceable(f"{LOOPS}, and its rounds do not treat {named(path)} alike")

    def _result(self, carry: int) -> int:
        return self._program.node("copy", (carry,), self._program.is_boolean[carry])

    def at_first(self) -> Substitution:
        return Substitution(self._program, self.loop.first)

    def leave(self, start: Picture, now: Picture) -> None:
        """Give the code after the loop the results of its last round."""
        self._cells.faults = self._faults
        for path in self._carrying(start):
            cells = [self._ends.get(cell, cell) for cell in start.cells(path).ravel().tolist()]
            self._cells.adopt(now.tensors[path].tensor)
            self._cells.write(now.tensors[path].tensor, np.array(cells, np.int64))

    def _carrying(self, start: Picture) -> list[Path]:
        return [path for path, held in start.tensors.items() if held.storage in self._storages]
