"""From a network's rows to features: each agent's perception, then any exchange between agents."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.functional.sets import pool
from trl_marl.modules.encoders.exchange import AgentAttention, Agents, CommNet, Gnn, edge_size
from trl_marl.modules.encoders.layers import Layers
from trl_marl.modules.encoders.perception import Perception, side_by_side
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.protocol import Context, NetworkSpec
from trl_marl.modules.stacked import ACTIVATIONS
from trl_marl.modules.structure import Structure

if TYPE_CHECKING:
    from trl_marl.modules.networks import Architecture


def agents_in(rows: Sequence[Tensor], alive: Tensor, structures: Sequence[Structure]) -> Agents:
    """From each group's raw ``[..., n, F]``."""
    pairs = list(zip(structures, rows, strict=True))
    position = side_by_side([structure.position.read(x) for structure, x in pairs], -2)
    velocity = side_by_side([structure.velocity.read(x) for structure, x in pairs], -2)
    return Agents(alive, position, velocity)


def _gnn(inputs: int, structures: Sequence[Structure], architecture: "Architecture") -> Gnn:
    settings = architecture.gnn
    (position, velocity), *others = {(len(s.position), len(s.velocity)) for s in structures}
    if others:
        raise UsageError(
            "A central GNN links the agents of all groups, so their positions must have one size, "
            "and so must their velocities. Describe both in model.observation_of for every group."
        )
    if not position and (settings.topology == "from_pos" or not settings.position_in_nodes):
        raise UsageError(_needs_position("model.gnn.topology=from_pos or position_in_nodes=false"))
    activate = ACTIVATIONS[architecture.activation]
    return Gnn(inputs, edge_size(position, velocity), settings, activate)


def _needs_position(what: str) -> str:
    return (
        f"{what} needs the agents' positions. Say which columns of the observation they are, as "
        "in model.observation.position=[0,1]."
    )


class AgentEncoder(nn.Module):
    """Maps a row per agent, ``[..., n, inputs]``, to ``[..., n, 1, width]``; zero for the dead."""

    values = 1

    def __init__(self, spec: NetworkSpec, architecture: "Architecture") -> None:
        super().__init__()
        assert spec.structure is not None
        kind, self.structure = architecture.encoder_type, spec.structure
        self.perception = Perception(
            self.structure, spec.inputs - self.structure.size, architecture
        )
        if kind == "commnet" and architecture.commnet.radius and not self.structure.position:
            raise UsageError(_needs_position("model.commnet.radius"))
        over_agents = kind == "attention" and not self.structure.entities
        widths = [architecture.attention.width] if over_agents else []
        self.embed = Layers(self.perception.width, widths, ACTIVATIONS[architecture.activation])
        self.exchange: AgentAttention | Gnn | CommNet | None = None
        if over_agents:
            self.exchange = AgentAttention(architecture.attention)
        elif kind == "gnn":
            self.exchange = _gnn(self.embed.width, [self.structure], architecture)
        elif kind == "commnet" and not architecture.commnet.recurrent:
            self.exchange = CommNet(self.embed.width, architecture.commnet)
        self.width = (self.exchange or self.embed).width
        unlinked = kind == "gnn" and architecture.gnn.topology == "empty"
        self.mixes_agents = self.exchange is not None and not unlinked and spec.agents > 1

    def observe(self, x: Tensor, context: Context) -> None:
        assert context.alive is not None
        self.perception.observe(x, context.alive)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        assert context.alive is not None
        x = torch.where(context.alive, x, 0.0)
        features = self.embed(self.perception(x))
        if self.exchange is not None:
            features = self.exchange(features, agents_in([x], context.alive, [self.structure]))
        return torch.where(context.alive, features, 0.0).unsqueeze(-2)


