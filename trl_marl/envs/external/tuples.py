"""A Gymnasium env with one entry of a tuple per agent, behind PettingZoo's parallel API."""

import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from trl_marl import keys
from trl_marl.envs.external.codec import Fault
from trl_marl.envs.external.parallel import COMMON
from trl_marl.envs.external.render import render_frame
from trl_marl.envs.external.spaces import modern
from trl_marl.errors import UsageError

# Packages whose envs report their step limit as termination, and the attribute that holds it.
# We lift that limit and truncate instead, so a real ending on the last step stays terminated.
_TERMINATING_LIMITS = {"lbforaging": "_max_episode_steps", "rware": "max_steps"}


class TupleEnv:
    """Agents are ``agent_0``, ``agent_1``, ...; an env with no tuple of actions has just one.

    Rewards, end flags and infos may be given once for all agents, or as one entry per agent.
    """

    def __init__(self, env: gymnasium.Env, max_steps: int | None) -> None:
        self.env = env
        actions, observations = _per_agent(env.action_space), _per_agent(env.observation_space)
        self.single = actions is None
        if actions is None:
            _refuse_dicts_by_agent(env)
            actions, observations = (env.action_space,), (env.observation_space,)
        if observations is None or len(observations) != len(actions):
            raise UsageError(
                f"The env's action space is a Tuple for {len(actions)} agents, so its "
                f"observation space must be one too, but it is {env.observation_space}."
            )
        self.possible_agents = [f"agent_{i}" for i in range(len(observations))]
        self.observation_space = dict(zip(self.possible_agents, observations, strict=True)).get
        self.action_space = dict(zip(self.possible_agents, actions, strict=True)).get
        # The env takes an action for every agent, also for one that has ended.
        self.agents = self.possible_agents
        if callable(state := getattr(env.unwrapped, "state", None)):
            self.state = state
        own_limit = _lift_limit(env.unwrapped)
        self.limit = max_steps or getattr(env.spec, "max_episode_steps", None) or own_limit
        self.steps = 0

    def reset(self, seed: int | None) -> tuple[dict[str, Any], ...]:
        self.steps = 0
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise Fault(None, "reset()", "must return (observations, info)")
        return self._by_agent(keys.OBSERVATION, result[0]), self._infos(result[1])

    def step(self, actions: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        joint = tuple(actions[agent] for agent in self.agents)
        result = self.env.step(joint[0] if self.single else joint)
        if not (isinstance(result, tuple) and len(result) == 5):
            problem = "must return (observations, rewards, terminated, truncated, info)"
            raise Fault(None, "step()", problem)
        observations, rewards, terminated, truncated, info = result
        self.steps += 1
        return (
            self._by_agent(keys.OBSERVATION, observations),
            self._shared_or_by_agent(keys.REWARD, rewards),
            self._shared_or_by_agent(keys.TERMINATED, terminated),
            self._shared_or_by_agent(keys.TRUNCATED, self.steps >= self.limit or truncated),
            self._infos(info),
        )

    def render(self) -> Any:
        return render_frame(self.env)

    def close(self) -> None:
        self.env.close()

    def _by_agent(self, key: str, values: Any) -> dict[str, Any]:
        values = [values] if self.single else values
        if not isinstance(values, tuple | list | np.ndarray) or len(values) != len(self.agents):
            raise Fault(None, key, f"must have one entry for each of {len(self.agents)} agents")
        return dict(zip(self.agents, values, strict=True))

    def _shared_or_by_agent(self, key: str, values: Any) -> dict[str, Any]:
        if isinstance(values, tuple | list) or np.ndim(values):
            return self._by_agent(key, values)
        return dict.fromkeys(self.agents, values)

    def _infos(self, info: Any) -> dict[str, Any]:
        if info is None:
            return {}
        if not isinstance(info, Mapping):
            return self._by_agent("info", info)
        infos = {COMMON: info} if info else {}
        if info.get(keys.ACTION_MASK) is not None:
            masks = self._by_agent(keys.ACTION_MASK, info[keys.ACTION_MASK])
            infos |= {agent: {keys.ACTION_MASK: mask} for agent, mask in masks.items()}
        return infos


def _per_agent(space: Any) -> tuple[Any, ...] | None:
    """The entries of a Tuple space, or of a plain list of spaces."""
    space = modern(space)
    return tuple(space) if isinstance(space, gymnasium.spaces.Tuple | list | tuple) else None


def _refuse_dicts_by_agent(env: Any) -> None:
    actions, observations = env.action_space, env.observation_space
    if isinstance(actions, Mapping) and isinstance(observations, Mapping):  # noqa: SIM102
        if set(actions) == set(observations):
            raise UsageError(
                f"The env has dict actions and observations by agent, {list(actions)}, which is "
                "PettingZoo's way. Make it a pettingzoo.ParallelEnv and use "
                "task=pettingzoo/custom, or give it a spaces.Tuple with one entry per agent."
            )


def _lift_limit(env: Any) -> float:
    for base in type(env).__mro__:
        if attribute := _TERMINATING_LIMITS.get(base.__module__.partition(".")[0]):
            limit = getattr(env, attribute)
            setattr(env, attribute, math.inf)
            return limit or math.inf
    return math.inf
