"""Returns of collected and evaluated episodes, against plain loops and known answers."""

import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import trl_marl
from tests.run.support import NO_POOL, rows, train
from trl_marl import build, cli
from trl_marl.build.playing import EvaluationEnvs
from trl_marl.config import load_config
from trl_marl.envs.base import TeamEnv
from trl_marl.errors import RunError
from trl_marl.modules import TeamPolicy
from trl_marl.run.evaluation import Evaluator
from trl_marl.run.policies import PolicyFiles
from trl_marl.run.returns import EpisodeReturns
from trl_marl.team import ActionSpace, Group, Roster

ACTION = ActionSpace("discrete", (2,))
GROUPS = [Group("a", ("a_0", "a_1", "a_2"), 1, ACTION), Group("b", ("b_0",), 1, ACTION)]


class Countdown(TeamEnv):
    """Copy i ends after ``lengths[i]`` steps. Group a gets ``pay`` a step, and group b nothing."""

    def __init__(self, lengths, pay=1.0):
        super().__init__(GROUPS, num_envs=len(lengths), device="cpu")
        self.lengths, self.pay = torch.tensor(lengths)[:, None], pay
        self.age = torch.zeros_like(self.lengths)

    def observe(self):
        return {g.name: {"observation": torch.zeros(self.num_envs, g.size, 1)} for g in GROUPS}

    def _reset(self, data):
        self.age = self.age * (~data["_reset"] if data is not None and "_reset" in data else 0)
        return self.pack(self.observe())

    def _step(self, data):
        self.age = self.age + 1
        done, entries = self.age >= self.lengths, self.observe()
        for name, pay in (("a", self.pay), ("b", 0.0)):
            entries[name]["reward"] = entries[name]["observation"] + pay
        return self.pack(entries | {"done": done, "terminated": done, "truncated": done & False})

    def _set_seed(self, seed):
        pass


class Noisy(TeamPolicy):
    """Draws from every global generator."""

    def __init__(self):
        super().__init__([])

    def forward(self, data):
        for group in GROUPS:
            data[group.name, "action"] = torch.randint(2, (len(data), group.size))
        random.random()
        np.random.rand()
        return data


def evaluate(env, episodes, max_steps=100, **options):
    return Evaluator(lambda _: env, Noisy(), seed=0, max_steps=max_steps, **options)(episodes)


@pytest.mark.parametrize("must_restart", [True, False])
def test_short_episodes_are_not_favoured_and_agents_weigh_equally(must_restart):
    result = evaluate(Countdown([1, 9]), episodes=6, must_restart=must_restart)
    assert result.groups == {"a": 5.0, "b": 0.0}
    assert (result.mean_return, result.std) == (5 * 3 / 4, 4 * 3 / 4)
    assert (result.episodes, result.episode_length) == (6, 5)


def test_exactly_the_episodes_asked_for_count():
    assert evaluate(Countdown([1, 10]), episodes=3).episode_length == 4


def test_episodes_without_end_are_cut_with_a_warning(caplog):
    assert evaluate(Countdown([2, 10**9]), episodes=2, max_steps=20).episode_length == 11
    assert "eval.max_steps" in caplog.text


def test_a_nan_reward_is_an_error():
    with pytest.raises(RunError, match="non-finite reward"):
        evaluate(Countdown([2], pay=float("nan")), episodes=1)


def test_evaluation_leaves_the_global_generators_alone():
    def draws(action):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        action()
        return random.random(), np.random.rand(), torch.rand(1).item()

    assert draws(lambda: evaluate(Countdown([3]), 1)) == draws(lambda: None)


@given(seed=st.integers(0, 1000), steps=st.integers(1, 5), ends=st.floats(0, 1))
def test_collected_returns_equal_a_loop(seed, steps, ends):
    torch.manual_seed(seed)
    tracker = EpisodeReturns(Roster(GROUPS), 3, torch.device("cpu"))
    running = torch.zeros(3, 2)
    for _ in range(4):
        outcome = {g.name: {"reward": torch.randn(3, steps, g.size, 1)} for g in GROUPS}
        outcome["done"] = torch.rand(3, steps, 1) < ends
        expected = torch.zeros(3)
        for env, time in np.ndindex(3, steps):
            running[env] += torch.stack([outcome[g]["reward"][env, time].mean() for g in "ab"])
            if outcome["done"][env, time]:
                expected += torch.cat([torch.ones(1), running[env]])
                running[env] = 0
        found = tracker.add(TensorDict({"next": outcome}, [3, steps]))
        torch.testing.assert_close(found.float(), expected)


