"""Pure JAX functions that reset and step a batch of a JaxMARL env, and report under our keys."""

import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from gymnasium import spaces
from jax import Array

from trl_marl import keys
from trl_marl.descriptions import is_image
from trl_marl.envs.external.layout import Block, family_names, group_agents
from trl_marl.envs.external.spaces import read_spaces
from trl_marl.envs.jaxmarl.tasks import ByAgent, Task
from trl_marl.errors import UsageError, blamed

logger = logging.getLogger(__name__)

WORLD_STATE = "world_state"  # JaxMARL's key for the global state, among the observations
Leaves = dict[tuple[str, ...], Array]


class World(NamedTuple):
    """All that changes in one copy. ``key`` is split at each step and each reset."""

    key: Array
    state: Any
    steps: Array
    alive: ByAgent
    was_stuck: Array  # whether an agent that had to act has had no legal action


def jax_device(device: torch.device | str) -> Any:
    """The JAX device that is torch's ``device``, or else the CPU."""
    device = torch.device(device)
    if device.type == "cuda" and jax.default_backend() == "gpu":
        return jax.devices()[torch.empty(0, device=device).device.index]
    if device.type != "cpu":
        logger.warning(
            "This JAX cannot use %s, so the env steps on the CPU and its tensors are copied. For "
            "CUDA, install it with: pip install 'jax[cuda13]'",
            device,
        )
    return jax.devices("cpu")[0]


class Simulator:
    """``reset``, ``step`` and ``step_and_restart`` are each one jitted call for the whole batch.

    Each takes ``World``s that are stacked on a first axis, and gives the next ones with leaves
    ``[envs, ...]``.

    Args:
        max_steps: truncate episodes that reach this length.
        info: false to leave the env's info out.
        state: false to leave the global state out.
        in_teams: the names in ``task.teams``, which may be those of single agents.
    """

    def __init__(
        self,
        task: Task,
        max_steps: int | None = None,
        *,
        info: bool = True,
        state: bool = True,
        in_teams: Collection[str] = (),
    ) -> None:
        self.task, self.max_steps, self.with_info = task, max_steps, info
        key = jax.ShapeDtypeStruct((2,), jnp.uint32)
        with blamed("The env cannot be traced by JAX"):
            observations, first = jax.eval_shape(task.env.reset, key)
            self.blocks = _read_blocks(task.env, observations, _has_masks(task, first), in_teams)
            has_state = state and WORLD_STATE in observations
            self.state_size = observations[WORLD_STATE].size if has_state else 0
            self.info_shapes: dict[tuple[str, ...], tuple[int, ...]] = {}
            self.one_world = jax.eval_shape(self._start, key, jnp.array(False))[0]
            actions = {block.name: _blank_actions(block) for block in self.blocks}
            outcome = jax.eval_shape(self._step, self.one_world, actions, 0.0)[1]
        self.info_shapes = {k: x.shape for k, x in outcome.items() if k[1:2] == (keys.INFO,)}
        self.reset = jax.jit(jax.vmap(self._restart))
        self.step = jax.jit(jax.vmap(self._step, in_axes=(0, 0, None)))
        self.step_and_restart = jax.jit(self._step_and_restart)

    def unstarted(self, seed: int, count: int) -> World:
        """Worlds that hold only their keys, and must be reset."""
        blank = jax.tree.map(lambda x: np.zeros((count, *x.shape), x.dtype), self.one_world)
        return blank._replace(key=first_keys(seed, count))

    def _start(self, key: Array, was_stuck: Array) -> tuple[World, Leaves]:
        key, used = jax.random.split(key)
        observations, state = self.task.env.reset(used)
        alive = {agent: jnp.array(True) for agent in self.task.env.agents}
        world, never = World(key, state, jnp.array(0), alive, was_stuck), jnp.array(False)
        world, leaves = self._report(world, observations, never, never)
        return world, leaves | {k: jnp.zeros(shape) for k, shape in self.info_shapes.items()}

    def _restart(self, world: World, chosen: Array) -> tuple[World, Leaves]:
        fresh, leaves = self._start(world.key, world.was_stuck)
        return _where(chosen, fresh, world), leaves

    def _step(self, world: World, actions: ByAgent, progress: Array) -> tuple[World, Leaves]:
        task, steps = self.task, world.steps + 1
        key, used = jax.random.split(world.key)
        by_agent = {
            agent: actions[block.name][i].reshape(block.codec.action.shape)
            for block in self.blocks
            for i, agent in enumerate(block.agents)
        }
        observations, state, rewards, dones, info = task.env.step_env(used, world.state, by_agent)
        dones = {name: jnp.asarray(flag, bool).reshape(()) for name, flag in dones.items()}
        done = dones["__all__"]
        timed_out = done & task.is_timed_out(state, steps)
        terminated = done & ~timed_out
        if self.max_steps is not None:
            done |= steps >= self.max_steps
        alive = task.alive(state, dones, world.alive, timed_out)
        world = World(key, state, steps, alive, world.was_stuck)
        world, leaves = self._report(world, observations, done, terminated)
        rewards = task.rewards(rewards, info, progress)
        for block in self.blocks:
            leaves[block.name, keys.REWARD] = _stack(rewards, block, jnp.float32, (1,))
            if self.with_info:
                leaves |= _info_of(block, task.info(state, info), task.env.agents)
        return world, leaves

    def _step_and_restart(
        self, worlds: World, actions: ByAgent, progress: Array
    ) -> tuple[World, Leaves, Leaves]:
        """Also gives what the next step starts from, once the episodes that ended are reset."""

        def restart(world: World, leaves: Leaves) -> tuple[World, Leaves]:
            done = leaves[keys.DONE,][0]
            world, fresh = self._restart(world, done)
            return world, _where(done, fresh, leaves)

        worlds, outcome = self.step(worlds, actions, progress)
        seen = {key: x for key, x in outcome.items() if key[1:] != (keys.REWARD,)}
        any_ended = outcome[keys.DONE,].any()
        worlds, start = jax.lax.cond(any_ended, jax.vmap(restart), lambda *x: x, worlds, seen)
        return worlds, outcome, start

    def _report(
        self, world: World, observations: ByAgent, done: Array, terminated: Array
    ) -> tuple[World, Leaves]:
        flags = {keys.DONE: done, keys.TERMINATED: terminated, keys.TRUNCATED: done & ~terminated}
        leaves: Leaves = {(key,): flag[None] for key, flag in flags.items()}
        if self.state_size:
            leaves[keys.STATE,] = observations[WORLD_STATE].astype(jnp.float32).ravel()
        masked = any(block.masked for block in self.blocks)
        masks = self.task.env.get_avail_actions(world.state) if masked else {}
        for block in self.blocks:
            (leaf,) = block.codec.leaves
            shape = leaf.shape if is_image(leaf.shape, leaf.is_bytes) else (-1,)
            dtype = jnp.uint8 if leaf.is_bytes else jnp.float32
            leaves[block.name, keys.OBSERVATION] = _stack(observations, block, dtype, shape)
            leaves[block.name, keys.ALIVE] = alive = _stack(world.alive, block, bool, (1,))
            if block.masked:
                legal, stuck = _some_legal(_stack(masks, block, jnp.float32, (-1,)) > 0, block)
                leaves[block.name, keys.ACTION_MASK] = legal
                world = world._replace(was_stuck=world.was_stuck | (stuck & alive & ~done).any())
        # A weakly typed leaf would make the next call compile again.
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), world), leaves


