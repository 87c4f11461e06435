"""A small symmetric scenario of a user's, with episodes of many lengths, and scripts for it."""

import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.heuristic_policy import BaseHeuristicPolicy
from vmas.simulator.scenario import BaseScenario


class Scenario(BaseScenario):
    """Each side is paid for pushing to the right, and a game ends at random."""

    def make_world(self, batch_dim, device):
        world = World(batch_dim, device)
        for name in ("blue_0", "blue_1", "red_0", "red_1"):
            world.add_agent(Agent(name, collide=False, adversary=name.startswith("red")))
        self.left = torch.zeros(batch_dim, device=device)
        return world

    def reset_world_at(self, env_index=None):
        count = self.world.batch_dim if env_index is None else 1
        for agent in self.world.agents:
            agent.set_pos(torch.rand(count, 2, device=self.world.device), env_index)
        left = 1 + 9 * torch.rand(count, device=self.world.device)
        self.left[slice(None) if env_index is None else slice(env_index, env_index + 1)] = left

    def post_step(self):
        self.left = self.left - 1

    def done(self):
        return self.left <= 0

    def observation(self, agent):
        return agent.state.pos

    def reward(self, agent):
        return agent.action.u[:, 0]

    def info(self, agent):
        return {"height": agent.state.pos[:, 1]}


class HeuristicPolicy(BaseHeuristicPolicy):
    def compute_action(self, observation, u_range):
        return torch.stack([0.5 * u_range + 0 * observation[:, 0], observation[:, 1]], -1)


def homeward(observation):
    return -observation


def in_numpy(observation):
    return -observation.numpy()


def last_legal(observation, action_mask):
    return (action_mask * torch.arange(1, action_mask.shape[-1] + 1)).argmax(-1)


def rock(observation):
    return torch.zeros(observation.shape[:-1], dtype=torch.int64, device=observation.device)


def paper(observation):
    return rock(observation) + 1


def scissors(observation):
    return rock(observation) + 2


def lizard(observation):
    return rock(observation) + 3


def broken(observation):
    return observation.no_such_method()
