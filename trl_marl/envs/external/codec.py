"""How one agent's observations and actions map between an env's own format and flat vectors.

This is plain data and NumPy, so workers need not import torch and a run can store it as JSON.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from trl_marl import descriptions, keys


class Fault(Exception):
    """An env broke its own spaces. ``env`` is the copy's index, filled in by whoever knows it."""

    def __init__(self, agent: Any, key: str, problem: str, env: int = 0) -> None:
        super().__init__(agent, key, problem)
        self.agent, self.key, self.problem, self.env = agent, key, problem, env

    def __str__(self) -> str:
        owner = "the env" if self.agent is None else f"agent '{self.agent}'"
        return f"'{self.key}' of {owner} {self.problem}"


@dataclass(frozen=True)
class Leaf:
    """One array of an observation.

    Args:
        name: the dotted field name, or "" if the observation is this one array.
        path: the keys and indices that lead to it in the env's observation.
        shape: its shape there.
        categories: for a discrete space, the choices of each entry, which becomes a one-hot.
        start: the lowest choice of each such entry.
        is_bytes: whether it is an image of uint8, which steps then hold as bytes.
    """

    name: str
    path: tuple[str | int, ...]
    shape: tuple[int, ...]
    categories: tuple[int, ...] = ()
    start: tuple[int, ...] = ()
    is_bytes: bool = False

    @cached_property
    def size(self) -> int:
        return sum(self.categories) or math.prod(self.shape)

    @cached_property
    def key(self) -> str:
        """Its name in messages."""
        return f"{keys.OBSERVATION}.{self.name}" if self.name else keys.OBSERVATION

    @property
    def encoded_shape(self) -> tuple[int, ...]:
        return self.shape if self.shape and not self.categories else (self.size,)

    def write(self, agent: Any, observation: Any, out: np.ndarray) -> None:
        key = self.key
        try:
            for part in self.path:
                observation = observation[part]
        except (KeyError, IndexError, TypeError):
            raise Fault(agent, key, "is missing") from None
        value = as_numbers(agent, key, observation)
        if value.shape != self.shape and value.squeeze().shape != _squeezed(self.shape):
            problem = f"has shape {list(value.shape)}, but its space says {list(self.shape)}"
            raise Fault(agent, key, problem)
        if self.is_bytes and value.dtype != np.uint8 and not _are_bytes(value):
            problem = "is not whole numbers from 0 to 255, but its space says uint8. Declare floats"
            raise Fault(agent, key, problem)
        if not self.categories:
            out[:] = value.ravel()
            return
        index = value.ravel() - self.start
        if not ((index >= 0) & (index < self.categories) & (index % 1 == 0)).all():
            last = (np.add(self.start, self.categories) - 1).tolist()
            problem = f"is {value.tolist()}, which is outside its discrete space"
            raise Fault(agent, key, f"{problem}, from {list(self.start)} to {last}. Widen that")
        out[:] = 0
        out[index.astype(int) + np.cumsum(self.categories) - self.categories] = 1


@dataclass(frozen=True)
class ActionFormat:
    """An action space as ``team.ActionSpace`` has it, and the form in which the env takes it.

    ``dtype`` is a NumPy type's name, or "tuple" for a tuple of integers.
    """

    kind: str
    shape: tuple[int, ...]
    dtype: str
    choices: tuple[int, ...] = ()
    start: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.low), np.array(self.high)

    def decode(self, action: np.ndarray) -> Any:
        if self.kind == "discrete":
            return int(action) + self.start[0]
        if self.kind == "continuous":
            # A float32 action at its bound can lie just outside a float64 bound.
            low, high = self._bounds
            action = np.minimum(np.maximum(action, low), high)
        else:
            action = action + self.start
        if self.dtype == "tuple":
            return tuple(action.tolist())
        return action.astype(self.dtype).reshape(self.shape)


@dataclass(frozen=True)
class Codec:
    """The spaces that the agents of one group share. ``leaves`` are sorted by name."""

    leaves: tuple[Leaf, ...]
    action: ActionFormat

    @cached_property
    def observation_size(self) -> int:
        return sum(leaf.size for leaf in self.leaves)

    def write_observation(self, agent: Any, observation: Any, out: np.ndarray) -> None:
        offset = 0
        for leaf in self.leaves:
            leaf.write(agent, observation, out[offset : offset + leaf.size])
            offset += leaf.size

    def read_mask(self, agent: Any, observation: Any, info: Any) -> np.ndarray | None:
        """The legal choices, components side by side, if the observation or the info has them."""
        mask = find_mask(observation, info)
        if mask is None:
            return None
        if isinstance(mask, list | tuple) and mask and np.ndim(mask[0]):
            mask = np.concatenate(mask)
        legal = as_numbers(agent, keys.ACTION_MASK, mask).ravel()
        if legal.size != sum(self.action.choices):
            problem = f"has {legal.size} entries for {sum(self.action.choices)} choices"
            raise Fault(agent, keys.ACTION_MASK, problem)
        return np.maximum(legal, 0)  # Some envs mark an illegal choice with -1.

    def describe(self) -> dict[str, Any]:
        """Plain data for JSON; infinite bounds are written as text."""
        return descriptions.describe(self)

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> "Codec":
        fields = descriptions.read_fields(description)
        return cls(
            tuple(Leaf(**leaf) for leaf in fields["leaves"]), ActionFormat(**fields["action"])
        )


def find_mask(observation: Any, info: Any) -> Any:
    for holder in (observation, info):
        if hasattr(holder, "get") and holder.get(keys.ACTION_MASK) is not None:
            return holder[keys.ACTION_MASK]
    return None


def as_numbers(agent: Any, key: str, value: Any) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise Fault(agent, key, "is ragged, not an array of numbers") from None
    if array.dtype.kind not in "biuf":
        problem = f"is a {type(value).__name__} that is not an array of numbers"
        if isinstance(value, Mapping) and key.startswith(keys.OBSERVATION):
            problem += f". Declare a spaces.Dict with its keys, {list(value)}, as the space"
        raise Fault(agent, key, problem)
    return array


def _are_bytes(value: np.ndarray) -> bool:
    return bool(((value >= 0) & (value <= 255) & (value == np.floor(value))).all())


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
