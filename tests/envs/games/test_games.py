import io
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchrl.envs.utils import check_env_specs

from trl_marl.envs.games import GAMES, make_game
from trl_marl.errors import RunError, UsageError
from trl_marl.team import Roster

PLAIN = ("match", "memory", "masks", "dying", "unlike", "mixed")


def cases(names):
    return [(name, kind) for name in names for kind in GAMES[name].kinds]


class Expert:
    """Plays the plain games from observations and masks alone, as docs/games.md describes them."""

    def __init__(self, env, remembers=True, obeys_masks=True):
        self.groups, self.remembers, self.obeys_masks = env.groups, remembers, obeys_masks
        self.first = {}

    def __call__(self, td):
        for name, group in self.groups.items():
            seen, space = td[name, "observation"], group.action
            if self.remembers:
                seen = self.first.setdefault(name, seen)
            sizes = [2] * space.components if space.continuous else list(space.choices)
            cue = torch.stack([p.argmax(-1) for p in seen[..., : sum(sizes)].split(sizes, -1)], -1)
            if space.continuous:
                low, high = torch.tensor(space.low), torch.tensor(space.high)
                cue = low + (high - low) * (0.25 + 0.5 * cue)
            elif group.has_action_mask and self.obeys_masks:
                closed = ~td[name, "action_mask"].all(-1, keepdim=True)
                cue = (cue + closed) % torch.tensor(sizes)
            td[name, "action"] = cue.squeeze(-1) if space.kind == "discrete" else cue
        return td


def random_legal(env):
    def act(td):
        td = env.rand_action(td)
        for name, group in env.groups.items():
            if group.has_action_mask:
                masks = td[name, "action_mask"].split(group.action.choices, -1)
                picks = torch.stack([(torch.rand(m.shape) + m).argmax(-1) for m in masks], -1)
                td[name, "action"] = picks.view_as(td[name, "action"])
        return td

    return act


def agent_returns(env, policy):
    episode = env.rollout(20, policy)
    assert episode["next", "done"][:, -1].all()
    return torch.cat([episode["next", name, "reward"].sum(1) for name in env.groups], 1)


@pytest.mark.parametrize(("name", "kind"), cases(PLAIN))
def test_an_expert_earns_one_and_random_play_far_less(name, kind):
    env = make_game(name, num_envs=500, actions=kind)
    returns = agent_returns(env, Expert(env))
    torch.testing.assert_close(returns, torch.full_like(returns, env.best_return))
    guesses = agent_returns(env, random_legal(env))
    assert guesses.max() <= 1 + 1e-6
    assert guesses.mean() < 0.75


@pytest.mark.parametrize(("name", "kind"), cases(GAMES))
def test_data_fits_the_specs_and_the_groups(name, kind):
    env = make_game(name, num_envs=3, actions=kind)
    assert dict(Roster.from_env(env)) == env.groups
    data = env.rollout(7, random_legal(env), break_when_any_done=False)
    for step in data.unbind(1):
        assert env.observation_spec.is_in(step["next"].select(*env.observation_spec.keys(True)))
    if not any(group.has_action_mask for group in env.groups.values()):
        check_env_specs(env, seed=None)


def test_memory_cannot_be_played_or_passed_on_without_memory():
    env = make_game("memory", num_envs=2000, actions="discrete")
    assert agent_returns(env, Expert(env, remembers=False)).mean() == pytest.approx(0.5, abs=0.04)
    later = env.rollout(5)["agents", "observation"][:, 1:]
    assert (later == later[:1, :, :1]).all()


def test_an_illegal_action_raises():
    env = make_game("masks", num_envs=2, actions="multidiscrete")
    with pytest.raises(RunError, match="agent_0' of env 0 took the illegal action"):
        env.rollout(2, Expert(env, obeys_masks=False))


@pytest.mark.parametrize("name", ["dying", "mixed"])
def test_exactly_one_agent_dies_and_then_gets_nothing(name):
    env = make_game(name, num_envs=60, actions="discrete")
    data = env.rollout(2, random_legal(env))
    alive, after, reward = (
        torch.cat([data[(*prefix, group, key)] for group in env.groups], 2).squeeze(-1)
        for prefix, key in [((), "alive"), (("next",), "alive"), (("next",), "reward")]
    )
    assert alive[:, 0].all()
    assert ((~alive[:, 1]).sum(-1) == 1).all()
    assert (~alive[:, 1]).any(0).all()
    assert (after[:, 1] == alive[:, 1]).all()
    assert (reward[~alive] == 0).all()


def test_unlike_groups_get_unlike_kinds_only_if_the_algorithm_takes_both():
    def kinds(**options):
        return [group.action.kind for group in make_game("unlike", **options).groups.values()]

    assert kinds(prefer=("continuous", "discrete")) == ["continuous", "discrete"]
    assert kinds(prefer=("discrete", "multidiscrete")) == ["discrete", "discrete"]
    assert kinds(actions="continuous") == ["continuous", "continuous"]


