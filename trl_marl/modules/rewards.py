"""Bring replayed rewards to a size that suits a new network, whatever their units."""

from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.functional.masked import masked_moments
from trl_marl.functional.ranks import mean_over_ranks, world_size
from trl_marl.functional.returns import constant_value, td_target
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.normalisers import RESOLUTION, RunningMoments
from trl_marl.modules.reading import read, read_alive
from trl_marl.team import Roster

RewardScaling = Literal["scale", "standardise", "centre"]
_TERMINATED = (keys.NEXT, keys.TERMINATED)


class RewardScaler(nn.Module):
    """Divides rewards by their running standard deviation, and may take out their offset.

    A team's agents share one scale, so that their rewards still add up to the team's. It reads and
    replaces ``("next", group, "reward")``, ``[..., n, 1]``.

    Args:
        roster: the task's groups and teams.
        mode: ``scale`` only divides. ``standardise`` subtracts the mean first, which changes the
            best policy if episodes can end early. ``centre`` never does: it lowers the value of
            every state by one constant, the mean value (Naik et al. 2024). For agents that can die
            it also writes ``("next", group, "own_reward")``.
        gamma: the discount, for ``centre``.
    """

    def __init__(self, roster: Roster, mode: RewardScaling = "scale", gamma: float = 0.95) -> None:
        super().__init__()
        self.roster, self.mode, self.gamma = roster, mode, gamma
        moments = _RewardsAndEnds if mode == "centre" else lambda: RunningMoments(1)
        self.moments = ModuleList[Any](moments() for _ in roster.teams)
        alive: list[NestedKey] = [(name, keys.ALIVE) for name in roster if roster[name].has_alive]
        self.in_keys: list[NestedKey] = [*((keys.NEXT, g, keys.REWARD) for g in roster), *alive]
        if mode == "centre":
            self.in_keys += [_TERMINATED, *((keys.NEXT, *key) for key in alive)]

    def _reward(self, data: TensorDictBase, name: str) -> Tensor:
        return read(data, (keys.NEXT, name, keys.REWARD), self.roster[name].size, 1)

    def _ends(self, data: TensorDictBase, name: str) -> tuple[Tensor, Tensor]:
        """Where the team's return ends, and where each agent's own does."""
        terminated = read(data, _TERMINATED, 1).unsqueeze(-1)
        return terminated, terminated | ~read_alive(data.get(keys.NEXT), self.roster[name])

    def observe(self, data: TensorDictBase) -> None:
        """Add the rewards of newly collected steps to the statistics."""
        for team, moments in zip(self.roster.teams, self.moments, strict=True):
            seen = torch.cat([self._reward(data, name) for name in team], -2)
            if self.mode == "centre":
                ends = torch.cat([self._ends(data, name)[1] for name in team], -2)
                seen = torch.cat([seen, ends.to(seen.dtype)], -1)
            moments.observe(seen, torch.cat([read_alive(data, self.roster[g]) for g in team], -2))

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        """Replace ``("next", group, "reward")`` in ``data``."""
        for team, moments in zip(self.roster.teams, self.moments, strict=True):
            for name in team:
                (self._centre if self.mode == "centre" else self._scale)(data, name, moments)
        return data

    def _scale(self, data: TensorDictBase, name: str, moments: RunningMoments) -> None:
        # Rewards that hardly vary are not blown up: the scale is at least a tenth of the mean.
        reward, scale = (
            self._reward(data, name),
            torch.maximum(moments.std, moments.mean.abs() / 10),
        )
        if self.mode == "standardise":  # Dead agents too, or dying would dodge the team's shift.
            reward = reward - moments.mean
        data.set((keys.NEXT, name, keys.REWARD), reward / scale)

    def _centre(self, data: TensorDictBase, name: str, moments: "_RewardsAndEnds") -> None:
        """Each reward becomes the TD error of the best constant critic, over that error's size."""
        (mean, ending), (variance, ending_variance) = moments.mean, moments.variance
        value = constant_value(mean, ending, self.gamma)
        scale = (variance + (self.gamma * value).square() * ending_variance).sqrt()
        scale = torch.maximum(scale, RESOLUTION * mean.abs())
        scale = torch.where(scale > 0, scale, 1.0)
        reward, (team_ends, own_ends) = self._reward(data, name), self._ends(data, name)
        written = {keys.REWARD: team_ends, keys.OWN_REWARD: own_ends}
        for key in written if self.roster[name].has_alive else [keys.REWARD]:
            # The shift is found in float64: the value can be far larger than the rewards' spread.
            shift = td_target(-value, value, written[key], self.gamma).to(reward.dtype)
            data.set((keys.NEXT, name, key), (reward + shift) / scale.to(reward.dtype))


class _RewardsAndEnds(nn.Module):
    """Exact moments of two features. With no prior and no floor, they follow a change of units."""

    sums: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("sums", torch.zeros(3, 2, dtype=torch.float64))  # of 1, x and x^2

    @torch.no_grad()
    def observe(self, x: Tensor, mask: Tensor) -> None:
        mean, variance = masked_moments(x.double(), mask, keep=-1)
        seen = torch.stack([torch.ones_like(mean), mean, variance + mean.square()])
        self.sums.add_(seen * mean_over_ranks(mask.sum().double()) * world_size())

    @property
    def mean(self) -> Tensor:
        return self.sums[1] / self.sums[0].clamp_min(1e-12)

    @property
    def variance(self) -> Tensor:
        return (self.sums[2] / self.sums[0].clamp_min(1e-12) - self.mean.square()).clamp_min(0)
