"""The scenario of task_metrics.py: rovers with lidar and random batteries, among rocks."""

import torch
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.sensors import Lidar


class Scenario(BaseScenario):
    """Its curriculum sets a number that steps read, or under ``level="reset"`` resets."""

    def make_world(self, batch_dim, device, n_agents=8, level="step"):
        world = World(batch_dim, device, substeps=2, x_semidim=1.0, y_semidim=1.0)
        self.rocks = [Landmark(f"rock_{i}", shape=Sphere(0.1)) for i in range(3)]
        for rock in self.rocks:
            world.add_landmark(rock)
        for i in range(n_agents):
            lidar = Lidar(world, n_rays=8, max_range=0.3, entity_filter=lambda x: x.collide)
            rover = Agent(f"rover_{i}", shape=Sphere(0.05), sensors=[lidar])
            rover.site = Landmark(f"site_{i}", collide=False)
            world.add_agent(rover)
            world.add_landmark(rover.site)
        self.level, self.fine, self.spread = level, 0.1, 0.5
        self.battery = torch.zeros(batch_dim, device=device)
        return world

    def set_progress(self, progress):
        if self.level == "step":
            self.fine = 0.1 + progress
        else:
            self.spread = 0.5 + progress / 2

    def reset_world_at(self, env_index=None):
        rows = slice(None) if env_index is None else env_index
        self.battery[rows] = (20 + 80 * torch.rand_like(self.battery))[rows]
        for entity in self.world.entities:
            place = self.spread * (2 * torch.rand_like(entity.state.pos) - 1)
            entity.set_pos(place[rows], batch_index=env_index)

    def distance(self, rover):
        return (rover.site.state.pos - rover.state.pos).norm(dim=-1)

    def bumps(self, rover):
        others = [x for x in (*self.world.agents, *self.rocks) if x is not rover]
        return sum((self.world.get_distance(rover, x) < 0.005).float() for x in others)

    def observation(self, rover):
        site = rover.site.state.pos - rover.state.pos
        return torch.cat([site, rover.state.vel, rover.sensors[0].measure()], -1)

    def reward(self, rover):
        if rover is self.world.agents[0]:
            self.battery = self.battery - 1
        return -self.distance(rover) - self.fine * self.bumps(rover)

    def done(self):
        return self.battery <= 0

    def info(self, rover):
        return {"success": self.distance(rover) < 0.1, "bumps": self.bumps(rover)}
