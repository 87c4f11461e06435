"""Whole actors and critics: what they are blind to, and what they see."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch import nn
from torch.testing import assert_close

from tests.modules.rich_game import SEEN
from tests.modules.support import LINE, THREE, group, sequences, shaken, small, stored_actions
from tests.modules.test_structure import seeing
from trl_marl.modules import Actor, Network, QCritic, ValueCritic
from trl_marl.modules.q_critics import Deviation
from trl_marl.team import Roster

SMALL = {
    "cnn": {"channels": [3, 3]},
    "deepsets": {"widths": [6]},
    "attention": {"width": 8, "heads": 2},
}
PLACED = {"observation": {"position": [59, 60]}}
NETWORKS = {
    "cnn": {},
    "deepsets": {"deepsets": {"widths": [6], "pooling": "max"}, "memory": 4, "memory_type": "lstm"},
    "attention": {},
    "gnn": {"gnn": {"layer": "gatv2", "topology": "from_pos", "radius": 2.0}, **PLACED},
    "commnet": {},
    "tarmac": {"memory": 4, "memory_type": "lstm", "tarmac": {"rounds": 2}},
    "commnet recurrent": {"commnet": {"recurrent": True, "radius": 2.0}, **PLACED},
    "gnn edges": {"gnn": {"layer": "edge_conv", "pooling": "max"}, "memory": 4, **PLACED},
}
CRITICS = ["cnn", "deepsets", "attention", "gnn", "gnn edges"]
RED = group(THREE, 3, "red", has_alive=True, **SEEN)
ROSTER = Roster([replace(RED, name="blue", agents=("a", "b"), action=LINE), RED])


def shape_of(name, **options):
    return small(encoder_type=name.split()[0], **SMALL | NETWORKS[name] | options)


def act(actor, data):
    return actor.compute(data, None, unroll=True)["logits"]


def with_junk(data):
    """NaN in the dead agents' observations, and in the entities that are masked."""
    data = data.clone()
    for name in ROSTER:
        seen = data[name, "observation"]
        seen[..., :6].masked_fill_((seen[..., 6:9] <= 0).repeat_interleave(2, -1), torch.nan)
        seen.masked_fill_(~data[name, "alive"], torch.nan)
    return data


def reordered(data, name, order):
    data = data.clone()
    data[name] = data[name].apply(lambda x: x[:, :, order])
    return data


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("name", NETWORKS)
def test_masked_inputs_reach_no_actor_and_no_normaliser(name, share):
    shape, data = shape_of(name, share_params=share, normalise_observations=True), sequences(ROSTER)
    data["red", "alive"][0] = False  # Nobody is left to pool.
    results = []
    for given_data in (data, with_junk(data)):
        torch.manual_seed(1)
        actor = shaken(Actor(RED, "logits", shape))
        actor.observe(given_data)
        logits = act(actor, given_data)
        slopes = torch.autograd.grad(logits.sum(), [*actor.parameters()])
        results.append([logits, *slopes, *actor.buffers()])
    assert_close(results[1], results[0], rtol=0, atol=0)


@pytest.mark.parametrize("name", NETWORKS)
def test_shared_actors_commute_with_reordering_agents_and_ignore_the_entities_order(name):
    actor, data = shaken(Actor(RED, "logits", shape_of(name))), sequences(ROSTER)
    assert_close(act(actor, reordered(data, "red", [2, 0, 1])), act(actor, data)[:, :, [2, 0, 1]])
    shuffled = data.clone()
    shuffled["red", "observation"][..., :9] = data["red", "observation"][
        ..., [4, 5, 0, 1, 2, 3, 8, 6, 7]
    ]
    assert_close(act(actor, shuffled), act(actor, data))


@pytest.mark.parametrize("name", NETWORKS)
def test_an_actor_says_truly_whether_it_reads_other_agents_and_reads_all_of_its_own(name):
    actor, data = shaken(Actor(RED, "logits", shape_of(name))), sequences(ROSTER, envs=16)
    seen = data["red", "observation"].requires_grad_()
    act(actor, data)[:, :, 0].sum().backward()
    reached = seen.grad.flatten(0, 1).any(0)
    assert reached[1:].any() == actor.mixes_agents == (name not in ("cnn", "deepsets", "attention"))
    assert reached[0].tolist() == [column not in (6, 7, 8) for column in range(61)]


def test_without_a_list_attention_runs_over_the_agents_and_an_empty_graph_does_not():
    flat = group(THREE, 3)
    assert Actor(flat, "logits", small(encoder_type="attention")).mixes_agents
    alone = small(encoder_type="gnn", gnn={"topology": "empty"})
    assert not Actor(flat, "logits", alone).mixes_agents


def test_without_position_in_the_nodes_shifting_everyone_changes_nothing():
    for in_nodes in (False, True):
        gnn = {"layer": "edge_conv", "position_in_nodes": in_nodes}
        shape = shape_of("gnn", gnn=gnn, normalise_observations=True)
        actor, data = shaken(Actor(RED, "logits", shape)), sequences(ROSTER)
        actor.observe(data)
        shifted = data.clone()
        shifted["red", "observation"][..., 59:] += torch.tensor([3.0, -1.0])
        assert torch.allclose(act(actor, shifted), act(actor, data), atol=1e-4) != in_nodes


