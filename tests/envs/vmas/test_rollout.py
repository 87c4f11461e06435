"""Rollouts from a tape against TorchRL's own loop, which steps the same kernel from Python."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import assert_close
from torchrl.envs import EnvBase

from tests.envs.vmas.helpers import advance, assert_near
from trl_marl.envs import tape
from trl_marl.envs.vmas import make_vmas_env
from trl_marl.envs.vmas.compiler import cpu_kernel
from trl_marl.envs.vmas.compiler.wiring import Wiring
from trl_marl.envs.vmas.env import VmasTeamEnv
from trl_marl.errors import RunError, UsageError

ENDS = "def done(self): return self.world.agents[0].state.vel[:, 0] > 0.05\n"
SCENARIOS = {
    "pooled restarts": ENDS + "def info(self, agent): return {'far': self.distance(agent)}",
    "noise": ENDS + "def observation(self, a): return a.state.pos + torch.randn_like(a.state.pos)",
    "reset kernel": ENDS
    + "def setup(self, n): self.level = torch.zeros(n)\n"
    + "def restart(self, i): self.level[slice(None) if i is None else i] += 1\n"
    + "def reward(self, agent): return self.level.clone()",
    "resets of vmas": ENDS
    + "def restart(self, i): self.goal = random.choice(self.world.landmarks)",
    "counter": ENDS
    + "t = 0\ndef reward(self, a):\n    self.t += 1\n    return self.distance(a) * self.t",
    "info of steps only": ENDS
    + "def reward(self, a):\n    self.paid = self.distance(a)\n    return self.paid\n"
    + "def info(self, a): return {'paid': self.paid}",
    "near pairs": ENDS
    + "def reward(self, agent):\n"
    + "    pay = torch.zeros(self.world.batch_dim)\n"
    + "    if self.world.collides(*self.world.agents):\n"
    + "        pay[self.world.get_distance(*self.world.agents) < 0.6] += 1\n"
    + "    return pay",
}


def both_ways(env, steps, policy=None):
    """Each way's rollout, and one more from where that left the env."""
    start, saved, results = advance(env, 1), env.snapshot(), []
    for rollout in (VmasTeamEnv.rollout, EnvBase.rollout):
        env.restore(saved)
        torch.manual_seed(0)
        lean = {"break_when_any_done": False, "auto_reset": False}
        first = rollout(env, steps, policy and policy(), tensordict=start.clone(), **lean)
        after = env.maybe_reset(env.step_mdp(first[:, -1]))
        results.append((first, EnvBase.rollout(env, 3, tensordict=after, **lean)))
    return results


@pytest.fixture
def in_python(monkeypatch):
    """Counts the runs of a kernel that Python starts."""
    runs, call = [], Wiring.call
    monkeypatch.setattr(Wiring, "call", lambda *args: runs.append(1) or call(*args))
    return runs


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_rollout_is_torchrls_bit_for_bit(scenario, name):
    env = make_vmas_env(scenario(SCENARIOS[name]), num_envs=5, max_steps=6, compile=True)
    assert "compiled whole" in env.route
    ours, theirs = both_ways(env, 120)  # The pool is used up on the way.
    ends = ours[0]["next", "done"].sum(0)
    assert ((ends > 0) & (ends < 5)).sum() > 30
    assert ours[0].names == [None, "time"] and ours[0]["done"].is_contiguous()
    for found, expected in zip(ours, theirs, strict=True):
        assert_near(found, expected, tolerance=0)
        assert found["next", "agents"].shape == expected["next", "agents"].shape


