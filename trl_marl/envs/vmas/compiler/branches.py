"""Watch the places where Python code looks at a tensor's values."""

import dis
import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class AllPairs(TorchFunctionMode):
    """Stop ``World.collides`` from skipping a pair that is far apart in every env.

    That shortcut makes one env's result depend on the others; without it, VMAS behaves as it does
    in a large batch.
    """

    def __init__(self) -> None:
        from vmas.simulator.core import World

        super().__init__()
        self._collides = World.collides.__code__

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        caller = sys._getframe(1)
        if func is Tensor.any and caller.f_code is self._collides:
            return True
        return self.call(func, args, kwargs or {}, caller)

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType) -> Any:
        return func(*args, **kwargs)


def outcome_that_raises(frame: FrameType) -> bool | None:
    """If the truth test that ``frame`` is making is an assertion, the answer that fails it.

    That is so when one answer leads straight to a ``raise``, as in ``assert x`` and
    ``if x: raise ...``. Any other test is a branch, and gives None.
    """
    return _outcome_that_raises(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _outcome_that_raises(code: CodeType, offset: int) -> bool | None:
    passed_over = ("TO_BOOL", "EXTENDED_ARG")
    instructions = [x for x in dis.get_instructions(code) if x.opname not in passed_over]
    test, *rest = [x for x in instructions if x.offset >= offset]
    if not (test.opname.startswith("POP_JUMP") and test.opname.endswith(("TRUE", "FALSE"))):
        return None
    jumps_if = test.opname.endswith("TRUE")
    landing = [x for x in instructions if x.offset >= test.argval]
    for outcome, path in ((jumps_if, landing), (not jumps_if, rest)):
        turns = ("JUMP", "RETURN", "RAISE", "FOR_ITER", "YIELD")
        turn = next(x.opname for x in path if any(word in x.opname for word in turns))
        if turn == "RAISE_VARARGS":
            return outcome
    return None
