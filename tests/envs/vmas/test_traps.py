"""Scenarios written to defeat tracing must give VMAS's results, and the route must say why."""

import logging
import re

import pytest
import torch

from tests.envs.vmas.helpers import advance, assert_near, play
from trl_marl.envs.vmas import make_vmas_env
from trl_marl.envs.vmas.compiler import program
from trl_marl.errors import RunError, UsageError

CLOCK = """
def setup(self, batch_dim): self.time = torch.zeros(batch_dim)
def post_step(self): self.time += 1
"""


def reward(expression, *before):
    lines = [*before, f"return self.distance(agent) + {expression}"]
    return "def reward(self, agent):\n" + "".join(f"    {line}\n" for line in lines)


TRAPS = {
    "rare branch": (CLOCK + reward("(9 if (self.time > 11).any() else 0)"), "branches on the"),
    "item": (CLOCK + reward("self.time[0].item() // 12"), "reads the state"),
    "list": (CLOCK + reward("self.time.tolist()[0] // 12"), "reads the state"),
    "numpy": (CLOCK + reward("torch.from_numpy(self.time.numpy() // 12)"), "reads the state"),
    "constructor": (CLOCK + reward("torch.tensor([self.time[0]]) // 12"), "reads the state"),
    "count of a mask": (CLOCK + reward("len(self.time[self.time > 11])"), "shape that depends"),
    "size of a mask": (CLOCK + reward("self.time[self.time > 11].shape[0]"), "mixes values"),
    "nonzero": (CLOCK + reward("(self.time > 11).nonzero().sum()"), "shape that depends"),
    "batch mean": (reward("self.distance(agent).mean()"), "mixes values of different envs"),
    "neighbour": (reward("self.distance(agent).roll(1)"), "mixes values of different envs"),
    "env index": (reward("torch.arange(self.world.batch_dim)"), "one env unlike another"),
    "batch size": (reward("(self.world.batch_dim == 5)"), "kernel and VMAS disagree"),
    "double": (
        CLOCK.replace("(batch_dim)", "(batch_dim).double()") + reward("self.time"),
        "float64",
    ),
    "unknown operator": (
        reward("self.distance(agent).digamma().clamp(min=-9)"),
        "calls torch.digamma",
    ),
    "growing list": (
        "def setup(self, _): self.log = []\n" + reward("len(self.log)", "self.log.append(1)"),
        "Python containers|changes scenario.log",
    ),
    "tensor counter": (
        "def setup(self, _): self.n = torch.zeros(())\n" + reward("(self.n > 24)", "self.n += 1"),
        r"changes scenario\.n",
    ),
    "iterator": (
        "def setup(self, _): self.ticks = itertools.count()\n" + reward("(next(self.ticks) > 24)"),
        "cannot be read",
    ),
    "host random": (reward("(np.random.rand() > 0.9)"), "NumPy's random"),
    "new generator": (reward("(np.random.default_rng().random() > 1)"), "without a seed"),
    "new Python generator": (reward("(random.Random().random() > 1)"), "without a seed"),
    "clock": (reward("(time.time() < 0)"), "reads the clock"),
    "variable": (reward("bool(os.getenv('HARD'))", "import os"), "environment variable"),
    "file": (reward("size", "with open(__file__) as f: size = len(f.read(3))"), "opens a file"),
    "shared draw": (reward("(torch.rand(1) > 0.9)"), "one random value for the whole batch"),
    "two names": (
        CLOCK + "def restart(self, i): self.also = self.time\n" + reward("(self.also > 11)"),
        "which is also",
    ),
    "changing mass": (
        "def setup(self, _): self.calls = 0\n"
        "def pre_step(self):\n"
        "    self.calls += 1\n"
        "    self.world.agents[0].mass = 1 + (self.calls > 9)\n"
        "    self.world.agents[1].collision_filter = lambda other: self.calls < 12\n",
        "a step changes",
    ),
}


COUNTERS = {
    "attribute": "def setup(self, _): self.calls = 0\n"
    + reward("(self.calls > 24)", "self.calls += 1"),
    "global": reward("(CALLS > 24) + CALLS / 9", "global CALLS", "CALLS += 1"),
    "class": "calls = 0\n" + reward("(self.calls > 24)", "Scenario.calls += 1"),
    "closure": """
def setup(self, _):
    count = 0
    def tick():
        nonlocal count
        count += 1
        return count
    self.tick = tick
"""
    + reward("(self.tick() > 24) * self.tick()"),
    "of resets": "resets = 0\ndef restart(self, i): self.resets += 1\n" + reward("self.resets"),
    "set back by a reset": "def restart(self, i): self.t = 0\ndef post_step(self): self.t += 0.5\n"
    + reward("self.t**2"),
}


def assert_plays_like_vmas(env, path):
    plain = make_vmas_env(path, num_envs=5, max_steps=4, compile=False)
    assert_near(play(env, 16), play(plain, 16), tolerance=1e-3)


@pytest.mark.parametrize("trap", TRAPS)
def test_a_trap_is_left_to_vmas(scenario, trap):
    body, reason = TRAPS[trap]
    path = scenario(body)
    env = make_vmas_env(path, num_envs=5, max_steps=4, compile=True)
    assert re.search(f"physics.* compiled, the rest in VMAS.*({reason}).*my scenario.py", env.route)
    assert_plays_like_vmas(env, path)


