"""Running statistics of observations and value targets."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from trl_marl.functional.masked import any_active, masked_moments
from trl_marl.functional.ranks import mean_over_ranks, world_size

# Numbers that vary by less than this share of their size are constant, to float32.
RESOLUTION = 1e-5


def observers(module: nn.Module, skipped: Collection[int] = ()) -> list[Any]:
    """The outermost parts of ``module`` that have ``in_keys`` and ``observe(data)``, once each.

    The modules whose ids are ``skipped`` are left out, with all that they hold.
    """
    if id(module) in skipped:
        return []
    if hasattr(type(module), "observe") and hasattr(module, "in_keys"):
        return [module]
    found = (part for child in module.children() for part in observers(child, skipped))
    return list({id(part): part for part in found}.values())


class RunningMoments(nn.Module):
    """Mean and variance of each feature of all that was observed. Calling it standardises.

    Args:
        mask_features: masks mark single features, ``[..., features]``, in place of whole rows.
    """

    mean: Tensor
    variance: Tensor
    count: Tensor

    def __init__(self, features: int, clip: float = 10.0, mask_features: bool = False) -> None:
        super().__init__()
        self.clip = clip
        self.register_buffer("mean", torch.zeros(features))
        self.register_buffer("variance", torch.ones(features))
        self.register_buffer("count", torch.full((features,) if mask_features else (), 1e-4))

    @torch.no_grad()
    def observe(self, x: Tensor, mask: Tensor) -> None:
        """Merge the rows of ``x``, ``[..., features]``, that ``mask``, ``[..., 1]``, marks."""
        mean, variance = masked_moments(x, mask, keep=-1)
        count = mean_over_ranks(mask.reshape(-1, *self.count.shape).sum(0).float()) * world_size()
        share, gap = count / (self.count + count), mean - self.mean
        self.variance.lerp_(variance, share).add_(gap.square() * share * (1 - share))
        self.mean.add_(gap * share)
        self.count.add_(count)

    def shared_with_target(self) -> list[nn.Module]:
        return [self]

    @property
    def std(self) -> Tensor:
        return self.variance.clamp_min(1e-8).sqrt()

    def forward(self, x: Tensor) -> Tensor:
        return ((x - self.mean) / self.std).clamp(-self.clip, self.clip)


class ValueNorm(nn.Module):
    """Debiased moving moments of value targets, in whose units a critic predicts.

    Args:
        beta: the decay of the moving averages.
        least_std: in reward units; MAPPO's authors have 0.1.
        rows: keep moments for each of so many agents, whose targets are ``[..., rows, width]``.
    """

    moments: Tensor

    def __init__(self, beta: float = 0.99999, least_std: float = 0.1, rows: int = 1) -> None:
        super().__init__()
        self.beta, self.least_std = beta, least_std
        # Moving averages of 1, the target and its square.
        self.agent_axis = -2 if rows > 1 else None
        shape = (3, rows, 1) if rows > 1 else (3,)
        self.register_buffer("moments", torch.zeros(shape, dtype=torch.float64))

    @torch.no_grad()
    def observe(self, target: Tensor, mask: Tensor) -> None:
        mean, variance = masked_moments(target.double(), mask, self.agent_axis)
        seen = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        any_entry = any_active(mask)[:, None] if self.agent_axis else any_active(mask).any()
        self.moments.lerp_(seen, any_entry.double() * (1 - self.beta))

    def mean_and_std(self) -> tuple[Tensor, Tensor]:
        _, mean, square = self.moments / self.moments[0].clamp_min((1 - self.beta) / 2)
        least = (RESOLUTION * mean).square().clamp_min(self.least_std**2)
        return mean.float(), torch.maximum(square - mean.square(), least).sqrt().float()

    @property
    def is_blank(self) -> Tensor:
        """Whether it has observed nothing yet."""
        return self.moments[0] == 0

    def normalise(self, value: Tensor) -> Tensor:
        mean, std = self.mean_and_std()
        return (value - mean) / std

    def denormalise(self, value: Tensor) -> Tensor:
        mean, std = self.mean_and_std()
        return value * std + mean
