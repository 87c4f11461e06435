"""A step that cannot be compiled whole has its other parts compiled, and says what is left."""

import re

import pytest

from tests.envs.vmas.helpers import assert_follows, raw_env
from trl_marl.envs.check import check_env
from trl_marl.envs.vmas import make_vmas_env
from trl_marl.envs.vmas.compiler import parts, tracer

LIDAR = """
apart = 0.3
def make_world(self, batch_dim, device, **kwargs):
    from vmas.simulator.sensors import Lidar
    world = super().make_world(batch_dim, device, **kwargs)
    for agent in world.agents:
        agent.add_sensor(Lidar(world, n_rays=5, entity_filter=lambda x: x.collide))
    self.total = torch.zeros(batch_dim)
    return world
def done(self): return self.world.agents[0].action.u[:, 0] > 0.6
"""
CASES = {
    "a reward": (
        "actions, physics, some rewards, observations.* compiled",
        """
def reward(self, agent):
    self.total += self.distance(agent)
    return self.total - (self.total.mean() if agent.name == "agent_0" else 0)
def observation(self, agent): return agent.sensors[0].measure() + self.total[:, None]
""",
    ),
    "observations": (
        "actions, physics, rewards.* and sensors compiled",
        """
def observation(self, agent): return agent.sensors[0].measure() - agent.state.vel.mean()
""",
    ),
    "a second name that a kernel gives and Python writes to": (
        "actions, physics",
        """
def post_step(self): self.also = self.total = self.total + 1
def reward(self, agent):
    self.also += agent.state.vel.mean()
    return self.total
""",
    ),
    "a setting that Python changes between two kernels": (
        "actions, physics",
        """
gain = 1.0
def reward(self, agent):
    if agent.name == "agent_0" and self.world.batch_dim == 4 and agent.action.u.mean() > 0.1:
        self.gain = 3.0 - self.gain
    return agent.state.vel.mean() + self.distance(agent)
def observation(self, agent): return self.gain * agent.sensors[0].measure()
""",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_parts_around_an_obstacle_compile(scenario, name, monkeypatch):
    route, body = CASES[name]
    path = scenario(LIDAR + body)
    env = make_vmas_env(path, num_envs=4, max_steps=5, resets="vmas", compile=True)
    runs, run = [], parts.Part.run
    monkeypatch.setattr(parts.Part, "run", lambda *args: runs.append(x := run(*args)) or x)
    assert_follows(env, raw_env(path, 4, 5))
    assert re.search(route, env.route), env.route
    assert sum(x is not None for x in runs) >= 11


def test_a_part_of_a_few_calls_is_left_to_vmas(scenario):
    path = scenario("def reward(self, agent): return self.distance(agent) - agent.state.pos.mean()")
    assert re.search("plain VMAS.*too small to gain", make_vmas_env(path, num_envs=2).route)
    assert make_vmas_env(path, num_envs=5000, resets="vmas").compiled


def test_check_lists_every_obstacle_with_its_line_and_a_rewrite(scenario):
    path = scenario("""
        def setup(self, batch_dim): self.level = torch.zeros(batch_dim)
        def restart(self, i):
            if i is not None: self.level[i] += float(self.goal.state.pos[i, 0])
        def reward(self, agent):
            pay = self.distance(agent)
            pay = pay - pay.mean()
            if (pay > 0).any(): pay += 1
            pay = pay + (time.time() < 0)
            return pay.abs().digamma().clamp(min=-9)
    """)
    report = check_env(make_vmas_env(path, num_envs=2), steps=2)
    lines = path.read_text().splitlines()
    found = re.findall(r"obstacle: +(.*) \(.*scenario\.py:(\d+)\)\. (.+)", report)
    expected = [
        ("mixes values", "pay.mean()", "axes"),
        ("branch changes pay", ".any()", "under the mask"),
        ("clock", "time.time()", "set_progress"),
        ("torch.digamma", "digamma", "other operators"),
        ("a reset reads the state", "float(", ".item()"),
    ]
    assert len(found) == len(expected), report
    for (reason, line, advice), words in zip(found, expected, strict=True):
        assert all(map(str.__contains__, (reason, lines[int(line) - 1], advice), words))


@pytest.mark.parametrize("edit", ["pass", "a += 1", "agent.state.pos[:, 0] += 0.01"])
def test_repeated_calls_of_a_long_trace_stay_separate_values(scenario, monkeypatch, edit):
    monkeypatch.setattr(tracer, "_LONG", 0)
    path = scenario(f"""
        def reward(self, agent):
            a, b = self.distance(agent), self.distance(agent)
            {edit}
            return a + 2 * b + 4 * self.distance(agent)
    """)
    env = make_vmas_env(path, num_envs=3, resets="vmas")
    assert "compiled whole" in env.route and env._engine.plan.repeats == (edit != "a += 1")
    assert_follows(env, raw_env(path, 3), steps=4)
