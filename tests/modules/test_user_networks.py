"""A user's network against slow loops over the module itself, and the checks of its claims."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from tests.modules import user_networks as own
from tests.modules.support import MULTI, SQUARE, group, sequences, shaken, stored_actions, unlike
from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.learners.optimiser import FlatWeights
from trl_marl.modules import (
    Actor,
    Architecture,
    Context,
    MixedCritic,
    Network,
    NetworkSpec,
    QCritic,
    QMixer,
    View,
)
from trl_marl.modules.protocol import advance
from trl_marl.modules.q_critics import Deviation
from trl_marl.modules.targets import target_copy
from trl_marl.team import Roster

SPEC = NetworkSpec((("x", (4,)),), outputs=2, agents=3)
LAYER = nn.Linear(4, 2)


def built(network, share=True, twins=1, ids=False, **kwargs):
    shape = Architecture(network=network, kwargs=kwargs, agent_ids=ids)
    return shape.build(replace(SPEC, share_params=share), twins=twins)


@given(
    share=st.booleans(),
    twins=st.integers(1, 2),
    ids=st.booleans(),
    agents=st.lists(st.integers(0, 2), min_size=1, max_size=3, unique=True),
)
def test_replicas_equal_a_loop_over_agents_twins_and_steps(share, twins, ids, agents):
    network = built(own.Lstm, share, twins, ids, width=5)
    x, is_init = torch.randn(2, 4, 3, 4), torch.rand(2, 4, 1) < 0.4

    def slow(agent, twin):
        replica, outputs = network.replicas[(0 if share else agent) * twins + twin], []
        h = c = torch.zeros(2, 5)
        for t in range(4):
            row = torch.cat([x[:, t, agent], torch.eye(3)[agent].expand(2, 3)[:, : 3 * ids]], -1)
            h, c = replica.cell(row, (h * ~is_init[:, t], c * ~is_init[:, t]))
            outputs.append(replica.head(torch.cat([h, row], -1)))
        return torch.stack(outputs, 1)

    expected = torch.stack([torch.cat([slow(i, k) for k in range(twins)], -1) for i in agents], 2)
    rows, context = x[:, :, agents], Context(agents=torch.tensor(agents))
    memory = advance(network, rows, None, is_init, context, unroll=True)
    assert memory.shape[-1] == twins * 2 * 5
    assert_close(network(rows, memory, context), expected)


def test_a_separate_network_that_mixes_reads_all_rows_and_gives_its_own():
    network, x = shaken(built(own.MeanField, share=False)), torch.randn(5, 3, 4)
    expected = [network.replicas[i].module(x)[:, i] for i in range(3)]
    assert_close(network(x), torch.stack(expected, 1))


def test_each_row_of_the_flat_weights_is_one_agents():
    actor = Actor(group(SQUARE, 3), "gaussian", Architecture(network=own.Mlp, share_params=False))
    weights, data = FlatWeights(actor, 3), sequences(Roster([actor.group], 4))
    outputs = actor.compute(data, torch.tensor([1]), False)
    slopes = torch.autograd.grad(sum(map(torch.sum, outputs.values())), weights.params)
    assert weights.flatten(slopes).any(1).tolist() == [False, True, False]
    assert_close(weights.split(weights.flatten(weights.params)), weights.params)


class Neighbours(own.Mlp):
    """Its links are shut for all but very close agents."""

    def forward(self, x):
        return super().forward((torch.cdist(x, x) < 1e-2).float() @ x)


@pytest.mark.parametrize(
    ("network", "mixes"),
    [
        (own.Mlp, False),
        (own.Regularised, False),
        (own.Embedded, False),
        (own.Lstm, False),
        (own.MeanField, True),
        (own.Pooled, True),
        (Neighbours, True),
    ],
)
def test_mixing_is_found_out(network, mixes, caplog):
    assert built(network).mixes_agents is mixes
    assert not caplog.records


def variant(base, **members):
    return type("Mine", (base,), members)


def no_reset(self, x, memory, is_init, context):
    return Network.unroll(self, x, memory, torch.zeros_like(is_init), context)


def leaky(self, x, memory, context):
    return x @ self.weight.mean(0)


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (variant(own.MeanField, mixes_agents=False), {}, "mixes_agents = False, but"),
        (variant(own.Lstm, unroll=no_reset), {}, "differs from `remember`"),
        (variant(own.Lstm, remember=lambda s, x, m, c: m[:, :, 0]), {}, r"memory .* \[7, 3, 16\]"),
        (variant(own.Pooled, remember=lambda *_: 0), {}, "Set its memory_shape"),
        (variant(own.Pooled, memory_shape=(3,)), {}, "needs remember"),
        (variant(own.Pooled, separate_weights=True), {"share": False}, "first axis of 3 agents"),
        (variant(own.Stacked, forward=leaky), {"share": False}, "another agent's slice"),
        (own.Stacked, {}, "Set model.share_params=false"),
        (variant(own.Mlp, forward=lambda self, x: x), {}, r"\[7, 3, 2\] .* gave .* \[7, 3, 4\]"),
        (variant(own.Mlp, forward=lambda self, x: (x, x)), {}, "gave a tuple. For memory"),
        (lambda i, o, n: nn.Linear(i + 1, o), {}, r"fails on an input \[batch, 3, 4\]"),
        (lambda i, o, n: nn.Linear(i, o).requires_grad_(False), {}, "no weights to train"),
        (lambda i, o, n: None, {}, "must be a torch.nn.Module"),
        (own.Mlp, {"widht": 3}, "mean 'width'.*model.kwargs.KEY"),
        (variant(own.Mlp, forward=lambda s, x: s[0](x).squeeze()[..., :2]), {}, r"input \[1, 3, 4"),
        (variant(own.Mlp, forward=lambda s, x: s[0](x).detach()[..., :2]), {}, "No gradient"),
        (variant(own.Mlp, forward=lambda s, x: s[0](x).exp().relu_()[..., :2]), {}, "inplace"),
        (variant(Network, __init__=lambda s, inputs, outputs, agents: None), {}, "extend nn.Mod"),
        (lambda i, o, n: LAYER, {"share": False}, "hold the same layer"),
        (lambda spec: None, {}, "must extend trl_marl.modules.Network"),
        (own.Mlp, {"width": -1}, r"cannot be built \(.*user_networks.py, line 11\)"),
        (f"{own.__file__}:Mpl", {}, "Did you mean 'Mlp'"),
    ],
)
def test_a_false_claim_or_a_wrong_shape_is_named(network, options, message):
    with pytest.raises(UsageError, match=message):
        built(network, **options)


class Stateful(own.Mlp):
    last = 0.0

    def forward(self, x):
        before, self.last = self.last, x.mean().item()
        return super().forward(x + before)


def test_hidden_inputs_are_warned_of(caplog):
    built(variant(own.Mlp, forward=lambda self, x: own.Mlp.forward(self, x - x.mean(0))))
    assert "batch_first" in caplog.text and "one call for the next" not in caplog.text
    built(Stateful)
    assert "one call for the next" in caplog.text and "random" not in caplog.text
    built(variant(own.Mlp, forward=lambda s, x: own.Mlp.forward(s, nn.functional.dropout(x))))
    assert "random numbers in evaluation mode" in caplog.text


class Careless(Network):
    memory_shape = 2

    def __init__(self, spec):
        super().__init__(spec)
        self.cell = nn.GRUCell(spec.inputs, 2)

    def remember(self, x, memory, context):
        return self.cell(x.mul_(2).view(-1, 4), memory.view(-1, 2)).view_as(memory)

    def forward(self, x, memory, context):
        return memory.add_(x.zero_()[..., :2] + 1)


@pytest.mark.parametrize("share", [True, False])
def test_a_network_may_view_its_inputs_and_change_them_in_place(share, caplog):
    network, x = built(Careless, share, twins=2), torch.randn(5, 2, 3, 4)
    given, starts = x.clone(), torch.zeros(5, 2, 1, dtype=torch.bool)
    memory = advance(network, given, None, starts, Context(given), unroll=True)
    assert_close(network(given, memory), memory + 1)
    assert torch.equal(given, x) and not caplog.records


def test_a_network_can_be_built_for_inference_alone():
    with torch.inference_mode():
        assert built(own.Stacked, share=False)(torch.ones(1, 3, 4)).shape == (1, 3, 2)


def test_the_checks_draw_from_no_global_stream():
    built(own.Mlp)
    after_checks = torch.rand(())
    torch.manual_seed(0)
    own.Mlp(4, 2, 3)
    assert torch.rand(()) == after_checks


def test_only_a_pass_with_gradients_is_in_training_mode_and_targets_share_its_statistics():
    network, x = built(own.Regularised), torch.randn(16, 3, 4) + 3
    target, norm = target_copy(network), network.replicas[0].module.norm
    with torch.no_grad():
        before = network(x)
        assert torch.equal(network(x), before) and norm.num_batches_tracked == 0
    assert not torch.equal(network(x), network(x)) and norm.num_batches_tracked == 2
    with torch.no_grad():
        assert_close(target(x), network(x))
        assert not torch.allclose(network(x), before, atol=0.01)


def test_the_context_holds_raw_fields_and_masks():
    fields = (("goal", (2,)), ("grid.near", (2, 2)))
    traits = {"has_alive": True, "has_action_mask": True, "observation_fields": fields}
    agents, seen = group(MULTI, observation_size=6, **traits), []

    def forward(self, x, memory, context):
        seen.append((self.spec.split(x), self.spec.split(context.raw), context))
        return own.Pooled.forward(self, x, memory, context)

    options = {"normalise_observations": True, "previous_action": True, "agent_ids": True}
    network = variant(own.Pooled, forward=forward)
    actor = Actor(agents, "logits", Architecture(network=network, **options))
    data = sequences(Roster([agents], 4))
    actor.observe(data)
    actor(data.select(*actor.in_keys))
    (x, raw, context), step = seen[-1], data.reshape(-1)["agents"]
    assert list(x) == ["goal", "grid.near", "previous_action", "agent_id"]
    assert_close(raw["grid.near"], step[keys.OBSERVATION][..., 2:].unflatten(-1, (2, 2)))
    assert_close(x["goal"], actor.normaliser(step[keys.OBSERVATION])[..., :2])
    assert_close((context.alive, context.action_mask), (step[keys.ALIVE], step[keys.ACTION_MASK]))
    assert actor.network.replicas[0].rows == step[keys.ALIVE].sum()


@pytest.mark.parametrize("network", [own.Mlp, own.Lstm, own.MeanField, own.Pooled])
@pytest.mark.parametrize("source", ["local", "agent_state", "joined", "mixed"])
@pytest.mark.parametrize("share", [True, False])
def test_a_critic_scores_each_deviation_as_that_joint_action(network, source, share):
    roster, shape = unlike(SQUARE, MULTI), Architecture(network=network, share_params=share)
    if source == "mixed":
        view, parts = View(roster, "red", "state"), [["red"], ["blue"]]
        utilities = [QCritic(roster, names, "local", "agent", shape, 2) for names in parts]
        critic = MixedCritic(utilities, QMixer(4, view.size), view)
    else:
        critic = QCritic(roster, ["red"], source, "agent", shape, twins=2)
    data, agents = sequences(roster), torch.tensor([2, 0])
    score, actions = shaken(critic).scorer(data), stored_actions(roster, data)
    swapped = torch.rand(4, 6, 2, 2)
    found = score(actions, Deviation("red", swapped, agents))
    for row, agent in enumerate(agents.tolist()):
        joint = actions["red"].clone()
        joint[:, :, agent] = swapped[:, :, row]
        value = score(actions | {"red": joint}, None)
        expected = value[:, :, 0 if critic.single else agent]
        assert_close(found[:, :, row], expected, atol=1e-4, rtol=1e-4)
