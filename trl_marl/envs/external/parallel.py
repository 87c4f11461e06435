"""One copy of an env with PettingZoo's parallel API, as a source of rows."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from trl_marl import keys
from trl_marl.envs.external.codec import Fault, as_numbers, find_mask
from trl_marl.envs.external.layout import Block, Layout, family_name, group_agents, is_image
from trl_marl.envs.external.render import render_frame
from trl_marl.envs.external.spaces import has_mask, read_spaces
from trl_marl.errors import UsageError

logger = logging.getLogger(__name__)


class ParallelCopy:
    """Plays ``env`` and reports each step as a row.

    An agent is alive while it is in ``env.agents`` and neither terminated nor truncated. The
    episode ends when none is; it was truncated if that is what ended one of its last agents.

    Args:
        joined_state: whether ``env.state()`` is known to be all agents' observations, joined,
            which saves computing them twice.
    """

    def __init__(self, env: Any, seed: int, joined_state: bool = False) -> None:
        self.env, self.joined_state = env, joined_state
        self.layout = self._read_layout(seed)
        self.blank = self.layout.blank_row()
        self.row = self.blank.copy()
        self.slots = {}
        for block in self.layout.blocks:
            views = self.layout.views(self.row, block)
            for i, agent in enumerate(block.agents):
                self.slots[agent] = (block, {key: view[i] for key, view in views.items()})
        self.alive: list[Any] = []
        self.ended: set[Any] = set()

    def reset(self, seed: int | None) -> np.ndarray:
        observations, infos = self._reset(seed)
        self.alive, self.ended = list(self.env.agents), set()
        if not self.alive:
            raise Fault(None, "agents", "is empty after a reset")
        self.row[:] = self.blank
        self._write(observations, infos, ())
        return self.row

    def step(self, actions: Sequence[np.ndarray]) -> np.ndarray:
        """``actions`` has one array ``[agents, ...]`` for each block."""
        present = set(self.env.agents)
        sent = {
            agent: block.codec.action.decode(action)
            for block, block_actions in zip(self.layout.blocks, actions, strict=True)
            for agent, action in zip(block.agents, block_actions, strict=True)
            if agent in present
        }
        names = "observations, rewards, terminations, truncations, infos"
        observations, rewards, terminations, truncations, infos = _dicts(
            self.env.step(sent), "step()", names
        )
        acted = self.alive
        self.row[:] = self.blank
        for agent in acted:
            self.slots[agent][1][keys.REWARD][0] = _reward(agent, rewards)
        for agent in (*terminations, *truncations):
            over = terminations.get(agent) or truncations.get(agent)
            (self.ended.add if over else self.ended.discard)(agent)
        self.alive = [agent for agent in self.env.agents if agent not in self.ended]
        if not self.alive:
            # A time limit leaves its agents alive: their values are bootstrapped.
            self.alive = [a for a in acted if truncations.get(a) and not terminations.get(a)]
            self.row[self.layout.columns[keys.TRUNCATED if self.alive else keys.TERMINATED,]] = 1
        self._write(observations, infos, acted)
        return self.row

    def draw(self) -> Any:
        return render_frame(self.env)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _reset(self, seed: int | None) -> Sequence[Mapping[Any, Any]]:
        return _dicts(self.env.reset(seed=seed), "reset()", "observations, infos")

    def _write(self, observations: Mapping, infos: Mapping, acted: Sequence[Any]) -> None:
        for agent in self.alive:
            if agent not in self.slots:
                raise Fault(agent, "agents", "is not listed in the env's possible_agents")
            if agent not in observations:
                raise Fault(agent, keys.OBSERVATION, "is missing")
            self.slots[agent][1][keys.ALIVE][0] = 1
        shown = {*self.alive, *acted}
        for agent, observation in observations.items():
            if agent not in self.slots or (observation is None and agent not in self.alive):
                continue
            block, slot = self.slots[agent]
            if agent in shown:
                block.codec.write_observation(agent, observation, slot[keys.OBSERVATION])
            info = infos.get(agent)
            if block.masked:
                if (mask := block.codec.read_mask(agent, observation, info)) is not None:
                    slot[keys.ACTION_MASK][:] = mask
            elif find_mask(observation, info) is not None:
                problem = "appears now but not on reset; give it on reset too"
                raise Fault(agent, keys.ACTION_MASK, problem)
        if size := self.layout.state_size:
            if self.joined_state:
                state = np.concatenate([observations[agent] for agent in self.env.possible_agents])
            else:
                state = _flat_state(self.env.state())
            if state.size != size:
                raise Fault(None, keys.STATE, f"has {state.size} numbers, but had {size} on reset")
            self.row[self.layout.columns[keys.STATE,]] = state

    def _read_layout(self, seed: int) -> Layout:
        env = self.env
        observations, infos = self._reset(seed)
        agents = getattr(env, "possible_agents", None)
        if not agents:
            raise UsageError("The env must list every agent that can appear in `possible_agents`.")
        codecs, masked = {}, set()
        for agent in agents:
            space = env.observation_space(agent)
            codecs[agent] = read_spaces(agent, space, env.action_space(agent))
            discrete = codecs[agent].action.kind != "continuous"
            if has_mask(space) or find_mask(observations.get(agent), infos.get(agent)) is not None:
                if not discrete:
                    raise UsageError(
                        f"Agent '{agent}' has continuous actions and an '{keys.ACTION_MASK}'. "
                        "Masks apply to discrete actions only: remove it."
                    )
                masked.add(agent)
            elif discrete and agent not in observations:
                masked.add(agent)  # it joins later, and may bring a mask in its info
        groups = group_agents({agent: (family_name(agent), codecs[agent]) for agent in agents})
        blocks = tuple(
            Block(name, members, codecs[members[0]], masked=not masked.isdisjoint(members))
            for name, members in groups.items()
        )
        return Layout(blocks, self._state_size())

    def _state_size(self) -> int:
        if not callable(getattr(self.env, "state", None)):
            return 0
        try:
            state = self.env.state()
        except NotImplementedError:
            return 0
        except AttributeError as error:
            if error.name == "metadata":  # PettingZoo reads it to word its NotImplementedError
                return 0
            raise
        if isinstance(state, np.ndarray) and is_image(state.shape, state.dtype == np.uint8):
            logger.info("The env's state is an image, so critics read the observations instead.")
            return 0
        return 0 if state is None else _flat_state(state).size


def _dicts(result: Any, method: str, names: str) -> Sequence[Mapping[Any, Any]]:
    fits = isinstance(result, tuple | list) and len(result) == names.count(",") + 1
    if not fits or not all(isinstance(part, Mapping) for part in result):
        raise Fault(None, method, f"must return ({names}), each a dict by agent")
    return result


def _reward(agent: Any, rewards: Mapping[Any, Any]) -> Any:
    try:
        reward = as_numbers(agent, keys.REWARD, rewards[agent])
    except KeyError:
        raise Fault(agent, keys.REWARD, "is missing") from None
    if reward.size != 1:
        raise Fault(agent, keys.REWARD, f"has shape {list(reward.shape)}, not one number")
    return reward.item()


def _flat_state(state: Any) -> np.ndarray:
    if isinstance(state, Mapping):
        state = tuple(state[key] for key in sorted(state))
    if isinstance(state, tuple):
        return np.concatenate([_flat_state(part) for part in state])
    return as_numbers(None, keys.STATE, state).ravel()
