"""Our MLP, GRU and LSTM: shared or separate, as one batched product."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor, nn

from trl_marl.functional.gru import gru_step, gru_unroll
from trl_marl.functional.kernels import affine, layer_norm, tanh
from trl_marl.functional.lstm import lstm_step, lstm_unroll
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.protocol import NO_CONTEXT, Context, Network, NetworkSpec

if TYPE_CHECKING:
    from trl_marl.modules.networks import Architecture

Activation = Literal["relu", "tanh", "elu", "silu", "gelu"]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu,
    "tanh": tanh,
    "elu": nn.functional.elu,
    "silu": nn.functional.silu,
    "gelu": nn.functional.gelu,
}


class Cell(NamedTuple):
    """A kind of memory. It has ``states`` vectors, of which the first is its output."""

    first_biases: tuple[float, ...]  # one for each gate
    states: int
    step: Callable[..., Tensor]
    unroll: Callable[..., Tensor]


CELLS = {
    "gru": Cell((0.0, 0.0, 0.0), 1, gru_step, gru_unroll),
    # The forget gate starts open, so that an early gradient reaches far back.
    "lstm": Cell((0.0, 1.0, 0.0, 0.0), 2, lstm_step, lstm_unroll),
}


class StackedLayer(nn.Module):
    """A layer of ``copies x ensemble`` networks, whose ``weight`` starts with those two axes."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(torch.zeros_like(weight[:, :, :1]))

    def weights(self, agents: Tensor | None) -> tuple[Tensor, Tensor]:
        weight: Tensor = self.weight
        bias: Tensor = self.bias
        if agents is not None and len(weight) > 1:
            weight, bias = weight.index_select(0, agents), bias.index_select(0, agents)
        return weight.flatten(0, 1), bias.flatten(0, 1)


class LayerNorm(StackedLayer):
    """Standardises each row of ``[nets, rows, width]``, then scales and shifts each column."""

    def __init__(self, copies: int, ensemble: int, width: int) -> None:
        super().__init__(torch.ones(copies, ensemble, 1, width))

    def forward(self, x: Tensor, agents: Tensor | None = None) -> Tensor:
        return layer_norm(x.float(), *self.weights(agents))


class Dense(StackedLayer):
    """Orthogonal affine maps of ``[nets, rows, inputs]``."""

    def __init__(self, copies: int, ensemble: int, inputs: int, outputs: int, gain: float) -> None:
        weight = torch.empty(copies, ensemble, inputs, outputs)
        for matrix in weight.flatten(0, 1):
            nn.init.orthogonal_(matrix, gain)
        super().__init__(weight)
        self.dtype = torch.float32

    def forward(self, x: Tensor, agents: Tensor | None = None) -> Tensor:
        weight, bias = self.weights(agents)
        if x.dtype != self.dtype or weight.dtype != self.dtype:
            x, weight, bias = x.to(self.dtype), weight.to(self.dtype), bias.to(self.dtype)
        return affine(x if len(x) == len(weight) else x.expand(len(weight), -1, -1), weight, bias)


