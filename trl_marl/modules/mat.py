"""MAT's actor and critic: one transformer for a team, seen by each group through its own rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, Literal, Self

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.modules.actors import OUTPUT_KEYS, Actor, Outputs
from trl_marl.modules.encoders.layers import BEFORE_ACTIVATION, linear
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.networks import Architecture
from trl_marl.modules.reading import ActionCodec, pick, read, read_alive, read_legal, zero_dead
from trl_marl.modules.transformer import (
    Cache,
    DecoderBlock,
    Embedding,
    EncoderBlock,
    TransformerShape,
    output_head,
)
from trl_marl.team import ActionSpace, Group

_ONE_LAYER = Architecture(hidden=())


class TeamEncoder(nn.Module):
    """Maps steps to ``[..., the team's agents, width]``. Nobody reads anything of the dead.

    Args:
        groups: the team's, in the order of their rows.
        shape: the transformer's sizes.
        architecture: of each group's input layer: by default one affine map, or any network
            without memory, yours too.
        role: what such a network is told that it is for.
    """

    def __init__(
        self,
        groups: Sequence[Group],
        shape: TransformerShape = TransformerShape(),  # noqa: B008 (frozen)
        architecture: Architecture = _ONE_LAYER,
        role: Literal["actor", "value"] = "actor",
    ) -> None:
        super().__init__()
        self.groups, self.shape, self.architecture = tuple(groups), shape, architecture
        # An actor whose "action" is the vector that stands for the agent.
        vector = ActionSpace(
            "continuous", (), (-math.inf,) * shape.width, (math.inf,) * shape.width
        )
        readers = (replace(group, action=vector, has_action_mask=False) for group in groups)
        self.readers = ModuleList(
            Actor(x, "loc", architecture, output_gain=BEFORE_ACTIVATION, role=role) for x in readers
        )
        if any(reader.carried or reader.copies > 1 for reader in self.readers):
            raise UsageError(
                "MAT's transformer has one set of weights, and keeps nothing from step to step. "
                "Use a network without memory or previous_action, with shared weights."
            )
        self.embedding = Embedding(shape.width)
        self.blocks = ModuleList(EncoderBlock(shape) for _ in range(shape.blocks))
        self.key = f"{keys.ENCODING}_{groups[0].name}"
        self.in_keys: list[NestedKey] = [(group.name, keys.OBSERVATION) for group in groups]
        self.in_keys += [(group.name, keys.ALIVE) for group in groups if group.has_alive]

    def rows(self, group: Group) -> slice:
        first = sum(each.size for each in self.groups[: self.groups.index(group)])
        return slice(first, first + group.size)

    def share(self, data: TensorDictBase) -> None:
        """Write the encoding into a minibatch, so that all who need it use one pass."""
        data.set(self.key, self(data))

    def forward(self, data: TensorDictBase) -> Tensor:
        if (shared := data.get(self.key, None)) is not None:
            return shared
        read_in = (
            zero_dead(x.compute(data, None, False)[keys.LOC], data, x.group) for x in self.readers
        )
        x = self.embedding(torch.cat(list(read_in), -2))
        visible = torch.eye(x.shape[-2], dtype=torch.bool, device=x.device)
        visible = visible | torch.cat([read_alive(data, group) for group in self.groups], -2).mT
        for block in self.blocks:
            x = block(x, visible)
        return x


class TeamDecoder(nn.Module):
    """Slot ``i`` reads the actions of the agents before it, and its own row of the encoding.

    Args:
        encoder: the team's.
    """

    def __init__(self, encoder: TeamEncoder) -> None:
        super().__init__()
        self.encoder, shape, spaces = encoder, encoder.shape, [g.action for g in encoder.groups]
        self.codecs = ModuleList(ActionCodec(group) for group in encoder.groups)
        # A discrete token has one more entry, its first, which stands for the start.
        self.tokens = ModuleList(
            linear(x.width + (not x.continuous), shape.width, BEFORE_ACTIVATION, x.continuous)
            for x in spaces
        )
        self.embedding = Embedding(shape.width)
        self.blocks = ModuleList(DecoderBlock(shape) for _ in range(shape.blocks))

    def token(self, group: Group, encoded: Tensor) -> Tensor:
        """``[..., agents, width]`` for encoded actions."""
        encoded = encoded if group.action.continuous else nn.functional.pad(encoded, (1, 0))
        return self.tokens[self.encoder.groups.index(group)](encoded)

    def tokens_before(self, group: Group, data: TensorDictBase) -> Tensor:
        """Of the start, and of the actions of the groups before this one."""
        first = self.tokens[0]
        start = first.bias if self.encoder.groups[0].action.continuous else first.weight[:, 0]
        tokens = [start.expand(*data.batch_size, 1, -1)]
        for codec in list(self.codecs)[: self.encoder.groups.index(group)]:
            tokens.append(self.token(codec.group, zero_dead(codec.stored(data), data, codec.group)))
        return torch.cat(tokens, -2)

    def forward(self, tokens: Tensor, encoding: Tensor, first: int, cache: Cache) -> Tensor:
        """The slots from ``first`` on, one for each token; ``cache`` holds the earlier ones."""
        last = first + tokens.shape[-2]
        slots = torch.arange(last, device=tokens.device)
        z, visible = self.embedding(tokens), slots[first:, None] >= slots
        for block in self.blocks:
            z = block(z, encoding[..., first:last, :], visible, cache)
        return z


class TransformerActor(TensorDictModuleBase):
    """One group's part of MAT's policy, in which each agent knows the actions of those before it.

    It reads the observations of its whole team, and the actions of the groups before its own, which
    must therefore act first. Called on stored steps, it gives ``logits``, or ``loc`` and ``scale``,
    for all agents in one pass. A ``Policy`` acts through ``choose_in_turn``.

    Args:
        decoder: the team's.
        group: whose actions it gives.
    """

    mixes_agents = computes_directly = True

    def __init__(self, decoder: TeamDecoder, group: Group) -> None:
        super().__init__()
        self.network, self.group, encoder, space = decoder, group, decoder.encoder, group.action
        self.index = encoder.groups.index(group)
        self.output = "gaussian" if space.continuous else "logits"
        self.head = output_head(encoder.shape.width, space.width)
        if space.continuous:
            self.scale_logit = nn.Parameter(torch.ones(space.width))
        earlier = [(each.name, keys.ACTION) for each in encoder.groups[: self.index]]
        self.in_keys: list = [*encoder.in_keys, *earlier]
        self.out_keys: list = [(group.name, key) for key in OUTPUT_KEYS[self.output]]

    def _name(self, z: Tensor) -> Outputs:
        raw = self.head(z)
        if self.output == "logits":
            return {keys.LOGITS: raw}
        return {keys.LOC: raw, keys.SCALE: (0.5 * self.scale_logit.sigmoid()).expand_as(raw)}

    def compute(self, data: TensorDictBase, agents: Tensor | None, unroll: bool) -> Outputs:
        """The outputs that led to the actions in ``data``."""
        group, decoder = self.group, self.network
        if group.action.continuous:
            drawn = read(data, (group.name, keys.SAMPLE), group.size, group.action.width)
        else:
            drawn = decoder.codecs[self.index].stored(data)
        own = decoder.token(group, zero_dead(drawn, data, group)[..., :-1, :])
        tokens = torch.cat([decoder.tokens_before(group, data), own], -2)
        z = decoder(tokens, decoder.encoder(data), 0, {})[..., -group.size :, :]
        return self._name(pick(z, agents))

    def choose_in_turn(self, data: TensorDictBase, choose: Callable[[Outputs], Outputs]) -> Outputs:
        """All agents' choices; ``choose`` gets one agent's outputs and legal actions at a time."""
        group, decoder, cache = self.group, self.network, Cache()
        encoding, tokens = decoder.encoder(data), decoder.tokens_before(group, data)
        legal, alive, first, choices = read_legal(data, group), read_alive(data, group), 0, []
        for row in (slice(i, i + 1) for i in range(group.size)):
            outputs = self._name(decoder(tokens, encoding, first, cache)[..., -1:, :])
            outputs |= {} if legal is None else {keys.ACTION_MASK: legal[..., row, :]}
            choices.append(chosen := choose(outputs))
            if group.action.continuous:
                drawn = chosen.get(keys.SAMPLE, outputs[keys.LOC])
            else:
                drawn = decoder.codecs[self.index].encode(chosen[keys.ACTION])
            first += tokens.shape[-2]
            tokens = decoder.token(group, torch.where(alive[..., row, :], drawn, 0.0))
        return {key: torch.cat([chosen[key] for chosen in choices], -2) for key in choices[0]}

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        for key, value in zip(self.out_keys, self.compute(data, None, False).values(), strict=True):
            data.set(key, value)
        return data

    def describe(self) -> dict[str, Any] | None:
        """Plain data from which to build it again; None where that takes a recipe's code."""
        encoder = self.network.encoder
        if (architecture := encoder.architecture.describe()) is None or type(
            self
        ) is not TransformerActor:
            return None
        team = [group.describe() for group in encoder.groups]
        sizes = {"kind": "transformer", "team": team, "shape": asdict(encoder.shape)}
        return {"output": self.output, "architecture": architecture, **sizes}

    @classmethod
    def from_description(cls, group: Group, description: Mapping[str, Any]) -> Self:
        """An untrained actor, with a copy of the team's transformer to itself."""
        team = [Group.from_description(each) for each in description["team"]]
        shape = TransformerShape(**description["shape"])
        encoder = TeamEncoder(team, shape, Architecture(**description["architecture"]))
        return cls(TeamDecoder(encoder), group)

    def for_group(self, group: Group) -> Self:
        """An actor like this one, with new weights, for a team of another size."""
        encoder = self.network.encoder
        if len(encoder.groups) > 1:
            raise UsageError("MAT plays with another number of agents only in a team of one group.")
        return type(self)(
            TeamDecoder(TeamEncoder([group], encoder.shape, encoder.architecture)), group
        )


class TransformerCritic(TensorDictModuleBase):
    """Writes ``(group, "state_value")``, ``[..., n, 1]``, from each agent's row of an encoding.

    Args:
        encoder: the team's, which its actors may share.
        group: whose values it gives.
    """

    output_rows = 1

    def __init__(self, encoder: TeamEncoder, group: Group) -> None:
        super().__init__()
        self.encoder, self.rows = encoder, encoder.rows(group)
        self.head = output_head(encoder.shape.width, 1)
        self.in_keys, self.out_keys = list(encoder.in_keys), [(group.name, keys.VALUE)]

    @torch.no_grad()
    def rescale(self, scale: Tensor, shift: Tensor) -> None:
        """Make its values ``scale * value + shift``, in place. Both are ``[1, 1]``."""
        last: Any = self.head[-1]
        last.weight.mul_(scale)
        last.bias.mul_(scale[0]).add_(shift[0])

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        return data.set(self.out_keys[0], self.head(self.encoder(data)[..., self.rows, :]))
