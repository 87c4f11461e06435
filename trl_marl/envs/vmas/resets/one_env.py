"""Trace the reset of one env, whose values Python may test and compute with."""

import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from trl_marl.envs.vmas.compiler.branches import outcome_that_raises
from trl_marl.envs.vmas.compiler.cells import MIXED, MIXES_ENVS
from trl_marl.envs.vmas.compiler.follower import READS
from trl_marl.envs.vmas.compiler.pictures import scenario_frames
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.compiler.tracer import Tracer
from trl_marl.envs.vmas.resets.flow import at_index
from trl_marl.envs.vmas.standins import Standin
from trl_marl.envs.vmas.survey import SMALL

_INDEX = "env_index"
_TAKE_NUMBERS = ("uniform_", "normal_", "full", "full_like", "new_full", "tensor", "as_tensor")


class OneEnvTracer(Tracer):
    """The env's index, and each number that ``item`` gives, is a stand-in for a symbolic tensor.

    Args:
        index: which of the two envs is reset.
    """

    has_standins = True

    def __init__(self, index: int, **how: Any) -> None:
        super().__init__(**how)
        self.env, self._scalars = index + 1, dict[Any, Tensor]()
        self.env_index = Standin.of(_INDEX, index, self)

    def take_indices(self, indices: Tensor) -> None:
        """``indices`` is the input ``[2]`` that has each env's."""
        self._scalars[_INDEX] = indices[self.env_index.value]

    def note(self, number: Standin, look: Callable[[Any], Any]) -> Any:
        """Python may test a number, but not take its value."""
        caller = next(scenario_frames(sys._getframe()))
        if caller.f_code.co_name == "_check_batch_index":
            return look(number.value)
        if look is not bool and not isinstance(number.value, bool):
            is_index = number.sources == {_INDEX}
            raise Untraceable("it needs the env's index in Python" if is_index else READS)
        with torch._C.DisableTorchFunction():
            answer = self._answer(self._tensor_of(number), caller)
        self.control.resume()
        return look(answer)

    def inspect(self, func: Callable[..., Any], args: Any, caller: FrameType) -> Any:
        if func is Tensor.item and args[0].dtype is not torch.bool and self._is_own(args[0]):
            return self._standin(args[0])
        return super().inspect(func, args, caller)

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType) -> Any:
        if func in (Tensor.__getitem__, Tensor.__setitem__):
            return self._subscript(func, *args, caller=caller)
        if getattr(func, "__name__", "") in _TAKE_NUMBERS and not isinstance(args[-1], int):
            first = (
                1
                if func.__name__ not in ("tensor", "as_tensor") or isinstance(args[0], Tensor)
                else 0
            )
            numbers = tree_map(lambda x: self._standin(x) if self._is_own(x) else x, args[first:])
            args = (*args[:first], *numbers)
        return super().call(func, args, kwargs, caller)

    def _subscript(self, func: Any, x: Tensor, key: Any, *value: Any, caller: FrameType) -> Any:
        parts = list(key) if type(key) is tuple else [key]
        for i, part in enumerate(parts):
            own = at_index(part, self.env_index, self.env_index.value, self._is_index)
            if own is not part and x.shape[_axis(x, parts, i)] == SMALL:
                parts[i] = own
            elif isinstance(part, Standin) and part.watcher is self:
                parts[i] = self._tensor_of(part)
        if not value and not self.cells.holds(x) and len(parts) == 1 and self._is_own(parts[0]):
            return x[parts[0].reshape(1)].squeeze(0)  # torch would read the index into Python.
        return super().call(func, (x, tuple(parts), *value), {}, caller)

    def _is_own(self, x: Any) -> bool:
        """Whether it is one number of the env."""
        is_number = isinstance(x, Tensor) and x.numel() == 1 and not self.selections.of(x)
        return is_number and self.cells.holds(x) and self.cells.owners(x).item() == self.env

    def _is_index(self, x: Tensor) -> bool:
        return self._is_own(x) and self.cells.of(x).item() == self.cells.of(self._scalars[_INDEX])

    def _standin(self, x: Tensor) -> Standin:
        name = int(self.cells.of(x).item()), x.is_floating_point()
        self._scalars[name] = x.reshape(()).to(torch.float32 if name[1] else torch.int64, copy=True)
        return Standin.of(name, 1.5 if name[1] else 1, self)  # The value only gives the type.

    def _tensor_of(self, standin: Standin) -> Tensor:
        if standin.watcher is not self:
            return super()._tensor_of(standin)
        return standin.formula(self._scalars).clone()

    def _answer(self, test: Tensor, caller: FrameType) -> bool:
        cell = int(self.cells.of(test).item())
        if cell & 3 == MIXED:
            return super()._answer(test, caller)
        if cell & 3 != self.env:
            raise Untraceable(MIXES_ENVS)
        holds = self.program.truth(cell >> 2)
        if (fails_if := outcome_that_raises(caller)) is None:
            self.repeats.forget()
            return self.control.choose(caller, holds, self.env)
        self._assert_never(holds if fails_if else self.program("not", holds), caller)
        return not fails_if


def _axis(x: Tensor, parts: list[Any], position: int) -> int:
    """The axis of ``x`` that one part of a subscript applies to."""

    def used(some: list[Any]) -> int:
        return sum(p.ndim if getattr(p, "dtype", 0) is torch.bool else p is not None for p in some)

    is_from_end = any(map(operator.is_, parts[:position], [Ellipsis] * position))
    return x.ndim - used(parts[position:]) if is_from_end else used(parts[:position])
