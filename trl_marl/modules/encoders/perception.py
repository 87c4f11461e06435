"""From one agent's own input to a vector whose width does not depend on the number of entities."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from trl_marl.functional.sets import pool
from trl_marl.modules.encoders.images import Convolutions
from trl_marl.modules.encoders.layers import Attention, Layers
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.normalisers import RunningMoments
from trl_marl.modules.stacked import ACTIVATIONS
from trl_marl.modules.structure import Columns, Structure

if TYPE_CHECKING:
    from trl_marl.modules.networks import Architecture


class Perception(nn.Module):
    """Maps raw rows ``[..., structure.size + extra]`` to ``[..., width]``.

    Images go through convolutions. Each list of entities is pooled, as in Deep Sets (Zaheer et al.
    2017), or all are attended to from the rest of the row. One normaliser serves all of a list's
    entities, and one all of a channel's pixels, so their order and number do not matter.

    Args:
        structure: of the observation, with which a row starts.
        extra: the columns after it, such as an action or an id, which are taken as they are.
        architecture: the layers' settings.
    """

    def __init__(self, structure: Structure, extra: int, architecture: "Architecture") -> None:
        super().__init__()
        activate, lists = ACTIVATIONS[architecture.activation], structure.entities
        hides_position = (
            architecture.encoder_type == "gnn" and not architecture.gnn.position_in_nodes
        )
        hidden = set(structure.position.indices if hides_position else ())
        self.structure, self.extra = structure, extra
        self.plain = Columns.of(i for i in structure.plain.indices if i not in hidden)
        sizes = [len(self.plain)] if self.plain else []
        sizes += [each.channels_last[-1] for each in structure.images]
        sizes += [each.size for each in lists]
        normalised = sizes if architecture.normalise_observations else []
        self.normalisers = ModuleList(RunningMoments(size) for size in normalised)
        self.images = ModuleList(
            Convolutions(image, architecture.cnn, activate) for image in structure.images
        )
        own = len(self.plain) + extra + sum(each.width for each in self.images)
        attends = architecture.encoder_type == "attention"
        widths = [architecture.attention.width] if attends else architecture.deepsets.widths
        self.entities = ModuleList(Layers(each.size, widths, activate) for each in lists)
        self.pooling = architecture.deepsets.pooling
        self.is_blank = not own and (attends or not lists)  # A constant then stands for the agent.
        self.width = (own or self.is_blank) + len(lists) * widths[-1]
        self.attention = None
        if attends and lists:
            self.own = Layers(own or 1, widths, activate)
            self.attention = Attention(widths[-1], architecture.attention.heads)
            self.width = 2 * widths[-1]

    def _parts(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The plain columns, each image and each list; and which entities are present."""
        lists = [each.read(x) for each in self.structure.entities]
        parts = [self.plain.read(x)] if self.plain else []
        for image in self.structure.images:
            parts.append(image.read(x) / 255 if image.is_bytes else image.read(x))
        return parts + [entities for entities, _ in lists], [present for _, present in lists]

    def observe(self, x: Tensor, alive: Tensor) -> None:
        """Add what the living agents see to the normalisers."""
        if not self.normalisers:
            return
        parts, present = self._parts(x)
        masks = [None] * (len(parts) - len(present)) + present
        for normaliser, part, mask in zip(self.normalisers, parts, masks, strict=True):
            seen = alive.reshape(*alive.shape, *[1] * (part.ndim - alive.ndim))
            seen = seen.expand(*part.shape[:-1], 1)
            normaliser.observe(part, seen if mask is None else seen & mask)

    def forward(self, x: Tensor) -> Tensor:
        parts, present = self._parts(x)
        if self.normalisers:
            parts = [norm(part) for norm, part in zip(self.normalisers, parts, strict=True)]
        remaining = iter(parts)
        own = [next(remaining)] if self.plain else []
        own += [convolve(next(remaining)) for convolve in self.images]
        own += [x[..., self.structure.size :]] if self.extra else []
        own += [x.new_ones(*x.shape[:-1], 1)] if self.is_blank else []
        lists = [embed(next(remaining)) for embed in self.entities]
        if self.attention is None:
            pairs = zip(lists, present, strict=True)
            return side_by_side(own + [pool(*pair, self.pooling) for pair in pairs])
        asking = self.own(side_by_side(own))
        elements = torch.cat([asking.unsqueeze(-2), *lists], -2)
        present = [torch.ones_like(elements[..., :1, :1], dtype=torch.bool), *present]
        read = self.attention.for_one(asking, elements, torch.cat(present, -2))
        return torch.cat([asking, read], -1)


def side_by_side(parts: list[Tensor], axis: int = -1) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
