"""The layers of the Multi-Agent Transformer (Wen et al. 2022), whose sequence runs over agents."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from trl_marl.functional.discrete import FORBIDDEN
from trl_marl.functional.kernels import layer_norm
from trl_marl.modules.encoders.layers import BEFORE_ACTIVATION, linear
from trl_marl.modules.lists import ModuleList

SMALL_GAIN = 0.01
Cache = dict[nn.Module, tuple[Tensor, Tensor]]  # each attention's keys and values so far


@dataclass(frozen=True)
class TransformerShape:
    """The sizes of MAT's encoder and decoder.

    Args:
        width: of each agent's vector; a multiple of ``heads``.
        blocks: of the encoder, and of the decoder.
        heads: of each attention.
    """

    width: int = 64
    blocks: int = 1
    heads: int = 1


class Norm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias)


class Attention(nn.Module):
    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.heads, width = shape.heads, shape.width
        self.query, self.key, self.value, self.output = (
            linear(width, width, SMALL_GAIN) for _ in range(4)
        )

    def forward(
        self, asking: Tensor, source: Tensor, visible: Tensor, cache: Cache | None = None
    ) -> Tensor:
        """What each of ``[..., Q, width]`` reads where ``visible``, ``[..., Q, K]``, is true.

        The ``K`` slots are those in the ``cache``, and then ``source``, which joins it.
        """
        query, key, value = (
            layer(x).unflatten(-1, (self.heads, -1)).transpose(-3, -2)
            for layer, x in ((self.query, asking), (self.key, source), (self.value, source))
        )
        if cache is not None:
            if self in cache:
                key, value = (torch.cat(x, -2) for x in zip(cache[self], (key, value), strict=True))
            cache[self] = key, value
        scores = (query.unsqueeze(-2) * key.unsqueeze(-3)).sum(-1) * key.shape[-1] ** -0.5
        weights = torch.where(visible.unsqueeze(-3), scores, FORBIDDEN).softmax(-1)
        mixed = (weights.unsqueeze(-1) * value.unsqueeze(-3)).sum(-2)
        return self.output(mixed.transpose(-3, -2).flatten(-2))


def feed_forward(width: int) -> nn.Module:
    first, second = linear(width, width, BEFORE_ACTIVATION), linear(width, width, SMALL_GAIN)
    return nn.Sequential(first, nn.GELU(), second)


def output_head(width: int, outputs: int) -> nn.Sequential:
    first, last = linear(width, width, BEFORE_ACTIVATION), linear(width, outputs, SMALL_GAIN)
    return nn.Sequential(first, nn.GELU(), Norm(width), last)


class Embedding(Norm):
    """``LN(GELU(x))``, which follows the first affine map of observations and of actions."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(gelu(x))


class EncoderBlock(nn.Module):
    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.attention, self.feed_forward = Attention(shape), feed_forward(shape.width)
        self.norms = ModuleList(Norm(shape.width) for _ in range(2))

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        x = self.norms[0](x + self.attention(x, x, visible))
        return self.norms[1](x + self.feed_forward(x))


class DecoderBlock(nn.Module):
    def __init__(self, shape: TransformerShape) -> None:
        super().__init__()
        self.of_actions, self.of_encoding = Attention(shape), Attention(shape)
        self.feed_forward = feed_forward(shape.width)
        self.norms = ModuleList(Norm(shape.width) for _ in range(3))

    def forward(self, z: Tensor, encoding: Tensor, visible: Tensor, cache: Cache) -> Tensor:
        z = self.norms[0](z + self.of_actions(z, z, visible, cache))
        z = self.norms[1](encoding + self.of_encoding(encoding, z, visible, cache))
        return self.norms[2](z + self.feed_forward(z))
