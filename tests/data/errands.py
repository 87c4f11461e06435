"""A scenario whose episodes have random lengths, so that envs restart at different times."""

import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario


class Scenario(BaseScenario):
    def make_world(self, batch_dim, device, **kwargs):
        world = World(batch_dim, device)
        world.add_agent(Agent("agent_0"))
        self.left = torch.zeros(batch_dim, device=device)
        return world

    def reset_world_at(self, env_index=None):
        count = self.world.batch_dim if env_index is None else 1
        rows = slice(None) if env_index is None else slice(env_index, env_index + 1)
        self.world.agents[0].set_pos(torch.rand(count, 2, device=self.world.device), env_index)
        self.left[rows] = 2 + 7 * torch.rand(count, device=self.world.device)

    def post_step(self):
        self.left -= 1

    def observation(self, agent):
        return torch.cat([agent.state.pos, agent.state.vel, self.left[:, None]], -1)

    def reward(self, agent):
        return -agent.state.pos.norm(dim=-1)

    def info(self, agent):
        return {"speed": agent.state.vel.norm(dim=-1)}

    def done(self):
        return self.left < 0
