"""Weighted QMIX and QTRAN, which each learn an unrestricted value beside the agents' own."""

import itertools

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from tests.losses.support import free, free_policy, gradients, steps
from tests.modules.support import MULTI, THREE, one_group, sequences, shaken, small, unlike
from trl_marl import keys
from trl_marl.losses import QLoss, QTranLoss, WeightedQLoss
from trl_marl.modules import (
    Actor,
    FreeMixer,
    GreedyHead,
    JointValue,
    Policy,
    QMixer,
    SumMixer,
    View,
)

NON_MONOTONIC = torch.tensor([[8.0, -12, -12], [-12, 0, 0], [-12, 0, 0]])
JOINT = torch.tensor(list(itertools.product(range(3), repeat=2)))
PAIR = one_group(THREE)


def fixed(values, roster=PAIR):
    return free_policy(GreedyHead(roster["agents"]), values)


def networks(roster, **options):
    actors = (shaken(Actor(group, "values", small(**options))) for group in roster.values())
    return [Policy(actor, GreedyHead(actor.group)) for actor in actors]


def the_game():
    """Each joint action once."""
    data = steps(PAIR, 9, NON_MONOTONIC.flatten())
    return data.set(("agents", keys.ACTION), JOINT[:, None])


def table_mixer(table):
    """Looks up the joint action, whose numbers the utilities are."""
    look_up = lambda utilities: table[utilities[..., 0, :].long(), utilities[..., 1, :].long()]  # noqa: E731
    return TensorDictModule(look_up, [keys.UTILITIES], [keys.TEAM_VALUE])


def weighted(policies, roster=PAIR, **options):
    utilities = sum(group.size * group.action.components for group in roster.values())
    parts = {"mixer": SumMixer(), "free_mixer": FreeMixer(utilities, 4, [8])}
    parts |= {"view": View(roster, next(iter(roster)), "state"), "free_policies": networks(roster)}
    return WeightedQLoss(policies, roster, **parts | options)


def reached(scalar, module):
    return any(gradient.any() for gradient in gradients(scalar, module))


def test_optimistic_weights_favour_what_is_underestimated():
    roster = one_group(THREE, 1)
    data = steps(roster, 2, 2.0).set(("agents", keys.ACTION), torch.tensor([[[0]], [[1]]]))
    outputs = weighted([fixed([[1.0, 3, 0]], roster)], roster, alpha=0.1)(data)
    assert (outputs["loss_q"].item(), outputs["weight"].item()) == pytest.approx((0.55, 0.55))


@pytest.mark.parametrize(
    ("weighting", "alpha", "elsewhere", "loss"),
    [("optimistic", 0.1, -1.0909, 5.82), ("central", 0.1, -6, 3.2), ("central", 1.0, -6, 32)],
)
def test_the_best_monotone_table_of_the_non_monotonic_game(weighting, alpha, elsewhere, loss):
    table = torch.full((3, 3), float(elsewhere))
    table[0, 0] = 8
    table.requires_grad_()

    def look_up(action):
        return (action[..., :3, None] * action[..., None, 3:] * table).sum((-1, -2))[..., None]

    exact = {"free_policies": [fixed([[0.0, 1, 2]] * 2)], "free_mixer": table_mixer(NON_MONOTONIC)}
    mixer = TensorDictModule(look_up, [keys.JOINT_ACTION], [keys.TEAM_VALUE])
    outputs = weighted(
        [fixed([[1.0, 0, 0]] * 2)], mixer=mixer, weighting=weighting, alpha=alpha, **exact
    )(the_game())
    (slope,) = torch.autograd.grad(outputs["loss_q"], table)
    assert outputs["loss_q"].item() == pytest.approx(loss, abs=0.005)
    assert slope.sum().item() == pytest.approx(0, abs=1e-3) and outputs["loss_free_q"] == 0


def test_central_weights_go_to_the_greedy_action_and_to_whatever_beats_it():
    exact = {"free_policies": [fixed([[0.0, 1, 2]] * 2)], "free_mixer": table_mixer(NON_MONOTONIC)}
    loss = weighted([fixed([[0.0, 1, 0]] * 2)], weighting="central", alpha=0.0, **exact)
    weights = [loss(step[None])["weight"].item() for step in the_game()]
    assert weights == [1, 0, 0, 0, 1, 0, 0, 0, 0]


def test_a_dead_agents_action_does_not_count_against_the_greedy_one():
    roster = one_group(THREE, has_alive=True)
    data = steps(roster, 1, -99.0).set(("agents", keys.ACTION), torch.tensor([[[1, 2]]]))
    loss = weighted([fixed([[0.0, 1, 0]] * 2, roster)], roster, weighting="central", alpha=0.0)
    for second_lives in (False, True):
        data["agents", keys.ALIVE] = torch.tensor([True, second_lives]).view(1, 1, 2, 1)
        assert loss(data)["weight"] == (not second_lives)


