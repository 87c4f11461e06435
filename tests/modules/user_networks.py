"""Networks as users write them. Tests name them as ``FILE.py:NAME``."""

import torch
from torch import nn

from trl_marl.modules import Network


class Mlp(nn.Sequential):
    def __init__(self, inputs, outputs, agents, width=32):
        super().__init__(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


class Regularised(nn.Module):
    def __init__(self, inputs, outputs, agents):
        super().__init__()
        self.first, self.norm = nn.LazyLinear(8), nn.BatchNorm1d(8)
        self.last = nn.Sequential(nn.Dropout(0.3), nn.Linear(8, outputs))

    def forward(self, x):
        return self.last(self.norm(self.first(x).mT).mT)


class MeanField(nn.Module):
    """Mixes agents, through a layer that starts at zero."""

    def __init__(self, inputs, outputs, agents):
        super().__init__()
        self.own, self.others = Mlp(inputs, outputs, agents), nn.Linear(inputs, outputs)
        nn.init.zeros_(self.others.weight)

    def forward(self, x):
        return self.own(x) + self.others(x.mean(-2, keepdim=True)).tanh()


class Embedded(Mlp):
    """Its weights depend on the number of agents."""

    def __init__(self, inputs, outputs, agents):
        super().__init__(inputs, outputs, agents)
        self.offset = nn.Parameter(torch.randn(agents, outputs))

    def forward(self, x):
        return super().forward(x) + self.offset


class Lstm(Network):
    def __init__(self, spec, width=16):
        super().__init__(spec)
        self.memory_shape = (2, width)
        self.cell = nn.LSTMCell(spec.inputs, width)
        self.head = Mlp(width + spec.inputs, spec.outputs, spec.agents)

    def remember(self, x, memory, context):
        after = self.cell(x.flatten(0, 1), memory.flatten(0, 1).unbind(1))
        return torch.stack(after, 1).view_as(memory)

    def forward(self, x, memory, context):
        return self.head(torch.cat([memory[:, :, 0], x], -1))


class Pooled(Network):
    """Reads the masks, mixes the living agents, and keeps a statistic of its own."""

    def __init__(self, spec):
        super().__init__(spec)
        self.head = Mlp(2 * spec.inputs, spec.outputs, spec.agents)
        self.register_buffer("rows", torch.zeros(()))

    def observe(self, x, context):
        self.rows += context.alive.sum()

    def forward(self, x, memory, context):
        assert context.raw.shape == x.shape
        pooled = torch.where(context.alive, x, 0.0).sum(1, keepdim=True)
        return self.head(torch.cat([x, pooled.expand_as(x)], -1))


class Stacked(Network):
    separate_weights = True

    def __init__(self, spec):
        super().__init__(spec)
        self.weight = nn.Parameter(torch.randn(spec.agents, spec.inputs, spec.outputs) / 10)

    def forward(self, x, memory, context):
        return torch.einsum("bai,aio->bao", x, self.weight)
