"""Many copies of an unbatched env, stepped one after another in this process."""

import logging
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from trl_marl.envs.external.codec import Fault
from trl_marl.envs.external.layout import Layout, common_layout
from trl_marl.envs.external.report import Report, join_reports

logger = logging.getLogger(__name__)


class Batch(Protocol):
    """A batch of envs.

    Attributes:
        first: the info fields and the warnings that are known before any step.
    """

    layout: Layout
    first: Report

    def seed(self, seeds: Sequence[int]) -> None:
        """Seed each env's next reset."""

    def reset(self, chosen: Any) -> Report:
        """Reset the envs where ``chosen [envs]`` is true. The other rows mean nothing."""

    def step(self, actions: Sequence[Any]) -> Report:
        """``actions`` has one ``[envs, agents, ...]`` for each block."""

    def set_progress(self, progress: float) -> None: ...

    def draw(self, index: int) -> Any: ...

    def close(self) -> None: ...


class Copies:
    """A ``Batch`` of one copy per seed, each made by ``build(seed)``."""

    def __init__(self, build: Callable[[int], Any], seeds: Sequence[int], info: bool) -> None:
        self.seed(seeds)
        self.copies, self.info = [build(seed) for seed in seeds], info
        self.layout = common_layout(copy.layout for copy in self.copies)
        self.first = join_reports([copy.first for copy in self.copies])

    def seed(self, seeds: Sequence[int]) -> None:
        self.next_seeds = dict(enumerate(seeds))
        seed_global_generators(seeds[0])

    def reset(self, chosen: Any) -> Report:
        return self._report(
            np.flatnonzero(chosen).tolist(),
            lambda i, report: self.copies[i].reset(self.next_seeds.pop(i, None), report, i),
        )

    def step(self, actions: Sequence[Any]) -> Report:
        return self._report(
            range(len(self.copies)),
            lambda i, report: self.copies[i].step([part[i] for part in actions], report, i),
        )

    def set_progress(self, progress: float) -> None:
        for copy in self.copies:
            copy.set_progress(progress)

    def draw(self, index: int) -> Any:
        return self.copies[index].draw()

    def close(self) -> None:
        problem = None
        for copy in self.copies:
            try:
                copy.close()
            except Exception as error:  # Many close a window that they have never opened.
                problem = error
        if problem is not None:
            logger.warning("The env's close() raised %r, which is ignored.", problem)

    def _report(self, indices: Sequence[int], call: Callable[[int, Report], None]) -> Report:
        report = Report(np.zeros((len(self.copies), self.layout.width), np.float32), self.info)
        for i in indices:
            try:
                call(i, report)
            except Fault as fault:
                fault.env = i
                raise
        return report


def seed_global_generators(seed: int) -> None:
    """Many envs draw from these. The caller is a worker, or keeps them apart from its own."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
