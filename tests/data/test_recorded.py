"""A recorded rollout against the same policy played in turns."""

import io
import logging
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase

import trl_marl
from tests.envs.test_base import Clocks
from tests.envs.vmas.helpers import assert_near
from tests.run.support import assert_identical
from trl_marl import build
from trl_marl.config import load_config
from trl_marl.data.collector import TeamCollector
from trl_marl.envs import tape
from trl_marl.envs.vmas import make_vmas_env
from trl_marl.run.evaluation import Evaluator
from trl_marl.team import Roster

ACTION, OBSERVATION = ("agents", "action"), ("agents", "observation")
ERRANDS = str(Path(__file__).with_name("errands.py"))
TASKS = {
    "game/mixed": {},
    "game/memory": {},
    "vmas/custom": {"max_steps": 7, "scenario": ERRANDS, "compile": True},
    "vmas/simple": {"max_steps": 5, "compile": False},
}
CASES = [
    ("mappo", "vmas/custom", "mlp"),
    ("mappo", "vmas/custom", "gru"),
    ("mappo", "game/mixed", "gru"),
    ("happo", "game/memory", "gru"),
    ("maddpg", "vmas/custom", "mlp"),
    ("masac", "vmas/custom", "gru"),
    ("masac", "game/mixed", "mlp"),
    ("masac", "vmas/simple", "mlp"),
    ("qmix", "vmas/custom", "gru"),
    ("qmix", "game/memory", "mlp"),
]


def make(algo, task, model, device="cpu"):
    torch.manual_seed(0)
    overrides = [f"algo={algo}", "task=game/mixed", f"model={model}", f"device={device}"]
    config = load_config(overrides + ["model.previous_action=true"] * (model == "gru"))
    actions = "discrete" if algo == "qmix" else "auto"
    env = trl_marl.make_env(task, num_envs=5, actions=actions, device=device, **TASKS[task])
    policy = build.policy(config, Roster.from_env(env))
    policy.set_epsilon(0.3)
    return trl_marl.prepare_env(env, policy), policy


def batches(collector, count=3, between=lambda: None):
    torch.manual_seed(1)
    return [(collector.rollout(), between())[0] for _ in range(count)], torch.get_rng_state()


def assert_alike(make_parts, between=lambda policy: None, steps=7, count=3, routes=None):
    results = []
    for compile in (True, False):
        env, policy = make_parts()
        collector = TeamCollector(env, policy, steps=steps, compile=compile)
        results.append(batches(collector, count, lambda policy=policy: between(policy)))
        if routes is not None:
            routes.append(collector.route)
        results[-1][0].append(collector.current_step)
    (ours, our_stream), (plain, plain_stream) = results
    for found, expected in zip(ours, plain, strict=True):
        assert_near(found, expected)
        for key in expected.keys(True):
            assert found[key].shape == expected[key].shape
    assert torch.equal(our_stream, plain_stream)
    return ours


@pytest.mark.parametrize(("algo", "task", "model"), CASES)
def test_batches_equal_the_plain_ones(algo, task, model, caplog):
    @torch.no_grad()
    def learn(policy):
        for weight in policy.parameters():
            weight.mul_(1.3)
        policy.set_epsilon(0.6)

    done = assert_alike(lambda: make(algo, task, model), learn)[1]["next", "done"]
    assert done.any() and not done.all()
    assert not caplog.records or max(x.levelno for x in caplog.records) < logging.WARNING


@pytest.mark.parametrize("algo", ["mappo", "maddpg", "masac", "qmix"])
def test_no_python_runs_between_the_steps(algo, monkeypatch):
    collector = TeamCollector(*make(algo, "vmas/custom", "gru"), steps=8, compile=True)
    batches(collector, 2)
    handed_over, player = [], tape._player()

    def counting(*arguments):
        handed_over.append(code := player(*arguments))
        return code

    monkeypatch.setattr(tape, "_player", lambda: counting)
    assert collector.rollout()["next", "done"].any(0).sum() > 2
    assert handed_over == [1, 0]  # the first step, and the end


