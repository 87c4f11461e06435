import json
import random
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from mpe2 import simple_spread_v4
from torchrl.envs.utils import check_env_specs

from tests.envs.external import family
from tests.envs.external.family import Careless, Echo, Relay
from trl_marl.envs.check import check_env
from trl_marl.envs.external import make_external_env
from trl_marl.envs.external.codec import Codec
from trl_marl.errors import UsageError
from trl_marl.team import Roster, flatten_observation

custom = partial(make_external_env, "pettingzoo", "custom")

TRAITS = [
    {},
    {"n_agents": 1},
    {"n_agents": 3, "unlike": True},
    {"dicts": True},
    {"masks": "observation"},
    {"masks": "observation", "dicts": True},
    {"masks": "info", "unlike": True},
    {"state": True},
    {"leaves": True},
    {"joins": True, "masks": "info"},
    {"dtype": "float64"},
    {"dtype": "int64"},
    {"bounds": [-0.1, 3.3], "unlike": True},
    {"bounds": ["-inf", "inf"]},
    {"bounds": [0, "inf"]},
]


def expert(env):
    def act(td):
        for name, group in env.groups.items():
            bit = flatten_observation(td[name, "observation"], 2)[..., 1]
            wide = bit.unsqueeze(-1).expand(-1, -1, group.action.components)
            td[name, "action"] = wide if group.action.continuous else bit.long()
        return td

    return act


@pytest.mark.parametrize("traits", TRAITS, ids=str)
def test_an_expert_earns_one_under_every_trait(traits):
    env = custom(factory=Relay, num_envs=5, kwargs=traits)
    assert dict(Roster.from_env(env)) == env.groups
    data = env.rollout(6, expert(env), break_when_any_done=False)
    assert data["next", "truncated"][0].flatten().tolist() == [False, False, True] * 2
    assert not data["next", "terminated"].any()
    for name in env.groups:
        returns = data["next", name, "reward"].sum(1) / 2
        torch.testing.assert_close(returns, torch.ones_like(returns))
    assert "truncated" in check_env(env, steps=9)
    if "masks" not in traits and "bounds" not in traits:
        check_env_specs(env, seed=None)


def test_unlike_agents_under_one_name_are_grouped_by_their_spaces():
    env = custom(factory=family.combined)
    assert env.group_map == {
        "runner_group0": ["runner_0", "runner_1"],
        "runner_group1": ["runner_2"],
    }
    start = env.reset()
    assert start["runner_group1", "observation", "cue"].shape == (1, 1, 3)
    assert start["runner_group1", "observation", "time", "step"].tolist() == [[[1, 0, 0, 0]]]
    assert start["runner_group0", "action_mask"].tolist() == [[[True, True, False]] * 2]
    assert start["runner_group1", "action_mask"].tolist() == [[[True, True, True, False]]]


def test_alive_follows_leaving_and_joining_and_outlasts_the_time_limit():
    env = custom(factory=Relay, kwargs={"n_agents": 3, "leaves": True, "joins": True})
    data = env.rollout(4, expert(env), break_when_any_done=False)[0]
    assert data["runner", "alive"][..., 0].int().tolist() == [
        *([1, 1, 0], [1, 1, 1], [0, 1, 1]),
        [1, 1, 0],
    ]
    assert data["next", "runner", "alive"][:3, :, 0].int().tolist() == [
        *([1, 1, 1], [0, 1, 1], [0, 1, 1])
    ]
    absent = ~data["runner", "alive"][..., 0]
    assert (data["next", "runner", "reward"][absent] == 0).all()
    # The step that ends an episode holds its last observation, not the next episode's first.
    assert data["next", "runner", "observation"][2, 1, -1] == 3


def test_the_episode_terminates_when_the_last_agent_leaves():
    env = custom(factory=Relay, kwargs={"n_agents": 1, "leaves": True}, max_steps=2)
    last = env.rollout(5)["next"][0, -1]
    assert (last["terminated"], last["truncated"], last["runner", "alive"]) == (True, False, False)


def test_max_steps_truncates_an_endless_env():
    data = custom(factory=Echo, max_steps=2).rollout(4, break_when_any_done=False)["next"]
    assert data["truncated"].flatten().tolist() == [False, True] * 2
    assert data["solo", "alive"].all()


