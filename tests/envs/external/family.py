"""Test envs as users write them. Each raises on an action that it does not allow."""

import os
import random
import signal
from typing import ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Relay(ParallelEnv):
    """Agents are shown a bit, and are paid for naming it with their action.

    Each argument adds one trait. With the defaults, two like agents see the bit for three steps,
    then the time is up. The best return is 1 for every agent.
    """

    metadata: ClassVar = {"name": "relay", "render_modes": ["rgb_array"]}

    def __init__(
        self,
        n_agents=2,
        unlike=False,
        dicts=False,
        masks=None,
        state=False,
        leaves=False,
        joins=False,
        memory=False,
        dtype="float32",
        bounds=None,
        fault=None,
    ):
        self.possible_agents = [f"runner_{i}" for i in range(n_agents)]
        self.unlike, self.dicts, self.masks, self.has_state = unlike, dicts, masks, state
        self.memory, self.dtype, self.bounds, self.fault = memory, dtype, bounds, fault
        self.spans = dict.fromkeys(self.possible_agents, range(3))
        if leaves:
            self.spans["runner_0"] = range(2)
        if joins:
            self.spans[self.possible_agents[-1]] = range(1, 3)
        self.render_mode = None
        self.allowed = {agent: self.action_space(agent) for agent in self.possible_agents}

    def extra(self, agent):
        return int(self.unlike and agent == self.possible_agents[-1])

    def observation_space(self, agent):
        cue = spaces.Box(0, 1, (2 + self.extra(agent),), self.dtype)
        if self.dicts:
            space = spaces.Dict(cue=cue, time=spaces.Dict(step=spaces.Discrete(4)))
        else:
            space = spaces.Box(0, 3, (cue.shape[0] + 1,), self.dtype)
        if self.masks == "observation":
            mask = spaces.MultiBinary(3 + self.extra(agent))
            return (
                spaces.Dict(observation=space, action_mask=mask)
                if not self.dicts
                else (spaces.Dict({**space.spaces, "action_mask": mask}))
            )
        return space

    def action_space(self, agent):
        if self.bounds:
            low, high = map(float, self.bounds)
            return spaces.Box(low, high, (1 + self.extra(agent),), np.float64)
        return spaces.Discrete(3 + self.extra(agent))

    def mask(self, agent):
        """The last choice would pay whatever the bit, but is never legal."""
        return np.array([1] * (2 + self.extra(agent)) + [0], np.int8)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.t = 0
        self.bits = {agent: int(self.rng.integers(2)) for agent in self.possible_agents}
        self.agents = [agent for agent in self.possible_agents if 0 in self.spans[agent]]
        return self.show(self.agents)

    def step(self, actions):
        if set(actions) != set(self.agents):
            raise ValueError(f"got actions for {list(actions)}, but {self.agents} are here")
        rewards = {agent: self.pay(agent, action) for agent, action in actions.items()}
        self.t += 1
        now = [agent for agent in self.possible_agents if self.t in self.spans[agent]]
        shown = [agent for agent in self.possible_agents if agent in now or agent in actions]
        truncated = dict.fromkeys(shown, self.t == 3)
        terminated = {agent: agent not in now and self.t < 3 for agent in shown}
        self.agents = now
        observations, infos = self.show(shown)
        rewards = {agent: rewards.get(agent, 0.0) for agent in shown}
        if self.t == 2 and self.fault:
            self.misbehave(observations, rewards, infos)
        return observations, rewards, terminated, truncated, infos

    def pay(self, agent, action):
        if not self.allowed[agent].contains(action):
            raise ValueError(f"{agent} left its action space with {action!r}")
        if self.masks and not self.mask(agent)[action]:
            raise ValueError(f"{agent} took the illegal action {action}")
        bit, span = self.bits[agent], self.spans[agent]
        score = 1 - 2 * (action[0] - bit) ** 2 if self.bounds else float(action == bit)
        return score * (self.t == span[-1]) if self.memory else score / len(span)

    def show(self, agents):
        observations, infos = {}, {}
        for agent in agents:
            cue = np.zeros(2 + self.extra(agent), self.dtype)
            cue[self.bits[agent]] = not self.memory or self.t == self.spans[agent][0]
            seen = np.append(cue, self.t).astype(self.dtype)
            if self.dicts:
                seen = {"time": {"step": self.t}, "cue": cue}
            if self.masks == "observation":
                seen = seen if self.dicts else {"observation": seen}
                seen["action_mask"] = self.mask(agent)
            observations[agent] = seen
            infos[agent] = {"note": "not a number"}
            if self.masks == "info":
                infos[agent]["action_mask"] = self.mask(agent)
        return observations, infos

    def state(self):
        if not self.has_state:
            raise NotImplementedError
        return np.array([*self.bits.values(), self.t / 3])

    def render(self):
        if self.render_mode == "rgb_array":
            return np.full((17, 23, 3), 60 * self.t, np.uint8)

    def misbehave(self, observations, rewards, infos):
        match self.fault:
            case "nan":
                observations["runner_1"]["cue"][1] = np.nan
            case "infinite_reward":
                rewards["runner_1"] = np.inf
            case "shape":
                observations["runner_1"]["cue"] = np.zeros(1)
            case "range":
                observations["runner_1"]["time"]["step"] = -1
            case "no_observation":
                del observations["runner_1"]
            case "no_reward":
                del rewards["runner_1"]
            case "stuck":
                infos["runner_1"]["action_mask"][:] = 0
            case "short_mask":
                infos["runner_1"]["action_mask"] = [1]
            case "raises":
                raise KeyError("the simulator lost a wheel")
            case "dies":
                os.kill(os.getpid(), signal.SIGKILL)


