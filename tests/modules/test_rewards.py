"""Learning does not depend on the units of the rewards, and centring changes no policy."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.modules.support import LINE, one_group, sequences, unlike
from tests.run.support import NO_POOL, TINY
from trl_marl import cli, keys, load_policy
from trl_marl.data.replay import Replay
from trl_marl.functional.returns import td_target
from trl_marl.modules import RewardScaler

SCENARIO = Path(__file__).parents[2] / "benchmarks/changed_rewards.py"
REWARD, TERMINATED = (keys.NEXT, "agents", keys.REWARD), (keys.NEXT, keys.TERMINATED)


def centred(roster, data, gamma=0.5):
    scaler = RewardScaler(roster, "centre", gamma)
    for part in data.split(2, 1):
        scaler.observe(part)
    return scaler(data.copy())


def test_a_reward_for_staying_alive_still_favours_staying_alive():
    """c = 1 / (1 - 0.5 * 3/4) = 1.6, so the errors are 0.2 and -0.6, with a deviation of 0.3464."""
    data = sequences(one_group(LINE), envs=1, steps=4)
    data[REWARD].fill_(1)
    data[TERMINATED] = torch.tensor([False, False, False, True]).view(1, 4, 1)
    found = centred(one_group(LINE), data)[REWARD][0, :, 0, 0]
    assert found.tolist() == pytest.approx([0.57735, 0.57735, 0.57735, -1.73205], rel=1e-4)


@given(st.sampled_from([1e-6, 0.01, 1, 1e4]), st.floats(-300, 300), st.sampled_from([0, 0.9, 1]))
def test_without_early_ends_centred_rewards_are_the_standard_scores(scale, offset, gamma):
    data = sequences(one_group(LINE), ends=0)
    expected = (data[REWARD] - data[REWARD].mean()) / data[REWARD].std(correction=0)
    data[REWARD] = scale * (data[REWARD] + offset)
    if gamma == 1:  # Nothing can take an offset out of an endless, undiscounted sum.
        expected = data[REWARD] / data[REWARD].std(correction=0)
    assert_close(centred(one_group(LINE), data, gamma)[REWARD], expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("reward", [0.0, 0.1, -3e5])
def test_a_constant_reward_is_centred_to_nothing(reward):
    data = sequences(one_group(LINE), ends=0)
    data[REWARD].fill_(reward)
    assert centred(one_group(LINE), data, 0.99)[REWARD].abs().max() < 0.02


@pytest.mark.parametrize("own", [False, True])
def test_centring_moves_every_n_step_target_alike_whoever_dies(own):
    """For some c and s, the target from (V - c) / s is (the raw target from V, less c) / s."""
    roster, name = unlike(LINE, LINE), "red"
    data = sequences(roster, envs=5, steps=8)
    for step in (data, data[keys.NEXT]):  # The dead stay dead.
        step[name, keys.ALIVE] = torch.ones_like(step[name, keys.ALIVE])
    data[name, keys.ALIVE][:, 4:, 0] = data[keys.NEXT, name, keys.ALIVE][:, 3:, 0] = False
    data[keys.NEXT, name, keys.REWARD] += 3

    def targets(scaler, next_value):
        stored = RewardScaler(roster, "centre").in_keys
        options = {"batch_size": 200, "n_step": 3, "gamma": 0.9, "reward_scaler": scaler}
        replay = Replay(stored, capacity=40, num_envs=5, **options)
        replay.extend(data)
        torch.manual_seed(0)
        batch = next(replay.sample())
        following, ends = batch[keys.NEXT, name], batch[TERMINATED].unsqueeze(-1)
        reward = following[keys.OWN_REWARD if own else keys.REWARD]
        ends = ends | (own & ~following[keys.ALIVE])
        found = td_target(reward, torch.tensor(next_value), ends, batch[keys.DISCOUNT][..., None])
        return found[batch[name, keys.ALIVE] | (not own)]

    alive = torch.cat([data[group, keys.ALIVE] for group in roster], -2)
    rewards = torch.cat([data[keys.NEXT, group, keys.REWARD] for group in roster], -2)[alive]
    dead = torch.cat([~data[keys.NEXT, group, keys.ALIVE] for group in roster], -2)
    ends = (dead | data[TERMINATED].unsqueeze(-1))[alive].float()
    c = (rewards.mean() / (1 - 0.9 * (1 - ends.mean()))).item()
    s = (rewards.var(correction=0) + (0.9 * c) ** 2 * ends.var(correction=0)).sqrt().item()
    shifted = targets(RewardScaler(roster, "centre", 0.9), (2 - c) / s)
    assert_close(shifted, (targets(None, 2.0) - c) / s, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("algo", "as_released"),
    [
        ("mappo", "algo.scale_free_values=false"),
        ("masac", "algo.reward_scaling=scale"),
        ("qmix", "algo.reward_scaling=scale"),
    ],
)
def test_training_is_the_same_in_any_units_of_reward(algo, as_released, tmp_path):
    def learned(*overrides):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        task = ["task=vmas/custom", f"task.scenario={SCENARIO}:Spread", "task.max_steps=5", NO_POOL]
        sizes = ["algo.minibatches=2"] if algo == "mappo" else ["algo.warm_up=0", "algo.updates=4"]
        run = [
            f"algo={algo}",
            "frames=72",
            "eval.enabled=false",
            "algo.adam_eps=1e-4",
            f"out={out}",
        ]
        assert cli.main(["train", *TINY, *task, *sizes, *run, *overrides]) == 0
        return torch.nn.utils.parameters_to_vector(load_policy(out).parameters())

    changed = ["task.kwargs.scale=0.01", "task.kwargs.offset=0.5"]
    assert (learned() - learned(*changed)).abs().max() < 1e-4
    assert (learned(as_released) - learned(as_released, *changed)).abs().max() > 1e-3
