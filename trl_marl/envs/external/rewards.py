"""What an agent that is away is paid: the team's reward, if there is one, and else nothing."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


def pay_the_absent(
    rewards: Mapping[str, Tensor],
    acted: Mapping[str, Tensor],
    sharing_teams: Sequence[Sequence[str]] | None = None,
) -> dict[str, Tensor]:
    """Each group's rewards ``[envs, agents, 1]``, with those of the absent settled.

    An absent agent keeps what the env pays it only if all of its group that ``acted`` got the
    same (or all of another group, if none of its own acted). That is one reward for the team,
    which would otherwise shrink as agents die.

    Args:
        sharing_teams: teams whose living agents are known to get copies of one reward. Their
            absent agents get it too, whatever the env pays them.
    """
    if sharing_teams is not None:
        settled: dict[str, Tensor] = {}
        for team in sharing_teams:
            total = sum(rewards[name].where(acted[name], 0).sum(1, keepdim=True) for name in team)
            count = sum(acted[name].sum(1, keepdim=True) for name in team)
            shared = total / torch.as_tensor(count).clamp_min(1)
            settled |= {name: rewards[name].where(acted[name], shared) for name in team}
        return settled
    common = {name: _common_reward(reward, acted[name]) for name, reward in rewards.items()}
    anyones = torch.cat(list(common.values()), -1)  # [envs, 1, groups]
    settled = {}
    for name, reward in rewards.items():
        as_others = (reward == anyones).any(-1, keepdim=True)
        shared = (reward == common[name]).where(acted[name].any(1, keepdim=True), as_others)
        settled[name] = reward.where(acted[name] | shared, 0)
    return settled


def _common_reward(reward: Tensor, acted: Tensor) -> Tensor:
    """``[envs, 1, 1]``: what all that acted were paid, or NaN if they differ or are none."""
    lowest = reward.where(acted, torch.inf).amin(1, keepdim=True)
    highest = reward.where(acted, -torch.inf).amax(1, keepdim=True)
    return lowest.where(lowest == highest, torch.nan)