def first_keys(seed: int, count: int) -> np.ndarray:
    """Each copy's key, ``[count, 2]``."""
    return np.random.SeedSequence(seed).generate_state(2 * count).reshape(count, 2)


def _where(condition: Array, chosen: Any, other: Any) -> Any:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), chosen, other)


def _stack(by_agent: ByAgent, block: Block, dtype: Any, shape: tuple[int, ...]) -> Array:
    return jnp.stack([jnp.asarray(by_agent[agent], dtype).reshape(shape) for agent in block.agents])


def _some_legal(legal: Array, block: Block) -> tuple[Array, Array]:
    """The mask with a first choice wherever it had none, and who had none: ``[agents, 1]``."""
    parts = jnp.split(legal, np.cumsum(block.codec.action.choices)[:-1], -1)
    stuck = [~part.any(-1) for part in parts]
    parts = [part.at[:, 0].max(none) for part, none in zip(parts, stuck, strict=True)]
    return jnp.concatenate(parts, -1), jnp.stack(stuck, -1).any(-1, keepdims=True)


def _info_of(block: Block, info: Mapping[str, Any], agents: Collection[str]) -> Leaves:
    """The numbers that all agents of the block have: their own, or the whole env's."""

    def numbers(value: Any, agent: str, path: tuple[str, ...]) -> Iterator[tuple[Any, Array]]:
        if isinstance(value, Mapping):
            for name, part in value.items():
                if name == agent or name not in agents:
                    yield from numbers(part, agent, path if name == agent else (*path, str(name)))
        elif path and isinstance(value, Array | np.ndarray | int | float):
            yield path, jnp.atleast_1d(jnp.asarray(value, jnp.float32))

    own = [dict(numbers(info, agent, ())) for agent in block.agents]
    common = (path for path in own[0] if all(path in each for each in own))
    return {(block.name, keys.INFO, *path): jnp.stack([x[path] for x in own]) for path in common}


def _has_masks(task: Task, state: Any) -> bool:
    try:
        jax.eval_shape(task.env.get_avail_actions, state)
    except (NotImplementedError, AttributeError):
        return False
    return True


def _read_blocks(
    env: Any, observations: Mapping[str, Any], masked: bool, in_teams: Collection[str]
) -> tuple[Block, ...]:
    """Observations are described by their arrays, since some envs declare other shapes."""
    codecs = {}
    for agent in env.agents:
        seen = observations[agent]
        if not hasattr(seen, "shape"):
            raise UsageError(f"Agent '{agent}' must observe one array. Join the parts into one.")
        in_bytes = seen.dtype == np.uint8 and seen.ndim == 3
        space = spaces.Box(0, 255, seen.shape or (1,), np.uint8 if in_bytes else np.float32)
        codecs[agent] = read_spaces(agent, space, _gymnasium_space(env.action_space(agent)))
    families = zip(env.agents, family_names(env.agents, in_teams), strict=True)
    groups = group_agents({agent: (family, codecs[agent]) for agent, family in families})
    return tuple(
        Block(name, agents, codec, masked and codec.action.kind != "continuous")
        for name, agents in groups.items()
        for codec in [codecs[agents[0]]]
    )


def _gymnasium_space(space: Any) -> Any:
    if hasattr(space, "num_categories"):
        return spaces.MultiDiscrete(np.asarray(space.num_categories))
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "low"):
        low, high = (np.full(space.shape, side, np.float32) for side in (space.low, space.high))
        return spaces.Box(low, high)
    return space


def _blank_actions(block: Block) -> Any:
    action = block.codec.action
    dtype = jnp.float32 if action.kind == "continuous" else jnp.int32
    return jax.ShapeDtypeStruct((len(block.agents), *action.shape), dtype)
