from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from torchrl.envs.utils import check_env_specs

from tests.envs.external.family import TupleRelay
from tests.envs.external.test_pettingzoo import expert
from trl_marl.envs.external import make_external_env
from trl_marl.errors import UsageError

make = partial(make_external_env, "gymnasium")
FORAGING = "Foraging-8x8-2p-2f-coop-v3"


def idle(td):
    return td.set(("agent", "action"), torch.zeros(td["agent"].shape, dtype=torch.long))


@pytest.mark.parametrize(("name", "limit"), [(FORAGING, 50), ("rware-tiny-2ag-v2", 500)])
def test_it_equals_the_bare_env_but_truncates_at_the_limit(name, limit):
    env = make(name)
    bare = gymnasium.make(name, disable_env_checker=True)
    for _ in range(2):  # ours was reset once when built, and Foraging remembers old positions
        seen, _ = bare.reset(seed=env.batch.next_seeds[0])
    data = env.rollout(1000)[0]
    steps = (data["agent", "observation"], data["agent", "action"], data["next", "agent", "reward"])
    for observation, action, reward in zip(*steps, strict=True):
        np.testing.assert_array_equal(observation, seen)
        seen, rewards, terminated, truncated, _ = bare.step(action.tolist())
        np.testing.assert_allclose(reward[:, 0], rewards)
    assert (len(data), terminated, truncated) == (limit, True, False)
    assert not data["next", "terminated"].any()
    assert data["next", "truncated"][-1]
    assert data["next", "agent", "alive"].all()
    check_env_specs(env, seed=None)


@pytest.mark.parametrize(
    ("name", "options", "length"),
    [
        (FORAGING, {"max_steps": 60}, 60),
        (FORAGING, {"kwargs": {"max_episode_steps": 55}}, 55),
        ("rware-tiny-2ag-v2", {"kwargs": {"max_steps": 7}}, 7),
        ("custom", {"factory": lambda: gymnasium.make(FORAGING, disable_env_checker=True)}, 50),
    ],
)
def test_the_limit_truncates_however_it_is_set(name, options, length):
    data = make(name, **options).rollout(99, idle)["next"][0]
    assert (len(data), data["truncated"][-1], data["terminated"][-1]) == (length, True, False)


def test_eating_the_last_food_on_the_last_step_terminates():
    env = make(FORAGING, max_steps=1)
    data = env.reset()
    env.batch.copies[0].env.env.unwrapped.field[:] = 0
    outcome = env.step(idle(data))["next"]
    assert (outcome["terminated"], outcome["truncated"]) == (True, False)


def test_unlike_spaces_a_team_reward_masks_and_a_flag_per_agent():
    env = make("custom", factory=TupleRelay)
    data = env.rollout(9, expert(env))[0]
    assert env.group_map == {"agent_group0": ["agent_0"], "agent_group1": ["agent_1"]}
    assert data["agent_group1", "action_mask"][0, 0].tolist() == [True, True, True, False]
    assert data["next", "agent_group0", "alive"].flatten().tolist() == [True, False, False]
    rewards = [data["next", name, "reward"].flatten().tolist() for name in env.groups]
    assert rewards == [pytest.approx([5 / 6, 5 / 6, 1 / 3])] * 2  # The dead one's share too.
    assert data["next", "truncated"][-1]


def test_an_env_without_tuples_has_a_single_agent():
    pendulum = make("Pendulum-v1", num_envs=2, max_steps=210)
    assert pendulum.groups["agent"].action.high == (2.0,)
    assert pendulum.rollout(300)["next", "agent", "reward"].shape == (2, 210, 1, 1)
    assert make("CartPole-v1").rollout(99, idle)["next", "terminated"][0, -1]


def test_mistakes_are_refused():
    with pytest.raises(UsageError, match=f"Did you mean '{FORAGING}'"):
        make("Foraging-8x8-2p-2f-coop")
    with pytest.raises(UsageError, match="Did you mean 'sight'"):
        make(FORAGING, kwargs={"sigth": 2})
    with pytest.raises(UsageError, match="goes with task=gymnasium/custom"):
        make(FORAGING, factory=TupleRelay)
