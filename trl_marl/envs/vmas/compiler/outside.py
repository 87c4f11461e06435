"""Notice what a trace would take for constant although no state holds it, such as the clock."""

import datetime
import os
import random
import sys
import time
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from trl_marl.envs.vmas import objects
from trl_marl.envs.vmas.compiler.program import Untraceable

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time")
#: Libraries call these for their own ends, so only the user's calls count.
_CALLS = {
    **{getattr(time, f"{x}{unit}"): "it reads the clock" for x in _CLOCKS for unit in ("", "_ns")},
    datetime.datetime.now: "it reads the clock",
    open: "it opens a file",
}
_UNSEEDED = "it makes a random generator without a seed"
_SEEDING, _READING_VARIABLE = random.Random.seed.__code__, type(os.environ).__getitem__.__code__


def watch(frame: FrameType, event: str, called: Any) -> None:
    """A profile function that raises ``Untraceable``."""
    if event == "c_call":
        if called is os.urandom:
            raise Untraceable(_UNSEEDED)
        if called in _CALLS and objects.is_users_frame(frame):
            raise Untraceable(_CALLS[called])
    elif event != "call":
        return
    elif (code := frame.f_code) is _SEEDING and frame.f_locals["a"] is None:
        raise Untraceable(_UNSEEDED)
    elif code is _READING_VARIABLE:
        while frame.f_back and frame.f_globals["__name__"] in ("os", "collections.abc"):
            frame = frame.f_back
        if objects.is_users_frame(frame):
            raise Untraceable("it reads an environment variable")


@contextmanager
def watching(excused: Collection[tuple[str, int]] = ()) -> Iterator[None]:
    """``excused`` are files and lines that may do as they like."""

    def watch_others(frame: FrameType, event: str, called: Any) -> None:
        try:
            watch(frame, event, called)
        except Untraceable:
            if not any(
                (x.f_code.co_filename, n) in excused for x, n in traceback.walk_stack(frame)
            ):
                raise

    before: Any = sys.getprofile()
    sys.setprofile(watch_others if excused else watch)
    try:
        yield
    finally:
        # cProfile's profiler is no function, and only it can put itself back.
        before.enable() if hasattr(before, "enable") else sys.setprofile(before)
