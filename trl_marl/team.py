"""Who plays a task: groups of like agents, and the teams that they form."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import descriptions, keys
from trl_marl.errors import UsageError, suggest

__all__ = ["ActionSpace", "Group", "Roster"]

ActionKind = Literal["continuous", "discrete", "multidiscrete"]
TeamReward = Literal["mean", "sum"]


@dataclass(frozen=True)
class ActionSpace:
    """One agent's actions.

    Args:
        kind: ``continuous``, ``discrete`` or ``multidiscrete``.
        choices: the number of choices of each component; a discrete action has one component.
        low: the lower bound of each continuous dimension, which may be infinite.
        high: the upper bounds.
    """

    kind: ActionKind
    choices: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @property
    def continuous(self) -> bool:
        return self.kind == "continuous"

    @property
    def bounded(self) -> bool:
        """Whether no bound is infinite."""
        return all(map(math.isfinite, self.low + self.high))

    @property
    def components(self) -> int:
        """Continuous dimensions, or discrete components."""
        return len(self.low) if self.continuous else len(self.choices)

    @property
    def width(self) -> int:
        """Size of an encoded action: the dimensions, or all components' one-hots."""
        return len(self.low) if self.continuous else sum(self.choices)


@dataclass(frozen=True)
class Group:
    """Agents with equal spaces, stacked on one agent axis.

    Args:
        name: the key that its entries lie under, as in ``(name, "observation")``.
        agents: their names, in the order of the agent axis, whose length is ``size``.
        observation_size: ``F`` of the flat observation, ``[..., n, F]``.
        action: one agent's space.
        has_action_mask: whether steps hold ``(name, "action_mask")``, ``[..., n, action.width]``.
        has_alive: whether they hold ``(name, "alive")``, ``[..., n, 1]``.
        state_size: that of ``(name, "state")``, a state per agent; 0 for none.
        observation_fields: a dict observation's leaves as ``("a.b", shape)``, sorted by name;
            empty for a single array.
        observation_shape: that of a single array of several axes, else empty. Steps hold an image
            in this shape, and any other array flat.
        observation_bytes: the names, as in ``observation_parts``, of the images that are uint8.
    """

    name: str
    agents: tuple[str, ...]
    observation_size: int
    action: ActionSpace
    has_action_mask: bool = False
    has_alive: bool = False
    state_size: int = 0
    observation_fields: tuple[tuple[str, tuple[int, ...]], ...] = ()
    observation_shape: tuple[int, ...] = ()
    observation_bytes: tuple[str, ...] = ()

    @property
    def observation_parts(self) -> tuple[tuple[str, tuple[int, ...]], ...]:
        """The name and shape of each array; a single one is named ``observation``."""
        shape = self.observation_shape or (self.observation_size,)
        return self.observation_fields or ((keys.OBSERVATION, shape),)

    @property
    def observation_images(self) -> tuple[str, ...]:
        """The names of the parts that are images."""
        parts, in_bytes = self.observation_parts, self.observation_bytes
        return tuple(k for k, shape in parts if descriptions.is_image(shape, k in in_bytes))

    @property
    def size(self) -> int:
        return len(self.agents)

    def describe(self) -> dict[str, Any]:
        """Plain data for JSON; infinite bounds are written as text."""
        return descriptions.describe(self)

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> "Group":
        """The inverse of ``describe``."""
        fields = descriptions.read_fields(description)
        return cls(**{**fields, "action": ActionSpace(**fields["action"])})


