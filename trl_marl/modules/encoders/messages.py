"""The networks whose memory holds what other agents said: recurrent CommNet, and TarMAC.

Both read features, ``[batch, agents, inputs]``, and keep a dead agent's memory at zero.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from trl_marl.functional.kernels import tanh
from trl_marl.functional.sets import attend
from trl_marl.modules.encoders.exchange import CommNet
from trl_marl.modules.encoders.layers import Layers, linear
from trl_marl.modules.encoders.team import agents_in
from trl_marl.modules.protocol import NO_CONTEXT, Context, Network, NetworkSpec
from trl_marl.modules.stacked import ACTIVATIONS, AgentNetwork

if TYPE_CHECKING:
    from trl_marl.modules.networks import Architecture


class RecurrentCommNet(Network):
    """CommNet's hidden state is the memory, so with one round a message arrives a step later."""

    def __init__(self, spec: NetworkSpec, architecture: "Architecture", output_gain: float) -> None:
        super().__init__(spec)
        self.mixes_agents = spec.agents > 1
        self.encoder = Layers(
            spec.inputs, architecture.encoder, ACTIVATIONS[architecture.activation]
        )
        self.commnet = CommNet(self.encoder.width, architecture.commnet)
        self.memory_shape = (self.commnet.width,)
        head = replace(spec, fields=(("hidden", self.memory_shape),))
        self.head = AgentNetwork(head, replace(architecture, encoder=()), output_gain=output_gain)

    def remember(self, x: Tensor, memory: Tensor, context: Context) -> Tensor:
        alive, structure = context.alive, self.spec.structure
        assert alive is not None and context.raw is not None and structure is not None
        agents = agents_in([context.raw], alive, [structure])
        hidden = self.commnet(self.encoder(x), agents, torch.where(alive, memory, 0.0))
        return torch.where(alive, hidden, 0.0)

    def forward(self, x: Tensor, memory: Tensor | None, context: Context) -> Tensor:
        return self.head(memory)


class TarMac(Network):
    """TarMAC (Das et al. 2019): ``h_i = GRU([o_i, c_i], h_i)``, with ``c_i`` from the step before.

    ``c_i`` is what agent ``i`` reads by attending to all living agents' ``h``, its own included.
    Each further round sets ``h_i = tanh(W [c_i, h_i])`` and attends again. The memory is the
    GRU's or LSTM's, followed by ``c``.
    """

    def __init__(self, spec: NetworkSpec, architecture: "Architecture", output_gain: float) -> None:
        super().__init__(spec)
        self.mixes_agents = spec.agents > 1
        settings, self.width = architecture.tarmac, architecture.memory
        fields = (*spec.fields, ("message", (settings.value,)))
        self.core = AgentNetwork(
            replace(spec, fields=fields), architecture, output_gain=output_gain
        )
        self.sizes, self.rounds = [*self.core.memory_shape, settings.value], settings.rounds
        self.memory_shape = (sum(self.sizes),)
        self.query, self.key = linear(self.width, settings.key), linear(self.width, settings.key)
        self.value = linear(self.width, settings.value)
        if self.rounds > 1:
            self.update = linear(settings.value + self.width, self.width)

    def heard(self, hidden: Tensor, alive: Tensor) -> Tensor:
        return attend(self.query(hidden), self.key(hidden), self.value(hidden), alive)

    def remember(self, x: Tensor, memory: Tensor, context: Context) -> Tensor:
        assert context.alive is not None
        state, message = torch.where(context.alive, memory, 0.0).split(self.sizes, -1)
        state = self.core.remember(torch.cat([x, message], -1), state, NO_CONTEXT)
        hidden, cell = state[..., : self.width], state[..., self.width :]
        message = self.heard(hidden, context.alive)
        for _ in range(self.rounds - 1):
            hidden = tanh(self.update(torch.cat([message, hidden], -1)))
            message = self.heard(hidden, context.alive)
        parts = [hidden, cell, message] if cell.shape[-1] else [hidden, message]
        return torch.where(context.alive, torch.cat(parts, -1), 0.0)

    def forward(self, x: Tensor, memory: Tensor | None, context: Context) -> Tensor:
        assert memory is not None
        return self.core(x, memory[..., : self.sizes[0]])