def test_the_target_is_the_lagged_free_value_of_the_online_greedy_action():
    own, policy = fixed([[0.0, 1, 2]] * 2), fixed([[0.0, 0, 1]] * 2)
    loss = weighted([policy], gamma=0.5, free_policies=[own], free_mixer=table_mixer(NON_MONOTONIC))
    free(policy).data[:, 0] = 2
    free(own).data.fill_(1)
    assert loss(steps(PAIR, 1, 1.0, terminated=False))["target"].item() == 1 + 0.5 * 8


@pytest.mark.parametrize("options", [{}, {"memory": 4}])
def test_each_term_of_weighted_qmix_trains_only_its_own_networks(options):
    roster = unlike(MULTI, THREE)
    policies, mixer, data = networks(roster, **options), QMixer(7, 4), sequences(roster)
    own = networks(roster, **options)
    loss = weighted(policies, roster, mixer=mixer, alpha=1.0, free_policies=own)
    outputs, parts = loss(data), (loss.policies, mixer, loss.free_policies, loss.free_mixer)
    assert [reached(outputs["loss_q"], part) for part in parts] == [True, True, False, False]
    assert [reached(outputs["loss_free_q"], part) for part in parts] == [False, False, True, True]
    plain = QLoss(policies, roster, mixer=mixer, view=loss.view)
    assert_close(
        plain(data.set(plain.fixed_target_key, outputs["target"]))["loss_q"], outputs["loss_q"]
    )


class Table(JointValue):
    def forward(self, state, agents, alive):
        first, second = agents[0][..., -3:].unbind(-2)
        return ((first @ NON_MONOTONIC) * second).sum(-1)[..., None, None]


@pytest.mark.parametrize(
    ("values", "baseline", "shortfall"), [([4.0, 0, 0], 0, 0), ([0.0, 1, 0], -2, 11.778)]
)
def test_qtrans_penalties_in_the_non_monotonic_game(values, baseline, shortfall):
    parts = {"mixer": SumMixer(), "view": View(PAIR, "agents", "state"), "readers": networks(PAIR)}
    loss = QTranLoss([fixed([values] * 2)], PAIR, joint=Table([6], 4, ()), **parts)
    nn.init.zeros_(loss.state_value.weight)
    nn.init.constant_(loss.state_value.bias, baseline)
    outputs = loss(the_game())
    assert outputs["loss_q"] == outputs["loss_optimal"] == 0
    assert outputs["loss_non_optimal"].item() == pytest.approx(0.1 * shortfall, abs=1e-4)


def qtran(roster, **options):
    policies = networks(roster, **options)
    joint = JointValue([x.feature_size + x.group.action.width for x in policies], 4, [8])
    view = View(roster, "red", "state")
    return QTranLoss(policies, roster, joint=joint, mixer=SumMixer(), view=view, gamma=0.9)


@pytest.mark.parametrize("options", [{}, {"memory": 4, "share_params": False}])
def test_what_each_term_of_qtran_trains(options):
    roster = unlike(MULTI, THREE)
    loss = qtran(roster, **options)
    outputs, network = loss(sequences(roster, 20)), loss.policies[0].actor.network
    parts = network.hidden, network.output, loss.joint, loss.state_value
    assert [reached(outputs["loss_q"], part) for part in parts] == [True, False, True, False]
    for name in ("loss_optimal", "loss_non_optimal"):
        assert [reached(outputs[name], part) for part in parts] == [True, True, False, True]


def test_qtrans_target_has_lagged_features_online_choices_and_nothing_of_the_dead():
    roster = unlike(THREE, THREE)
    loss, data = qtran(roster), steps(roster, 6, 1.0, terminated=False)
    shaken(loss.policies), shaken(loss.joint)
    step, total = data[keys.NEXT], 0
    for online, lagged, phi in zip(
        loss.policies, loss.target_readers, loss.target_joint.encoders, strict=True
    ):
        name, layer = online.group.name, lagged.actor.network.hidden[0]
        features = nn.functional.elu(
            step[name, "observation"] @ layer.weight[0, 0] + layer.bias[0, 0]
        )
        best = torch.eye(3)[online.act(step.copy(), explore=False)[name, keys.ACTION]]
        total = total + (phi(torch.cat([features, best], -1)) * step[name, keys.ALIVE]).sum(-2)
    expected = 1 + 0.9 * loss.target_joint.network(torch.cat([step[keys.STATE], total], -1))
    assert_close(loss(data)["target"][..., 0], expected)
