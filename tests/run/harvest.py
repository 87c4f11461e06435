"""A scenario with every kind of info, a curriculum, and episodes of many lengths.

An agent's observation is its whole state, so that a test can play an episode again in plain VMAS.
"""

import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario


class Scenario(BaseScenario):
    def make_world(self, batch_dim, device, numpy_in=None):
        world = World(batch_dim, device)
        for name in ("picker_0", "picker_1", "cart_0"):
            world.add_agent(Agent(name, collide=False))
        self.numpy_in, self.level = numpy_in, 0.0
        self.days = torch.zeros(batch_dim, device=device)
        return world

    def set_progress(self, progress):
        self.level = progress

    def reset_world_at(self, env_index=None):
        rows = slice(None) if env_index is None else env_index
        self.days[rows] = (1 + 6 * torch.rand_like(self.days))[rows]
        for agent in self.world.agents:
            place = (1 + self.level) * torch.rand_like(agent.state.pos)
            agent.set_pos(place[rows], batch_index=env_index)

    def height(self, agent, where):
        height = agent.state.pos[:, 1]
        # No kernel can follow a tensor through NumPy.
        return torch.tensor(height.numpy() ** 2) if where == self.numpy_in else height**2

    def reward(self, agent):
        if agent is self.world.agents[0]:
            self.days = self.days - 1
        return self.level + self.height(agent, "reward")

    def observation(self, agent):
        return torch.cat([agent.state.pos, agent.state.vel, self.days[:, None]], -1)

    def done(self):
        return self.days <= 0

    def info(self, agent):
        info = {"ripe": self.days < 0, "level": self.level, "weather": "dry"}
        info["body"] = {"height": self.height(agent, "info"), "speed": agent.state.vel}
        if agent.name == "picker_1":
            info["basket"] = 2 * agent.state.pos[:, 0]
        return info