class AgentNetwork(Network):
    """Dense layers and any memory: ``[..., agents, inputs]`` to ``[..., ensemble * outputs]``.

    Every parameter has a leading axis of ``copies``: one if shared, else one per agent. Given
    ``context.agents``, the input holds only those agents' rows and only their weights run.
    Separate networks also take a single row, which they all read.

    Args:
        late_inputs: how many of the first columns the hidden layers read beside the memory.
        ensemble: independent networks on the same input, such as twin critics.
    """

    ids: Tensor
    mixes_agents = reads_context = False

    def __init__(
        self,
        spec: NetworkSpec,
        architecture: "Architecture",
        *,
        late_inputs: int = 0,
        ensemble: int = 1,
        output_gain: float = 1.0,
    ) -> None:
        super().__init__(spec)
        inputs, outputs, n_agents = spec.inputs, spec.outputs, spec.agents
        self.separate_weights = not spec.share_params and n_agents > 1
        self.copies, self.ensemble = (n_agents if self.separate_weights else 1), ensemble
        self.shares_every_weight = not self.separate_weights
        self.late_inputs = late_inputs if architecture.memory else 0
        self.activation = ACTIVATIONS[architecture.activation]
        self.cell, width = CELLS[architecture.memory_type], architecture.memory
        self.memory_shape = (ensemble * self.cell.states * width,) if width else ()
        self.agent_ids = architecture.agent_ids and n_agents > 1
        self.register_buffer("ids", torch.eye(n_agents), persistent=False)

        def dense(inputs: int, outputs: int, gain: float = 2**0.5) -> Dense:
            return Dense(self.copies, ensemble, inputs, outputs, gain)

        widths = [inputs + n_agents * self.agent_ids, *architecture.encoder]
        self.encoder = ModuleList(dense(*pair) for pair in pairwise(widths))
        if width:
            biases = torch.tensor(self.cell.first_biases)
            self.drive = dense(widths[-1], len(biases) * width, len(biases) ** 0.5)
            self.recall = dense(width, len(biases) * width, 1.0)
            self.drive.bias.detach().copy_(biases.repeat_interleave(width))
        widths = [(width or widths[-1]) + self.late_inputs, *architecture.hidden]
        self.hidden = ModuleList(dense(*pair) for pair in pairwise(widths))
        self.output, self.feature_size = dense(widths[-1], outputs, output_gain), widths[-1]
        self.norm_place = architecture.layer_norm
        for layer in (*self.encoder, *self.hidden) if self.norm_place != "none" else ():
            layer.norm = LayerNorm(self.copies, ensemble, layer.bias.shape[-1])
        self.input_norm = None
        if architecture.input_layer_norm:
            self.input_norm = LayerNorm(self.copies, ensemble, inputs + n_agents * self.agent_ids)

    def use_bfloat16(self) -> None:
        """Multiply the hidden layers in bfloat16. Weights, memory and outputs stay float32."""
        for layer in (*self.encoder, *self.hidden):
            layer.dtype = torch.bfloat16

    def _to_nets(self, x: Tensor, per_member: bool) -> Tensor:
        """``[..., agents, F]`` to ``[nets, rows, F]``; ``per_member``: F spans the ensemble."""
        members = self.ensemble if per_member else 1
        rows = x.shape[-2] if self.separate_weights else 1
        x = x.reshape(-1, rows, members, x.shape[-1] // members)
        x = x.permute(1, 2, 0, 3)
        if len(x) > 1:
            x = x.expand(-1, self.ensemble, -1, -1)
        return x.flatten(0, 1)

    def _to_agents(self, x: Tensor, leading: Sequence[int]) -> Tensor:
        return x.transpose(0, 1).reshape(*leading, -1, self.ensemble * x.shape[-1])

    def _layers(self, layers: ModuleList, x: Tensor, agents: Tensor | None) -> Tensor:
        for layer in layers:
            x = layer(x, agents)
            x = self.activation(layer.norm(x, agents) if self.norm_place == "before" else x)
            x = layer.norm(x, agents) if self.norm_place == "after" else x
        return x

    def _encode(self, x: Tensor, agents: Tensor | None) -> Tensor:
        if self.agent_ids:
            ids = self.ids if agents is None else self.ids[agents]
            x = x.expand(*x.shape[:-2], len(ids), -1)
            x = torch.cat([x, ids.expand(*x.shape[:-1], -1)], -1)
        x = self._to_nets(x, False)
        x = x if self.input_norm is None else self.input_norm(x, agents)
        return self._layers(self.encoder, x, agents)

    def remember(self, x: Tensor, memory: Tensor, context: Context) -> Tensor:
        driven = self.drive(self._encode(x, context.agents), context.agents)
        recall = self.recall.weights(context.agents)
        after = self.cell.step(driven, self._to_nets(memory, True), *recall)
        return self._to_agents(after, x.shape[:-2])

    def unroll(self, x: Tensor, memory: Tensor, is_init: Tensor, context: Context) -> Tensor:
        if x.shape[1] == 1:
            return super().unroll(x, memory, is_init, context)
        # With time first, each step's rows lie together.
        x, is_init, steps = x.transpose(0, 1), is_init.transpose(0, 1), x.shape[1]
        driven = self.drive(self._encode(x, context.agents), context.agents)
        keep = (~is_init).reshape(-1, 1).expand(-1, driven.shape[1] // is_init.numel())
        after = self.cell.unroll(
            driven.unflatten(1, (steps, -1)).transpose(0, 1),
            self._to_nets(memory, True),
            keep.to(driven.dtype).reshape(steps, 1, -1, 1),
            *self.recall.weights(context.agents),
        )
        return self._to_agents(after.transpose(0, 1).flatten(1, 2), x.shape[:-2]).transpose(0, 1)

    def forward(
        self, x: Tensor, memory: Tensor | None = None, context: Context = NO_CONTEXT
    ) -> Tensor:
        hidden, leading = self._last_hidden(x, memory, context.agents)
        return self._to_agents(self.output(hidden, context.agents), leading)

    def with_features(
        self, x: Tensor, memory: Tensor | None, context: Context
    ) -> tuple[Tensor, Tensor]:
        """The outputs, and the last hidden layer: ``[..., agents, feature_size]``."""
        hidden, leading = self._last_hidden(x, memory, context.agents)
        outputs = self.output(hidden, context.agents)
        return self._to_agents(outputs, leading), self._to_agents(hidden.float(), leading)

    @torch.no_grad()
    def rescale_outputs(self, scale: Tensor, shift: Tensor) -> None:
        """Make them ``scale * outputs + shift``, in place. Both are ``[copies, outputs or 1]``."""
        scale, shift = (x[:, None, None] for x in (scale, shift))
        self.output.weight.mul_(scale)
        self.output.bias.mul_(scale).add_(shift)

    def _last_hidden(
        self, x: Tensor, memory: Tensor | None, agents: Tensor | None
    ) -> tuple[Tensor, Sequence[int]]:
        """``[nets, rows, width]``, and the leading axes that the rows stand for."""
        if memory is not None and self.cell.states > 1:
            memory = memory.unflatten(-1, (self.ensemble, self.cell.states, -1))[..., 0, :]
            memory = memory.flatten(-2)
        if memory is not None and self.late_inputs:
            late = x if x.shape[-1] == self.late_inputs else x[..., : self.late_inputs]
            shape = (*torch.broadcast_shapes(memory.shape[:-1], x.shape[:-1]), self.ensemble, -1)
            parts = [memory.unflatten(-1, (self.ensemble, -1)), late.unsqueeze(-2)]
            memory = torch.cat([part.expand(shape) for part in parts], -1).flatten(-2)
        features = self._encode(x, agents) if memory is None else self._to_nets(memory, True)
        leading = (x if memory is None else memory).shape[:-2]
        return self._layers(self.hidden, features, agents), leading
