"""MAT's transformer. Its weights are drawn anew, since leaks would hide behind its small gains."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import gelu
from torch.testing import assert_close

from tests.modules.support import BIT, BOX, MULTI, THREE, one_group, sequences, shaken, unlike
from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.losses import PolicyGradientLoss
from trl_marl.modules import (
    Architecture,
    CategoricalHead,
    GaussianHead,
    Policy,
    TeamDecoder,
    TeamEncoder,
    TeamPolicy,
    TransformerActor,
    TransformerCritic,
    TransformerShape,
)

SHAPE = TransformerShape(width=8, blocks=2, heads=2)


def mat(roster, shape=SHAPE):
    decoder = TeamDecoder(TeamEncoder(list(roster.values()), shape))
    heads = [(GaussianHead if g.action.continuous else CategoricalHead)(g) for g in roster.values()]
    policy = TeamPolicy(Policy(TransformerActor(decoder, head.group), head) for head in heads)
    return shaken(policy), decoder.encoder


def played(policy, data):
    for member in policy.policies.values():
        member.act(data, explore=True)
    return data


@given(st.sampled_from([BOX, THREE, MULTI]), st.sampled_from([BOX, MULTI]), st.integers(0, 99))
def test_acting_in_turn_records_the_log_probabilities_of_the_single_pass(first, second, seed):
    torch.manual_seed(seed)
    roster = unlike(first, second)
    policy, _ = mat(roster)
    data = played(policy, sequences(roster))
    for name, member in policy.policies.items():
        assert_close(PolicyGradientLoss(member).log_prob(data), data[name, keys.LOG_PROB])


def test_the_outputs_equal_the_formulas_in_torchs_own_attention():
    roster = one_group(THREE, 3)
    (policy, encoder), data = mat(roster), sequences(roster, 5, 1)[:, 0]
    actor, causal = policy["agents"].actor, torch.ones(3, 3).triu(1).bool()

    def attend(ours, asking, source, hidden=None):
        theirs, parts = (
            nn.MultiheadAttention(8, 2, batch_first=True),
            (ours.query, ours.key, ours.value),
        )
        theirs.in_proj_weight.data = torch.cat([part.weight for part in parts])
        theirs.in_proj_bias.data = torch.cat([part.bias for part in parts])
        theirs.out_proj = ours.output
        return theirs(asking, source, source, attn_mask=hidden)[0]

    def norm(layer, x):
        return nn.functional.layer_norm(x, [8], layer.weight, layer.bias)

    first = encoder.readers[0].network.output
    e = norm(
        encoder.embedding, gelu(data["agents", "observation"] @ first.weight[0, 0] + first.bias[0])
    )
    for block in encoder.blocks:
        e = norm(block.norms[0], e + attend(block.attention, e, e))
        e = norm(block.norms[1], e + block.feed_forward(e))
    tokens = nn.functional.pad(data["agents", "action"][:, :-1] + 1, (1, 0))
    z = norm(actor.network.embedding, gelu(actor.network.tokens[0](torch.eye(4)[tokens])))
    for block in actor.network.blocks:
        z = norm(block.norms[0], z + attend(block.of_actions, z, z, causal))
        z = norm(block.norms[1], e + attend(block.of_encoding, e, z, causal))
        z = norm(block.norms[2], z + block.feed_forward(z))
    assert_close(encoder(data), e)
    assert_close(policy["agents"].outputs(data)[keys.LOGITS], actor.head(z))


@pytest.mark.parametrize("changed", range(3))
def test_an_action_moves_the_next_agents_outputs_and_no_earlier_ones(changed):
    roster = one_group(BIT, 4)
    (policy, _), data = mat(roster), sequences(roster)
    before = policy["agents"].outputs(data)[keys.LOGITS]
    data["agents", keys.ACTION][..., changed] ^= 1
    moved = (policy["agents"].outputs(data)[keys.LOGITS] != before).any(-1)
    assert not moved[..., : changed + 1].any() and moved[..., changed + 1].all()


def test_permuting_agents_permutes_the_encoding_and_the_values():
    roster, order = one_group(BIT, 4), [2, 0, 3, 1]
    (_, encoder), data = mat(roster), sequences(roster)
    critic, other = shaken(TransformerCritic(encoder, roster["agents"])), data.clone()
    other["agents", keys.OBSERVATION] = data["agents", keys.OBSERVATION][..., order, :]
    assert_close(encoder(other), encoder(data)[..., order, :])
    values = [critic(each)["agents", keys.VALUE] for each in (other, data)]
    assert_close(values[0], values[1][..., order, :])


def test_the_probabilities_of_all_joint_actions_sum_to_one():
    roster = unlike(BIT, MULTI)
    policy, _ = mat(roster)
    joint = torch.tensor(list(itertools.product(*map(range, (2, 2, 2, 2, 3)))))
    data = sequences(roster, 1, 1).expand(len(joint), 1).clone()
    data["red", keys.ACTION], data["blue", keys.ACTION] = (
        joint[:, None, :3],
        joint[:, None, None, 3:],
    )
    logs = [PolicyGradientLoss(each).log_prob(data).sum((-1, -2)) for each in policy.members]
    assert sum(logs).exp().sum().item() == pytest.approx(1, abs=1e-5)


def test_nothing_of_a_dead_agent_reaches_the_living():
    roster = unlike(THREE, BOX)
    policy, _ = mat(roster)
    data = played(policy, sequences(roster, 8))
    other, dead = data.clone(), ~data["red", keys.ALIVE]
    other["red", keys.OBSERVATION] += 5 * dead
    other["red", keys.ACTION] = (other["red", keys.ACTION] + dead[..., 0]) % 3
    for name, member in policy.policies.items():
        for key, value in member.outputs(other).items():
            assert value.equal(member.outputs(data)[key]), (name, key)


def test_the_deviation_starts_as_in_the_source():
    roster = one_group(BOX)
    actor = TransformerActor(TeamDecoder(TeamEncoder([roster["agents"]])), roster["agents"])
    data = played(TeamPolicy([Policy(actor, GaussianHead(roster["agents"]))]), sequences(roster))
    assert actor(data)["agents", keys.SCALE].unique().item() == pytest.approx(0.3655, abs=1e-4)


@pytest.mark.parametrize(("aggregation", "objective"), [("each", 1.7), ("prod", 0.75)])
def test_each_dimension_can_be_clipped_on_its_own(aggregation, objective):
    roster = one_group(BOX, 1)
    policy, _ = mat(roster)
    data = played(policy, sequences(roster))
    data["agents", keys.LOG_PROB] -= torch.tensor([math.log(1.5), math.log(0.5)])
    data["agents", keys.ADVANTAGE] = torch.ones(*data.shape, 1, 1)
    loss = PolicyGradientLoss(policy["agents"], clip=0.2, aggregation=aggregation)
    assert -loss(data)["loss_objective"].item() == pytest.approx(objective, abs=1e-5)


def test_an_input_layer_with_memory_is_refused():
    with pytest.raises(UsageError, match="keeps nothing from step to step"):
        TeamEncoder(list(one_group(BIT).values()), SHAPE, Architecture(memory=4))
