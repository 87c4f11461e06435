"""Torch's layers with our orthogonal start, and the two that read a set."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

from torch import Tensor, nn

from trl_marl.functional.sets import attend
from trl_marl.modules.lists import ModuleList

Activate = Callable[[Tensor], Tensor]
Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)

BEFORE_ACTIVATION = 2**0.5


def orthogonal(layer: Layer, gain: float = BEFORE_ACTIVATION) -> Layer:
    nn.init.orthogonal_(layer.weight, gain)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def linear(inputs: int, outputs: int, gain: float = 1.0, bias: bool = True) -> nn.Linear:
    return orthogonal(nn.Linear(inputs, outputs, bias), gain)


class Layers(nn.Module):
    """Affine maps, each followed by the activation; the identity if there are no ``widths``."""

    def __init__(self, inputs: int, widths: Sequence[int], activate: Activate) -> None:
        super().__init__()
        pairs = pairwise([inputs, *widths])
        self.layers = ModuleList(linear(*pair, BEFORE_ACTIVATION) for pair in pairs)
        self.activate, self.width = activate, [inputs, *widths][-1]

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = self.activate(layer(x))
        return x


class Attention(nn.Module):
    """Multi-head attention with projections without bias, as in REFIL (Iqbal et al. 2021)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.query, self.key, self.value = (linear(width, width, bias=False) for _ in range(3))
        self.output, self.heads = linear(width, width), heads

    def forward(self, asking: Tensor, elements: Tensor, present: Tensor) -> Tensor:
        """What each of ``[..., Q, W]`` reads in ``[..., K, W]``; ``present`` is ``[..., K, 1]``."""
        projected = self.query(asking), self.key(elements), self.value(elements)
        return self.output(attend(*projected, present, self.heads))

    def for_one(self, asking: Tensor, elements: Tensor, present: Tensor) -> Tensor:
        """``forward`` for a single query, ``[..., W]``, without projecting every element.

        Without biases, ``q . (W_k x) = (W_k' q) . x`` and ``sum(a W_v x) = W_v sum(a x)``.
        """
        key, value = (x.weight.unflatten(0, (self.heads, -1)) for x in (self.key, self.value))
        query = self.query(asking).reshape(-1, *key.shape[:2]).transpose(0, 1)
        # `attend` now scales by the whole width, where a head's is meant.
        query = (query @ (key * self.heads**0.5)).transpose(0, 1)
        elements, present = elements.flatten(0, -3), present.flatten(0, -3)
        mixed = attend(query, elements, elements, present).transpose(0, 1) @ value.mT
        return self.output(mixed.transpose(0, 1).reshape(asking.shape))
