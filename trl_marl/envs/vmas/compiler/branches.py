"""Watch the places where Python code looks at a tensor's values."""

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any, Literal

from torch import Tensor
from torch.overrides import TorchFunctionMode


class AllPairs(TorchFunctionMode):
    """Stop VMAS's physics from skipping a pair that is far apart in every env.

    That shortcut makes one env's result depend on the others; without it, VMAS behaves as it does
    in a large batch. With ``everywhere``, the scenario's own calls lose it too.
    """

    def __init__(self, everywhere: bool = False) -> None:
        super().__init__()
        self._everywhere = everywhere

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.any:
            site = scenarios_pair_test(sys._getframe(1))
            if site is False or (site and self._everywhere):
                return True
        return func(*args, **(kwargs or {}))


def scenarios_pair_test(frame: FrameType) -> FrameType | Literal[False] | None:
    """If ``frame`` is ``World.collides``: the scenario's frame that called; False for physics."""
    from vmas.simulator.core import World

    if frame.f_code is not World.collides.__code__:
        return None
    while frame.f_code.co_name == "collides" and frame.f_back:
        frame = frame.f_back
    return False if frame.f_code.co_name == "_apply_vectorized_enviornment_force" else frame


@functools.lru_cache(maxsize=256)
def instructions(code: CodeType) -> list[dis.Instruction]:
    passed_over = ("TO_BOOL", "EXTENDED_ARG", "NOT_TAKEN")
    return [x for x in dis.get_instructions(code) if x.opname not in passed_over]


def is_truth_test(instruction: dis.Instruction) -> bool:
    name = instruction.opname
    return name.startswith("POP_JUMP") and name.endswith(("TRUE", "FALSE"))


def outcome_that_raises(frame: FrameType) -> bool | None:
    """If the truth test that ``frame`` is making is an assertion, the answer that fails it.

    That is so when one answer leads straight to a ``raise``, as in ``assert x`` and
    ``if x: raise ...``. Any other test is a branch, and gives None.
    """
    return _outcome_that_raises(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _outcome_that_raises(code: CodeType, offset: int) -> bool | None:
    test, *rest = [x for x in instructions(code) if x.offset >= offset]
    if not is_truth_test(test):
        return None
    jumps_if = test.opname.endswith("TRUE")
    landing = [x for x in instructions(code) if x.offset >= test.argval]
    for outcome, path in ((jumps_if, landing), (not jumps_if, rest)):
        turns = ("JUMP", "RETURN", "RAISE", "FOR_ITER", "YIELD")
        turn = next(x.opname for x in path if any(word in x.opname for word in turns))
        if turn == "RAISE_VARARGS":
            return outcome
    return None
