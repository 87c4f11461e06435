"""Read Gymnasium spaces, which PettingZoo uses too, and refuse those that we cannot learn on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from trl_marl import keys
from trl_marl.envs.external.codec import ActionFormat, Codec, Leaf
from trl_marl.envs.external.layout import refuse_images
from trl_marl.errors import UsageError


def read_spaces(agent: Any, observation: spaces.Space, action: spaces.Space) -> Codec:
    leaves = list(_leaves(agent, observation, ()))
    if not leaves:
        raise UsageError(f"Agent '{agent}' observes nothing. Give it at least a constant.")
    if has_mask(observation) and [leaf.name for leaf in leaves] == [keys.OBSERVATION]:
        leaves = [replace(leaves[0], name="")]  # PettingZoo's convention for a masked vector
    if len({leaf.name for leaf in leaves}) < len(leaves):
        raise UsageError(f"Agent '{agent}' has observation keys that differ only in '.' and '_'.")
    return Codec(tuple(sorted(leaves, key=lambda leaf: leaf.name)), _action_format(agent, action))


def has_mask(observation: spaces.Space) -> bool:
    return isinstance(observation, spaces.Dict) and keys.ACTION_MASK in observation.spaces


def _leaves(agent: Any, space: spaces.Space, path: tuple[str | int, ...]) -> Iterator[Leaf]:
    name = ".".join(str(part).replace(".", "_") for part in path)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        for key, part in parts:
            if path or key != keys.ACTION_MASK:
                yield from _leaves(agent, part, (*path, key))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        is_bytes = space.dtype == np.uint8 and bool(np.all(getattr(space, "high", 1) == 255))
        refuse_images(f"Agent '{agent}'", space.shape, is_bytes)
        if all(space.shape):
            yield Leaf(name, path, space.shape)
    elif isinstance(space, spaces.Discrete):
        yield Leaf(name, path, (), _flat(space.n), _flat(space.start))
    elif isinstance(space, spaces.MultiDiscrete):
        yield Leaf(name, path, space.shape, _flat(space.nvec), _flat(space.start))
    else:
        raise UsageError(
            f"Agent '{agent}' has {type(space).__name__} observations, which are not supported. "
            "Use Gymnasium's Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple."
        )


def _action_format(agent: Any, space: spaces.Space) -> ActionFormat:
    dtype = str(getattr(space, "dtype", None))
    if isinstance(space, spaces.Discrete):
        return ActionFormat("discrete", (), dtype, _flat(space.n), _flat(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        choices, start = _flat(space.nvec), _flat(space.start)
        return ActionFormat("multidiscrete", space.shape, dtype, choices, start)
    if isinstance(space, spaces.MultiBinary):
        bits = int(np.prod(space.shape))
        return ActionFormat("multidiscrete", space.shape, dtype, (2,) * bits, (0,) * bits)
    if isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating):
        low, high = _flat(space.low), _flat(space.high)
        return ActionFormat("continuous", space.shape, dtype, low=low, high=high)
    if isinstance(space, spaces.Tuple):
        parts = [part for part in space.spaces if isinstance(part, spaces.Discrete)]
        if parts and len(parts) == len(space.spaces):
            choices, start = _flat([p.n for p in parts]), _flat([p.start for p in parts])
            return ActionFormat("multidiscrete", (len(parts),), "tuple", choices, start)
    what = "dict" if isinstance(space, spaces.Dict) else space
    raise UsageError(
        f"Agent '{agent}' has {what} actions, which are not supported. Use one of Gymnasium's "
        "Discrete, MultiDiscrete, MultiBinary or a Box of floats for each agent."
    )


def _flat(values: Any) -> tuple[Any, ...]:
    return tuple(np.ravel(values).tolist())
