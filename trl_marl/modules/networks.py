"""Networks for a group of agents, shared or separate, as one batched product."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor, nn

from trl_marl.functional.gru import gru_step, gru_unroll
from trl_marl.functional.kernels import affine, tanh
from trl_marl.modules.lists import ModuleList

Activation = Literal["relu", "tanh", "elu", "silu"]
ACTIVATIONS = {
    "relu": torch.relu,
    "tanh": tanh,
    "elu": nn.functional.elu,
    "silu": nn.functional.silu,
}


@dataclass(frozen=True)
class Architecture:
    """The shape of an actor or critic: ``encoder`` layers, a GRU, then ``hidden`` layers.

    Args:
        hidden: widths of the layers before the output.
        activation: follows each of those and of the encoder's.
        memory: width of the GRU; 0 for a feed-forward network.
        encoder: widths of the layers before the GRU.
        share_params: one set of weights for a group, or one per agent.
        agent_ids: append a one-hot id to each agent's input.
        previous_action: append the agent's last action to an actor's input.
        normalise_observations: standardise inputs by their running moments.
    """

    hidden: Sequence[int] = (64, 64)
    activation: Activation = "relu"
    memory: int = 0
    encoder: Sequence[int] = ()
    share_params: bool = True
    agent_ids: bool = False
    previous_action: bool = False
    normalise_observations: bool = False


class Dense(nn.Module):
    """``copies x ensemble`` orthogonal affine maps of ``[nets, rows, inputs]``."""

    def __init__(self, copies: int, ensemble: int, inputs: int, outputs: int, gain: float) -> None:
        super().__init__()
        weight = torch.empty(copies, ensemble, inputs, outputs)
        for matrix in weight.flatten(0, 1):
            nn.init.orthogonal_(matrix, gain)
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros(copies, ensemble, 1, outputs))
        self.dtype = torch.float32

    def weights(self, agents: Tensor | None) -> tuple[Tensor, Tensor]:
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if agents is not None and len(weight) > 1:
            weight, bias = weight.index_select(0, agents), bias.index_select(0, agents)
        return weight.flatten(0, 1), bias.flatten(0, 1)

    def forward(self, x: Tensor, agents: Tensor | None = None) -> Tensor:
        weight, bias = self.weights(agents)
        if x.dtype != self.dtype or weight.dtype != self.dtype:
            x, weight, bias = x.to(self.dtype), weight.to(self.dtype), bias.to(self.dtype)
        return affine(x if len(x) == len(weight) else x.expand(len(weight), -1, -1), weight, bias)


class AgentNetwork(nn.Module):
    """Maps ``[..., agents, inputs]`` to ``[..., agents, ensemble * outputs]``.

    Every parameter has a leading axis of ``copies``: one if shared, else one per agent. Given
    ``agents``, an index, the input holds only those agents' rows and only their weights run.
    Separate networks also take a single row, which they all read.

    Args:
        late_inputs: size of a further input that skips the encoder and the memory.
        ensemble: independent networks on the same input, such as twin critics.
    """

    ids: Tensor

    def __init__(
        self,
        inputs: int,
        outputs: int,
        n_agents: int,
        architecture: Architecture,
        *,
        late_inputs: int = 0,
        ensemble: int = 1,
        output_gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.share_params = architecture.share_params or n_agents == 1
        self.copies, self.ensemble = (1 if self.share_params else n_agents), ensemble
        self.activation = ACTIVATIONS[architecture.activation]
        self.memory_size = architecture.memory * ensemble
        self.agent_ids = architecture.agent_ids and n_agents > 1
        self.register_buffer("ids", torch.eye(n_agents), persistent=False)

        def dense(inputs: int, outputs: int, gain: float = 2**0.5) -> Dense:
            return Dense(self.copies, ensemble, inputs, outputs, gain)

        widths = [inputs + n_agents * self.agent_ids, *architecture.encoder]
        self.encoder = ModuleList(dense(*pair) for pair in pairwise(widths))
        if width := architecture.memory:
            self.drive = dense(widths[-1], 3 * width, 3**0.5)
            self.recall = dense(width, 3 * width, 1.0)
        widths = [(width or widths[-1]) + late_inputs, *architecture.hidden]
        self.hidden = ModuleList(dense(*pair) for pair in pairwise(widths))
        self.output = dense(widths[-1], outputs, output_gain)

    def use_bfloat16(self) -> None:
        """Multiply the hidden layers in bfloat16. Weights, memory and outputs stay float32."""
        for layer in (*self.encoder, *self.hidden):
            layer.dtype = torch.bfloat16

    def _to_nets(self, x: Tensor, per_member: bool) -> Tensor:
        """``[..., agents, F]`` to ``[nets, rows, F]``; ``per_member``: F spans the ensemble."""
        members = self.ensemble if per_member else 1
        x = x.reshape(-1, 1 if self.share_params else x.shape[-2], members, x.shape[-1] // members)
        x = x.permute(1, 2, 0, 3)
        if len(x) > 1:
            x = x.expand(-1, self.ensemble, -1, -1)
        return x.flatten(0, 1)

    def _to_agents(self, x: Tensor, leading: Sequence[int]) -> Tensor:
        return x.transpose(0, 1).reshape(*leading, -1, self.ensemble * x.shape[-1])

    def _layers(self, layers: ModuleList, x: Tensor, agents: Tensor | None) -> Tensor:
        for layer in layers:
            x = self.activation(layer(x, agents))
        return x

    def _encode(self, x: Tensor, agents: Tensor | None) -> Tensor:
        if self.agent_ids:
            ids = self.ids if agents is None else self.ids[agents]
            x = x.expand(*x.shape[:-2], len(ids), -1)
            x = torch.cat([x, ids.expand(*x.shape[:-1], -1)], -1)
        return self._layers(self.encoder, self._to_nets(x, False), agents)

    def remember(
        self, x: Tensor, memory: Tensor | None, is_init: Tensor, agents: Tensor | None, unroll: bool
    ) -> Tensor:
        """The memory after each step, ``[..., agents, memory_size]``.

        With ``unroll`` the inputs are ``[batch, time, ...]`` and ``memory`` is that before the
        first step; otherwise every step has its own. None is a blank memory.
        """
        sequence = unroll and x.shape[1] > 1
        if sequence:  # With time first, each step's rows lie together.
            x, is_init = x.transpose(0, 1), is_init.transpose(0, 1)
        leading, steps = x.shape[:-2], len(x) if sequence else 1
        driven = self.drive(self._encode(x, agents), agents)
        weight, bias = self.recall.weights(agents)
        nets, rows = driven.shape[:2]
        start = (
            driven.new_zeros(nets, rows // steps, weight.shape[1])
            if memory is None
            else self._to_nets(memory, True)
        )
        keep = (~is_init).reshape(-1, 1).expand(-1, rows // is_init.numel()).to(driven.dtype)
        keep = keep.reshape(steps, 1, -1, 1)
        if not sequence:
            return self._to_agents(gru_step(driven, start * keep[0], weight, bias), leading)
        after = gru_unroll(
            driven.unflatten(1, (steps, -1)).transpose(0, 1), start, keep, weight, bias
        )
        return self._to_agents(after.transpose(0, 1).flatten(1, 2), leading).transpose(0, 1)

    def forward(
        self, x: Tensor, agents: Tensor | None = None, late: Tensor | None = None
    ) -> Tensor:
        """The outputs for inputs ``x`` or, in a recurrent network, for the memory ``x``."""
        if late is not None:
            shape = torch.broadcast_shapes(x.shape[:-1], late.shape[:-1])
            members = self.ensemble if self.memory_size else 1
            parts = [x.unflatten(-1, (members, -1)), late.unsqueeze(-2)]
            x = torch.cat([part.expand(*shape, members, -1) for part in parts], -1).flatten(-2)
        features = self._to_nets(x, True) if self.memory_size else self._encode(x, agents)
        outputs = self.output(self._layers(self.hidden, features, agents), agents)
        return self._to_agents(outputs, x.shape[:-2])


def weight_copies(module: nn.Module, n_agents: int) -> int:
    """``n_agents`` if each agent has its own slice of every parameter's first axis, else 1.

    That is how both our networks and TorchRL's ``MultiAgentMLP`` hold separate weights.
    """
    separate = any(getattr(part, "share_params", True) is False for part in module.modules())
    stacked = all(p.shape[:1] == (n_agents,) for p in module.parameters())
    return n_agents if separate and stacked else 1