@pytest.mark.parametrize(("name", "actions"), [("football", "continuous"), ("balance", "discrete")])
def test_so_is_one_of_a_stock_scenario_on_two_threads(name, actions, monkeypatch):
    env = make_vmas_env(name, num_envs=33, max_steps=7, actions=actions, compile=True)
    expected = both_ways(env, 20)[1][0]
    monkeypatch.setattr(cpu_kernel, "_LEAST_SHARE", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    ours, theirs = both_ways(env, 20)
    assert_near(ours[0], theirs[0], tolerance=0)
    assert expected["next", "done"].any()


def test_python_neither_steps_nor_restarts_once_the_tape_runs(scenario, in_python):
    env = make_vmas_env(scenario(ENDS), num_envs=40, max_steps=None, compile=True)
    env.rollout(3, break_when_any_done=False)
    in_python.clear()
    rollout = env.rollout(20, break_when_any_done=False)
    assert rollout["next", "done"].any(0).sum() > 15
    assert len(in_python) <= 2  # the first step and its restarts


POLICIES = {
    "its own count": lambda x, n: x.update({"count": x.get("count", torch.zeros(5)) + 1}),
    "a strided tensor": lambda x, n: x.update({"wide": torch.rand(3, 5).T}),
    "another shape": lambda x, n: x.update({"trail": torch.ones(5, 1 + n // 4)}),
    "a new key": lambda x, n: x.update({"note": torch.ones(5)} if n == 4 else {}),
    "a next key": lambda x, n: x.update({("next", "memory"): torch.rand(5)}),
    "text": lambda x, n: x.set_non_tensor("mood", "calm"),
}


@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_may_write_what_it_likes(scenario, name):
    env = make_vmas_env(scenario(ENDS), num_envs=5, compile=True)

    def make():
        calls = iter(range(1000))

        def policy(tensordict):
            POLICIES[name](tensordict, next(calls))
            return env.rand_action(tensordict)

        return policy

    (ours, _), (theirs, _) = both_ways(env, 9, make)
    assert (type(ours), ours.shape) == (type(theirs), theirs.shape)
    for time in range(9):
        found, expected = ours[:, time], theirs[:, time]
        assert set(found.keys(True)) == set(expected.keys(True))
        assert_close(found.exclude("mood"), expected.exclude("mood"), atol=0, rtol=0)


def test_a_policy_may_keep_what_it_is_shown_and_have_gradients(scenario):
    env = make_vmas_env(scenario(), num_envs=3, compile=True)
    weight, kept = torch.ones((), requires_grad=True), []

    def policy(tensordict):
        kept.append(tensordict["agents", "observation"])
        return env.rand_action(tensordict).set("value", weight * kept[-1])

    with torch.no_grad():
        rollout = env.rollout(5, policy, break_when_any_done=False)
    assert torch.equal(torch.stack(kept, 1), rollout["agents", "observation"])
    rollout = env.rollout(5, policy, break_when_any_done=False)
    rollout["value"].sum().backward()
    torch.testing.assert_close(weight.grad, rollout["agents", "observation"].sum())


def test_a_policy_that_reads_and_changes_the_scenario_midway_is_followed(scenario):
    path = scenario("pay = 1.0\ndef reward(self, a): return self.distance(a) * 0 + self.pay")
    env, seen, held = make_vmas_env(path, num_envs=3, compile=True), [], []

    def policy(tensordict):
        if len(seen) == 4:
            held.append(env.scenario)
        if len(seen) == 6:
            held[0].pay = 2.0
        seen.append(held[0].world.agents[0].state.pos.clone() if held else None)
        return env.rand_action(tensordict)

    rollout = env.rollout(9, policy, break_when_any_done=False)
    assert rollout["next", "agents", "reward"][0, :, 0, 0].tolist() == [1] * 6 + [2] * 3
    assert torch.equal(torch.stack(seen[4:], 1), rollout["agents", "observation"][:, 4:, 0, :2])


def test_a_policy_may_look_ahead_and_go_back(scenario):
    env = make_vmas_env(scenario(ENDS), num_envs=5, compile=True)

    def make():
        calls = iter(range(1000))

        def policy(tensordict):
            if next(calls) == 4:
                saved = env.snapshot()
                env.step(env.rand_action(tensordict.clone()))
                env.restore(saved)
            return env.rand_action(tensordict)

        return policy

    (ours, _), (theirs, _) = both_ways(env, 9, make)
    assert_near(ours, theirs, tolerance=0)


@pytest.mark.parametrize(
    ("action", "error", "words"),
    [
        (torch.full((3, 2, 2), torch.nan), RunError, "An action is NaN"),
        (torch.zeros(3, 2, 1), UsageError, r"has shape \[3, 2, 1\]"),
    ],
)
def test_a_bad_action_midway_is_named(scenario, action, error, words):
    env, calls = make_vmas_env(scenario(), num_envs=3, compile=True), iter(range(1000))

    def policy(tensordict):
        return tensordict.set(
            ("agents", "action"), action if next(calls) == 5 else torch.zeros(3, 2, 2)
        )

    with pytest.raises(error, match=words):
        env.rollout(9, policy, break_when_any_done=False)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(
    shape=st.lists(st.integers(0, 5), max_size=2),
    dtype=st.sampled_from([torch.bool, torch.float32, torch.int64, torch.bfloat16]),
    envs=st.integers(1, 4),
    steps=st.integers(1, 4),
)
def test_columns_are_torchs_stack(shape, dtype, envs, steps):
    values = (torch.randn(steps, envs, *shape) * 2).round().to(dtype)
    source, columns = values[0].clone(), tape.Columns(steps)

    def fill(step, _):
        source.copy_(values[step])

    assert tape.play(lambda: [tape.Call(fill), columns.writing({("x",): source})], steps) == steps
    assert torch.equal(columns.leaves["x",], torch.stack(list(values), 1))
