"""Tell from the rewards that an env pays whether its teams and settings fit them."""

import itertools
from collections.abc import Iterator

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.team import Roster

_FEWEST_STEPS = 32  # for a correlation to mean anything
_FEWEST_CHANGES = 800  # for their directions to; neighbouring steps tend to move alike


def reward_warnings(steps: TensorDictBase, roster: Roster, own_returns: bool) -> dict[str, str]:
    """What a user should know about the rewards in ``steps``, by a key that names each finding.

    Args:
        steps: ``[envs, time]``.
        own_returns: whether each agent learns its own return, not its team's.
    """
    rewards, alive = {}, {}
    for name, group in roster.items():
        rewards[name] = steps.get((keys.NEXT, name, keys.REWARD)).reshape(-1, group.size).double()
        flags = steps.get((name, keys.ALIVE), None)
        alive[name] = None if flags is None else flags.reshape(-1, group.size)
    found = dict(_opposed_groups(rewards, roster))
    if not own_returns:
        found |= _opposed_agents(rewards)
    for team in roster.teams:
        if any(alive[name] is not None for name in team):
            flags = [
                torch.ones_like(rewards[g]).bool() if alive[g] is None else alive[g] for g in team
            ]
            paid = torch.cat([rewards[name] for name in team], -1)
            found |= _shared_among_the_living(paid, torch.cat(flags, -1), own_returns)
    return found


def _opposed_groups(rewards: dict[str, Tensor], roster: Roster) -> Iterator[tuple[str, str]]:
    for team in roster.teams:
        means = {name: rewards[name].mean(-1) for name in team}
        pairs = [(a, b) for a, b in itertools.combinations(team, 2) if _opposed(means[a], means[b])]
        if pairs:
            first, second = pairs[0]
            against = [b if a == first else a for a, b in pairs if first in (a, b)]
            sides = [[name for name in team if name not in against], against]
            teams = [*sides, *(other for other in roster.teams if other != team)]
            setting = ",".join(f"[{','.join(names)}]" for names in teams)
            yield (
                f"opposed {team}",
                f"The groups '{first}' and '{second}' are one team, but their rewards are "
                "opposed: they cancel in the team's reward and in the return. If they compete, "
                f"set task.teams=[{setting}].",
            )


def _opposed(first: Tensor, second: Tensor) -> bool:
    """Whether one gains as the other loses. Rewards that only one of them gets may hide that."""
    if torch.cosine_similarity(first, second, 0) < -0.99:
        return True
    if len(first) < _FEWEST_STEPS or min(first.std(), second.std()) < 1e-9:
        return False
    # Levels differ mostly between episodes, of which there may be few. Changes need fewer.
    moves = (first.diff() * second.diff()).sign()
    if moves.count_nonzero() >= _FEWEST_CHANGES and (moves < 0).sum() > 1.7 * (moves > 0).sum():
        return True
    correlation = float(torch.corrcoef(torch.stack([first, second]))[0, 1])
    signs = (first * second).sign()
    always_opposite = (signs < 0).sum() > 9 * (signs > 0).sum()
    return correlation < -0.5 or (correlation < -0.1 and bool(always_opposite))


def _opposed_agents(rewards: dict[str, Tensor]) -> Iterator[tuple[str, str]]:
    for name, paid in rewards.items():
        if len(paid) >= _FEWEST_STEPS and paid.sum(-1).var() < 0.1 * paid.var(0).sum() - 1e-12:
            yield (
                f"cancelling {name}",
                f"The rewards of the agents in group '{name}' cancel in their team's reward. If "
                "they compete, use an algorithm in which each learns its own return, such as ippo, "
                "or put the sides in task.teams. For a PettingZoo or Gymnasium env, list the "
                "agents' ids there; elsewhere, first name the sides apart, as red_0 and blue_0.",
            )


def _shared_among_the_living(
    paid: Tensor, alive: Tensor, own_returns: bool
) -> Iterator[tuple[str, str]]:
    if own_returns:
        if paid[~alive].any():
            yield (
                "own returns",
                "The env pays one reward to the whole team, dead agents included, but here each "
                "agent learns its own return, which ends when it dies. To learn the team's, use "
                "algo.critic_output=team or an algorithm with a mixer, such as qmix.",
            )
        return
    lowest = paid.where(alive, torch.inf).amin(-1)
    highest = paid.where(alive, -torch.inf).amax(-1)
    copies = (lowest == highest) & (highest != 0)
    never_differ = not (lowest < highest).any() and (copies & (alive.sum(-1) > 1)).any()
    if never_differ and (copies & (paid == 0).any(-1)).any():
        yield (
            "shared reward",
            "The living agents of a team always get the same reward, and the dead get none, so "
            "the team's reward shrinks as agents die. If it is one reward for the whole team, "
            "set task.shared_reward=true.",
        )
