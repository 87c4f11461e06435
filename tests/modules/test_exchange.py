"""The layers between agents, against hand-worked numbers and torch's and torch_geometric's own."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.modules.support import shaken, small
from trl_marl.modules.encoders.exchange import Agents, CommNet, Gnn
from trl_marl.modules.encoders.layers import Attention
from trl_marl.modules.encoders.messages import RecurrentCommNet, TarMac
from trl_marl.modules.protocol import Context, NetworkSpec
from trl_marl.modules.structure import Columns, Structure
from trl_marl.network_settings import CommNetSettings, GnnSettings

X = torch.tensor([[1.0], [2.0], [4.0]])
PLACES = torch.tensor([[0.0, 0.0], [3.0, 4.0], [9.0, 12.0]])
ALL, TWO = torch.tensor([[True]] * 3), torch.tensor([[True], [True], [False]])
TRIO = Agents(ALL, PLACES, PLACES[:, :0])


def ones_without_bias(module):
    for name, weight in module.named_parameters():
        weight.data.fill_(name.endswith("weight"))
    return module


def gnn(inputs, edge_size, activate=lambda x: x, **settings):
    return Gnn(inputs, edge_size, GnnSettings(**settings), activate)


def scattered(envs=3, count=5):
    alive = torch.rand(envs, count, 1) < 0.8
    agents = Agents(alive, torch.rand(envs, count, 2), torch.randn(envs, count, 2))
    return torch.randn(envs, count, 3) * alive, agents


def edge_list(agents, radius, self_loops):
    """By a slow loop: torch_geometric's (source, target) over all envs' nodes, and the features."""
    envs, count = agents.alive.shape[:2]
    index, features = [], []
    for env, i, j in torch.cartesian_prod(*map(torch.arange, (envs, count, count))).tolist():
        offset = agents.position[env, j] - agents.position[env, i]
        both = agents.alive[env, i] and agents.alive[env, j]
        if both and offset.norm() < radius and (self_loops or i != j):
            index.append((env * count + j, env * count + i))
            closing = agents.velocity[env, j] - agents.velocity[env, i]
            features.append(torch.cat([offset, offset.norm()[None], closing]))
    return torch.tensor(index).T, torch.stack(features)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"topology": "from_pos", "radius": 6.0}, [3, 3, 4]),
        ({"topology": "from_pos", "radius": 5.0}, [1, 2, 4]),
        ({"topology": "full"}, [7, 7, 7]),
        ({"topology": "empty"}, [1, 2, 4]),
        ({"topology": "empty", "self_loops": True}, [2, 4, 8]),
    ],
)
def test_graph_conv_has_the_known_answers(settings, expected):
    layer = ones_without_bias(gnn(1, 3, widths=[1], pooling="sum", **settings))
    assert layer(X, TRIO).flatten().tolist() == expected


def test_an_edge_points_from_the_receiver_to_the_sender():
    assert TRIO.edges()[0, 1].tolist() == [3, 4, 5]


@pytest.mark.parametrize("self_loops", [False, True])
@pytest.mark.parametrize(
    ("layer", "pooling"),
    [*(("graph_conv", how) for how in ("sum", "mean", "max")), ("gatv2", "mean")],
)
def test_graph_layers_equal_torch_geometrics(layer, pooling, self_loops):
    from torch_geometric.nn import GATv2Conv, GraphConv

    links = {"topology": "from_pos", "radius": 0.5, "self_loops": self_loops}
    ours = shaken(gnn(3, 5, layer=layer, widths=[4], pooling=pooling, **links))
    (x, agents), [first] = scattered(), ours.layers
    index, features = edge_list(agents, 0.5, self_loops)
    if layer == "graph_conv":
        theirs, edges = GraphConv(3, 4, aggr=pooling), ()
        theirs.lin_rel.weight, theirs.lin_rel.bias = first.neighbours.weight, first.own.bias
        theirs.lin_root.weight = first.own.weight
    else:
        theirs = GATv2Conv(3, 4, edge_dim=5, add_self_loops=False, residual=True)
        theirs.lin_l, theirs.lin_r = first.pairs.sender, first.pairs.receiver
        theirs.lin_edge, theirs.res.weight = first.pairs.edge, first.own.weight
        theirs.att.data, theirs.bias, edges = first.score.weight[None], first.own.bias, (features,)
    assert_close(ours(x, agents).flatten(0, 1), theirs(x.flatten(0, 1), index, *edges))


def test_edge_conv_equals_a_loop_over_the_edges():
    links = {"topology": "from_pos", "radius": 0.5}
    ours = shaken(gnn(3, 5, torch.tanh, layer="edge_conv", widths=[4], pooling="sum", **links))
    (x, agents), [layer] = scattered(), ours.layers
    nodes, heard, (index, features) = x.flatten(0, 1), torch.zeros(15, 4), edge_list(agents, 0.5, 0)
    for (j, i), edge in zip(index.T, features, strict=True):
        pairs = layer.pairs
        heard[i] += (pairs.receiver(nodes[i]) + pairs.sender(nodes[j]) + pairs.edge(edge)).tanh()
    assert_close(ours(x, agents).flatten(0, 1), layer.update(torch.cat([nodes, heard], -1)).tanh())


@pytest.mark.parametrize("layer", ["graph_conv", "gatv2", "edge_conv"])
@pytest.mark.parametrize("hops", [1, 2, 3])
def test_each_layer_reaches_one_hop_and_never_another_env(layer, hops):
    links = {"topology": "from_pos", "radius": 1.5}
    network = shaken(gnn(3, 2, torch.tanh, layer=layer, widths=[4] * hops, **links))
    line = torch.arange(5.0).expand(2, 5)[..., None]
    x = torch.randn(2, 5, 3, requires_grad=True)
    network(x, Agents(line >= 0, line, line[..., :0]))[0, 0].sum().backward()
    assert x.grad.any(-1).tolist() == [[agent <= hops for agent in range(5)], [False] * 5]


def test_commnet_hears_the_mean_of_the_other_living_agents():
    layer = ones_without_bias(CommNet(1, CommNetSettings(width=1)))
    assert layer.heard(X, TRIO.links()).flatten().tolist() == [3, 2.5, 1.5]
    assert layer.heard(X, Agents(TWO, PLACES, PLACES).links()).flatten().tolist() == [2, 1, 0]
    assert layer.heard(X, TRIO.links(radius=6.0)).flatten().tolist() == [2, 1, 0]
    hidden = X.tanh()
    for _ in range(2):
        hidden = (X + hidden + (hidden.sum() - hidden) / 2).tanh()
    assert_close(layer(X, TRIO), hidden)


SPEC = NetworkSpec((("x", (1,)),), 2, 3, structure=Structure(1, Columns(((0, 1),))))


def test_recurrent_commnet_hears_the_step_before():
    shape = small(encoder_type="commnet", commnet={"width": 1, "recurrent": True})
    network, x = ones_without_bias(RecurrentCommNet(SPEC, shape, 1.0)), -X[None] * 1.5
    after = network.remember(x, X[None], Context(x, ALL[None]))
    assert_close(after, (x + X + torch.tensor([[3], [2.5], [1.5]])).tanh())


def tarmac(**settings):
    shape = small(encoder_type="tarmac", memory=4, tarmac={"value": 2, **settings})
    return shaken(TarMac(SPEC, shape, 1.0))


def test_tarmac_with_equal_keys_hears_the_mean_of_the_living_itself_included():
    network, hidden = tarmac(), torch.randn(3, 4)
    network.key.weight.data.zero_()
    assert_close(network.heard(hidden, TWO), network.value(hidden)[:2].mean(0).expand(3, 2))


@pytest.mark.parametrize("rounds", [1, 2])
def test_tarmac_equals_its_equations_on_torchs_gru(rounds):
    network, x, memory = tarmac(rounds=rounds), torch.randn(3, 1), torch.randn(3, 6)
    layers = network.core.drive, network.core.recall
    weights = [*(each.weight[0, 0].T for each in layers), *(each.bias[0, 0, 0] for each in layers)]

    def hear(hidden):
        return (network.query(hidden) @ network.key(hidden).T / 4).softmax(1) @ network.value(
            hidden
        )

    hidden = torch.gru_cell(torch.cat([x, memory[:, 4:]], 1), memory[:, :4], *weights)
    for _ in range(rounds - 1):
        hidden = network.update(torch.cat([hear(hidden), hidden], 1)).tanh()
    after = network.remember(x[None], memory[None], Context(x[None], ALL[None]))
    assert_close(after[0], torch.cat([hidden, hear(hidden)], 1))


def test_attention_equals_torchs_also_by_the_short_cut_for_one_query():
    ours, theirs = shaken(Attention(8, 4)), nn.MultiheadAttention(8, 4, batch_first=True)
    theirs.in_proj_weight.data = torch.cat([x.weight for x in (ours.query, ours.key, ours.value)])
    theirs.out_proj.load_state_dict(ours.output.state_dict())
    asking, elements, present = (
        torch.randn(6, 2, 8),
        torch.randn(6, 5, 8),
        torch.rand(6, 5, 1) < 0.6,
    )
    present[:, 0] = True
    expected = theirs(asking, elements, elements, key_padding_mask=~present[..., 0])[0]
    assert_close(ours(asking, elements, present), expected)
    assert_close(ours.for_one(asking[:, 0], elements, present), expected[:, 0])
