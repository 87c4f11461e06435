"""The habits of published scenarios: each plays as in VMAS's own env, on the route named here."""

import re

import pytest
import torch

from tests.envs.vmas.helpers import assert_follows, raw_env
from trl_marl.envs.vmas import make_vmas_env

COMMON = """
apart = 0.3
def done(self): return self.world.agents[0].action.u[:, 0] > 0.5
"""
WHOLE = r"compiled whole, to [\d,]+ operations an env$"

#: By name: what the route must say, and the body of the class.
IDIOMS = {
    "whole numbers as positions": (
        "compiled",
        """
def restart(self, i): self.goal.set_pos(torch.tensor([-3, 1]), i)
""",
    ),
    "whole numbers as an agent's position": (
        "compiled",
        """
def restart(self, i): self.world.agents[0].set_pos(torch.tensor([-3, 1]), i)
""",
    ),
    "goals drawn once for each env": (
        "resets compiled$",
        """
def setup(self, batch_dim): self.goals = torch.arange(2.0 * batch_dim).view(-1, 2).sin()
def restart(self, i): self.goal.set_pos(self.goals[slice(None) if i is None else i], i)
""",
    ),
    "a latch that done() sets": (
        WHOLE,
        """
def setup(self, batch_dim): self.armed = torch.zeros(batch_dim, dtype=torch.bool)
def restart(self, i): self.armed[slice(None) if i is None else i] = False
def fired(self):
    low = self.world.agents[0].action.u[:, 1] < 0
    self.armed |= ~low
    return low & self.armed
def reward(self, agent): return self.fired().float()
def done(self): return self.fired()
""",
    ),
    "the first candidate that fits": (
        "compiled whole",
        """
def restart(self, i):
    count = self.world.batch_dim if i is None else 1
    tries = self.spread * torch.rand(count, 8, 2) + torch.linspace(0, 1, 8)[:, None]
    first = (tries.norm(dim=-1) > 0.5).float().argmax(1)
    self.goal.set_pos(tries[torch.arange(count), first], i)
""",
    ),
    "a generator seeded with the env's index": (
        "compiled whole.*own resets",
        """
def restart(self, i):
    generator = torch.Generator()
    for env in range(self.world.batch_dim) if i is None else (i,):
        generator.manual_seed(7 + int(env))
        self.goal.set_pos(torch.rand(2, generator=generator), env)
""",
    ),
    "a generator of its own": (
        "own resets",
        """
def setup(self, _): self.generator = torch.Generator().manual_seed(3)
def reward(self, agent): return torch.rand(self.world.batch_dim, generator=self.generator)
""",
    ),
    "a generator of its own, for resets": (
        "own resets",
        """
def setup(self, _): self.generator = torch.Generator().manual_seed(3)
def restart(self, i):
    count = self.world.batch_dim if i is None else 1
    self.goal.set_pos(torch.rand(count, 2, generator=self.generator), i)
""",
    ),
    "a generator that each reset makes and seeds": (
        "a reset draws from a generator of its own",
        """
def restart(self, i):
    count, generator = self.world.batch_dim if i is None else 1, torch.Generator().manual_seed(3)
    self.goal.set_pos(torch.rand(count, 2, generator=generator), i)
""",
    ),
    "a reset that seeds torch for a while": (
        "a reset seeds torch",
        """
def restart(self, i):
    with torch.random.fork_rng():
        torch.manual_seed(5)
        self.goal.set_pos(torch.rand(self.world.batch_dim if i is None else 1, 2), i)
""",
    ),
    "a reset that seeds torch": (
        "a reset seeds torch",
        """
def restart(self, i):
    torch.manual_seed(5)
    self.goal.set_pos(torch.rand(self.world.batch_dim if i is None else 1, 2), i)
""",
    ),
    "a step that seeds torch": (
        "rest in VMAS.*it seeds torch",
        """
def reward(self, agent):
    torch.manual_seed(5)
    return torch.rand(self.world.batch_dim)
""",
    ),
    "dynamics of its own": (
        WHOLE,
        """
def setup(self, _):
    from vmas.simulator.dynamics.holonomic import Holonomic
    class Binned(Holonomic):
        def process_action(self):
            u = self.agent.action.u
            gear = torch.zeros_like(u[:, 0], dtype=torch.long)
            gear[u[:, 0] > 0] = 1
            speed = torch.zeros(self.agent.batch_dim)
            speed[gear == 1] = 0.4
            self.agent.state.force[:, 0] = speed - self.agent.state.vel[:, 0]
            self.agent.state.torque = u[:, 1:] * self.agent.moment_of_inertia
    for agent in self.made.agents:
        agent.dynamics = Binned()
        agent.dynamics.agent = agent
def new_world(self, batch_dim, device):
    self.made = World(batch_dim, device)
    return self.made
""",
    ),
    "a whole reset as a loop over envs, and caches": (
        "compiled whole",
        """
def reset_world_at(self, i=None):
    for env in range(self.world.batch_dim) if i is None else [i]:
        super().reset_world_at(env)
        self.goal.set_pos(torch.full((2,), 1 + self.spread * torch.rand(()).item()), env)
    self.cache = None
def reward(self, agent):
    if agent == self.world.agents[0] or self.cache is None:
        self.cache = {"gap": sum(map(self.distance, self.world.agents))}
    return -self.cache["gap"]
def info(self, agent): return self.cache or {}
""",
    ),
    "a sum that starts as a number": (
        WHOLE,
        """
def setup(self, _):
    torch.manual_seed(1)
    self.total = 0
def reward(self, agent):
    if agent == self.world.agents[0]:
        self.total = 0
        for each in self.world.agents:
            self.total += self.distance(each)
    return self.total
""",
    ),
    "a reset that ignores its index": (
        "resets compiled$",
        """
def restart(self, i):
    for agent in self.world.agents:
        agent.before = self.distance(agent)
def reward(self, agent): return agent.before - self.distance(agent)
""",
    ),
    "observations computed ahead": (
        WHOLE,
        """
def refresh(self):
    at = torch.stack([agent.state.pos for agent in self.world.agents], 1)
    goals = torch.stack([goal.state.pos for goal in self.world.landmarks], 1)
    nearest = (at[:, :, None] - goals[:, None]).norm(dim=-1).topk(1, largest=False).indices
    self.seen = goals.gather(1, nearest.expand(-1, -1, 2)) - at
def restart(self, i): self.refresh()
def post_step(self): self.refresh()
def observation(self, agent): return self.seen[:, self.world.agents.index(agent)]
""",
    ),
    "state in a dataclass, with a flag for stale observations": (
        "own resets",
        """
def setup(self, batch_dim):
    import dataclasses
    kind = dataclasses.make_dataclass("Game", ["health", "seen"])
    self.game, self.stale = kind(torch.ones(batch_dim), torch.zeros(batch_dim, 1)), set()
def restart(self, i):
    rows = range(self.world.batch_dim) if i is None else [i]
    self.game.health[list(rows)] = 1
    self.stale.update(rows)
def post_step(self):
    self.game.health -= 0.1
    self.game.seen = self.game.health[:, None].clone()
def observation(self, agent):
    for row in sorted(self.stale):
        self.game.seen[row] = self.game.health[row]
    self.stale = set()
    return self.game.seen
""",
    ),
    "a shuffle of the agents": (
        "own resets",
        """
def restart(self, i):
    for place, k in enumerate(torch.randperm(2).tolist()):
        self.world.agents[k].set_pos(torch.Tensor([place, -1]), i)
""",
    ),
    "an agent that cannot move, and one with more actions": (
        WHOLE,
        """
names = ("R1", "B1")
def new_world(self, batch_dim, device):
    world = World(batch_dim, device)
    world.add_agent(Agent("anchor", u_range=0.0, collide=False))
    world.add_agent(Agent("gunner", action_size=4, u_range=[1, 1, 3, 0.5], collide=False))
    return world
def process_action(self, agent):
    agent.action.u = torch.cat([agent.action.u[:, :2], 0 * agent.action.u[:, 2:]], -1)
def done(self): return self.world.agents[-1].action.u[:, 0] > 0.5
""",
    ),
    "infinite and vector info": (
        WHOLE,
        """
def info(self, agent):
    clearance = torch.full((self.world.batch_dim,), torch.inf)
    return {"clearance": clearance, "pos": agent.state.pos, "won": self.done_or_not()}
def done_or_not(self): return self.distance(self.world.agents[0]) < 0.8
""",
    ),
    "a diagonal taken out of all distances": (
        WHOLE,
        """
def reward(self, agent):
    at = torch.stack([each.state.pos for each in self.world.agents], 1)
    overlap = (1 - torch.cdist(at, at)).clamp_min(0)
    return (overlap - torch.diag_embed(torch.diagonal(overlap, dim1=1, dim2=2))).sum((1, 2))
""",
    ),
}


