"""Small envs with the habits of published ones. Every one pays 1 for action 1."""

import os

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Plain(ParallelEnv):
    """Three steps. With ``leaver``, the first agent is terminated by the first of them."""

    def __init__(self, ids=("a_0", "a_1"), end="terminated", leaver=False):
        self.possible_agents, self.end, self.leaver = list(ids), end, leaver

    def observation_space(self, agent):
        return spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def see(self, agent):
        return np.array([self.t, 1.0], np.float32)

    def pay(self, actions):
        return {agent: float(action) for agent, action in actions.items()}

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.possible_agents), 0
        return {agent: self.see(agent) for agent in self.agents}, {}

    def step(self, actions):
        self.t += 1
        acted, over = self.agents, self.t == 3
        gone = {a: self.leaver and a == self.possible_agents[0] for a in acted}
        terminated = {a: gone[a] or (over and self.end == "terminated") for a in acted}
        truncated = dict.fromkeys(acted, over and self.end == "truncated")
        self.agents = [a for a in acted if not (terminated[a] or truncated[a])]
        return {a: self.see(a) for a in acted}, self.pay(actions), terminated, truncated, {}


class StateOfTheLiving(Plain):
    def state(self):
        return np.concatenate([self.see(agent) for agent in self.agents])


class StateIsData(Plain):
    def reset(self, seed=None, options=None):
        self.state = {"board": "empty"}
        return super().reset()


class StateNeedsAnAgent(Plain):
    def state(self, agent):
        return self.see(agent)


class StateHasText(Plain):
    def state(self):
        return {"time": self.t, "phase": "day"}


class Wreckage(Plain):
    """What an agent sees as it is terminated is ``wreck``."""

    def __init__(self, wreck, **settings):
        super().__init__(**settings)
        self.wreck = wreck

    def see(self, agent):
        return super().see(agent) if agent in self.agents else self.wreck


class UndeclaredMask(Plain):
    def __init__(self, key="observation"):
        super().__init__()
        self.key = key

    def see(self, agent):
        return {self.key: tuple(super().see(agent)), "action_mask": [0, 1]}


class SpacesInDicts(Plain):
    observation_space, action_space = ParallelEnv.observation_space, ParallelEnv.action_space

    def __init__(self):
        super().__init__()
        self.observation_spaces = dict.fromkeys(self.possible_agents, spaces.Box(0, 9, (2,)))
        self.action_spaces = dict.fromkeys(self.possible_agents, spaces.Discrete(2))


class SpacesInAttributes(Plain):
    def __init__(self, holder):
        super().__init__()
        self.observation_space = holder(self.possible_agents, spaces.Box(0, 9, (2,)))
        self.action_space = holder(self.possible_agents, spaces.Discrete(2))


class OldGymSpaces(Plain):
    def observation_space(self, agent):
        import gym

        return gym.spaces.Box(0, 9, (2,))

    def action_space(self, agent):
        import gym

        return gym.spaces.Discrete(2)


class OldReset(Plain):
    def seed(self, seed):
        self.seeded = seed

    def reset(self):
        return super().reset()[0]


class OldStep(Plain):
    def step(self, actions):
        observations, rewards, terminated, _, infos = super().step(actions)
        return observations, rewards, terminated, infos


class EndsForAll(Plain):
    """RLlib's way: only ``__all__`` says that the episode is over, and no agent is removed."""

    def step(self, actions):
        observations, rewards, _, _, _ = super().step(actions)
        self.agents = list(self.possible_agents)
        going = dict.fromkeys(self.agents, False)
        return observations, rewards, {**going, "__all__": self.t == 3}, going, None


class ListsNoAgents(Plain):
    def __init__(self):
        self.agents, self.end, self.leaver = [], "terminated", False

    def reset(self, seed=None, options=None):
        self.agents, self.t = ["a_0", "a_1"], 0
        return {agent: self.see(agent) for agent in self.agents}, {}


class ExtraAxes(Plain):
    def observation_space(self, agent):
        return spaces.Box(0, 9, (1, 1, 2))

    def see(self, agent):
        return super().see(agent)[None]


class IntegerBox(Plain):
    def action_space(self, agent):
        return spaces.Box(-1, 0, (1,), np.int32)

    def pay(self, actions):
        return {agent: action + 1 for agent, action in actions.items()}


class EmptiesTooSoon(Plain):
    def step(self, actions):
        observations, *rest = super().step(actions)
        return {agent: observations[agent] for agent in self.agents}, *rest


class SignedMask(Plain):
    def see(self, agent):
        return {"observation": super().see(agent), "action_mask": np.array([-1.0, 1.0])}


class ClosesNoWindow(Plain):
    window = None

    def close(self):
        self.window.close()


