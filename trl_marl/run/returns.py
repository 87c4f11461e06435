"""Episode returns: undiscounted, and averaged over agents and episodes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.envs.info import InfoKeys
from trl_marl.errors import UsageError
from trl_marl.run.info import EpisodeInfo
from trl_marl.team import Roster


def group_rewards(steps: TensorDictBase, roster: Roster) -> Tensor:
    """Each group's mean reward, ``[*batch, groups]`` in float64."""
    rewards = [steps.get((keys.NEXT, name, keys.REWARD)) for name in roster]
    return torch.cat([reward.mean(-2, dtype=torch.float64) for reward in rewards], -1)


def mean_over_agents(by_group: Sequence[Any], roster: Roster) -> Any:
    pairs = zip(by_group, roster.values(), strict=True)
    return sum(value * group.size for value, group in pairs) / roster.n_agents


def team_means(by_group: Mapping[str, Any], roster: Roster) -> dict[str, Any]:
    """By the name of each of several teams, the mean over its agents; empty for a single team."""
    return {
        name: sum(by_group[x] * roster[x].size for x in team) / sum(roster[x].size for x in team)
        for name, team in roster.team_names.items()
        if len(roster.teams) > 1
    }


def missing_score(score: str, group: str) -> UsageError:
    return UsageError(
        f"task.score={score} decides who wins, but group '{group}' has no such info. Name one "
        "that every group has, or set task.score=null to go by the return."
    )


def return_columns(prefix: str, by_group: Sequence[float], roster: Roster) -> dict[str, float]:
    """``prefix/return``, and ``prefix/return/NAME`` for each group and each of several teams."""
    groups = dict(zip(roster, by_group, strict=True))
    named = {f"{prefix}/return/{k}": x for k, x in (team_means(groups, roster) | groups).items()}
    return {f"{prefix}/return": mean_over_agents(by_group, roster), **named}


class EpisodeReturns:
    """Adds up rewards across batches, on the device and with no loop over time.

    Attributes:
        info: does the same for the env's info, and is saved with the returns.
    """

    def __init__(
        self, roster: Roster, num_envs: int, device: torch.device, known: InfoKeys | None = None
    ) -> None:
        self.info = EpisodeInfo(roster, num_envs, known)
        self._roster = roster
        self._running = torch.zeros(num_envs, len(roster), dtype=torch.float64, device=device)

    def add(self, batch: TensorDictBase) -> Tensor:
        """How many episodes end in a ``[B, T]`` batch, then each group's sum of their returns."""
        rewards = group_rewards(batch, self._roster)  # [B, T, G]
        done = batch.get((keys.NEXT, keys.DONE))  # [B, T, 1]
        ends_in_batch = done.flip(1).cumsum(1).flip(1) > 0
        carried_ends = ends_in_batch[:, 0]
        ended = (rewards * ends_in_batch).sum(1) + self._running * carried_ends
        self._running = (rewards * ~ends_in_batch).sum(1) + self._running * ~carried_ends
        return torch.cat([done.sum().reshape(1), ended.sum(0)])

    def mark_cut(self) -> None:
        self._running.zero_()
        self.info.mark_cut()

    def state_dict(self) -> dict[str, Any]:
        return {"running": self._running, "info": self.info.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._running.copy_(state["running"])
        self.info.load_state_dict(state.get("info"))