class MemberEncoder(nn.Module):
    """Maps joined rows, ``[..., inputs]``, to ``[..., all agents, width]``; zero for the dead.

    Each group has layers of its own. An agent's action, if the row has any, joins its observation.
    """

    def __init__(self, spec: NetworkSpec, architecture: "Architecture") -> None:
        super().__init__()
        kind, shapes = architecture.encoder_type, dict(spec.fields)
        self.spec, self.sizes = spec, [member.size for member in spec.members]
        self.structures = [member.structure for member in spec.members]
        self.with_ids = [architecture.agent_ids and size > 1 for size in self.sizes]
        self.perceptions = ModuleList[Perception]()
        for member, ids in zip(spec.members, self.with_ids, strict=True):
            action = math.prod(shapes.get(f"{member.name}.{keys.ACTION}", (0, 0))[1:])
            extra = action + member.size * ids
            self.perceptions.append(Perception(member.structure, extra, architecture))
        widths: Sequence[int] = architecture.deepsets.widths
        if kind == "attention":
            widths = [architecture.attention.width]
        elif kind == "gnn":  # Unlike groups need a common width.
            widths = architecture.gnn.widths[:1] if len(self.sizes) > 1 else []
        activate = ACTIVATIONS[architecture.activation]
        self.embeds = ModuleList(Layers(each.width, widths, activate) for each in self.perceptions)
        self.width = self.embeds[0].width

    def rows(self, x: Tensor, present: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each group's inputs, ``[..., n, F]``, and who of it is alive, ``[..., n, 1]``."""
        fields, masks = self.spec.split(x), present.unsqueeze(-1).split(self.sizes, -2)
        for member, alive, ids in zip(self.spec.members, masks, self.with_ids, strict=True):
            names = (f"{member.name}.{key}" for key in (keys.OBSERVATION, keys.ACTION))
            parts = [fields[name] for name in names if name in fields]
            if ids:
                parts.append(torch.eye(member.size, device=x.device).expand(*alive.shape[:-1], -1))
            yield torch.where(alive, side_by_side(parts), 0.0), alive

    def observe(self, x: Tensor, present: Tensor) -> None:
        for perception, inputs in zip(self.perceptions, self.rows(x, present), strict=True):
            perception.observe(*inputs)

    def forward(self, rows: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        groups = zip(rows, self.perceptions, self.embeds, strict=True)
        features = [torch.where(alive, embed(see(x)), 0.0) for (x, alive), see, embed in groups]
        return side_by_side(features, -2)


class CentralEncoder(nn.Module):
    """Maps joined rows, ``[..., rows, inputs]``, to ``[..., rows, values, width]``.

    The features are a pool of each group's agents and, for an agent's own value, that agent's.
    """

    mixes_agents = False

    def __init__(self, spec: NetworkSpec, architecture: "Architecture") -> None:
        super().__init__()
        kind, self.members = architecture.encoder_type, MemberEncoder(spec, architecture)
        self.exchange: AgentAttention | Gnn | None = None
        if kind == "attention":
            self.exchange = AgentAttention(architecture.attention)
        elif kind == "gnn":
            self.exchange = _gnn(self.members.width, self.members.structures, architecture)
        self.pooling = "mean" if self.exchange else architecture.deepsets.pooling
        self.serves, self.row_per_agent = spec.serves, spec.agents > 1
        self.values = 1 if self.row_per_agent else len(spec.serves) or 1
        parts = len(spec.members) + bool(spec.serves)
        self.width = parts * (self.exchange or self.members).width

    def observe(self, x: Tensor, context: Context) -> None:
        assert context.present is not None
        self.members.observe(x, context.present)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        assert context.present is not None
        rows, alive = list(self.members.rows(x, context.present)), context.present.unsqueeze(-1)
        features = self.members(rows)
        if self.exchange is not None:
            agents = agents_in([inputs for inputs, _ in rows], alive, self.members.structures)
            features = torch.where(alive, self.exchange(features, agents), 0.0)
        groups = zip(features.split(self.members.sizes, -2), rows, strict=True)
        pools = [pool(own, living, self.pooling) for own, (_, living) in groups]
        team = side_by_side(pools).unsqueeze(-2)
        if not self.serves:
            return team
        own = features[..., self.serves.start : self.serves.stop, :]
        if self.row_per_agent:
            own = own.diagonal(0, -3, -2).mT.unsqueeze(-2)
        return torch.cat([own, team.expand(*own.shape[:-1], -1)], -1)
