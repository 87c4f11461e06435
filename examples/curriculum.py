"""A VMAS scenario with a curriculum for each env, and goals that respawn where there is room.

trl-marl train algo=mappo task=vmas/custom task.scenario=examples/curriculum.py
"""

import torch
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.sensors import Lidar
from vmas.simulator.utils import Color, ScenarioUtils


class Scenario(BaseScenario):
    """Agents collect goals. An env in which they got three is larger in its next episode."""

    def make_world(self, batch_dim, device, **kwargs):
        n_agents = kwargs.pop("n_agents", 3)
        self.gap = kwargs.pop("gap", 0.15)
        ScenarioUtils.check_kwargs_consumed(kwargs)

        world = World(batch_dim, device, substeps=2)
        for i in range(n_agents):
            lidar = Lidar(world, n_rays=8, max_range=0.4, entity_filter=lambda x: x.collide)
            agent = Agent(f"agent_{i}", shape=Sphere(0.05), sensors=[lidar])
            agent.goal = Landmark(f"goal_{i}", collide=False, color=Color.GREEN)
            world.add_agent(agent)
            world.add_landmark(agent.goal)
        self.level = torch.zeros(batch_dim, device=device)
        self.collected = torch.zeros(batch_dim, device=device)
        return world

    def reset_world_at(self, env_index=None):
        envs = slice(None) if env_index is None else env_index
        self.level[envs] = (self.level[envs] + (self.collected[envs] >= 3)).clamp(max=5)
        self.collected[envs] = 0
        ScenarioUtils.spawn_entities_randomly(
            self.world.entities, self.world, env_index, self.gap, (-0.4, 0.4), (-0.4, 0.4)
        )
        stretch = 1 + 0.25 * self.level[envs].unsqueeze(-1)
        for entity in self.world.entities:
            entity.set_pos(entity.state.pos[envs] * stretch, batch_index=env_index)

    def reward(self, agent):
        distance = torch.linalg.vector_norm(agent.state.pos - agent.goal.state.pos, dim=-1)
        reached = distance < 0.1
        reward = -0.1 * distance
        if reached.any():
            reward[reached] += 1
            self.collected[reached] += 1
            taken = torch.stack([entity.state.pos for entity in self.world.entities], dim=1)
            free = ScenarioUtils.find_random_pos_for_entity(
                taken, None, self.world, self.gap, (-0.5, 0.5), (-0.5, 0.5)
            )
            agent.goal.state.pos[reached] = free[reached].squeeze(1)
        return reward

    def observation(self, agent):
        to_goal = agent.goal.state.pos - agent.state.pos
        return torch.cat([agent.state.vel, to_goal, agent.sensors[0].measure()], dim=-1)

    def done(self):
        return self.collected >= 3

    def info(self, agent):
        return {"level": self.level}
