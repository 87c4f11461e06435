"""Read Gymnasium spaces, which PettingZoo uses too, and refuse those that we cannot learn on."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from trl_marl import keys
from trl_marl.descriptions import is_image
from trl_marl.envs.external.codec import ActionFormat, Codec, Leaf
from trl_marl.errors import UsageError, blamed

_MOST_INTEGERS = 256  # that one entry of a Box of integers may range over, each being a choice


def space_of(env: Any, name: str, agent: Any, agents: Sequence[Any]) -> spaces.Space:
    """An agent's ``observation_space`` or ``action_space``: from a method, a dict or a list."""
    source = getattr(env, name, None)
    by_agent = vars(env).get(f"{name}s") if hasattr(env, "__dict__") else None
    if not callable(source) or not _overrides(env, name):
        source = next((x for x in (by_agent, source) if x is not None), None)
        source = getattr(env, f"{name}s", None) if source is None else source
    if isinstance(source, Mapping) and all(each in list(source) for each in agents):
        return modern(source[agent])
    if isinstance(source, list | tuple) and len(source) == len(agents):
        return modern(source[agents.index(agent)])
    if not callable(source):
        found = "is missing" if source is None else f"is a {type(source).__name__}"
        raise UsageError(
            f"The env's observation_space and action_space must each be a method that takes the "
            f"agent, as in `def {name}(self, agent)`, or a dict by agent. Its {name} {found}."
        )
    with blamed(f"The env's {name}(agent) failed"):
        return modern(source(agent))


def _overrides(env: Any, name: str) -> bool:
    """False for PettingZoo's default method, which warns and reads the dict of spaces."""
    return not getattr(getattr(env, name), "__qualname__", "").startswith("ParallelEnv.")


def modern(space: Any) -> Any:
    """A space of the old ``gym`` package as Gymnasium's; any other as it is."""
    if not type(space).__module__.startswith("gym.spaces"):
        return space
    match type(space).__name__:
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec, space.dtype)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Tuple":
            return spaces.Tuple(map(modern, space.spaces))
        case "Dict":
            return spaces.Dict([(key, modern(part)) for key, part in space.spaces.items()])
    return space


def with_undeclared_mask(space: spaces.Space, example: Any) -> spaces.Space:
    """The whole space, if it describes only the one entry of an observation beside its mask."""
    if isinstance(example, Mapping) and keys.ACTION_MASK in example and len(example) == 2:
        (other,) = example.keys() - {keys.ACTION_MASK}
        if isinstance(space, spaces.Space) and other not in getattr(space, "spaces", ()):
            return spaces.Dict({other: space, keys.ACTION_MASK: spaces.MultiBinary(1)})
    return space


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
        shades = bool(np.all(getattr(space, "high", 1) == 255))
        is_bytes = bool(space.dtype == np.uint8) and is_image(space.shape, shades)
        if all(space.shape):
            yield Leaf(name, path, space.shape, is_bytes=is_bytes)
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
    if isinstance(space, spaces.Box) and space.is_bounded():
        counts = np.ravel(space.high).astype(float) - np.ravel(space.low) + 1
        if counts.max() <= _MOST_INTEGERS:
            choices = _flat(counts.astype(int))
            return ActionFormat("multidiscrete", space.shape, dtype, choices, _flat(space.low))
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
