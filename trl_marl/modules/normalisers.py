"""Running statistics of observations, rewards and value targets."""

from collections.abc import Collection
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.functional.masked import masked_moments
from trl_marl.functional.ranks import mean_over_ranks, world_size
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.reading import read, read_alive
from trl_marl.team import Roster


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
    """Debiased moving moments of value targets, in whose units a critic predicts."""

    moments: Tensor

    def __init__(self, beta: float = 0.99999) -> None:
        super().__init__()
        self.beta = beta
        # Moving averages of 1, the target and its square.
        self.register_buffer("moments", torch.zeros(3, dtype=torch.float64))

    @torch.no_grad()
    def observe(self, target: Tensor, mask: Tensor) -> None:
        mean, variance = masked_moments(target.double(), mask)
        seen = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        any_entry = mean_over_ranks(mask.any().double()) > 0
        self.moments.lerp_(seen, any_entry.double() * (1 - self.beta))

    def mean_and_std(self) -> tuple[Tensor, Tensor]:
        _, mean, square = self.moments / self.moments[0].clamp_min((1 - self.beta) / 2)
        return mean.float(), (square - mean.square()).clamp_min(0.01).sqrt().float()

    def normalise(self, value: Tensor) -> Tensor:
        mean, std = self.mean_and_std()
        return (value - mean) / std

    def denormalise(self, value: Tensor) -> Tensor:
        mean, std = self.mean_and_std()
        return value * std + mean


class RewardScaler(nn.Module):
    """Divides rewards by their running standard deviation; ``standardise`` also centres them.

    A team's agents share one scale, so that their rewards still add up to the team's. It reads and
    replaces ``("next", group, "reward")``, ``[..., n, 1]``.

    Args:
        roster: the task's groups and teams.
        mode: ``scale`` or ``standardise``.
    """

    def __init__(self, roster: Roster, mode: Literal["scale", "standardise"] = "scale") -> None:
        super().__init__()
        self.roster, self.centred = roster, mode == "standardise"
        self.moments = ModuleList(RunningMoments(1) for _ in roster.teams)
        self.in_keys: list[NestedKey] = [(keys.NEXT, name, keys.REWARD) for name in roster]
        self.in_keys += [(name, keys.ALIVE) for name in roster if roster[name].has_alive]

    def _rewards(self, data: TensorDictBase, name: str) -> tuple[Tensor, Tensor]:
        group = self.roster[name]
        return read(data, (keys.NEXT, name, keys.REWARD), group.size, 1), read_alive(data, group)

    def observe(self, data: TensorDictBase) -> None:
        """Add the rewards of newly collected steps to the statistics."""
        for team, moments in zip(self.roster.teams, self.moments, strict=True):
            rewards, alive = zip(*(self._rewards(data, name) for name in team), strict=True)
            moments.observe(torch.cat(rewards, -2), torch.cat(alive, -2))

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        """Replace ``("next", group, "reward")`` in ``data``."""
        for team, moments in zip(self.roster.teams, self.moments, strict=True):
            # Rewards that hardly vary are not blown up: the scale is at least a tenth of the mean.
            scale = torch.maximum(moments.std, moments.mean.abs() / 10)
            for name in team:
                reward = self._rewards(data, name)[0]
                if (
                    self.centred
                ):  # Dead agents too, or dying would dodge the shift of a team's reward.
                    reward = reward - moments.mean
                data.set((keys.NEXT, name, keys.REWARD), reward / scale)
        return data
