"""What holds for every loss: masked entries and unlisted keys change nothing, and keys can move."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.losses.support import gradients, total
from tests.modules.support import BOX, MULTI, THREE, sequences, shaken, small, unlike
from trl_marl import keys, losses, modules
from trl_marl.errors import UsageError

NAMES = ["ppo", "value", "critic", "sac", "discrete sac", "gst", "regression", "iql", "qplex"]


def build(name, memory):
    """A loss of the group ``red``, and data for it."""
    roster = unlike(BOX if name in ("critic", "sac") else MULTI, THREE)
    red, shape, data = roster["red"], small(memory=memory, share_params=False), sequences(roster)

    def policy(output, head, group=red):
        return modules.Policy(modules.Actor(group, output, shape), head(group))

    for key, width in ((keys.LOG_PROB, 2), (keys.ADVANTAGE, 1), (keys.OLD_VALUE, 1)):
        data["red", key] = -torch.rand(4, 6, 3, width)
    data["red", keys.VALUE_TARGET] = torch.randn(4, 6, 3, 1)
    critic = modules.QCritic(roster, ["red"], "joined", "agent", shape, twins=2)
    alpha = losses.Temperature(0.5, copies=3)
    if name == "ppo":
        loss = losses.PolicyGradientLoss(policy("logits", modules.CategoricalHead), entropy_coeff=1)
    elif name == "value":
        critic = modules.ValueCritic(roster, ["red"], "joined", "agent", shape)
        loss = losses.ValueLoss(critic, roster, clip=0.2, huber=1.0)
    elif name == "critic":
        soft = policy("state_gaussian", modules.SquashedGaussianHead)
        team = modules.TeamPolicy([soft, policy("logits", modules.SoftmaxHead, roster["blue"])])
        options = {"n_step": 2, "huber": 1.0, "temperatures": {"red": alpha}}
        loss = losses.CriticLoss(critic, losses.NextActions(team), **options)
    elif name == "sac":
        soft = policy("state_gaussian", modules.SquashedGaussianHead)
        loss = losses.ActorLoss(soft, critic, temperature=alpha, regulariser=0.1)
    elif name in ("discrete sac", "gst"):
        options = {"estimator": modules.GappedStraightThrough(), "regulariser": 0.1}
        options = options if name == "gst" else {"temperature": alpha, "teammates": "current"}
        loss = losses.ActorLoss(policy("logits", modules.SoftmaxHead), critic, **options)
    elif name == "regression":
        loss = losses.RegressionLoss(policy("values", modules.GreedyHead), critic)
    elif name == "iql":
        loss = losses.QLoss([policy("values", modules.GreedyHead)], roster, n_step=3)
    else:
        members = [policy("values", modules.GreedyHead, g) for g in roster.values()]
        mixer, view = modules.QPlexMixer(7, 14, 18, 4), modules.View(roster, "red", "joined")
        loss = losses.QLoss(members, roster, mixer=mixer, view=view, td_lambda=0.5)
    return shaken(loss), data, sequences(roster)


def outcome(loss, data):
    torch.manual_seed(0)
    outputs = loss(data)
    slopes = gradients(total(outputs), loss)
    assert any(slope.any() for slope in slopes)
    return {name: x for name, x in outputs.items() if x.ndim == 0}, slopes


def overwritten(data, other, where, under=()):
    """Other finite numbers in the marked entries: large ones, or another legal batch's."""
    changed = data.clone()
    for key, x in data.items(True, True):
        key = key if isinstance(key, tuple) else (key,)
        if key[-1] in (keys.VALID, keys.ALIVE) or (under and key[:-1] not in under):
            continue
        junk = 30 * torch.randn(x.shape) if x.is_floating_point() else other[key]
        changed[key] = torch.where(where.view(*where.shape, *[1] * (x.ndim - where.ndim)), junk, x)
    return changed


@pytest.mark.parametrize("memory", [0, 3])
@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=3)
@given(st.lists(st.integers(1, 5), min_size=4, max_size=4))
def test_padding_changes_no_loss_statistic_or_gradient(name, memory, lengths):
    torch.manual_seed(sum(lengths))
    loss, data, other = build(name, memory)
    data[keys.VALID] = (torch.arange(6) < torch.tensor(lengths)[:, None])[..., None]
    changed = overwritten(data, other, ~data[keys.VALID][..., 0])
    assert_close(outcome(loss, changed), outcome(loss, data))


@pytest.mark.parametrize("name", NAMES)
def test_a_dead_agents_entries_change_nothing(name):
    loss, data, other = build(name, 0)
    dead = torch.arange(6)[:, None] >= torch.randint(1, 7, (4, 1, 3))
    data["red", keys.ALIVE] = ~dead[..., None]
    data[keys.NEXT, "red", keys.ALIVE] = ~(dead | dead.roll(-1, 1))[..., None]
    changed = overwritten(data, other, dead, [("red",), (keys.NEXT, "red")])
    if name == "qplex":  # A team is paid what the env pays its agents, dead or not.
        changed[keys.NEXT, "red", keys.REWARD] = data[keys.NEXT, "red", keys.REWARD]
    assert_close(outcome(loss, changed), outcome(loss, data))


@pytest.mark.parametrize("memory", [0, 3])
@pytest.mark.parametrize("name", NAMES)
def test_the_declared_keys_are_true_and_the_data_is_left_alone(name, memory):
    loss, data, _ = build(name, memory)
    listed = data.select(*loss.in_keys, strict=False)
    before = listed.clone()
    assert_close(outcome(loss, listed), outcome(loss, data))
    assert_close(listed.to_dict(), before.to_dict())
    assert set(loss(data).keys()) == set(loss.out_keys) and loss.out_keys[0] in repr(loss)


@pytest.mark.parametrize(
    ("name", "setting", "old", "new"),
    [
        ("ppo", {"advantage": "gain"}, ("red", "advantage"), ("red", "gain")),
        ("ppo", {"log_prob": ("old", "lp")}, ("red", "action_log_prob"), ("old", "lp")),
        ("value", {"value_target": "goal"}, ("red", "value_target"), ("red", "goal")),
        ("critic", {"reward": "pay"}, ("next", "red", "reward"), ("next", "red", "pay")),
        ("critic", {"terminated": "over"}, ("next", "terminated"), ("next", "over")),
        ("critic", {"action": "move"}, ("red", "action"), ("red", "move")),
        ("iql", {"action": "move"}, ("red", "action"), ("red", "move")),
        ("qplex", {"done": "end"}, ("next", "done"), ("next", "end")),
    ],
)
@pytest.mark.parametrize("memory", [0, 3])
def test_set_keys(name, setting, old, new, memory):
    loss, data, _ = build(name, memory)
    expected = outcome(loss, data)
    data.rename_key_(old, new)
    if (name, old[-1]) == ("critic", "action"):  # A central critic reads every group's.
        data.rename_key_(("blue", old[-1]), ("blue", new[-1]))
    with pytest.raises(UsageError, match=f"'{old[-1]}'. is missing"):
        loss(data)
    loss.set_keys(**setting)
    assert new in loss.in_keys and old not in loss.in_keys
    assert_close(outcome(loss, data), expected)


def test_a_reward_that_would_broadcast_is_refused():
    loss, data, _ = build("iql", 0)
    data[keys.NEXT, "red", keys.REWARD] = torch.zeros(4, 6, 1, 1)
    with pytest.raises(UsageError, match=r"has shape \[4, 6, 1, 1\], not \[4, 6, 3, 1\]"):
        loss(data)
