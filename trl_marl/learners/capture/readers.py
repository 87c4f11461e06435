"""Listen to the Python that a step runs: which names it can read, and what it calls."""

import gc
import random
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any

import torch

from trl_marl.learners.capture.blame import Uncompilable, is_foreign, is_library, module_of
from trl_marl.user_code import is_users

ANY_OBJECT = ""  # The scope of names in our code and the user's.
ANY_NAME = "any name"
_BY_COMPUTED_NAME = {"getattr", "setattr", "vars", "__dict__", "attrgetter", "globals"}
# A recording would do these once, or repeat their first result.
_CLOCKS = {"time", "perf_counter", "monotonic", "process_time"}
_FILES = {"open", "stat", "lstat", "access", "listdir", "scandir"}
_OUTSIDE = {*_CLOCKS, *(f"{name}_ns" for name in _CLOCKS), *_FILES}
_OUTSIDE |= {"now", "utcnow", "today", "print", "input"}
# What these open, they open for their caller. Other libraries read files of their own.
_FILE_READERS = ("pathlib", "genericpath", "os", "glob", "numpy.lib", "torch.serialization")
_SEEDING = {"seed", "manual_seed", "set_state"}


class Readers:
    """The code that has run, as a set of ``cues`` that say which Python state it may have read.

    A cue is ``(scope, name)`` for a name in the code, or the id of a code object or built-in
    method that ran. A library's names have their module as the scope, since they are far too many
    to apply to objects that are not its own.
    """

    def __init__(self) -> None:
        self.codes: dict[int, tuple[CodeType, dict[str, Any]]] = {}  # each with its globals
        self.cues: set[Hashable] = set()
        self.methods: dict[int, Any] = {}  # built-in methods that are stored somewhere
        self.refusal: Uncompilable | None = None  # Kept, since the step may catch it.

    @contextmanager
    def listening(self, notify: Callable[[CodeType | None, set[Hashable]], None]) -> Iterator[None]:
        """``notify`` gets each piece of code and its new cues, just before it first runs."""
        importing: list[FrameType] = []

        def hear(frame: FrameType, event: str, called: Any) -> None:
            try:
                if importing:
                    if event == "return" and frame is importing[0]:
                        importing.clear()
                elif event == "call" and id(frame.f_code) not in self.codes:
                    if frame.f_code.co_name == "_find_and_load":
                        importing.append(frame)
                    else:
                        notify(frame.f_code, self._add(frame.f_code, frame.f_globals))
                elif event == "c_call":
                    _check_call(frame, called)
                    if id(called) in self.methods:
                        self.cues.add(id(called))
                        notify(None, {id(called)})
            except Uncompilable as refusal:
                self.refusal = refusal
                raise

        collecting = gc.isenabled()
        gc.disable()  # Finalisers and the collector's callbacks are no part of the step.
        try:
            with profiled(hear):
                yield
        finally:
            if collecting:
                gc.enable()
        if self.refusal is not None:
            raise self.refusal

    def _add(self, code: CodeType, namespace: dict[str, Any]) -> set[Hashable]:
        module = module_of(namespace)
        self.codes[id(code)] = code, namespace
        if module.startswith(str(__package__)):
            return set()
        scope = module if is_library(module) else ANY_OBJECT
        cues: set[Hashable] = {id(code), *((scope, name) for name in names_in(code))}
        if _BY_COMPUTED_NAME.intersection(code.co_names) and is_users(module, code.co_filename):
            cues.add(ANY_NAME)
        cues -= self.cues
        self.cues |= cues
        return cues

    def first_foreign_place(self) -> str | None:
        """For a fault that no one line explains: where the step first enters foreign code."""
        for code, namespace in self.codes.values():
            if is_foreign(module_of(namespace)):
                return f"{code.co_filename}, line {code.co_firstlineno}"
        return None


def names_in(code: CodeType) -> list[str]:
    """Its globals and attributes, and the strings that it might give to ``getattr``."""
    texts = [x for x in code.co_consts if isinstance(x, str) and x.isidentifier()]
    return [*code.co_names, *texts]


def _check_call(frame: FrameType, called: Any) -> None:
    name, owner = getattr(called, "__name__", ""), getattr(called, "__self__", None)
    if name in ("tolist", "numpy") and isinstance(owner, torch.Tensor):
        raise Uncompilable(f"it reads a tensor's values in Python, through {name}")
    if name == "urandom":
        raise Uncompilable("it draws random numbers from outside torch")
    if name in _SEEDING and isinstance(owner, torch.Generator | random.Random):
        raise Uncompilable("it sets the state of a random generator")
    while name in _FILES and frame.f_back and _reads_for_its_caller(frame):
        frame = frame.f_back
    if name in _OUTSIDE and is_foreign(module_of(frame.f_globals)):
        raise Uncompilable(f"it calls {name}, which a recording cannot repeat")


def _reads_for_its_caller(frame: FrameType) -> bool:
    return f"{module_of(frame.f_globals)}.".startswith(tuple(f"{x}." for x in _FILE_READERS))


@contextmanager
def profiled(hook: Callable[..., None] | None) -> Iterator[None]:
    """With ``hook`` in the place of Python's profiler."""
    before: Any = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(before if callable(before) else None)
        if hasattr(before, "enable"):  # cProfile's is not a function.
            before.enable()


def _place_in(frame: FrameType) -> str:
    """The user's line that led to this foreign frame through foreign packages, or else its own."""
    callers = takewhile(
        lambda x: is_foreign(module_of(x[0].f_globals)), traceback.walk_stack(frame)
    )
    own = (x for x, _ in callers if is_users(module_of(x.f_globals), x.f_code.co_filename))
    frame = next(own, frame)
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}"


def line_that_causes(effect: Callable[[], bool], run: Callable[[], object]) -> str | None:
    """Run until ``effect`` is true, and give the foreign line that was running by then."""
    place = None

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal place
        if not is_foreign(module_of(frame.f_globals)):
            return None
        if effect():
            raise Uncompilable("")
        if event == "line":
            place = _place_in(frame)
        elif event == "return" and frame.f_back and is_foreign(module_of(frame.f_back.f_globals)):
            place = _place_in(frame.f_back)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        run()
    except Uncompilable:
        return place
    finally:
        sys.settrace(before)
    return None
