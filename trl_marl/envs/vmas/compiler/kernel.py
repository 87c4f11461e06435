"""What the two back ends have in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.emit import Emitter
from trl_marl.envs.vmas.compiler.language import Language
from trl_marl.envs.vmas.compiler.program import Graph
from trl_marl.envs.vmas.compiler.rolling import RolledEmitter
from trl_marl.envs.vmas.compiler.schedule import schedule
from trl_marl.errors import RunError


class Kernel(ABC):
    """A graph, made runnable for batches of about ``num_envs``."""

    lanes = 1
    stays_on_device = False
    most_unrolled = 40_000  # operations; a larger program is rolled

    def __init__(self, graph: Graph, num_envs: int, device: torch.device) -> None:
        self._schedule = schedule(graph)
        self.size = sum(len(stage.nodes) for stage in self._schedule)
        self._row_count, self._faults, self._device = graph.rows, graph.faults, device
        self.outputs = graph.outputs

    def new_rows(self, num_envs: int) -> Tensor:
        """Space ``[scalars, envs]`` for the state, with envs padded to whole vectors."""
        padded = num_envs + -num_envs % self.lanes
        return torch.zeros(self._row_count, padded, dtype=torch.float32, device=self._device)

    @abstractmethod
    def __call__(self, num_envs: int, rows: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Update ``rows`` in place, and return the outputs as new tensors.

        The caller vouches for the shapes, types and device of ``inputs``.
        """

    def raise_faults(self) -> None:  # noqa: B027 (a kernel that raises at once has none left)
        """Raise an assertion that failed in an earlier call."""

    def _emit(self, graph: Graph, language: Language) -> Emitter:
        kind = RolledEmitter if self.size > self.most_unrolled else Emitter
        stages, self._schedule = self._schedule, []
        return kind(graph, stages, language)

    def _raise(self, fault: int) -> None:
        raise RunError(self._faults[fault - 1])
