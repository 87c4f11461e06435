"""Make a search for a free place that can never succeed an error, and not a hang."""

import re
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trl_marl.envs.vmas import objects
from trl_marl.envs.vmas.compiler.bytecode import routine
from trl_marl.errors import RunError

MOST_TRIES = 50_000  # VMAS's spawner warns from there on
_WARNING = re.compile("It is taking many iterations to spawn")


def never_placed(file: str, line: int, tries: int = MOST_TRIES) -> str:
    return (
        f"A loop of the scenario had not ended after {tries:,} rounds ({file}, line {line}). If it "
        "looks for a free place, there is none: use fewer or smaller entities, or a larger area."
    )


def blamed_line(frames: list[tuple[FrameType, int]]) -> tuple[str, int]:
    """Of some frames and their lines, innermost first: the user's first, or else the first."""
    inside = takewhile(lambda x: not x[0].f_globals["__name__"].endswith("vmas.simulator"), frames)
    frame, line = next((x for x in inside if objects.is_users_frame(x[0])), frames[0])
    return frame.f_code.co_filename, line


@contextmanager
def giving_up() -> Iterator[None]:
    """Stop VMAS's spawner at its warning."""
    # Not by catch_warnings, after which Python would repeat each of the scenario's own warnings.
    filters: Any = warnings.filters
    filters.insert(0, rule := ("error", _WARNING, UserWarning, None, 0))
    try:
        yield
    except UserWarning as warning:
        if not _WARNING.match(str(warning)):
            raise
        frames = list(traceback.walk_tb(warning.__traceback__))[::-1]
        raise RunError(never_placed(*blamed_line(frames))) from None
    finally:
        filters[:] = [other for other in filters if other is not rule]


class LoopWatch(TorchFunctionMode):
    """Stops any ``while`` that tests a tensor, within ``active``."""

    def __init__(self) -> None:
        super().__init__()
        self._tests = Counter[tuple[FrameType, int]]()

    @property
    def saw_own_loop(self) -> bool:
        return any(objects.is_users_frame(frame) for frame, _ in self._tests)

    @contextmanager
    def active(self) -> Iterator[None]:
        """As a mode it would slow every call of torch, so it is one only beside other modes."""
        if torch._C._len_torch_function_stack():
            with self:
                yield
            return

        def test(tensor: Tensor) -> bool:
            self._count(sys._getframe(1))
            return torch._C.TensorBase.__bool__(tensor)

        Tensor.__bool__ = test  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            del Tensor.__bool__

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__:
            self._count(sys._getframe(1))
        return func(*args, **(kwargs or {}))

    def _count(self, frame: FrameType) -> None:
        test = routine(frame.f_code).deciding(frame.f_lasti)
        if test and test.cycle and not routine(frame.f_code).iterates_around(test):
            self._tests[frame, test.place] += 1
            if self._tests[frame, test.place] > MOST_TRIES:
                raise RunError(never_placed(*blamed_line(list(traceback.walk_stack(frame)))))
