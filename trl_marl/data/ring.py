"""Where the steps of several environments lie in one flat, circular storage."""

import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import LazyTensorStorage, RandomSampler

from trl_marl import keys

EPISODE_STEP = "episode_step"


@dataclass
class Ring:
    """``rows`` time steps of ``envs`` frames each; ``written`` counts all rows ever stored."""

    rows: int
    envs: int
    written: int = 0

    @property
    def capacity(self) -> int:
        return self.rows * self.envs

    @property
    def cursor(self) -> int:
        return self.written % self.rows * self.envs

    @property
    def newest(self) -> slice:
        start = (self.written - 1) % self.rows * self.envs
        return slice(start, start + self.envs)

    def latest(self, rows: int, device: torch.device) -> Tensor:
        """The indices of the frames in the newest ``rows``, or in all that there are."""
        count = min(rows, self.written, self.rows) * self.envs
        return (self.cursor + torch.arange(-count, 0, device=device)) % self.capacity

    def steps_after(self, index: Tensor) -> Tensor:
        return (self.written - 1 - index // self.envs) % self.rows

    def steps_before(self, index: Tensor) -> Tensor:
        return min(self.written, self.rows) - 1 - self.steps_after(index)

    def moved(self, index: Tensor, steps: Tensor) -> Tensor:
        return (index[:, None] + steps * self.envs) % self.capacity

    def walk(
        self, index: Tensor, length: int, done: Tensor, barred: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The ``length`` frames from each index on, and which are real: both ``[N, length]``.

        A walk stops at the episode's end, at the newest step, or before a later frame that is
        ``barred``, and repeats its last frame. Both masks are ``[frames, 1]``.
        """
        steps = torch.arange(length, device=index.device)
        stored = self.steps_after(index)[:, None]
        frames = self.moved(index, steps.minimum(stored))
        ends = done[frames, 0].long()
        if barred is not None:
            ends[:, :-1] |= barred[frames[:, 1:], 0]
        taken = (ends.cumsum(1) == ends) & (steps <= stored)
        return self.moved(index, steps.minimum(taken.sum(1, keepdim=True) - 1)), taken


class RowStorage(LazyTensorStorage):
    """Gathers with ``index_select``, which copies whole rows; ``x[index]`` goes by element."""

    def get(self, index: Any) -> Any:
        if not (isinstance(index, Tensor) and index.ndim == 1 and index.dtype is torch.int64):
            return super().get(index)
        rows = index.where(index >= 0, index + len(self)).to(self.device)
        stored = super().get(slice(None))
        return stored.apply(lambda x: x.index_select(0, rows), batch_size=rows.shape)


class DiskStorage(RowStorage):
    """Memory-mapped files in ``folder`` that have no name, so none outlives its process."""

    def __init__(self, capacity: int, folder: str | None) -> None:
        super().__init__(capacity)
        self.folder = folder

    def _init(self, data: TensorDictBase) -> None:
        self._storage = data.apply(self._mapped, batch_size=[self.max_size, *data.shape])
        self.initialized = True

    def _mapped(self, frame: Tensor) -> Tensor:
        with tempfile.TemporaryFile(prefix="trl-marl-replay-", dir=self.folder) as file:
            memory = np.memmap(file, np.uint8, "w+", shape=max(self.max_size * frame.nbytes, 8))
        flat = torch.from_numpy(memory).view(frame.dtype)[: self.max_size * frame.numel()]
        return flat.view(self.max_size, *frame.shape)


class WindowSampler(RandomSampler):
    """Draws windows that start a multiple of ``length`` steps into an episode, with burn-in.

    TorchRL's ``SliceSampler`` starts anywhere, which slights the first steps of an episode, and
    reads the episodes' lengths on the host. The indices come flat, ``span`` to a window.
    """

    def __init__(self, ring: Ring, length: int, burn_in: int) -> None:
        super().__init__()
        self.ring, self.length, self.burn_in, self.span = ring, length, burn_in, burn_in + length
        self._counted: tuple[int, Tensor] | None = None

    def _starts_so_far(self, episode_step: Tensor) -> Tensor:
        if self._counted is None or self._counted[0] != self.ring.written:
            self._counted = self.ring.written, (episode_step % self.length == 0).cumsum(0)
        return self._counted[1]

    def _empty(self) -> None:
        self._counted = None

    def sample(self, storage: Any, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        stored = storage[: len(storage)]
        counts = self._starts_so_far(stored.get(EPISODE_STEP))
        draws = torch.rand(batch_size // self.span, dtype=torch.float64, device=counts.device)
        return self.at(stored, torch.searchsorted(counts, (draws * counts[-1]).long(), right=True))

    def whole_among(self, stored: Any, index: Tensor) -> Tensor:
        """Those of the frames that start a window which no later step will lengthen."""
        starts = index[stored.get(EPISODE_STEP)[index] % self.length == 0]
        done = stored.get((keys.NEXT, keys.DONE))
        ahead, taken = self.ring.walk(starts, self.length, done)
        return starts[taken[:, -1] | done[ahead[:, -1], 0]]

    def at(self, stored: Any, starts: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The indices of the windows from ``starts``, and their masks."""
        episode_step = stored.get(EPISODE_STEP)
        ahead, taken = self.ring.walk(starts, self.length, stored.get((keys.NEXT, keys.DONE)))

        steps = torch.arange(-self.burn_in, self.length, device=starts.device)
        history = episode_step[starts].minimum(self.ring.steps_before(starts))[:, None]
        earlier = self.ring.moved(starts, steps[: self.burn_in].maximum(-history))
        valid = torch.cat([torch.zeros_like(earlier, dtype=torch.bool), taken], 1)
        # Where history runs out its first frame repeats, and each repeat blanks the memory.
        is_init = steps <= -history
        masks = {keys.VALID: valid.reshape(-1, 1), keys.IS_INIT: is_init.reshape(-1, 1)}
        return torch.cat([earlier, ahead], 1).flatten(), masks
