"""Many copies of an unbatched env, stepped one after another in this process."""

import random
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from trl_marl.envs.external.codec import Fault
from trl_marl.envs.external.layout import Layout, common_layout


class Batch(Protocol):
    """A batch of envs that reports rows ``[envs, layout.width]``, as an array or a tensor."""

    layout: Layout

    def seed(self, seeds: Sequence[int]) -> None:
        """Seed each env's next reset."""

    def reset(self, chosen: Any) -> Any:
        """Reset the envs where ``chosen [envs]`` is true. The other rows mean nothing."""

    def step(self, actions: Sequence[Any]) -> Any:
        """``actions`` has one ``[envs, agents, ...]`` for each block."""

    def draw(self, index: int) -> Any: ...

    def close(self) -> None: ...


class Copies:
    """A ``Batch`` of one copy per seed, each made by ``build(seed)``."""

    def __init__(self, build: Callable[[int], Any], seeds: Sequence[int]) -> None:
        self.seed(seeds)
        self.copies = [build(seed) for seed in seeds]
        self.layout = common_layout(copy.layout for copy in self.copies)

    def seed(self, seeds: Sequence[int]) -> None:
        self.next_seeds = dict(enumerate(seeds))
        seed_global_generators(seeds[0])

    def reset(self, chosen: Any) -> np.ndarray:
        return self._rows(
            np.flatnonzero(chosen).tolist(),
            lambda i: self.copies[i].reset(self.next_seeds.pop(i, None)),
        )

    def step(self, actions: Sequence[Any]) -> np.ndarray:
        return self._rows(
            range(len(self.copies)), lambda i: self.copies[i].step([part[i] for part in actions])
        )

    def draw(self, index: int) -> Any:
        return self.copies[index].draw()

    def close(self) -> None:
        for copy in self.copies:
            copy.close()

    def _rows(self, indices: Sequence[int], call: Callable[[int], Any]) -> np.ndarray:
        rows = np.zeros((len(self.copies), self.layout.width), np.float32)
        for i in indices:
            try:
                rows[i] = call(i)
            except Fault as fault:
                fault.env = i
                raise
        return rows


def seed_global_generators(seed: int) -> None:
    """Many envs draw from these. The caller is a worker, or keeps them apart from its own."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
