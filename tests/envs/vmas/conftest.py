import textwrap

import pytest

# A small scenario whose methods a test replaces: two agents chase a goal.
BASE = """
import collections, itertools, random, time
import numpy as np
import torch
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario

CALLS = 0


class Base(BaseScenario):
    names = ("agent_0", "agent_1")
    options = {}
    apart = 0.0

    def make_world(self, batch_dim, device, **kwargs):
        self.spread = kwargs.pop("spread", 1.0)
        world = self.new_world(batch_dim, device)
        for name in self.names:
            world.add_agent(Agent(name, shape=Sphere(0.1), **self.options))
        for i in range(2):
            world.add_landmark(Landmark(f"goal {i}", collide=False))
        self.goal = world.landmarks[0]
        self.setup(batch_dim)
        return world

    def new_world(self, batch_dim, device):
        return World(batch_dim, device)

    def setup(self, batch_dim):
        pass

    def restart(self, index):
        pass

    def reset_world_at(self, env_index=None):
        count = self.world.batch_dim if env_index is None else 1
        for i, entity in enumerate(self.world.entities):
            jitter = torch.empty(count, 2).uniform_(-self.spread, self.spread)
            entity.set_pos(jitter + i * self.apart, env_index)
        self.restart(env_index)

    def observation(self, agent):
        return torch.cat([agent.state.pos, agent.state.vel, self.goal.state.pos], -1)

    def distance(self, agent):
        return (agent.state.pos - self.goal.state.pos).norm(dim=-1)

    def reward(self, agent):
        return -self.distance(agent)


class Scenario(Base):
"""


@pytest.fixture(autouse=True)
def kernel_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRL_MARL_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture
def scenario(tmp_path):
    """Write a scenario file whose class has the given body."""

    def write(body="pass", after=""):
        path = tmp_path / "my scenario.py"
        body = textwrap.indent(textwrap.dedent(body), "    ")
        path.write_text(BASE + body + (after and "\n" + textwrap.dedent(after)))
        return path

    return write
