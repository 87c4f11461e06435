from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close

from tests.modules.support import LINE, one_group, sequences, small, unlike
from trl_marl import keys
from trl_marl.modules import Actor, RewardScaler, View
from trl_marl.modules.normalisers import RunningMoments, ValueNorm
from trl_marl.modules.targets import target_copy
from trl_marl.team import Roster


def test_value_norm_after_one_batch():
    norm, targets = ValueNorm(), torch.tensor([[1.0], [3.0], [99.0]])
    norm.observe(targets, targets < 50)
    norm.observe(targets, targets < 0)
    assert [x.item() for x in norm.mean_and_std()] == pytest.approx([2, 1])
    assert_close(norm.denormalise(norm.normalise(targets)), targets)


@given(st.lists(st.integers(10, 40), min_size=1, max_size=4), st.integers(0, 999))
def test_running_moments_equal_those_of_all_marked_rows(sizes, seed):
    torch.manual_seed(seed)
    x = torch.randn(sum(sizes), 2) * torch.tensor([1, 5]) + torch.arange(sum(sizes))[:, None]
    mask, moments = torch.rand(len(x), 1) < 0.8, RunningMoments(2)
    for part in zip(x.split(sizes), mask.split(sizes), strict=True):
        moments.observe(*part)
    assert_close(moments.mean, x[mask[:, 0]].mean(0), rtol=1e-3, atol=1e-3)
    assert_close(moments.variance, x[mask[:, 0]].var(0, correction=0), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("mode", ["scale", "standardise"])
def test_each_team_scales_its_living_agents_rewards(mode):
    roster = unlike(LINE, LINE, teams=[["red"], ["blue"]])
    data, scaler = sequences(roster, 30), RewardScaler(roster, mode)
    data[keys.NEXT, "red", keys.REWARD].mul_(7).add_(5)
    scaler.observe(data)
    scaled = scaler(data.copy())
    for name in roster:
        alive, key = data[name, keys.ALIVE], (keys.NEXT, name, keys.REWARD)
        raw = data[key][alive]
        expected = (raw - raw.mean() * (mode == "standardise")) / raw.std(correction=0)
        assert_close(scaled[key][alive], expected, atol=1e-3, rtol=1e-3)


def test_a_constant_reward_is_not_blown_up():
    roster, key = one_group(LINE), (keys.NEXT, "agents", keys.REWARD)
    data, scaler = sequences(roster), RewardScaler(roster)
    data[key].fill_(3)
    scaler.observe(data)
    assert scaler(data)[key].max() == pytest.approx(10, rel=1e-3)


def test_a_target_has_its_own_weights_and_the_same_normaliser():
    actor = Actor(one_group(LINE)["agents"], "loc", small(normalise_observations=True))
    target = target_copy(actor)
    assert target.normaliser is actor.normaliser
    for online, lagged in zip(actor.parameters(), target.parameters(), strict=True):
        assert online.requires_grad and not lagged.requires_grad
        assert online.data_ptr() != lagged.data_ptr()


def test_a_joined_view_leaves_the_dead_out_of_its_statistics_and_blank():
    roster = Roster([replace(one_group(LINE)["agents"], observation_size=1, has_alive=True)])
    seen = torch.tensor([[0.0, 4], [2, 6], [0, 77], [2, 77]]).unsqueeze(-1)
    data = TensorDict({"agents": {keys.OBSERVATION: seen, keys.ALIVE: seen != 77}}, [4])
    view = View(roster, "agents", "joined", normalise=True)
    view.observe(data[:3])
    view.observe(data[3:])
    expected = torch.tensor([[-1.0, -1], [1, 1], [-1, 0], [1, 0]])
    assert_close(view(data).squeeze(1), expected, atol=2e-3, rtol=0)