def test_a_partial_reset_restarts_only_the_chosen_copies():
    env = custom(factory=Relay, num_envs=2)
    _, data = env.step_and_maybe_reset(env.rand_action(env.reset()))
    data = env.reset(data.set("_reset", torch.tensor([[True], [False]])))
    assert data["runner", "observation"][:, 0, -1].tolist() == [0, 1]
    assert env.step(env.rand_action(data))["next", "runner", "observation"][:, 0, -1].tolist() == [
        *(1, 2)
    ]


leaf_spaces = st.sampled_from(
    [
        spaces.Box(-1, 1, (2, 3), np.float64),
        spaces.Box(0, 9, (), np.int32),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([2, 3], start=[1, 5]),
        spaces.MultiBinary(4),
    ]
)
nested_spaces = st.recursive(
    leaf_spaces,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(
            lambda parts: spaces.Dict(sorted(parts.items()))
        )
    ),
    max_leaves=5,
)


@given(nested_spaces)
def test_observations_equal_gymnasiums_own_flattening(space):
    space.seed(0)
    echo = Echo(observation=space)
    env = custom(factory=lambda: echo)
    seen = flatten_observation(env.reset()["solo", "observation"], 2)[0, 0]
    np.testing.assert_allclose(seen, spaces.flatten(space, echo.shown), rtol=1e-6)
    assert Roster.from_env(env)["solo"] == env.groups["solo"]
    codec = env.codecs["solo"]
    assert Codec.from_description(json.loads(json.dumps(codec.describe()))) == codec


@pytest.mark.parametrize(
    ("space", "action", "sent"),
    [
        (spaces.Discrete(3, start=-1), 0, -1),
        (spaces.MultiDiscrete([[2, 3]], start=[[1, 5]]), [1, 2], [[2, 7]]),
        (spaces.MultiBinary(2), [1, 0], [1, 0]),
        (spaces.Tuple([spaces.Discrete(2), spaces.Discrete(4)]), [1, 3], [1, 3]),
        (spaces.Box(-0.1, 0.1, (2, 1), np.float64), [0.1, -0.1], [[0.1], [-0.1]]),
    ],
)
def test_actions_arrive_in_the_envs_own_form(space, action, sent):
    echo = Echo(action=space)
    env = custom(factory=lambda: echo)
    env.step(env.reset().set(("solo", "action"), torch.tensor([[action]])))
    assert np.asarray(echo.sent).tolist() == sent


@pytest.mark.parametrize("actions", ["discrete", "continuous"])
def test_mpe_equals_the_bare_env(actions):
    env = make_external_env("pettingzoo", "simple_spread", actions=actions, max_steps=30)
    bare = simple_spread_v4.parallel_env(continuous_actions=actions == "continuous", max_cycles=30)
    seen, _ = bare.reset(seed=env.batch.next_seeds[0])
    data = env.rollout(99)[0]
    for step in data:
        np.testing.assert_array_equal(step["agent", "observation"], list(seen.values()))
        seen, rewards, *_ = bare.step(dict(zip(seen, step["agent", "action"].numpy(), strict=True)))
        paid = step["next", "agent", "reward"][:, 0]
        np.testing.assert_allclose(paid, list(rewards.values()), rtol=1e-6)
        np.testing.assert_array_equal(step["next", "state"], bare.state())
    assert (len(data), bare.agents) == (30, [])
    assert data["next", "truncated"][-1]
    assert env.draw().shape == (700, 700, 3)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("simple_reference", {"agent": 2}),
        ("simple_speaker_listener", {"speaker": 1, "listener": 1}),
        ("simple_tag", {"adversary": 3, "agent": 1}),
    ],
)
def test_mpe_groups_and_the_preferred_kind(name, sizes):
    for prefer, kind in [(("continuous",), "continuous"), (("discrete",), "discrete")]:
        env = make_external_env("pettingzoo", name, prefer=prefer)
        assert {name: group.size for name, group in env.groups.items()} == sizes
        assert {group.action.kind for group in env.groups.values()} == {kind}
        check_env_specs(env, seed=None)