def test_mixed_has_both_states_and_optional_rivals():
    roster = Roster.from_env(make_game("mixed", kwargs={"teams": True}))
    assert roster.teams == (("scouts",), ("carriers",))
    assert all(group.state_size > roster.state_size > 0 for group in roster.values())
    assert len(Roster.from_env(make_game("mixed")).teams) == 1


def play(name, *joints, **options):
    env = make_game(name, num_envs=len(joints[0]), **options)
    moves = iter(joints)
    return env.rollout(9, lambda td: td.set(("agents", "action"), torch.tensor(next(moves))))


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("xor", [0, 1, 1, 0]),
        ("simultaneous", [0, 2, 2, -1]),
        ("non_monotonic", [8, -12, -12, -12, 0, 0, -12, 0, 0]),
    ],
)
def test_matrix_games_pay_their_tables(name, table):
    joints = list(itertools.product(range(int(len(table) ** 0.5)), repeat=2))
    rewards = play(name, joints)["next", "agents", "reward"]
    assert rewards.view(-1, 2).T.tolist() == [table, table]
    assert GAMES[name].best_return == max(table)


def test_xor_pays_two_splits_of_many_agents():
    joints = list(itertools.product(range(2), repeat=4))
    paid = play("xor", joints, kwargs={"n_agents": 4})["next", "agents", "reward"][:, 0, 0, 0]
    assert [joints[i] for i in paid.nonzero()] == [(0, 0, 1, 1), (1, 1, 0, 0)]


def test_two_step_pays_seven_or_the_matrix():
    second = list(itertools.product(range(2), repeat=2)) * 2
    data = play("two_step", [(0, 1)] * 4 + [(1, 0)] * 4, second)
    assert data["next", "agents", "reward"][:, :, 0, 0].T.tolist() == [
        [0] * 8,
        [7, 7, 7, 7, 0, 1, 1, 8],
    ]


def test_product_pays_the_product():
    assert play("product", [[[0.5], [-0.5]]])["next", "agents", "reward"].unique() == -0.25


def test_the_hidden_bit_is_in_the_state_only():
    data = make_game("hidden_bit", num_envs=1000).rollout(1)
    reward = data["next", "agents", "reward"][..., 0, 0]
    assert torch.equal(reward, data["state"][..., 1])
    assert reward.mean() == pytest.approx(0.5, abs=0.06)
    assert data["agents", "observation"].unique().numel() == 1


@pytest.mark.parametrize(("max_steps", "length"), [(None, 5), (3, 3)])
def test_truncation_never_terminates(max_steps, length):
    env = make_game("truncation", max_steps=max_steps)
    data = env.rollout(2 * length, break_when_any_done=False)["next"]
    assert data["truncated"].flatten().tolist() == ([False] * (length - 1) + [True]) * 2
    assert not data["terminated"].any()
    assert data["agents", "reward"][0, :length, 0].sum() == env.best_return == length


def test_a_partial_reset_leaves_the_other_envs():
    env = make_game("memory", num_envs=2)
    _, data = env.step_and_maybe_reset(env.rand_action(env.reset()))
    before = data["state"].clone()
    data = env.reset(data.set("_reset", torch.tensor([[True], [False]])))
    assert torch.equal(data["state"][1], before[1])
    clock = env.step(env.rand_action(data))["next", "state"][:, -1]
    assert clock.tolist() == [0.25, 0.5]


@given(st.sampled_from(["memory", "mixed", "hidden_bit", "two_step"]), st.integers(0, 6))
def test_a_restored_game_continues_exactly(name, steps):
    env, other = (make_game(name, num_envs=4, seed=seed) for seed in (0, 1))
    data = env.reset()
    for _ in range(steps):
        _, data = env.step_and_maybe_reset(random_legal(env)(data))
    file = io.BytesIO()
    torch.save(env.snapshot(), file)
    other.restore(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for _ in range(6):
        data = random_legal(env)(data)
        copy = other.step_and_maybe_reset(data.clone())[1]
        _, data = env.step_and_maybe_reset(data)
        assert (copy == data).all()


def test_a_game_has_its_own_random_stream():
    before = torch.get_rng_state()
    starts = [make_game("match", num_envs=20, seed=seed).reset() for seed in (1, 1, 2)]
    assert torch.equal(torch.get_rng_state(), before)
    assert (starts[0] == starts[1]).all()
    assert (starts[0] != starts[2]).any()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mach", {}, "Did you mean 'match'"),
        ("match", {"kwargs": {"n_agent": 3}}, "Did you mean 'n_agents'"),
        ("match", {"kwargs": {"n_agents": 0}}, "1 or more"),
        ("mixed", {"kwargs": {"teams": "no"}}, "true or false"),
        ("xor", {"kwargs": {"n_agents": 3}}, "even"),
        ("masks", {"actions": "continuous"}, "discrete or multidiscrete actions"),
        ("memory", {"max_steps": 3}, "lasts 5 steps"),
    ],
)
def test_mistakes_are_refused(name, options, message):
    with pytest.raises(UsageError, match=message):
        make_game(name, **options)
