"""Gradient estimators, through which a critic's gradient reaches a discrete actor."""

import torch
from torch import Tensor, nn

from trl_marl.functional.relaxations import gapped, gumbel_rao, gumbel_softmax


class GradientEstimator(nn.Module):
    """Maps one component's logits, ``[..., choices]``, to a one-hot draw that has a gradient.

    To add your own, write ``forward``. Buffers are saved with the learner.
    """

    def step(self) -> None:
        """Called once per update of the whole team."""


class StraightThroughGumbel(GradientEstimator):
    """STGS: the straight-through Gumbel-softmax.

    Args:
        temperature: of the softmax whose gradient the one-hot draw, ``[..., choices]``, takes.
    """

    def __init__(self, temperature: float = 1.0) -> None:
        super().__init__()
        self.temperature = temperature

    def forward(self, logits: Tensor) -> Tensor:
        return gumbel_softmax(logits, self.temperature)


class AnnealedGumbel(GradientEstimator):
    """TAGS: STGS whose temperature falls geometrically over ``period`` learner updates.

    Args:
        period: the updates that it takes.
        start: the first temperature.
        end: the last, which then stays.
    """

    updates: Tensor

    def __init__(self, period: int, start: float = 2.5, end: float = 0.5) -> None:
        super().__init__()
        self.period, self.start, self.end = period, start, end
        self.register_buffer("updates", torch.zeros((), dtype=torch.int64))

    @property
    def temperature(self) -> Tensor:
        return self.start * (self.end / self.start) ** (self.updates / self.period).clamp_max(1)

    def step(self) -> None:
        self.updates.add_(1)

    def forward(self, logits: Tensor) -> Tensor:
        return gumbel_softmax(logits, self.temperature)


class GumbelRao(GradientEstimator):
    """GRMCK: the gradient of STGS, averaged over ``samples`` noises that give the same draw.

    Args:
        temperature: of the softmax.
        samples: noises for each draw.
    """

    def __init__(self, temperature: float = 1.0, samples: int = 10) -> None:
        super().__init__()
        self.temperature, self.samples = temperature, samples

    def forward(self, logits: Tensor) -> Tensor:
        return gumbel_rao(logits, self.temperature, self.samples)


class GappedStraightThrough(GradientEstimator):
    """GST: moves the drawn logit ``gap`` above the rest, and adds no noise.

    Args:
        temperature: of the softmax.
        gap: between the drawn logit and the next largest.
    """

    def __init__(self, temperature: float = 1.0, gap: float = 1.0) -> None:
        super().__init__()
        self.temperature, self.gap = temperature, gap

    def forward(self, logits: Tensor) -> Tensor:
        return gapped(logits, self.temperature, self.gap)
