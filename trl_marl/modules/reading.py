"""Read a TensorDict's entries, with their shapes checked."""

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.functional.discrete import one_hot
from trl_marl.modules.protocol import Fields, split_fields
from trl_marl.team import Group, flatten_observation


def _checked(value: Tensor | None, data: TensorDictBase, key: NestedKey, shape: tuple) -> Tensor:
    expected = (*data.batch_size, *shape)
    if value is None:
        raise UsageError(f"The key {key!r} is missing; it should have shape {list(expected)}.")
    if value.shape != expected:
        raise UsageError(f"The key {key!r} has shape {list(value.shape)}, not {list(expected)}.")
    return value


def read(data: TensorDictBase, key: NestedKey, *shape: int) -> Tensor:
    """The tensor at ``key``, which must have ``shape`` after the batch axes."""
    return _checked(data.get(key, None), data, key, shape)


def read_observation(data: TensorDictBase, group: Group) -> Tensor:
    """``[..., n, F]``."""
    key = (group.name, keys.OBSERVATION)
    value = data.get(key, None)
    flat = None if value is None else flatten_observation(value, data.ndim + 1)
    return _checked(flat, data, key, (group.size, group.observation_size))


def observation_fields(group: Group) -> Fields:
    """The parts of the flat observation; a single array is the one field ``observation``."""
    if group.observation_fields or group.observation_images:
        return group.observation_parts
    return ((keys.OBSERVATION, (group.observation_size,)),)


def image_keys(group: Group) -> list[NestedKey]:
    """Where a step holds the group's images."""
    paths = (
        name.split(".") if group.observation_fields else () for name in group.observation_images
    )
    return [(group.name, keys.OBSERVATION, *path) for path in paths]


def unflatten_observation(flat: Tensor, group: Group) -> Tensor | TensorDictBase:
    """``[..., n, F]`` as the env gives it: a TensorDict of fields, if it has any."""
    fields = split_fields(flat, observation_fields(group))
    fields |= {name: fields[name].to(torch.uint8) for name in group.observation_bytes}
    if not group.observation_fields:
        return fields[keys.OBSERVATION]
    return TensorDict({tuple(name.split(".")): x for name, x in fields.items()}, flat.shape[:-1])


def read_alive(data: TensorDictBase, group: Group) -> Tensor:
    """``[..., n, 1]``; all true in a group where nobody dies."""
    if group.has_alive:
        return read(data, (group.name, keys.ALIVE), group.size, 1)
    device = data.device or next(iter(data.values(True, True))).device
    return torch.ones((), dtype=torch.bool, device=device).expand(*data.batch_size, group.size, 1)


def read_legal(data: TensorDictBase, group: Group) -> Tensor | None:
    """``[..., n, sum of choices]``, or None where every action is legal."""
    if not group.has_action_mask or group.action.continuous:
        return None
    return read(data, (group.name, keys.ACTION_MASK), group.size, group.action.width)


def read_action(data: TensorDictBase, group: Group, key: NestedKey | None = None) -> Tensor:
    """``[..., n, components]``; a discrete action gains the axis of its one component."""
    key = key or (group.name, keys.ACTION)
    if group.action.kind == "discrete":
        return read(data, key, group.size).unsqueeze(-1)
    return read(data, key, group.size, group.action.components)


def zero_dead(x: Tensor, data: TensorDictBase, group: Group) -> Tensor:
    """Blank the dead agents' rows of ``[..., n, F]``, so that they tell a critic nothing."""
    return torch.where(read_alive(data, group), x, 0.0) if group.has_alive else x


def any_explored(data: TensorDictBase) -> Tensor | None:
    """``[..., 1]``: whether a living agent explored; None if no group marks that."""
    groups = (x for x in data.values() if isinstance(x, TensorDictBase) and keys.EXPLORED in x)
    marks = [group.get(keys.EXPLORED) & group.get(keys.ALIVE, True) for group in groups]
    return torch.cat(marks, -2).any(-2) if marks else None


def pick(x: Tensor, agents: Tensor | None) -> Tensor:
    """The rows ``agents`` of ``[..., n, F]``; all rows if None."""
    return x if agents is None else x.index_select(-2, agents)


def is_entry(key: NestedKey, name: str) -> bool:
    """Whether ``key`` is a group's ``name``, now or next, and no like-named part of ``info``."""
    return isinstance(key, tuple) and key[-1] == name and len(key) <= 2 + (key[0] == keys.NEXT)


def in_next(key: NestedKey) -> tuple[str, ...]:
    return (keys.NEXT, key) if isinstance(key, str) else (keys.NEXT, *key)


class ActionCodec(torch.nn.Module):
    """Between an env's actions and encoded ones: one-hots, or the bounds mapped to -1 and 1.

    A dimension with an infinite bound keeps its own units.
    """

    low: Tensor
    high: Tensor
    centre: Tensor
    half_range: Tensor

    def __init__(self, group: Group) -> None:
        super().__init__()
        self.group, self.space = group, group.action
        low, high = torch.tensor(self.space.low), torch.tensor(self.space.high)
        scaled = (high - low).isfinite()
        centre = torch.where(scaled, (high + low) / 2, 0.0)
        half_range = torch.where(scaled & (high > low), (high - low) / 2, 1.0)
        for name, value in {
            "low": low,
            "high": high,
            "centre": centre,
            "half_range": half_range,
        }.items():
            self.register_buffer(name, value, persistent=False)

    def encode(self, action: Tensor) -> Tensor:
        """``[..., components]`` to ``[..., width]``."""
        if self.space.continuous:
            return (action - self.centre) / self.half_range
        return one_hot(action, self.space.choices)

    def to_bounds(self, encoded: Tensor) -> Tensor:
        """A continuous action in the env's units, clipped to its bounds."""
        return torch.addcmul(self.centre, self.half_range, encoded).clamp(self.low, self.high)

    def stored(self, data: TensorDictBase, key: NestedKey | None = None) -> Tensor:
        """The actions that were taken, encoded: ``[..., n, width]``."""
        return self.encode(read_action(data, self.group, key))
