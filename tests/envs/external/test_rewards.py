"""A reward for the whole team is whole, whoever has died; and rewards that do not fit are named."""

from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torchrl.data import Composite, Unbounded
from torchrl.envs import Transform, TransformedEnv

import trl_marl
from tests.envs.external import idioms
from tests.envs.external.test_idioms import ones, task
from tests.run.support import rows, train
from trl_marl.cli import main
from trl_marl.envs.check import check_env
from trl_marl.envs.external import make_external_env
from trl_marl.envs.external.rewards import pay_the_absent
from trl_marl.envs.games import GAMES
from trl_marl.envs.payoffs import reward_warnings
from trl_marl.team import Roster


class PaysAll(idioms.Plain):
    def __init__(self, living, dead):
        super().__init__(["a_0", "a_1", "a_2"], leaver=True)
        self.living, self.dead = living, dead

    def pay(self, actions):
        rewards = dict(zip(self.possible_agents[1:], self.living, strict=True))
        return rewards | {"a_0": self.living[0] if "a_0" in actions else self.dead}


@pytest.mark.parametrize(
    ("living", "dead", "shared", "expected"),
    [
        ((5, 5), 5, False, 5),
        ((5, 5), -100, False, 0),
        ((5, 4), 5, False, 0),
        ((5, 5), float("nan"), False, 0),
        ((5, 5), None, False, 0),
        ((5, 5), None, True, 5),
    ],
)
def test_a_dead_agent_keeps_only_the_teams_reward(living, dead, shared, expected):
    factory = partial(PaysAll, living, dead)
    env = make_external_env("pettingzoo", "custom", factory=factory, shared_reward=shared)
    rewards = env.rollout(6, break_when_any_done=False)["next", "a", "reward"][0, :, :, 0]
    assert rewards[:, 0].tolist() == [5, expected, expected] * 2
    assert rewards[:, 1:].tolist() == [list(living)] * 6


def test_a_torchrl_reward_at_the_root_reaches_the_dead():
    class AtTheRoot(Transform):
        def _step(self, tensordict, outcome):
            return outcome.set("reward", outcome["agent"].pop("reward")[:, 0])

        def transform_reward_spec(self, spec):
            return Composite(reward=Unbounded((*spec.shape, 1)), shape=spec.shape)

    def factory(num_envs):
        inner = make_external_env("gymnasium", "custom", factory=idioms.Bridge, num_envs=num_envs)
        return TransformedEnv(inner, AtTheRoot())

    env = make_external_env("torchrl", "custom", factory=factory, num_envs=2)
    data = env.rollout(2, ones(env))[0, -1]
    assert data["agent", "alive"].flatten().tolist() == [True, True, False]
    assert data["next", "agent", "reward"].flatten().tolist() == [8, 8, 8]


agents = st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=3)


@given(st.dictionaries(st.sampled_from("abc"), agents, min_size=1))
def test_the_absent_are_paid_as_a_slow_loop_says(groups):
    tables = {name: torch.tensor([members]) for name, members in groups.items()}
    rewards = {name: table[..., :1].float() for name, table in tables.items()}
    settled = pay_the_absent(rewards, {name: x[..., 1:].bool() for name, x in tables.items()})
    earned = {name: {r for r, acted in members if acted} for name, members in groups.items()}
    for name, members in groups.items():
        models = [earned[name]] if earned[name] else list(earned.values())
        expected = [r if acted or {r} in models else 0 for r, acted in members]
        assert settled[name].flatten().tolist() == expected


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_happo_gives_up_an_agent_for_the_team(reduction, tmp_path):
    small = ["num_envs=16", "algo.steps=4", "frames=1600", "algo.lr=0.02", "algo.critic_lr=0.02"]
    small += ["algo.minibatches=1", "algo.epochs=2", "compile=false", "model.hidden=[8]"]
    small += ["eval.final_episodes=2", "eval.interval=1e6", f"task.team_reward={reduction}"]
    words = ["algo=happo", *task("Bridge", "gymnasium"), *small, f"out={tmp_path}"]
    assert main(["train", *words]) == 0
    assert float(rows(tmp_path)[-1]["eval/return"]) == 8


def test_check_says_when_a_shared_reward_would_be_learnt_wrongly(capsys):
    main(["check", *task("Bridge", "gymnasium"), "algo=mappo", "num_envs=1"])
    assert "algo.critic_output=team" in capsys.readouterr().out
    main(["check", *task("Bridge", "gymnasium"), "algo=happo", "num_envs=1"])
    assert "warning" not in capsys.readouterr().out
    for living, shared, warned in [((5, 5), False, True), ((5, 5), True, False), ((5, 4), 0, 0)]:
        factory = partial(PaysAll, living, None)
        env = make_external_env("pettingzoo", "custom", factory=factory, shared_reward=shared)
        assert ("task.shared_reward=true" in check_env(env, steps=6)) == warned