@pytest.mark.parametrize("threads", [2, 3])
def test_threads_change_no_bit_of_a_batch(threads, monkeypatch):
    def collected():
        env = make_vmas_env("navigation", num_envs=37, max_steps=5, kwargs={"n_agents": 2})
        config = load_config(["algo=mappo", "task=game/mixed", "device=cpu"])
        torch.manual_seed(0)
        policy = build.policy(config, Roster.from_env(env))
        return [x.to_dict() for x in batches(TeamCollector(env, policy, steps=7, compile=True))[0]]

    expected = collected()
    monkeypatch.setattr("trl_marl.envs.vmas.compiler.cpu_kernel._LEAST_SHARE", 1)
    monkeypatch.setattr(tape, "_LEAST_ROWS", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_identical(collected(), expected)


@pytest.mark.parametrize("task", TASKS)
def test_a_restored_collector_goes_on_bit_for_bit(task):
    first, second = (
        TeamCollector(*make("mappo", task, "gru"), steps=4, compile=True) for _ in "ab"
    )
    batches(first, 1)
    torch.save(first.state_dict(), saved := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert_identical(*([x.to_dict() for x in batches(each)[0]] for each in (first, second)))


class Own(TensorDictModuleBase):
    """A policy that is the function ``act(self, step)``."""

    in_keys, out_keys, gain, calls = (OBSERVATION,), (ACTION,), 0.5, 0

    def __init__(self, act):
        super().__init__()
        self.act = act

    def forward(self, step):
        return self.act(self, step)


def steer(self, step):
    return step.set(ACTION, (self.gain * step[OBSERVATION][..., :2]).tanh())


def recall(self, step):
    total = step.get("total", torch.zeros(5, 1, 1)) + step[OBSERVATION][..., :1]
    return step.update({"total": total, ACTION: total.sin().expand(5, 1, 2)})


def squash(self, step):
    return steer(self, step.set(OBSERVATION, step[OBSERVATION].tanh()))


def shorten(self, step):
    return steer(self, step.set(OBSERVATION, step[OBSERVATION][..., :3]))


def choose(self, step):
    odds = step[OBSERVATION][:, 0].softmax(-1)
    return step.set(ACTION, (odds.multinomial(2)[:, None] / 9 + torch.rand(5, 1, 2) / 9).double())


def count(self, step):
    self.calls += 1
    return step.set(ACTION, torch.full((5, 1, 2), 1 / self.calls))


def branch(self, step):
    return step.set(ACTION, torch.full((5, 1, 2), 0.5 if step[OBSERVATION].sum() > 0 else -0.5))


def branch_later(self, step):
    return (branch if "mark" in step else steer)(self, step).set("mark", torch.ones(5))


def edit(self, step):
    step[OBSERVATION].mul_(0.5)
    return steer(self, step)


def own(act):
    env = trl_marl.make_env("vmas/custom", num_envs=5, **TASKS["vmas/custom"])
    return env, Own(act)


@pytest.mark.parametrize("act", [steer, recall, squash, shorten, choose])
def test_a_users_policy_is_recorded(act, caplog):
    assert_alike(lambda: own(act))
    assert "rollout" not in caplog.text


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (count, "changes `calls` in Python"),
        (branch, "reads a tensor's values"),
        (branch_later, "reads a tensor's values"),
        (edit, "in place"),
    ],
)
def test_one_that_cannot_be_falls_back_with_one_line(act, reason, caplog):
    assert_alike(lambda: own(act))
    (line,) = [x.message for x in caplog.records if "rollout" in x.message]
    assert line.startswith("The rollout is not compiled, because") and reason in line


def test_a_number_that_python_changes_is_followed(caplog):
    assert_alike(lambda: own(steer), lambda policy: setattr(policy, "gain", policy.gain * -2))
    assert "recorded again whenever" in caplog.text


class Forgetful(Clocks):
    """It reads more than actions from a step, and draws from torch's global generator."""

    def _step(self, tensordict):
        outcome = super()._step(tensordict)
        outcome["movers", "reward"] = tensordict["movers", "observation"] + torch.rand(3, 2, 1)
        return outcome


def test_a_users_env_gets_whole_steps_and_its_turn_at_the_generator():
    def parts():
        env = Forgetful()
        actions = env.full_action_spec.zero().flatten_keys(".").values()

        def act(state):
            movers, *others = actions
            return movers + torch.rand(3, 2, 2), *(x.clone() for x in others)

        return env, TensorDictModule(act, ["state"], list(env.full_action_spec.keys(True, True)))

    assert_alike(parts)


@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.parametrize(("task", "must_restart"), [("vmas/custom", False), ("game/memory", True)])
def test_an_evaluation_is_the_plain_one(task, must_restart, sample):
    results = []
    for compile in (True, False):
        env, policy = make("mappo", task, "gru")
        settings = {"must_restart": must_restart, "sample": sample, "compile": compile}
        judge = Evaluator(lambda _, env=env: env.base_env, policy, seed=3, max_steps=20, **settings)
        results.append(judge(12))
        assert judge(12) == results[-1]
        assert [x.compiler.histories[0].calls > 0 for x in judge._rollouts.values() if compile] == [
            True
        ] * compile
    assert results[0].steps == results[1].steps
    assert results[0].by_episode.keys() == results[1].by_episode.keys()
    for name, column in results[1].by_episode.items():
        assert results[0].by_episode[name] == pytest.approx(column, abs=1e-4)
