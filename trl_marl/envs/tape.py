"""A tape: the calls of one step, on fixed memory, which machine code repeats for all steps."""

import ctypes
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from trl_marl import openmp
from trl_marl.envs.batches import Leaves, new_steps

_ARGUMENTS, _WORDS_OF_A_COPY = 7, 7
MOST_TOGETHER = 64  # as tape.ll has it
_LEAST_ROWS = 256  # of copies, that make it worth waking a thread


class Then(Enum):
    """What follows a handler, if not the next call."""

    NEXT_STEP = auto()
    NEW_PLAN = auto()  # from the next step on
    STOP = auto()  # at once; the step does not count


class Call(NamedTuple):
    """A function of machine code, or Python's ``handler`` alone.

    Attributes:
        handler: gets the step's number and the function's result, if that is above 0.
        arguments: numbers, or memory, which is passed by its address.
        keeps: whatever else must live while the function may be called.
    """

    handler: Callable[[int, int], Then | None] | None = None
    function: int = 0
    arguments: Sequence[int | Tensor | array] = ()
    keeps: Any = None


def play(plan: Callable[[], Sequence[Call]], steps: int) -> int:
    """Make the calls that ``plan`` gives, for each step. Returns how many steps were finished."""
    run, position = _player(), array("q", [0, 0])
    while position[0] < steps:
        calls = plan()
        table = array("q", [word for call in calls for word in _words(call)])
        arguments = address_of(table), len(calls), address_of(position), steps
        while code := run(*arguments):
            step, index = position
            handler = calls[index].handler
            assert handler is not None
            if (then := handler(step, code)) is None:
                position[1] = index + 1
                continue
            if then is Then.STOP:
                return step
            position[0], position[1] = step + 1, 0
            if then is Then.NEW_PLAN:
                break
    return steps


def routine(name: str, *arguments: int | Tensor | array, handler: Any = None) -> Call:
    """A call of one of ``tape.ll``'s."""
    return Call(handler, _address(name), arguments)


def together(calls: Sequence[Call]) -> Call:
    """Makes calls of machine code side by side. The first's handler gets their largest result."""
    if len(calls) == 1:
        return calls[0]
    table = array("q", [word for call in calls for word in _words(call)])
    # OpenMP would end the threads that a smaller team leaves out.
    team = *openmp.functions()[:2], openmp.usable_threads()
    call = routine("together", table, len(calls), *team, handler=calls[0].handler)
    return call._replace(keeps=calls)


def in_shares(writing: Call) -> Call:
    """A call of ``Columns.writing``, with its envs shared among threads if they are enough."""
    copies = writing.keeps
    envs = copies[0][2] if copies else 0
    count = min(envs * len(copies) // _LEAST_ROWS, envs, openmp.usable_threads(), MOST_TOGETHER)

    def share(begin: int, end: int) -> Call:
        parts = [
            (target[begin:end], source[begin:end], end - begin, *rest)
            for target, source, _, *rest in copies
        ]
        return _copies(parts)

    if count < 2:
        return writing
    return together([share(envs * i // count, envs * (i + 1) // count) for i in range(count)])


def copying(pairs: Iterable[tuple[Tensor, Tensor]]) -> Call:
    """Copies the second of each pair to the first. Both are contiguous, and of one size."""
    return _copies([(target, source, 1, source.nbytes, 0, 0, 0) for target, source in pairs])


def reading(target: Tensor, sources: Tensor) -> Call:
    """Copies a step's entry of ``sources`` ``[steps, ...]``. Both are contiguous."""
    return _copies([(target, sources, 1, target.nbytes, 0, 0, target.nbytes)])


class Columns:
    """The leaves ``[envs, steps, ...]`` of a batch, written a step at a time.

    Args:
        wanted: says which keys to keep; by default all.
    """

    def __init__(self, steps: int, wanted: Callable[[tuple[str, ...]], bool] | None = None) -> None:
        self._steps, self._wanted = steps, wanted
        self.leaves: Leaves = {}

    def writing(self, sources: Mapping[tuple[str, ...], Tensor]) -> Call:
        """Copies contiguous ``[envs, ...]``. A key that comes late is zero in earlier steps."""
        is_late, copies = bool(self.leaves), []
        for key, source in sources.items():
            if self._wanted and not self._wanted(key):
                continue
            if key not in self.leaves:
                blank = new_steps(source, self._steps)
                self.leaves[key] = blank.zero_() if is_late else blank
            row = source.nbytes // len(source)
            copies.append((self.leaves[key], source, len(source), row, row * self._steps, row, 0))
        return _copies(copies)


def make_once(call: Call, step: int) -> None:
    """For a call of machine code, outside a tape."""
    function, *arguments = _words(call)
    if (code := _callable(function)(*arguments, step)) > 0 and call.handler:
        call.handler(step, code)


def redirect(call: Call, sources: Iterable[Tensor]) -> None:
    """Give a call of copies other sources, like the first. The caller keeps them alive."""
    table: Any = call.arguments[0]
    table[1::_WORDS_OF_A_COPY] = array("q", map(Tensor.data_ptr, sources))


def address_of(x: int | Tensor | array) -> int:
    if isinstance(x, array):
        return x.buffer_info()[0]
    return x if isinstance(x, int) else x.data_ptr()


def _copies(copies: Sequence[Sequence[int | Tensor]]) -> Call:
    table = array("q", [address_of(word) for copy in copies for word in copy])
    return routine("copy", table, len(copies))._replace(keeps=copies)


def _words(call: Call) -> list[int]:
    unused = [0] * (_ARGUMENTS - len(call.arguments))
    return [call.function, *map(address_of, call.arguments), *unused]


@cache
def _routines() -> Any:
    from trl_marl.machine_code import Library  # LLVM is slow to load.

    return Library(Path(__file__).with_suffix(".ll").read_text())


@cache
def _address(name: str) -> int:
    return _routines().address(name)


@cache
def _player() -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 4)(_address("play"))


@lru_cache
def _callable(function: int) -> Callable[..., int]:
    return ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 8)(function)