def combined():
    return Relay(3, unlike=True, dicts=True, masks="observation", leaves=True, memory=True)


class Echo(ParallelEnv):
    """One agent with any spaces. It keeps what it showed and what it was sent."""

    possible_agents = ("solo",)

    def __init__(self, observation=None, action=None):
        self.spaces = (
            spaces.Box(0, 1, (1,)) if observation is None else observation,
            spaces.Discrete(2) if action is None else action,
        )

    def observation_space(self, agent):
        return self.spaces[0]

    def action_space(self, agent):
        return self.spaces[1]

    def reset(self, seed=None, options=None):
        self.agents, self.shown = ["solo"], self.spaces[0].sample()
        return {"solo": self.shown}, {}

    def step(self, actions):
        self.sent = actions["solo"]
        if not self.spaces[1].contains(self.sent):
            raise ValueError(f"{self.sent!r} is outside {self.spaces[1]}")
        return {"solo": self.shown}, {"solo": 0}, {"solo": False}, {"solo": False}, {}


class Careless(Echo):
    """Draws from the global generators, and ignores its seed."""

    def reset(self, seed=None, options=None):
        super().reset()
        self.shown = np.array([np.random.rand() + random.random()]) / 2
        return {"solo": self.shown}, {}


class TupleRelay(gymnasium.Env):
    """Unlike agents with tuple spaces, a team reward, masks in the info and a flag per agent."""

    def __init__(self):
        self.relay = Relay(unlike=True, masks="info", leaves=True)
        names = self.relay.possible_agents
        self.observation_space = spaces.Tuple(map(self.relay.observation_space, names))
        self.action_space = spaces.Tuple(map(self.relay.action_space, names))

    def show(self):
        observations, infos = self.relay.show(self.relay.possible_agents)
        return tuple(observations.values()), {
            "action_mask": [info["action_mask"] for info in infos.values()]
        }

    def reset(self, seed=None, options=None):
        self.relay.reset(seed)
        return self.show()

    def step(self, actions):
        named = dict(zip(self.relay.possible_agents, actions, strict=True))
        rewards = self.relay.step({agent: named[agent] for agent in self.relay.agents})[1]
        observations, info = self.show()
        t = self.relay.t
        return observations, sum(rewards.values()), [t >= 2, False], t == 3, info
