"""A small network around a piece of a user's code, trained compiled or not."""

import random
from functools import cached_property

import numpy as np
import torch
from tensordict import TensorDict
from torch import nn

from trl_marl.learners import Descent
from trl_marl.learners.optimiser import Optimiser, descend
from trl_marl.learners.steps import Compiler, Step

WIDTH, AGENTS = 8, 3


class Net(nn.Module):
    """``middle`` is what a case does to the hidden layer, ``[batch, agents, width]``."""

    shared = 1.0

    def __init__(self, middle, part):
        super().__init__()
        self.first, self.last = nn.Linear(4, WIDTH), nn.Linear(WIDTH, 2)
        self.middle, self.part = middle, part()
        self.register_buffer("t", torch.tensor(1.0))
        self.register_buffer("mean", torch.zeros(WIDTH))
        self.number, self.calls, self.unread, self.lazy = 1.0, 0, 0, None

    @cached_property
    def mask(self):
        return torch.ones(AGENTS, AGENTS).tril()

    def forward(self, x):
        return self.last(self.middle(self, self.first(x)))


def train(middle, part=nn.Identity, between=None, *, compile, rule="sgd", updates=4):
    torch.manual_seed(0), np.random.seed(0), random.seed(0)
    Net.shared = 1.0
    net = Net(middle, part)
    optimiser = Optimiser(net, Descent(lr=0.1 if rule == "sgd" else 1e-3, rule=rule))

    def fit(data):
        loss = (net(data["x"]) - data["y"]).square().mean()
        descend(loss, [(optimiser, torch.ones(1, dtype=torch.bool))])
        return {"loss": loss}

    step, losses = Step(fit, Compiler(compile)), []
    for _ in range(updates):
        batch = TensorDict(x=torch.randn(6, AGENTS, 4), y=torch.randn(6, AGENTS, 2), batch_size=[6])
        losses.append(step(batch).scalars)
        if between:
            between(net)
    draws = torch.rand(2), np.random.rand(), random.random()
    return step, {"losses": losses, "draws": draws, "calls": net.calls, **net.state_dict()}


def through(part):
    return lambda s, h: s.part(h), part


def on_rows(part):
    return lambda s, h: s.part(h.flatten(0, 1)).view_as(h), part


def assign(name, value):
    return lambda net: setattr(net, name, value(net))


def halve_data(net):
    net.first.weight.data = net.first.weight.data * 0.5


def flatten_weights(net):
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(net.parameters()) * 0.9, net.parameters()
    )


def attention(dropout=0.0):
    return nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout, batch_first=True)


def assert_equals_eager(case, **options):
    step, found = train(*case, compile=True, **options)
    torch.testing.assert_close(
        found, train(*case, compile=False, **options)[1], rtol=1e-3, atol=2e-5
    )
    assert step.history.calls >= 3
    return step
