"""Read a TorchRL env's specs agent by agent, so that unlike agents can be regrouped."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torchrl import data as specs

from trl_marl import keys
from trl_marl.descriptions import is_image
from trl_marl.envs.external.codec import ActionFormat, Codec, Leaf
from trl_marl.envs.external.layout import Block, group_agents
from trl_marl.errors import UsageError


@dataclass(frozen=True)
class Origin:
    """Where a block's agents are in the env's own TensorDicts.

    Args:
        group: the key of their group there, or None for a single agent at the root.
        indices: their places on its agent axis, or None if they are all of it.
        action_key: the key of their action under the group.
        one_hot: the shape and type of the action, if the env takes it as one-hots.
    """

    group: str | None
    indices: tuple[int, ...] | None
    action_key: Any
    one_hot: tuple[torch.Size, torch.dtype] | None


def read_groups(env: Any, group_map: Mapping[str, Sequence[str]]) -> list[tuple[Block, Origin]]:
    names = {key[0] if isinstance(key, tuple) else None: None for key in env.action_keys}
    if None in names and len(names) > 1:
        raise UsageError("The env has actions both at the root and in groups. Move them to groups.")
    seats, traits = {}, {}
    for name in [name for name in group_map if name in names] or names:
        members = _members(env, name)
        family, size = name or "agent", len(members)
        agents = group_map.get(name or "") or [f"{family}_{i}" for i in range(size)]
        for i, (agent, own) in enumerate(zip(agents, members, strict=True)):
            seats[agent] = (name, i, size)
            traits[agent] = (family, _read_agent(agent, *own, has_root=name is None))
    found = []
    for name, alike in group_agents(traits).items():
        codec, masked, state_size, action_key, one_hot = traits[alike[0]][1]
        source, _, size = seats[alike[0]]
        indices = None if len(alike) == size else tuple(seats[agent][1] for agent in alike)
        origin = Origin(source, indices, action_key, one_hot)
        found.append((Block(name, alike, codec, masked, state_size), origin))
    return found


def _members(env: Any, name: str | None) -> list[tuple[Any, Any]]:
    """Each agent's observation and action specs, without batch axes."""
    both, axis = (env.full_observation_spec, env.full_action_spec), len(env.batch_size)
    if name is None:
        sides = [[spec] for spec in both]
    elif all(name in spec.keys() and spec[name].ndim == axis + 1 for spec in both):  # noqa: SIM118
        # TorchRL cannot index the batch axes of unlike agents, so they come apart first.
        sides = [spec[name].unbind(axis) for spec in both]
    else:
        raise UsageError(
            f"Group '{name}' needs an observation spec and an action spec that are each a "
            "Composite of shape [*batch, agents]."
        )
    observed, acted = ([spec[(0,) * axis] if axis else spec for spec in side] for side in sides)
    return list(zip(observed, acted, strict=True))


def _read_agent(agent: str, observed: Any, acted: Any, has_root: bool) -> tuple[Any, ...]:
    actions = list(acted.items(include_nested=True, leaves_only=True))
    if len(actions) != 1:
        raise UsageError(
            f"Agent '{agent}' has dict actions ({[key for key, _ in actions]}), which are not "
            "supported. Give it one action spec."
        )
    action_key, action_spec = actions[0]
    observation = observed.get(keys.OBSERVATION, None)
    if observation is None:
        raise UsageError(
            f"Agent '{agent}' has the keys {list(observed.keys())}, but no '{keys.OBSERVATION}'. "
            "Rename or join them, with RenameTransform or CatTensors."
        )
    parts: list[tuple[tuple[str, ...], Any]] = [((), observation)]
    if isinstance(observation, specs.Composite):
        items = observation.items(include_nested=True, leaves_only=True)
        parts = [((key,) if isinstance(key, str) else key, spec) for key, spec in items]
    leaves = [
        Leaf(".".join(path), path, tuple(spec.shape), is_bytes=_is_bytes(spec))
        for path, spec in parts
    ]
    action = _action_format(agent, action_spec)
    masked = observed.get(keys.ACTION_MASK, None) is not None and action.kind != "continuous"
    state = None if has_root else observed.get(keys.STATE, None)
    return (
        Codec(tuple(sorted(leaves, key=lambda leaf: leaf.name)), action),
        masked,
        0 if state is None else math.prod(state.shape),
        action_key,
        (action_spec.shape, action_spec.dtype) if isinstance(action_spec, specs.OneHot) else None,
    )


def _is_bytes(spec: Any) -> bool:
    return spec.dtype == torch.uint8 and is_image(spec.shape, True)


def _action_format(agent: str, spec: Any) -> ActionFormat:
    shape, dtype = tuple(spec.shape), str(spec.dtype).removeprefix("torch.")
    if isinstance(spec, specs.MultiCategorical | specs.MultiOneHot):
        kind, choices = "multidiscrete", tuple(torch.as_tensor(spec.nvec).flatten().tolist())
    elif isinstance(spec, specs.Binary):
        kind, choices = "multidiscrete", (2,) * math.prod(shape)
    elif isinstance(spec, specs.Categorical | specs.OneHot):
        count = math.prod(shape[:-1] if isinstance(spec, specs.OneHot) else shape)
        kind, choices = "discrete" if count == 1 else "multidiscrete", (int(spec.n),) * count
    elif spec.dtype is not None and spec.dtype.is_floating_point:
        largest = torch.finfo(spec.dtype).max
        low, high = (
            tuple(x if abs(x) < largest else x * math.inf for x in side.flatten().tolist())
            for side in (spec.space.low.expand(shape), spec.space.high.expand(shape))
        )
        return ActionFormat("continuous", shape, dtype, low=low, high=high)
    else:
        raise UsageError(
            f"Agent '{agent}' has {type(spec).__name__} actions, which are not supported. Use a "
            "categorical, one-hot or binary spec, or one of floats."
        )
    if isinstance(spec, specs.OneHot):
        shape, dtype = () if kind == "discrete" else (len(choices),), "int64"
    return ActionFormat(kind, shape, dtype, choices, (0,) * len(choices))
