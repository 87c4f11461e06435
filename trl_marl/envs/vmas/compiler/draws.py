"""Random draws that a kernel makes itself, from a key for each env.

A draw under a mask, in a branch or in a loop cannot be the one that VMAS would make, since VMAS
draws for all the envs that get there at once. It has the same distribution. To check such a kernel,
both it and VMAS follow a *script*: a draw then depends only on the script's key, the line that
draws, the round of its loop, and the position in the draw's row.
"""

import math
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trl_marl.envs.vmas.compiler import counter_random
from trl_marl.envs.vmas.compiler.bytecode import routine
from trl_marl.envs.vmas.compiler.feeds import Feed
from trl_marl.envs.vmas.compiler.follower import describe_operator, distribution, named_arguments
from trl_marl.envs.vmas.compiler.pictures import scenario_frames
from trl_marl.envs.vmas.compiler.plan import Plan, Site, site_of
from trl_marl.envs.vmas.compiler.program import Port, Untraceable
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.envs.vmas.survey import EagerMode

_WHOLE = 2**24  # float32 holds every integer up to here
_MOST_ROUNDS = 3000  # in a check, where each takes about a millisecond
_MOST_CHOICES = 2**14  # of an integer: each then has its chance to within 0.1%


class Key(Feed):
    """Two numbers for each env. Those of a script are negative."""

    port = Port((2,), torch.float32)
    is_random = True

    def first(self, simulator: Simulator, values: Mapping[Any, Any]) -> Tensor:
        blank = torch.empty(simulator.num_envs, 2, device=simulator.blueprint.device)
        if simulator.script:
            return blank.fill_(-simulator.script)
        return blank.random_(_WHOLE, generator=simulator.stream.generator)


def drawn(
    name: str, named: Mapping[str, Any], like: Tensor, uniform: Callable[[Sequence[int]], Tensor]
) -> Tensor:
    """What a random operator returns, made of numbers that are uniform in [0, 1)."""
    method, limits = distribution(name, named) or (name, ())
    if name == "random" and named.get("to") is not None:
        method, limits = "random_", (named.get("from", 0), named["to"])
    if method == "uniform_":
        return uniform(like.shape) * (limits[1] - limits[0]) + limits[0]
    if method == "normal_":  # Box and Muller's transform
        radius, turn = uniform((*like.shape, 2)).unbind(-1)
        return (-2 * (1 - radius).log()).sqrt() * (2 * math.pi * turn).cos() * limits[1] + limits[0]
    if method == "random_" and (count := limits[1] - limits[0]) <= _MOST_CHOICES:
        return (uniform(like.shape) * count).floor().clamp(max=count - 1) + limits[0]
    if method == "bernoulli":
        return uniform(like.shape) < named.get("p", named["self"])
    if method == "exponential":
        return (1 - uniform(like.shape)).log() / -named["lambd"]
    if method == "randperm":
        return uniform(like.shape).argsort(stable=True)
    if method == "multinomial" and (named["replacement"] or named["num_samples"] == 1):
        sums = named["self"].cumsum(-1)
        below = sums[..., None, :-1] <= (uniform(like.shape) * sums[..., -1:])[..., None]
        return below.sum(-1)
    if method == "multinomial":  # The first of some exponential clocks to ring
        times = -(1 - uniform(named["self"].shape)).log() / named["self"]
        return times.argsort(dim=-1, stable=True)[..., : named["num_samples"]]
    raise Untraceable(f"it calls torch.{name}")


def script_counters(shape: Sequence[int], has_rows: bool) -> np.ndarray:
    """For a draw that the scenario is making now: the number that a script gives each element."""
    lines = [(x.f_code.co_name, x.f_lineno) for x in scenario_frames(sys._getframe())]
    row = shape[1:] if has_rows else shape
    first = zlib.crc32(repr(lines).encode())
    return np.broadcast_to((first + np.arange(math.prod(row)).reshape(row)) % _WHOLE, shape)


@contextmanager
def scripted(
    simulator: Simulator, plan: Plan | None, generator: torch.Generator, has_rows: bool = True
) -> Iterator[None]:
    """Make VMAS and kernels follow a new script, if the plan's kernels make their own draws."""
    if not (plan and plan.own_draws):
        yield
        return
    simulator.script = int(torch.randint(1, _WHOLE, (), generator=generator))
    try:
        with _Rounds(plan.loops) as rounds, _Script(simulator.script, rounds, has_rows):
            yield
    finally:
        simulator.script = 0


class _Rounds(TorchFunctionMode):
    """Counts how often the loops that are running have been repeated."""

    def __init__(self, loops: Mapping[Site, bool]) -> None:
        super().__init__()
        self._loops = loops
        self._running: dict[FrameType, tuple[frozenset[int], int]] = {}

    @property
    def count(self) -> int:
        return sum(count for _, count in self._running.values())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for frame, (region, _) in list(self._running.items()):
            if routine(frame.f_code).at(frame.f_lasti) not in region:
                del self._running[frame]
        result = func(*args, **(kwargs or {}))
        if func in (Tensor.__bool__, Tensor.item) and (
            frames := [*scenario_frames(sys._getframe())]
        ):
            self._note(frames[0], result)
        return result

    def _note(self, frame: FrameType, answer: Any) -> None:
        test = routine(frame.f_code).deciding(frame.f_lasti)
        if test and (repeats := self._loops.get(site_of(frame, test.place))) is not None:
            _, count = self._running.pop(frame, (None, 0))
            if count > _MOST_ROUNDS:
                raise Untraceable(f"it has a loop that takes over {_MOST_ROUNDS:,} rounds")
            if answer == repeats:
                self._running[frame] = test.cycle, count + 1


class _Script(EagerMode):
    def __init__(self, key: int, rounds: _Rounds, has_rows: bool) -> None:
        super().__init__()
        self._key, self._rounds, self._has_rows = key, rounds, has_rows

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs := kwargs or {}))
        name, _, _, is_random = describe_operator(func)
        if is_random:
            uniform = partial(self._uniform, result.device)
            result.copy_(drawn(name, named_arguments(func, args, kwargs), result, uniform))
        return result

    def _uniform(self, device: torch.device, shape: Sequence[int]) -> Tensor:
        counters = script_counters(shape, self._has_rows)
        numbers = counter_random.uniform(-self._key, -self._key, self._rounds.count, counters)
        return torch.tensor(numbers, device=device)
