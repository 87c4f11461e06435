"""A scenario's info, on every route, beside VMAS's own env."""

import logging

import pytest
import torch
from torchrl.envs import check_env_specs

from tests.envs.vmas.helpers import assert_follows, play, raw_env
from trl_marl.envs.vmas import make_vmas_env

INFO = """
apart = 0.3
def setup(self, batch_dim): self.time = torch.zeros(batch_dim, dtype=torch.long)
def restart(self, i): self.time[slice(None) if i is None else i] = 0
def post_step(self): self.time += 1
def done(self): return self.world.agents[0].action.u[:, 0] > 0.5
def info(self, agent):
    return {
        "time": self.time, "near": self.distance(agent) < 0.5, "pos": agent.state.pos,
        "deep": {"er": {"time": -self.time}},
    }
"""
BRANCH = "def pre_step(self): self.time += bool((self.time < 0).any())"


@pytest.mark.parametrize(
    ("route", "compile", "more"),
    [
        ("compiled whole", True, ""),
        ("info and done compiled", True, BRANCH),
        ("plain VMAS", False, ""),
    ],
)
def test_info_equals_vmass(scenario, route, compile, more):
    path = scenario(INFO + more)
    env = make_vmas_env(path, num_envs=5, max_steps=4, compile=compile, kwargs={"spread": 0})
    assert route in env.route
    outcomes = assert_follows(env, raw_env(path, 5, 4, spread=0))
    info = torch.stack([outcome["agents", "info"] for outcome in outcomes])
    assert set(info.keys()) == {"time", "near", "pos", "deep"}
    assert torch.equal(info["deep", "er", "time"], -info["time"])
    # An episode's first step starts from the info of its own reset.
    rollout = play(env, 6)
    assert torch.equal(
        rollout["agents", "info", "time"] + 1, rollout["next", "agents", "info", "time"]
    )
    check_env_specs(env)


@pytest.mark.parametrize("compile", [False, True])
def test_numbers_are_taken_and_the_rest_is_named_once(scenario, compile, caplog):
    path = scenario("def info(self, agent): return {'level': 3, 'on': True, 'label': agent.name}")
    caplog.set_level(logging.INFO, "trl_marl")
    env = make_vmas_env(path, num_envs=2, max_steps=2, compile=compile)
    info = play(env, 5)["next", "agents", "info"]
    assert {key: x.unique().item() for key, x in info.items()} == {"level": 3, "on": 1}
    play(make_vmas_env(path, num_envs=2, compile=False, info=False), 1)
    assert caplog.text.count("label") == 1


@pytest.mark.parametrize("compile", [False, "auto"])
def test_keys_that_come_late_or_for_one_agent_are_masked(scenario, compile):
    path = scenario("""
        def setup(self, batch_dim): self.time = torch.zeros(batch_dim)
        def post_step(self): self.time += 1
        def info(self, agent):
            late = {"late": self.time} if self.time[0] > 3 else {}
            return late | ({"first": self.time} if agent.name == "agent_0" else {})
    """)
    found = play(make_vmas_env(path, num_envs=2, compile=compile), 6)["next", "agents"][0]
    assert found["has_info", "late"][:, 1, 0].tolist() == [0, 0, 0, 1, 1, 1]
    assert found["info", "late"][:, 1, 0].tolist() == [0, 0, 0, 4, 5, 6]
    assert found["has_info", "first"][-1, :, 0].tolist() == [1, 0]


def test_info_that_does_not_compile_is_named_and_can_be_left_out(scenario, caplog):
    path = scenario("def info(self, agent): return {'mean': self.distance(agent).mean().item()}")
    with caplog.at_level(logging.INFO, "trl_marl"):
        env = make_vmas_env(path, num_envs=3)
    assert "VMAS, because" in caplog.text and "task.info=false leaves out" in caplog.text
    assert play(env, 2)["next", "agents", "info", "mean"].min() > 0
    env = make_vmas_env(path, num_envs=3, info=False)
    assert "compiled whole" in env.route and "info" not in play(env, 2)["next", "agents"]


@pytest.mark.parametrize("compile", [False, True])
def test_info_with_side_effects_is_called_once_a_step_even_if_left_out(scenario, compile):
    path = scenario("""
        def setup(self, batch_dim): self.calls = torch.zeros(batch_dim)
        def reward(self, agent): return self.calls
        def info(self, agent):
            self.calls += 1
            return {"calls": self.calls}
    """)
    for info in (True, False):
        env = make_vmas_env(path, num_envs=2, max_steps=2, compile=compile, info=info)
        assert play(env, 4)["next", "agents", "reward"][0, :, 0, 0].tolist() == [0, 2, 4, 6]