class NeverEmpties(Plain):
    """Its one list of agents, a tuple, stays full; and it returns the same dicts each time."""

    def __init__(self):
        self.agents, self.seen, self.flags = ("a_0", "a_1"), {}, {}

    def reset(self, *, seed=None, return_info=False, options=None):
        self.t = 0
        self.seen.update({agent: self.see(agent) for agent in self.agents})
        return self.seen

    def step(self, actions):
        self.t += 1
        for agent in self.agents:
            self.seen[agent][0], self.flags[agent] = self.t, np.bool_(self.t == 3)
        return self.seen, self.pay(actions), self.flags, dict.fromkeys(self.agents, 0), {}


class SpacesAfterReset(Plain):
    def reset(self, seed=None, options=None):
        self.board = spaces.MultiBinary((2, 3))
        return super().reset()

    def observation_space(self, agent):
        return self.board

    def action_space(self, agent):
        return spaces.MultiBinary(1)

    def see(self, agent):
        return [[0, 1, self.t % 2]] * 2

    def pay(self, actions):
        return {agent: bits[0] for agent, bits in actions.items()}


class FlatSpaces(Plain):
    """Bounds that leave no room, an action with no axis, and names among the infos."""

    def observation_space(self, agent):
        return spaces.Box(0, 0, (1,))

    def action_space(self, agent):
        return spaces.Box(0, 1, ())

    def see(self, agent):
        return np.zeros(1)

    def step(self, actions):
        infos = {agent: {"jammed": ("flap",) * self.t} for agent in self.agents}
        return *super().step(actions)[:4], infos


class SpacesInLists(gymnasium.Env):
    def __init__(self):
        self.observation_space = [spaces.Box(0, 9, (2,))] * 2
        self.action_space = [spaces.Discrete(2)] * 2

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.zeros((2, 2)), None

    def step(self, actions):
        self.t += 1
        rewards = [[float(action)] for action in actions]
        return np.full((2, 2), self.t), rewards, np.full(2, self.t == 3), False, [{}, {}]


class Bridge(gymnasium.Env):
    """One reward. The team gets 8 if its last agent falls on the first step, and else 7."""

    observation_space = spaces.Tuple([spaces.Discrete(3)] * 3)
    action_space = spaces.Tuple([spaces.Discrete(2)] * 3)

    def reset(self, seed=None, options=None):
        self.phase = 0
        return (0, 0, 0), {}

    def step(self, actions):
        if self.phase:
            return (0, 0, 0), 6.0 + self.phase, True, False, {}
        self.phase = 1 + actions[2]
        return (self.phase,) * 3, 0.0, [False, False, self.phase == 2], False, {}


class Reporter(ParallelEnv):
    """Reports every kind of info. An episode's length and a death follow from its seed and count.

    With ``log``, a folder, each copy writes down what it is told and what it reports.
    """

    possible_agents = ("scout_0", "scout_1", "tank_0")

    def __init__(self, late=2, log=None, scale=1.0):
        self.late, self.log, self.scale = late, log, scale
        self.level, self.count = None, 0

    def observation_space(self, agent):
        return spaces.Box(0, 9, (1,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def set_progress(self, progress):
        self.level = progress
        if self.log:
            with open(os.path.join(self.log, f"{os.getpid()}-{id(self)}"), "a") as file:
                file.write(f"{progress}\n")

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng, self.count = np.random.default_rng(seed), 0
        self.count += 1
        self.agents, self.t, self.start_level = list(self.possible_agents), 0, self.level
        self.length, self.death = self.rng.integers(2, 9), self.rng.integers(1, 9)
        return self.show(self.agents), {agent: {"clock": 0} for agent in self.agents}

    def show(self, agents):
        return {agent: np.array([self.t], np.float32) for agent in agents}

    def step(self, actions):
        self.t += 1
        acted, over = self.agents, self.t == self.length
        ended = {a: bool(over or (a == "scout_1" and self.t == self.death)) for a in acted}
        self.agents = [agent for agent in acted if not ended[agent]]
        infos = {agent: self.tell(agent, over) for agent in acted}
        rewards = dict.fromkeys(acted, self.scale)
        return self.show(acted), rewards, ended, dict.fromkeys(acted, False), infos

    def tell(self, agent, over):
        draw = self.rng.integers(100, size=3)
        info = {"clock": self.t, "mood": "calm", "_odd": np.bool_(draw[0] % 2)}
        info["parts"] = {"done": float(draw[0]), "where": draw[1:], "plan": [[1], [2, 3]]}
        info["ratio"] = np.nan if draw[1] < 30 else draw[1] / 4
        if agent == "tank_0":
            info["shells"] = int(draw[2])
        if over:
            info["won"] = bool(draw[2] > 50)
        if self.count > self.late:
            info["late"] = 7
        if self.level is not None:
            info |= {"level": self.level, "start_level": self.start_level}
        return info

    def render(self):
        return np.full((8, 8, 3), 20 * self.t, np.uint8)
