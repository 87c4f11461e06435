"""Sort a scenario's agents into groups and teams."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from trl_marl.errors import UsageError
from trl_marl.team import ActionKind, ActionSpace, Group


def observation_leaves(observation: Any, agent: str, batch: int) -> dict[tuple[str, ...], Tensor]:
    """One agent's observation by field, in name order; a plain one is the field ``()``, flat."""
    if isinstance(observation, Tensor) and observation.shape[:1] == (batch,):
        return {(): observation.reshape(batch, -1)}
    if not isinstance(observation, Mapping) or any("." in name for name in observation):
        found = list(observation.shape) if isinstance(observation, Tensor) else type(observation)
        raise UsageError(
            f"The scenario's observation of '{agent}' is {found}. It must be a tensor whose first "
            f"axis has one row per env ({batch}), or a dict of them with no dot in its keys."
        )
    leaves = {}
    for name, value in observation.items():
        for field, leaf in observation_leaves(value, agent, batch).items():
            leaves[name, *field] = value if not field and value.ndim > 1 else leaf
    return dict(sorted(leaves.items(), key=lambda item: ".".join(item[0])))


def find_groups(env: Any, observations: Sequence[Any], kind: ActionKind) -> list[Group]:
    """TorchRL's groups, except that agents with unlike spaces never share one.

    Agents named ``<name>_<number>`` are grouped by name; if any is named otherwise, or all are
    named ``agent``, they form the group ``agents``. Each part of a split group is named after
    its first agent.
    """
    names = [agent.name for agent in env.agents]
    if not names or len(set(names)) < len(names):
        raise UsageError(f"A scenario needs agents with distinct names, but it has {names}.")
    stems = [match and match[1] for name in names for match in [re.fullmatch(r"(.+)_\d+", name)]]
    if not all(stems) or set(stems) == {"agent"}:
        stems = ["agents"] * len(names)

    parts: dict[Any, dict[Any, list[str]]] = {}
    for stem, name, observation, space in zip(
        stems, names, observations, env.get_action_space().spaces, strict=True
    ):
        leaves = observation_leaves(observation, name, env.num_envs)
        fields = tuple((".".join(field), tuple(leaf.shape[1:])) for field, leaf in leaves.items())
        parts.setdefault(stem, {}).setdefault((fields, _action_space(space, kind)), []).append(name)
    return [
        Group(
            name=stem if len(alike) == 1 else agents[0],
            agents=tuple(agents),
            observation_size=sum(math.prod(shape) for _, shape in fields),
            action=action,
            observation_fields=tuple(field for field in fields if field[0]),
        )
        for stem, alike in parts.items()
        for (fields, action), agents in alike.items()
    ]


def find_teams(env: Any, groups: Sequence[Group]) -> list[list[str]] | None:
    """Adversaries against the rest, if the scenario marks some and no group holds both."""
    adversaries = {agent.name for agent in env.agents if agent.adversary}
    against = [group.name for group in groups if adversaries.issuperset(group.agents)]
    others = [group.name for group in groups if adversaries.isdisjoint(group.agents)]
    return (
        [against, others] if against and others and len(against + others) == len(groups) else None
    )


def _action_space(space: Any, kind: ActionKind) -> ActionSpace:
    if kind == "continuous":
        return ActionSpace(kind, low=tuple(space.low.tolist()), high=tuple(space.high.tolist()))
    return ActionSpace(kind, (int(space.n),) if kind == "discrete" else tuple(space.nvec.tolist()))
