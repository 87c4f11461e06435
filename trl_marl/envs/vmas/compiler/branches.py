"""Watch the places where Python code looks at a tensor's values."""

import functools
import sys
from types import CodeType, FrameType
from typing import Any, Literal

from torch import Tensor
from torch.overrides import TorchFunctionMode

from trl_marl.envs.vmas.compiler.bytecode import routine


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


def outcome_that_raises(frame: FrameType) -> bool | None:
    """If the truth test that ``frame`` is making is an assertion, the answer that fails it.

    That is so when one answer leads straight to a ``raise``, as in ``assert x`` and
    ``if x: raise ...``. Any other test is a branch, and gives None.
    """
    if frame.f_globals.get("__name__") == "torch.distributions.constraints":
        return False  # Its caller raises if a check fails.
    return _outcome_that_raises(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _outcome_that_raises(code: CodeType, offset: int) -> bool | None:
    steps = routine(code)
    if not steps.is_test(place := steps.at(offset)):
        return None
    for outcome, start in enumerate(steps.answers(place)):
        turns = ("JUMP", "RETURN", "RAISE", "FOR_ITER", "YIELD")
        turn = next(x.opname for x in steps.steps[start:] if any(w in x.opname for w in turns))
        if turn == "RAISE_VARARGS":
            return bool(outcome)
    return None