COMPETITIVE = ["simple_adversary", "simple_crypto", "simple_push", "simple_tag"]


@pytest.mark.parametrize("name", [*COMPETITIVE, "simple_world_comm", "simple_speaker_listener"])
def test_opposed_groups_are_named_unless_they_are_on_different_teams(name):
    env = trl_marl.make_env(f"pettingzoo/{name}", num_envs=4)
    assert "task.teams" not in check_env(env, steps=75)
    if name in COMPETITIVE:
        env.teams = None
        assert "set task.teams=[[" in check_env(env, steps=200)


@pytest.mark.parametrize("name", ["simple_adversary", "simple_push"])
def test_opposed_rewards_are_seen_within_a_few_episodes(name):
    env = trl_marl.make_env(f"vmas/{name}", num_envs=8)
    env.teams = None
    assert "set task.teams=[[adversary],[agent]]" in check_env(env, steps=110)


def test_independent_rewards_that_drift_are_not_opposed():
    roster = Roster.from_env(trl_marl.make_env("game/mixed"))
    generator = torch.Generator().manual_seed(0)
    for _ in range(50):
        steps = TensorDict(batch_size=[64, 16])
        for name, group in roster.items():
            speed = torch.randn(64, 16, group.size, 1, generator=generator).cumsum(1)
            steps["next", name, "reward"] = speed.cumsum(1)
        assert not reward_warnings(steps, roster, own_returns=True)


@pytest.mark.parametrize("name", GAMES)
def test_no_game_has_opposed_groups_in_one_team(name):
    assert "opposed" not in check_env(trl_marl.make_env(f"game/{name}", num_envs=32), steps=12)


def test_training_names_opposed_groups_once(tmp_path, capsys):
    extra = ["task.teams=[[adversary,agent]]", "num_envs=16"]
    train(tmp_path, "on_policy", "pettingzoo/simple_adversary", 16, extra)
    assert capsys.readouterr().err.count("set task.teams=[[adversary],[agent]]") == 1


@pytest.mark.parametrize(("blue", "warned"), [(-1, True), (1, False), (0, False)])
def test_rewards_that_mirror_each_other_need_no_variation(blue, warned):
    class Sides(idioms.Plain):
        def pay(self, actions):
            return {"red_0": 1, "blue_0": blue}

    env = make_external_env("pettingzoo", "custom", factory=lambda: Sides(["red_0", "blue_0"]))
    assert ("task.teams=[[red],[blue]]" in check_env(env, steps=3)) == warned


def test_rivals_in_one_group_are_named_to_a_team_learner():
    env = make_external_env("pettingzoo", "rps", num_envs=2)
    assert "group 'player' cancel" in check_env(env, steps=30)
    assert "warning" not in check_env(env, steps=30, own_returns=True)


def test_the_players_of_rps_are_two_teams():
    env = trl_marl.make_env("pettingzoo/rps", num_envs=2)
    assert env.teams == [["player_0"], ["player_1"]]
    assert "warning" not in check_env(env, steps=30)


class Duel(idioms.Plain):
    """Only the first agent has a say. It wins what the other two lose, one of them double."""

    def __init__(self):
        super().__init__(["a_0", "a_1", "a_2"])

    def pay(self, actions):
        return {"a_0": actions["a_0"], "a_1": -actions["a_0"], "a_2": -2 * actions["a_0"]}


def test_teams_may_name_agents_who_then_learn_for_their_own_side(tmp_path):
    extra = [f"task.factory={__name__}:Duel", "task.teams=[[a_0],[a]]", "algo.lr=0.05"]
    run = train(tmp_path, "on_policy", "pettingzoo/custom", 8, [*extra, "algo.epochs=3"])
    assert [rows(run)[-1][f"eval/return/{name}"] for name in ("a_0", "a")] == ["3.0", "-4.5"]
    assert trl_marl.load_numpy_policy(run)(Duel().reset()[0])["a_0"] == 1


def test_footballs_sides_are_two_teams():
    small = {"n_blue_agents": 2, "n_red_agents": 2}
    both = trl_marl.make_env("vmas/football", kwargs={**small, "ai_red_agents": False})
    assert both.teams == [["agent_blue"], ["agent_red"]]