@pytest.mark.parametrize(("ranked", "kept"), [(True, 2), (False, 3)])
def test_the_best_policy_is_kept_unless_there_are_several_teams(tmp_path, ranked, kept):
    policy = torch.nn.Linear(1, 1)
    files = PolicyFiles(tmp_path, policy, ranked)
    for frames, mean_return in ((1, 0.0), (2, 5.0), (3, 1.0)):
        policy.bias.data.fill_(frames)
        files.consider(frames, mean_return)
    files.save(3)
    biases = [torch.load(tmp_path / f)["weights"]["bias"] for f in ("best_policy.pt", "policy.pt")]
    assert biases == [kept, 3]


@pytest.mark.parametrize("model", ["mlp", "gru"])
def test_evaluate_repeats_the_last_row(tmp_path, capsys, model):
    extra = [f"model={model}", "task.max_steps=5", "task.kwargs.shape_agent_rew=true", NO_POOL]
    run = train(tmp_path / "run", task="vmas/simple_tag", extra=extra)

    def evaluated(*options):
        assert cli.main(["evaluate", str(run), "--json", "--episodes", "4", *options]) == 0
        return json.loads(capsys.readouterr().out)

    result, last = evaluated(), rows(run)[-1]
    assert result["return"] == float(last["eval/return"]) != evaluated("--seed", "5")["return"]
    assert result["groups"] == {g: float(last[f"eval/return/{g}"]) for g in ("adversary", "agent")}
    assert result["episodes"] == 4
    assert evaluated("--best") == result  # Two teams: the latest stands for the best.


def test_a_recurrent_evaluation_equals_a_torchrl_rollout():
    config = load_config(["algo=mappo", "task=vmas/simple_spread", "model=gru", "device=cpu"])
    env = trl_marl.make_env(config.task.name, num_envs=3, max_steps=6)
    policy = build.policy(config, Roster.from_env(env))
    for weight in policy.parameters():
        weight.data.normal_(std=0.3)
    result = Evaluator(lambda _: env, policy, seed=4, max_steps=9, must_restart=False)(3)
    env.set_seed(4)
    steps = trl_marl.prepare_env(env, policy).rollout(9, policy.deterministic())
    expected = steps["next", "agents", "reward"].sum(1).mean().item()
    assert result.mean_return == pytest.approx(expected)


def test_a_goal_that_a_batch_shares_is_drawn_many_times():
    config = load_config(["algo=mappo", "task=vmas/simple_speaker_listener", "device=cpu"])
    assert EvaluationEnvs(config)(200).batch_size == (10,)


@pytest.mark.parametrize("model", ["mlp", "gru"])
def test_a_loaded_policy_drives_our_env_and_torchrls(tmp_path, model):
    from torchrl.envs import ExplorationType, VmasEnv, set_exploration_type

    extra = [f"model={model}", "task.max_steps=5", "task.kwargs.n_agents=2", NO_POOL]
    run = train(tmp_path / "run", task="vmas/navigation", iterations=1, extra=extra)
    policy = trl_marl.load_policy(run)
    ours = trl_marl.make_env("vmas/navigation", num_envs=3, kwargs={"n_agents": 2})
    for env in (ours, VmasEnv("navigation", num_envs=3, n_agents=2)):
        if model == "gru":
            with pytest.raises((ValueError, KeyError), match="prepare_env"):
                env.rollout(2, policy)
        with set_exploration_type(ExplorationType.RANDOM):
            steps = trl_marl.prepare_env(env, policy).rollout(3, policy)
            again = policy(steps[:, 0].exclude(("agents", "action")))
        assert steps["agents", "action"].shape == (3, 3, 2, 2)
        torch.testing.assert_close(again["agents", "action"], steps["agents", "action"][:, 0])
