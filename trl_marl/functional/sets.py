"""Pooling and attention over sets in which some elements are absent.

Masks act by selection, so an absent element may hold anything. With nothing present the result is
zero, and its gradient finite.
"""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from trl_marl.network_settings import Pooling


def pool(x: Tensor, present: Tensor, how: Pooling) -> Tensor:
    """``[..., K, F]`` to ``[..., F]``, over those that ``present``, ``[..., K, 1]``, marks."""
    if how == "max" and x.shape[-2]:
        largest = torch.where(present, x, torch.finfo(x.dtype).min).amax(-2)
        return torch.where(_count(present, -2) > 0, largest, 0.0)
    total = torch.where(present, x, 0.0).sum(-2)
    return total / _count(present, -2).clamp_min(1) if how == "mean" else total


def _count(mask: Tensor, axis: int, keep: bool = False) -> Tensor:
    return mask.float().sum(axis, keep)


def pool_neighbours(x: Tensor, links: Tensor, how: Pooling) -> Tensor:
    """Row ``i`` pools the rows ``j`` of ``x``, ``[..., N, F]``, where ``links[..., i, j]``.

    Sums are matrix products, so all of ``x`` must be finite.
    """
    if how == "max":
        return pool(x.unsqueeze(-3), links.unsqueeze(-1), how)
    weights = links.float()
    if how == "mean":
        weights = weights / weights.sum(-1, keepdim=True).clamp_min(1)
    return weights @ x


def masked_softmax(scores: Tensor, allowed: Tensor) -> Tensor:
    """A softmax over the entries of the last axis that are ``allowed``, and zero elsewhere."""
    weights = torch.where(allowed, scores, torch.finfo(scores.dtype).min).softmax(-1)
    return torch.where(allowed, weights, 0.0)


def attend(query: Tensor, key: Tensor, value: Tensor, present: Tensor, heads: int = 1) -> Tensor:
    """``softmax(q . k / sqrt(head width)) v`` for each head, side by side: ``[..., Q, V]``.

    Args:
        query: ``[..., Q, D]``.
        key: ``[..., K, D]``.
        value: ``[..., K, V]``.
        present: ``[..., K, 1]``, bool.
        heads: into how many parts ``D`` and ``V`` are cut.
    """

    def by_head(x: Tensor) -> Tensor:
        return x.reshape(-1, x.shape[-2], heads, x.shape[-1] // heads).transpose(1, 2)

    cleared = torch.where(present, key, 0.0)
    key, value = cleared, cleared if value is key else torch.where(present, value, 0.0)
    # Where nothing is present, all the zeros are attended to, which gives no NaN in any runtime.
    allowed = (present | (_count(present, -2, keep=True) == 0)).reshape(-1, 1, 1, key.shape[-2])
    mixed = scaled_dot_product_attention(by_head(query), by_head(key), by_head(value), allowed)
    return mixed.transpose(1, 2).reshape(*query.shape[:-1], value.shape[-1])
