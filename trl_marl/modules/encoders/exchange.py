"""Layers in which agents read each other within a step: attention, graph layers and CommNet.

Each maps features ``[..., N, inputs]``, which are zero for the dead, to ``[..., N, width]``.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from trl_marl.functional.kernels import tanh
from trl_marl.functional.sets import masked_softmax, pool, pool_neighbours
from trl_marl.modules.encoders.layers import Activate, Attention, linear
from trl_marl.modules.lists import ModuleList
from trl_marl.network_settings import AttentionSettings, CommNetSettings, GnnSettings


@dataclass(frozen=True)
class Agents:
    """Who takes part, ``[..., N, 1]``, and their raw positions and velocities, ``[..., N, D]``.

    ``D`` is 0 for what is not described.
    """

    alive: Tensor
    position: Tensor
    velocity: Tensor

    def links(self, radius: float | None = None, self_loops: bool = False) -> Tensor:
        """``[..., i, j]``: whether ``i`` hears ``j``. Both live, and are closer than ``radius``."""
        linked = self.alive & self.alive.mT
        if radius is not None:
            linked = linked & (_length(_offsets(self.position)).squeeze(-1) < radius)
        return linked if self_loops else linked & ~self.identity()

    def identity(self) -> Tensor:
        return torch.eye(self.alive.shape[-2], device=self.alive.device) > 0

    def edges(self) -> Tensor:
        """``[..., i, j, E]``: ``p_j - p_i``, its length, and ``v_j - v_i``."""
        offsets = _offsets(self.position)
        lengths = [_length(offsets)] if offsets.shape[-1] else []
        return torch.cat([offsets, *lengths, _offsets(self.velocity)], -1)


def edge_size(position: int, velocity: int) -> int:
    return position + bool(position) + velocity


def _offsets(x: Tensor) -> Tensor:
    return x.unsqueeze(-3) - x.unsqueeze(-2)


def _length(x: Tensor) -> Tensor:
    # Observations take no gradient, but an action beside them does, and sqrt has none at 0.
    return x.detach().square().sum(-1, keepdim=True).sqrt()


class AgentAttention(nn.Module):
    """Each agent's features, beside what it reads by attending to all the living."""

    def __init__(self, settings: AttentionSettings) -> None:
        super().__init__()
        self.attention, self.width = Attention(settings.width, settings.heads), 2 * settings.width

    def forward(self, x: Tensor, agents: Agents) -> Tensor:
        return torch.cat([x, self.attention(x, x, agents.alive)], -1)


class GraphConv(nn.Module):
    """``W1 x_i + W2 pool_j x_j + b`` (Morris et al. 2019). It ignores the edges' features."""

    def __init__(self, inputs: int, outputs: int, settings: GnnSettings) -> None:
        super().__init__()
        self.own, self.neighbours = linear(inputs, outputs), linear(inputs, outputs, bias=False)
        self.pooling = settings.pooling

    def forward(self, x: Tensor, links: Tensor, edges: Tensor | None) -> Tensor:
        return self.own(x) + self.neighbours(pool_neighbours(x, links, self.pooling))


class Pairs(nn.Module):
    """``W_r x_i + W_s x_j + W_e e_ij`` for each pair, and ``W_s x_j`` for each sender."""

    def __init__(self, inputs: int, outputs: int, edge_size: int) -> None:
        super().__init__()
        self.receiver, self.sender = linear(inputs, outputs), linear(inputs, outputs)
        self.edge = linear(edge_size, outputs, bias=False) if edge_size else None

    def forward(self, x: Tensor, edges: Tensor | None) -> tuple[Tensor, Tensor]:
        sent = self.sender(x)
        pairs = self.receiver(x).unsqueeze(-2) + sent.unsqueeze(-3)
        return pairs if self.edge is None else pairs + self.edge(edges), sent


class GatV2(nn.Module):
    """GATv2 (Brody et al. 2022) with one head, and a residual map of the node's own features."""

    def __init__(self, inputs: int, outputs: int, edge_size: int) -> None:
        super().__init__()
        self.pairs, self.own = Pairs(inputs, outputs, edge_size), linear(inputs, outputs)
        self.score = linear(outputs, 1, bias=False)

    def forward(self, x: Tensor, links: Tensor, edges: Tensor | None) -> Tensor:
        pairs, sent = self.pairs(x, edges)
        scores = self.score(nn.functional.leaky_relu(pairs, 0.2)).squeeze(-1)
        return self.own(x) + masked_softmax(scores, links) @ sent


class EdgeConv(nn.Module):
    """``rho([x_i, pool_j phi([x_i, x_j, e_ij])])``: relative position reaches the message."""

    def __init__(
        self, inputs: int, outputs: int, edge_size: int, settings: GnnSettings, activate: Activate
    ) -> None:
        super().__init__()
        self.pairs, self.update = (
            Pairs(inputs, outputs, edge_size),
            linear(inputs + outputs, outputs),
        )
        self.pooling, self.activate = settings.pooling, activate

    def forward(self, x: Tensor, links: Tensor, edges: Tensor | None) -> Tensor:
        messages = self.activate(self.pairs(x, edges)[0])
        return self.update(torch.cat([x, pool(messages, links.unsqueeze(-1), self.pooling)], -1))


class Gnn(nn.Module):
    """Graph layers on a dense mask of links, each followed by the activation."""

    def __init__(
        self, inputs: int, edge_size: int, settings: GnnSettings, activate: Activate
    ) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int) -> nn.Module:
            if settings.layer == "graph_conv":
                return GraphConv(inputs, outputs, settings)
            if settings.layer == "gatv2":
                return GatV2(inputs, outputs, edge_size)
            return EdgeConv(inputs, outputs, edge_size, settings, activate)

        self.layers = ModuleList(layer(*pair) for pair in pairwise([inputs, *settings.widths]))
        self.settings, self.activate, self.width = settings, activate, settings.widths[-1]
        self.reads_edges = bool(edge_size) and settings.layer != "graph_conv"

    def forward(self, x: Tensor, agents: Agents) -> Tensor:
        links = agents.links(self.settings.radius, self.settings.self_loops)
        if self.settings.topology == "empty":
            links = links & agents.identity()
        edges = agents.edges() if self.reads_edges else None
        for layer in self.layers:
            x = self.activate(layer(x, links, edges))
        return x


class CommNet(nn.Module):
    """Rounds of ``h_i = tanh(E o_i + H h_i + c_i)`` (Sukhbaatar et al. 2016).

    ``c_i`` is the mean of ``C h_j`` over the other living agents, or over those within a radius.
    """

    def __init__(self, inputs: int, settings: CommNetSettings) -> None:
        super().__init__()
        self.width, self.radius = settings.width, settings.radius
        self.rounds = settings.rounds or (1 if settings.recurrent else 2)
        self.encode = linear(inputs, self.width)
        self.keep, self.send = (linear(self.width, self.width, 0.5**0.5) for _ in range(2))

    def heard(self, hidden: Tensor, links: Tensor) -> Tensor:
        return pool_neighbours(self.send(hidden), links, "mean")

    def forward(self, x: Tensor, agents: Agents, hidden: Tensor | None = None) -> Tensor:
        """From the step before's ``hidden``, or else from ``tanh(E o)``."""
        driven, links = self.encode(x), agents.links(self.radius)
        hidden = tanh(driven) if hidden is None else hidden
        for _ in range(self.rounds):
            hidden = tanh(driven + self.keep(hidden) + self.heard(hidden, links))
        return hidden