@pytest.mark.parametrize("idiom", IDIOMS)
def test_an_idiom_plays_as_in_vmas(scenario, idiom):
    route, body = IDIOMS[idiom]
    path = scenario(COMMON + body)
    for compile in (False, True):
        env = make_vmas_env(path, num_envs=4, max_steps=5, compile=compile, kwargs={"spread": 0})
        outcomes = assert_follows(env, raw_env(path, 4, 5, spread=0))
    assert re.search(route, env.route), env.route
    assert 0 < torch.stack([x["done"] for x in outcomes]).float().mean() < 1


def test_a_scenario_that_extends_a_stock_one(tmp_path):
    (path := tmp_path / "sparse.py").write_text("""
import torch
from vmas.scenarios.buzz_wire import Scenario as Wire

class Scenario(Wire):
    def make_world(self, batch_dim, device, *, bonus, **kwargs):
        self.bonus = bonus
        return super().make_world(batch_dim, device, **kwargs)
    def info(self, agent):
        return super().info(agent) | {"bonus": self.bonus * torch.ones(self.world.batch_dim)}
    def done(self):
        return super().done().fill_(False)
""")
    kwargs = {"bonus": 2, "collision_reward": -3}
    env = make_vmas_env(path, num_envs=2, max_steps=3, resets="vmas", kwargs=kwargs)
    assert "compiled whole" in env.route
    assert_follows(env, raw_env(path, 2, 3, **kwargs), steps=4)