def test_links_follow_the_raw_positions_whatever_the_normaliser_does():
    gnn, where = {"topology": "from_pos", "radius": 6.0}, {"position": [0]}
    shape = small(encoder_type="gnn", gnn=gnn, observation=where, normalise_observations=True)
    actor = shaken(Actor(group(THREE, 3, observation_size=1), "logits", shape))
    seen = torch.tensor([[[0.0], [5.0], [15.0]]], requires_grad=True)
    data = TensorDict({"agents": {"observation": seen}}, [1])
    actor.observe(data.apply(lambda x: 100 * x))
    actor(data)["agents", "logits"][0, 1].sum().backward()
    assert seen.grad.flatten().bool().tolist() == [True, True, False]


@given(st.sampled_from(["first", "last"]), st.booleans())
def test_the_cnn_equals_torchs_layers_on_scaled_pixels(channels, is_bytes):
    image = torch.randint(256, (4, 2, 3, 9, 11), dtype=torch.uint8)
    given_image = image if channels == "first" else image.movedim(2, -1)
    seen = seeing(given_image.shape[2:], observation_bytes=("observation",) * is_bytes)
    cnn = {"channels": [4, 5], "kernels": [3, 2], "strides": [2, 1], "padding": 1}
    shape = small(encoder_type="cnn", cnn=cnn, hidden=(), observation={"channels": channels})
    actor = shaken(Actor(seen, "logits", shape), 0.1)
    [network] = actor.network.replicas
    first, second = network.encoder.perception.images[0].layers
    pixels = image.flatten(0, 1) / (255 if is_bytes else 1)
    hidden = nn.functional.elu(torch.conv2d(pixels, first.weight, first.bias, 2, 1))
    hidden = nn.functional.elu(torch.conv2d(hidden, second.weight, second.bias, 1, 1))
    output = network.rest.output
    expected = hidden.movedim(1, -1).flatten(1) @ output.weight[0, 0] + output.bias[0, 0]
    found = actor(TensorDict({"agents": {"observation": given_image}}, [4]))["agents", "logits"]
    assert_close(found.flatten(0, 1), expected, rtol=1e-4, atol=1e-4)


def test_one_normaliser_serves_a_lists_entities_and_one_each_channel():
    actor, data = (
        Actor(RED, "logits", shape_of("cnn", normalise_observations=True)),
        sequences(ROSTER),
    )
    actor.observe(data)
    living = data["red", "observation"][data["red", "alive"][..., 0]]
    near = living[:, :6].reshape(-1, 2)[living[:, 6:9].flatten() > 0]
    parts = living[:, 59:], living[:, 9:59].reshape(-1, 2) / 255, near
    moments = actor.network.replicas[0].encoder.perception.normalisers
    assert_close([each.mean for each in moments], [part.mean(0) for part in parts])


@pytest.mark.parametrize(("payoff", "share"), [("agent", True), ("agent", False), ("team", True)])
@pytest.mark.parametrize("name", CRITICS)
def test_a_central_critic_reads_the_team_as_a_set(name, payoff, share):
    shape = shape_of(name, share_params=share)
    critic, data = shaken(ValueCritic(ROSTER, ["red"], "joined", payoff, shape)), sequences(ROSTER)
    if not share:  # Equal weights show whether each network knows whose value it gives.
        for replica in critic.network.replicas:
            replica.load_state_dict(critic.network.replicas[0].state_dict())

    def value(data):
        return critic(data.copy())["red", "state_value"]

    assert_close(value(with_junk(data)), value(data), rtol=0, atol=0)
    assert_close(value(reordered(data, "blue", [1, 0])), value(data))
    assert_close(value(reordered(data, "red", [2, 0, 1])), value(data)[:, :, [2, 0, 1]])
    assert (value(data).std(2).max() > 1e-3) == (payoff == "agent")
    seen = data["blue", "observation"].requires_grad_()
    value(data).sum().backward()
    assert seen.grad.any()


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize(
    ("name", "source"), [("deepsets", "joined"), ("attention", "joined"), ("gnn edges", "local")]
)
def test_a_deviation_is_scored_as_that_joint_action(name, source, share):
    shape, data = shape_of(name, share_params=share, agent_ids=True), sequences(ROSTER)
    score = shaken(QCritic(ROSTER, ["red"], source, "agent", shape, twins=2)).scorer(data)
    actions, own = stored_actions(ROSTER, data), torch.randn(4, 6, 3, 3)
    found = score(actions, Deviation("red", own))
    assert not torch.allclose(found, score(actions, None))
    for agent in range(3):
        red = torch.where(torch.arange(3)[:, None] == agent, own, actions["red"])
        assert_close(found[:, :, agent], score(actions | {"red": red}, None)[:, :, agent])


def test_a_users_network_is_told_all_that_ours_are():
    told = []

    class Spy(Network):
        def __init__(self, spec):
            super().__init__(spec)
            self.layer = nn.Linear(spec.inputs, spec.outputs)

        def forward(self, x, memory, context):
            told.append((self.spec, context))
            return self.layer(x)

    data = sequences(ROSTER)
    ValueCritic(ROSTER, ["red"], "joined", "agent", small(network=Spy, **PLACED))(data.copy())
    spec, context = told[-1]
    assert spec.serves == range(2, 5) and spec.members[1].structure.position.indices == [59, 60]
    alive = torch.cat([data[name, "alive"] for name in ROSTER], -2)
    assert torch.equal(context.present, alive.reshape(24, 1, 5))
    assert Actor(RED, "logits", small(network=Spy)).network.spec.structure.images[0].is_bytes