@pytest.mark.parametrize("counter", COUNTERS)
def test_a_python_counter_compiles_whole(scenario, counter, caplog):
    path = scenario(COUNTERS[counter])
    env = make_vmas_env(path, num_envs=5, max_steps=4, compile=True)
    assert_plays_like_vmas(env, path)
    assert "compiled whole" in env.route and len(env._engine._variants) < 4
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    "body",
    [
        "def restart(self, i): self.goal = random.choice(self.world.landmarks)",
        # A choice too rare to turn up while the first kernel is built.
        "def restart(self, i): self.bonus = self.world.batch_dim == 5 and random.random() < .5\n"
        + reward("self.bonus"),
        "def restart(self, i): self.fresh = True\n"
        "def pre_step(self): self.was, self.fresh = self.fresh, False\n"
        "def post_step(self): self.bonus = 0 * self.goal.state.rot + vars(self).pop('was')\n"
        + reward("self.bonus[:, 0]"),
        "def restart(self, i): self.last = None\n"
        + reward(
            "gain",
            "x = agent.state.pos[:, 0]",
            "gain = 7 if self.last is None else x - self.last",
            "self.last = x",
        ),
        "def setup(self, batch_dim): self.past = torch.zeros(3, batch_dim)\n"
        + reward("self.past[0]", "self.past = torch.cat([self.past[1:], agent.state.pos.T[:1]])"),
        "def setup(self, _): self.on = torch.tensor(True)\n" + reward("(1 if self.on else 2)"),
    ],
)
def test_choices_made_in_python_still_compile_whole(scenario, body):
    path = scenario(body)
    env = make_vmas_env(path, num_envs=5, max_steps=4, compile=True)
    assert "compiled whole" in env.route
    assert_plays_like_vmas(env, path)


def test_the_route_is_one_line_with_the_scenarios_line(scenario, caplog):
    path = scenario(TRAPS["rare branch"][0])
    with caplog.at_level(logging.INFO, "trl_marl"):
        env = make_vmas_env(path, num_envs=2)
    assert caplog.messages == [env.route] and "\n" not in env.route
    assert env.route.endswith(f"({path}:{len(path.read_text().splitlines())})")


def test_a_world_with_physics_of_its_own_is_traced_too_or_left_alone(scenario):
    world = """
def new_world(self, batch_dim, device):
    class Windy(World):
        def _integrate_state(self, entity, substep):
            entity.state.vel = entity.state.vel + 0.01 * substep
            super()._integrate_state(entity, substep)
    return Windy(batch_dim, device, substeps=4)
"""
    env = make_vmas_env(path := scenario(world), num_envs=5, max_steps=4)
    assert "compiled whole" in env.route
    assert_plays_like_vmas(env, path)
    path = scenario(world + TRAPS["rare branch"][0])
    env = make_vmas_env(path, num_envs=2, compile=True)
    assert re.search("actions.* physics.* compiled", env.route)
    coupled = reward("self.distance(agent).mean()")
    seeing = "def observation(self, agent): return agent.state.pos - agent.state.pos.mean(0)\n"
    seeing += (
        "def done(self): return self.goal.state.pos.mean(0)[0] > self.goal.state.rot[:, 0] + 9\n"
    )
    seeing += "def info(self, agent): return {'x': agent.state.pos.mean()}\n"
    path = scenario(world.replace("0.01 * substep", "entity.state.vel.mean()") + coupled + seeing)
    env = make_vmas_env(path, num_envs=2)
    assert not env.compiled and re.search("plain VMAS.*replaces a part of", env.route)
    with pytest.raises(UsageError, match=r"task\.compile is true.*task\.compile=auto"):
        make_vmas_env(path, num_envs=2, compile=True)


def test_a_scenario_over_the_size_limit_runs_in_plain_vmas(scenario, monkeypatch):
    monkeypatch.setattr(program, "MAX_OPERATIONS", 30)
    assert re.search("plain VMAS.*over 30 operations", make_vmas_env(scenario(), num_envs=2).route)


@pytest.mark.parametrize(
    "check", ["assert (self.time < 12).all()", "if (self.time >= 12).any(): raise ValueError"]
)
def test_a_scenarios_own_checks_still_fire(scenario, check):
    env = make_vmas_env(scenario(CLOCK + reward("0", check)), num_envs=3)
    assert "compiled whole" in env.route
    tensordict = advance(env, 11)
    with pytest.raises(RunError, match=r"my scenario\.py, line \d+\).*self\.time"):
        env.rand_step(tensordict)


def test_an_integer_too_large_for_a_kernel_is_an_error(scenario):
    path = scenario("""
        def setup(self, batch_dim): self.big = torch.full((batch_dim,), 2**24 - 20)
        def post_step(self): self.big += 1
        def reward(self, agent): return self.big % 2
    """)
    env = make_vmas_env(path, num_envs=1)
    assert "compiled whole" in env.route
    assert torch.equal(
        play(env, 19)["next", "agents", "reward"][0, :, 0, 0], torch.arange(1.0, 20) % 2
    )
    with pytest.raises(RunError, match=r"passed 2\*\*24"):
        play(env, 1)