class Roster(Mapping[str, Group]):
    """All groups of a task by name, in a fixed order, and the teams that they form.

    Args:
        groups: the groups.
        state_size: size of the state at the root, or 0 if there is none.
        teams: the group names of each team; by default all groups are one team.
        team_reward: how the rewards of a team's agents reduce to one.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        state_size: int = 0,
        teams: Sequence[Sequence[str]] | None = None,
        team_reward: TeamReward = "mean",
    ) -> None:
        self._groups = {group.name: group for group in groups}
        self.state_size = state_size
        self.team_reward = team_reward
        self.teams = tuple(tuple(team) for team in teams or [list(self._groups)])
        named = [name for team in self.teams for name in team]
        for name in named:
            if name not in self._groups:
                raise UsageError(f"task.teams names no group '{name}'. {suggest(name, self)}")
        if sorted(named) != sorted(self._groups) or not all(self.teams):
            raise UsageError(
                f"task.teams must put each of the groups {list(self)} in exactly one team, "
                f"but it is {[list(team) for team in self.teams]}."
            )

    def __getitem__(self, name: str) -> Group:
        return self._groups[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._groups)

    def __len__(self) -> int:
        return len(self._groups)

    @property
    def n_agents(self) -> int:
        return sum(group.size for group in self.values())

    def team_of(self, name: str) -> tuple[str, ...]:
        """The names of the groups that are in one team with the group ``name``, itself included."""
        return next(team for team in self.teams if name in team)

    @property
    def team_names(self) -> dict[str, tuple[str, ...]]:
        """Each team's groups, by the name that metrics give it: theirs, joined by ``+``."""
        return {"+".join(team): team for team in self.teams}

    def offset(self, name: str, among: Sequence[str] | None = None) -> int:
        """Where a group's first agent stands when the groups ``among`` (or all) are joined."""
        names = list(among or self)
        return sum(self[other].size for other in names[: names.index(name)])

    @classmethod
    def from_env(
        cls,
        env: Any,
        teams: Sequence[Sequence[str]] | None = None,
        team_reward: TeamReward = "mean",
    ) -> "Roster":
        """Read the groups from a TorchRL env's specs; ``teams`` defaults to ``env.teams``."""
        observations = env.full_observation_spec_unbatched
        actions = env.full_action_spec_unbatched
        group_map = getattr(env, "group_map", None) or {
            name: [f"{name}_{i}" for i in range(actions[name, keys.ACTION].shape[0])]
            for name in actions.keys()  # noqa: SIM118 (a Composite is not a dict)
        }
        groups = [
            _read_group(name, agents, observations[name], actions[name, keys.ACTION])
            for name, agents in group_map.items()
        ]
        # The specs do not show the shape of an array that our envs hold flat.
        own = getattr(env, "groups", None)
        for index, group in enumerate(groups if isinstance(own, Mapping) else ()):
            if shape := getattr(own.get(group.name), "observation_shape", ()):  # type: ignore[union-attr]
                fits = math.prod(shape) == group.observation_size and not group.observation_fields
                groups[index] = replace(group, observation_shape=shape) if fits else group
        state = observations.get(keys.STATE, None)
        state_size = 0 if state is None else math.prod(state.shape)
        return cls(groups, state_size, teams or getattr(env, "teams", None), team_reward)


def _read_group(name: str, agents: Sequence[str], observed: Any, action: Any) -> Group:
    observation = observed[keys.OBSERVATION]
    fields, parts = [], {keys.OBSERVATION: observation}
    if hasattr(observation, "keys"):
        leaves = observation.items(include_nested=True, leaves_only=True)
        parts = {_dotted(key): leaf for key, leaf in leaves}
        fields = sorted((key, tuple(leaf.shape[1:])) for key, leaf in parts.items())
    shapes = [shape for _, shape in fields] or [tuple(observation.shape[1:])]
    if any(size < 0 for shape in (*shapes, action.shape) for size in shape):
        raise UsageError(f"The agents of group '{name}' have unlike spaces. Split the group.")
    state = observed.get(keys.STATE, None)
    in_bytes = (key for key, leaf in parts.items() if leaf.dtype == torch.uint8)
    return Group(
        name=name,
        agents=tuple(agents),
        observation_size=sum(map(math.prod, shapes)),
        action=_read_action_space(name, action),
        has_action_mask=keys.ACTION_MASK in observed.keys(),  # noqa: SIM118
        has_alive=keys.ALIVE in observed.keys(),  # noqa: SIM118
        state_size=0 if state is None else state.shape[-1],
        observation_fields=tuple(fields),
        observation_shape=shapes[0] if not fields and len(shapes[0]) > 1 else (),
        observation_bytes=tuple(
            sorted(key for key in in_bytes if descriptions.is_image(parts[key].shape[1:], True))
        ),
    )


def _read_action_space(name: str, spec: Any) -> ActionSpace:
    from torchrl.data import Categorical, MultiCategorical

    if isinstance(spec, MultiCategorical):
        choices = spec.nvec.reshape(-1, spec.shape[-1])[0]
        return ActionSpace("multidiscrete", tuple(choices.tolist()))
    if isinstance(spec, Categorical) and len(spec.shape) == 1:
        return ActionSpace("discrete", (int(spec.n),))
    if spec.dtype is None or not spec.dtype.is_floating_point or len(spec.shape) != 2:
        raise UsageError(
            f"Group '{name}' has {type(spec).__name__} actions of shape {list(spec.shape)}. Use "
            "Categorical [agents], MultiCategorical [agents, components] or floats [agents, dims]."
        )
    largest = torch.finfo(spec.dtype).max
    bounds = []
    for side in (spec.space.low, spec.space.high):
        side = side.expand(spec.shape)
        if (side != side[0]).any():
            raise UsageError(f"The agents of group '{name}' have unlike bounds. Split the group.")
        bounds.append(tuple(x if abs(x) < largest else x * math.inf for x in side[0].tolist()))
    return ActionSpace("continuous", low=bounds[0], high=bounds[1])


def _dotted(key: str | tuple[str, ...]) -> str:
    return key if isinstance(key, str) else ".".join(key)


def flatten_observation(observation: Tensor | TensorDictBase, leading: int) -> Tensor:
    """One float32 vector after the ``leading`` axes; a dict's leaves are joined in name order."""
    if isinstance(observation, Tensor):
        flat = observation.ndim == leading + 1
        return (
            observation if flat else observation.reshape(*observation.shape[:leading], -1)
        ).float()
    leaves = {_dotted(key): leaf for key, leaf in observation.items(True, True)}
    return torch.cat([flatten_observation(leaves[name], leading) for name in sorted(leaves)], -1)
