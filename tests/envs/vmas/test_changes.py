"""What is changed from outside, or by a curriculum, reaches the very next step on every route."""

import importlib
import sys
import uuid

import pytest
import torch

from tests.envs.vmas.helpers import advance, assert_follows, assert_near, play, raw_env
from tests.envs.vmas.helpers import through_disk as saved
from trl_marl.envs.vmas import make_vmas_env
from trl_marl.envs.vmas.compiler.cpu_kernel import CpuKernel

both_routes = pytest.mark.parametrize("compile", [False, True])


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """A module beside the scenario, which the scenario imports."""
    name = f"helper_{uuid.uuid4().hex}"
    (tmp_path / f"{name}.py").write_text(
        "import itertools\nBONUS, COUNT, TABLE = 1.0, 0, {'gain': [1]}\n"
        "def tick():\n    global COUNT\n    COUNT += 1\n    return COUNT\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module(name)
    del sys.modules[name]


@pytest.fixture
def kernels(monkeypatch):
    """Gets an entry for each kernel that is built."""
    built, build = [], CpuKernel.__init__
    monkeypatch.setattr(CpuKernel, "__init__", lambda *x: built.append(build(*x)))
    return built


SETTINGS = """
weight = 1
def setup(self, batch_dim):
    self.mode, self.array, self.shared = "easy", np.zeros(1), torch.zeros(2)
    self.rows = torch.zeros(batch_dim)
def reward(self, agent):
    numbers = helper.BONUS * helper.TABLE["gain"][0] * self.weight + CALLS + self.array[0]
    return self.rows + self.shared[1] + numbers + (self.mode == "hard")
"""
CHANGES = [
    "helper.BONUS = 2.0",
    "helper.TABLE['gain'][0] = 1.5",
    "type(scenario).weight = 4 / 3",
    "type(scenario).reward.__globals__['CALLS'] = 1",
    "scenario.array += 1",
    "scenario.shared.data[1] = 1",
    "scenario.shared.numpy()[1] = 2",
    "scenario.rows += 1",
    "scenario.rows = scenario.rows + 1",
    "scenario.mode = 'hard'",
    "scenario.reward = lambda agent: scenario.rows + 10",
]


def test_each_change_from_outside_reaches_the_next_step(scenario, helper):
    path = scenario(SETTINGS, after=f"import {helper.__name__} as helper")
    env = make_vmas_env(path, num_envs=3, compile=True)
    assert "compiled whole" in env.route
    # Past the env, which so has no warning of a change.
    names = {"scenario": env._engine.simulator.env.scenario, "helper": helper}
    tensordict = advance(env, 2)
    ways = [
        lambda: env.rand_step(tensordict.clone()),
        lambda: play(env, 1, tensordict),
        lambda: env.step_and_maybe_reset(env.rand_action(tensordict.clone()))[0],
    ]
    for number, change in enumerate(CHANGES):
        exec(change, names)
        rewards = ways[number % 3]()["next", "agents", "reward"]
        expected = [2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12][number]
        torch.testing.assert_close(rewards, torch.full_like(rewards, expected), msg=change)


@both_routes
def test_the_envs_scenario_shows_and_takes_the_latest_state(scenario, compile):
    path = scenario("""
        def setup(self, batch_dim): self.time = torch.zeros(batch_dim)
        def post_step(self): self.time += 1
        def reward(self, agent): return self.time
    """)
    env = make_vmas_env(path, num_envs=2, compile=compile)
    held = env.scenario
    tensordict = advance(env, 3)
    assert held.time.tolist() == [3, 3]
    held.time[1] *= 10
    assert env.rand_step(tensordict)["next", "agents", "reward"][:, 0, 0].tolist() == [4, 31]


@both_routes
def test_a_change_that_resets_read_drops_the_pooled_states(scenario, compile):
    env = make_vmas_env(scenario(), num_envs=4, max_steps=2, compile=compile)
    tensordict = advance(env, 4)
    env.scenario.spread = 1e-3
    assert play(env, 3, tensordict)["agents", "observation"][:, 2].abs().max() <= 1e-3


CURRICULUM = """
apart = 0.3
def setup(self, batch_dim): self.level, self.height = {start}, torch.zeros(batch_dim)
def set_progress(self, progress): {change}
def restart(self, i): self.height[slice(None) if i is None else i] = {read}
def reward(self, agent): return self.height - (1 + self.level) * self.distance(agent)
def done(self): return self.world.agents[0].action.u[:, 0] > 0.5
"""
LEVELS = {
    "number": {"start": "0.0", "change": "self.level = 2 * progress", "read": "self.level"},
    "tensor": {"start": "torch.zeros(())", "change": "self.level.fill_(progress)", "read": "1"},
    "rows": {
        "start": "torch.zeros(batch_dim)",
        "change": "self.level[:] = progress",
        "read": "self.level[slice(None) if i is None else i]",
    },
}


@pytest.mark.parametrize("level", LEVELS)
def test_a_level_that_changes_at_every_step_builds_no_more_kernels(
    scenario, kernels, level, caplog
):
    path = scenario(CURRICULUM.format(**LEVELS[level]))
    env = make_vmas_env(path, num_envs=4, max_steps=3, compile=True, kwargs={"spread": 0})
    raw, counts = raw_env(path, 4, 3, spread=0), []

    def move_on(step):
        counts.append(len(kernels))
        env.set_progress(step / 24)
        raw.scenario.set_progress(step / 24)

    assert_follows(env, raw, steps=24, before_step=move_on)
    assert counts[6] == counts[-1] <= 4 and not caplog.text
    assert env._pool.proof.alone and env._engine.resident


def test_a_level_that_python_must_know_leaves_only_the_physics_compiled(scenario, caplog):
    level = LEVELS["number"] | {"read": "0"}
    path = scenario(CURRICULUM.format(**level).replace("(1 + self.level)", "np.sin(self.level)"))
    env = make_vmas_env(path, num_envs=4, compile=True, resets="vmas")
    raw = raw_env(path, 4, 100)

    def move_on(step):
        env.set_progress(step / 20)
        raw.scenario.set_progress(step / 20)

    assert_follows(env, raw, steps=20, before_step=move_on)
    assert caplog.text.count("only its physics is compiled from here on") == 1
    assert "scenario.level keeps changing" in caplog.text


@both_routes
def test_a_curriculum_resumes_bit_for_bit(scenario, compile):
    path = scenario(CURRICULUM.format(**LEVELS["number"]))
    env, resumed = (make_vmas_env(path, num_envs=4, max_steps=3, compile=compile) for _ in "ab")

    def batches(env, start, numbers):
        for number in numbers:
            env.set_progress(number / 10)
            yield (batch := play(env, 4, start, seed=number))
            start = env.reset(
                env.step_mdp(batch[:, -1]).set("_reset", batch["next", "done"][:, -1])
            )

    start = env.step_mdp(list(batches(env, env.reset(), range(3)))[-1][:, -1])
    resumed.restore(saved(env.snapshot()))
    pairs = zip(batches(resumed, start, (3, 4)), batches(env, start, (3, 4)), strict=True)
    for found, expected in pairs:
        assert_near(found, expected, tolerance=0)


@both_routes
def test_other_simulators_leave_a_helper_module_to_the_one_that_trains(scenario, helper, compile):
    body = "def post_step(self): self.count = helper.tick()\n"
    body += "def reward(self, agent): return torch.full((self.world.batch_dim,), self.count)"
    path = scenario(body, after=f"import {helper.__name__} as helper")
    env = make_vmas_env(path, num_envs=2, max_steps=2, compile=compile)
    assert helper.COUNT == 0
    other = make_vmas_env(path, num_envs=3, compile=compile, isolated=True)
    start, counts = other.snapshot(), []
    for _ in range(2):
        counts += play(env, 3)["next", "agents", "reward"][0, :, 0, 0].tolist()
        other.restore(start)
        # It goes on from where training is.
        assert play(other, 5)["next", "agents", "reward"][0, -1, 0, 0] == counts[-1] + 5
    assert counts == [1, 2, 3, 4, 5, 6] and helper.COUNT == 6


def test_an_iterator_in_a_helper_module_rules_out_spare_simulators(scenario, helper, caplog):
    helper.TICKS = helper.itertools.count(1)
    body = "def restart(self, i): self.episode = next(helper.TICKS)"
    path = scenario(body, after=f"import {helper.__name__} as helper")
    env = make_vmas_env(path, num_envs=2)
    assert "plain VMAS, because another simulator would advance" in env.route
    assert env.scenario.episode == 1 and next(helper.TICKS) == 2
    make_vmas_env(path, num_envs=2, isolated=True)
    assert "eval.* changes training" in caplog.text
