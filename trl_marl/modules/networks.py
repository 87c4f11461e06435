"""The choice of a network, and our MLP and GRU: shared or separate, as one batched product."""

import json
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trl_marl.functional.gru import gru_step, gru_unroll
from trl_marl.functional.kernels import affine, tanh
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.protocol import NO_CONTEXT, Context, Network, NetworkSpec
from trl_marl.modules.replicas import Replicas
from trl_marl.user_code import Reference, is_users

Activation = Literal["relu", "tanh", "elu", "silu"]
ACTIVATIONS = {
    "relu": torch.relu,
    "tanh": tanh,
    "elu": nn.functional.elu,
    "silu": nn.functional.silu,
}
# What a user's network takes the place of.
LAYER_SETTINGS = ("hidden", "activation", "memory", "encoder")


@dataclass(frozen=True)
class Architecture:
    """An actor's or critic's network: ``encoder`` layers, a GRU and ``hidden`` layers, or yours.

    Args:
        hidden: widths of the layers before the output.
        activation: follows each of those and of the encoder's.
        memory: width of the GRU; 0 for a feed-forward network.
        encoder: widths of the layers before the GRU.
        share_params: one set of weights for a group, or one per agent.
        agent_ids: append a one-hot id to each agent's input.
        previous_action: append the agent's last action to an actor's input.
        normalise_observations: standardise inputs by their running moments.
        network: your own network, in place of the first four settings: a class, ``FILE.py:NAME``
            or ``module:NAME``. It is a ``Network``, or any module that is built as
            ``NAME(inputs, outputs, agents)`` and maps ``[..., agents, inputs]`` to
            ``[..., agents, outputs]``.
        kwargs: further arguments of that network.
    """

    hidden: Sequence[int] = (64, 64)
    activation: Activation = "relu"
    memory: int = 0
    encoder: Sequence[int] = ()
    share_params: bool = True
    agent_ids: bool = False
    previous_action: bool = False
    normalise_observations: bool = False
    network: str | Callable[..., nn.Module] | None = None
    kwargs: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def build(
        self,
        spec: NetworkSpec,
        *,
        twins: int = 1,
        mask_width: int = 0,
        late_inputs: int = 0,
        output_gain: float = 1.0,
    ) -> Network:
        """The network for ``spec``, with a flat memory and ``twins * spec.outputs`` outputs.

        ``mask_width`` is that of the action mask; the last two shape our own layers only.
        """
        if self.network is None:
            return AgentNetwork(
                spec, self, late_inputs=late_inputs, ensemble=twins, output_gain=output_gain
            )
        options = {"twins": twins, "agent_ids": self.agent_ids, "mask_width": mask_width}
        return Replicas(spec, self.network, self.kwargs, **options)  # type: ignore[arg-type]

    def describe(self) -> dict[str, Any] | None:
        """The settings that apply, for JSON; None if a user's network cannot be found again."""
        left_out = ("network", "kwargs") if self.network is None else LAYER_SETTINGS
        settings = {name: value for name, value in vars(self).items() if name not in left_out}
        if self.network is None:
            return settings
        settings |= {"network": _reference(self.network), "kwargs": dict(self.kwargs)}
        try:
            json.dumps(settings)
        except TypeError:
            return None
        return settings if settings["network"] else None


def _reference(network: str | Callable[..., nn.Module]) -> str | None:
    """Text that imports ``network`` from any folder."""
    if isinstance(network, str):
        reference = Reference.parse(network)
        return f"{reference.file or reference.source}:{reference.name}"
    module, name = sys.modules.get(network.__module__), getattr(network, "__name__", "")
    file = getattr(module, "__file__", None)
    if module is None or file is None or getattr(module, name, None) is not network:
        return None
    by_file = is_users(module.__name__, file) and "." not in module.__name__
    return _reference(f"{file if by_file else module.__name__}:{name}")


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


class AgentNetwork(Network):
    """Our MLP or GRU. Maps ``[..., agents, inputs]`` to ``[..., agents, ensemble * outputs]``.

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
        architecture: Architecture,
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
        self.memory_shape = (architecture.memory * ensemble,) if architecture.memory else ()
        self.agent_ids = architecture.agent_ids and n_agents > 1
        self.register_buffer("ids", torch.eye(n_agents), persistent=False)

        def dense(inputs: int, outputs: int, gain: float = 2**0.5) -> Dense:
            return Dense(self.copies, ensemble, inputs, outputs, gain)

        widths = [inputs + n_agents * self.agent_ids, *architecture.encoder]
        self.encoder = ModuleList(dense(*pair) for pair in pairwise(widths))
        if width := architecture.memory:
            self.drive = dense(widths[-1], 3 * width, 3**0.5)
            self.recall = dense(width, 3 * width, 1.0)
        widths = [(width or widths[-1]) + self.late_inputs, *architecture.hidden]
        self.hidden = ModuleList(dense(*pair) for pair in pairwise(widths))
        self.output = dense(widths[-1], outputs, output_gain)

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
            x = self.activation(layer(x, agents))
        return x

    def _encode(self, x: Tensor, agents: Tensor | None) -> Tensor:
        if self.agent_ids:
            ids = self.ids if agents is None else self.ids[agents]
            x = x.expand(*x.shape[:-2], len(ids), -1)
            x = torch.cat([x, ids.expand(*x.shape[:-1], -1)], -1)
        return self._layers(self.encoder, self._to_nets(x, False), agents)

    def remember(self, x: Tensor, memory: Tensor, context: Context) -> Tensor:
        driven = self.drive(self._encode(x, context.agents), context.agents)
        after = gru_step(driven, self._to_nets(memory, True), *self.recall.weights(context.agents))
        return self._to_agents(after, x.shape[:-2])

    def unroll(self, x: Tensor, memory: Tensor, is_init: Tensor, context: Context) -> Tensor:
        if x.shape[1] == 1:
            return super().unroll(x, memory, is_init, context)
        # With time first, each step's rows lie together.
        x, is_init, steps = x.transpose(0, 1), is_init.transpose(0, 1), x.shape[1]
        driven = self.drive(self._encode(x, context.agents), context.agents)
        keep = (~is_init).reshape(-1, 1).expand(-1, driven.shape[1] // is_init.numel())
        after = gru_unroll(
            driven.unflatten(1, (steps, -1)).transpose(0, 1),
            self._to_nets(memory, True),
            keep.to(driven.dtype).reshape(steps, 1, -1, 1),
            *self.recall.weights(context.agents),
        )
        return self._to_agents(after.transpose(0, 1).flatten(1, 2), x.shape[:-2]).transpose(0, 1)

    def forward(
        self, x: Tensor, memory: Tensor | None = None, context: Context = NO_CONTEXT
    ) -> Tensor:
        agents = context.agents
        if memory is not None and self.late_inputs:
            late = x if x.shape[-1] == self.late_inputs else x[..., : self.late_inputs]
            shape = (*torch.broadcast_shapes(memory.shape[:-1], x.shape[:-1]), self.ensemble, -1)
            parts = [memory.unflatten(-1, (self.ensemble, -1)), late.unsqueeze(-2)]
            memory = torch.cat([part.expand(shape) for part in parts], -1).flatten(-2)
        features = self._encode(x, agents) if memory is None else self._to_nets(memory, True)
        outputs = self.output(self._layers(self.hidden, features, agents), agents)
        return self._to_agents(outputs, (x if memory is None else memory).shape[:-2])