@pytest.mark.parametrize("factory", [Relay, Careless])
def test_an_env_has_its_own_seeded_stream(factory):
    def globals_now():
        return random.getstate(), str(np.random.get_state()), torch.get_rng_state().tolist()

    def start(env):
        return env.reset()[next(iter(env.groups)), "observation"]

    np.random.seed(0)
    np.random.randn()  # leaves the second draw of a pair in the state
    before = globals_now()
    first, same, other = (custom(factory=factory, num_envs=16, seed=seed) for seed in (1, 1, 2))
    episode = start(first)
    assert not torch.equal(episode, start(other))
    assert torch.equal(episode, start(same))
    assert not torch.equal(episode, start(first))
    assert len(episode.unique(dim=0)) > 1
    first.set_seed(7), other.set_seed(7)
    assert torch.equal(start(first), start(other))
    assert globals_now() == before


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("nan", "'observation.cue' of agent 'runner_1' is NaN"),
        ("infinite_reward", "'reward' of agent 'runner_1' is infinite"),
        (
            "shape",
            r"'observation.cue' of agent 'runner_1' has shape \[1\], but its space says \[2\]",
        ),
        ("range", "'observation.time.step' of agent 'runner_1' is -1, which is outside"),
        ("no_observation", "'observation' of agent 'runner_1' is missing"),
        ("no_reward", "'reward' of agent 'runner_1' is missing"),
        ("stuck", "'action_mask' of agent 'runner_1' leaves no legal action"),
        ("short_mask", "'action_mask' of agent 'runner_1' has 1 entries for 3 choices"),
    ],
)
def test_a_fault_names_the_agent_key_and_step(fault, message):
    env = custom(factory=Relay, kwargs={"dicts": True, "masks": "info", "fault": fault})
    with pytest.raises(UsageError, match=f"At step 2 of env 0, {message}"):
        check_env(env)


def test_an_empty_mask_is_no_fault_on_the_last_step():
    env = custom(factory=Relay, kwargs={"masks": "info", "fault": "stuck"}, max_steps=2)
    assert env.rollout(2, expert(env))["next", "runner", "action_mask"].any(-1).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factory": simple_spread_v4.env}, "turn-based"),
        ({"factory": lambda: Echo(spaces.Text(3))}, "Text observations"),
        ({"factory": lambda: Echo(action=spaces.Dict(a=spaces.Discrete(2)))}, "dict actions"),
        ({"factory": family.TupleRelay}, "Use task=gymnasium/custom"),
        ({"factory": lambda: 3}, "returned a int"),
        ({"factory": Relay, "kwargs": {"unlik": True}}, "Did you mean 'unlike'"),
        ({"factory": "mpe2.simple_v3:parallel_env", "kwargs": {"x": 1}}, "no argument 'x'"),
        ({"factory": lambda size: Echo()}, "Set task.kwargs.size"),
        ({"factory": Relay, "actions": "continuous"}, "has discrete actions"),
        ({"factory": Relay, "kwargs": {"bounds": [0, 1], "masks": "info"}}, "continuous actions"),
        ({"factory": f"{family.__file__}:Rely"}, "Did you mean 'Relay'"),
        ({"factory": "nowhere.py:make"}, "does not exist"),
        ({"factory": "no_such_module:make"}, "module 'no_such_module'"),
        ({"factory": "envs.py"}, "FILE.py:NAME"),
        ({}, "task.factory=FILE.py:NAME"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(options, message):
    with pytest.raises(UsageError, match=message):
        custom(**options)


def test_copies_must_be_alike():
    sizes = iter([1, 2])
    with pytest.raises(UsageError, match="copies of this env differ"):
        custom(factory=lambda: Relay(next(sizes)), num_envs=2)


def test_named_tasks_suggest_names_and_arguments():
    with pytest.raises(UsageError, match="Did you mean 'simple_spread'"):
        make_external_env("pettingzoo", "simple_spread_v3")
    with pytest.raises(UsageError, match="Did you mean 'local_ratio'"):
        make_external_env("pettingzoo", "simple_spread", kwargs={"local_ration": 1})


def test_an_env_that_draws_nothing_says_so():
    with pytest.raises(UsageError, match="cannot be drawn"):
        custom(factory=Echo).draw()
