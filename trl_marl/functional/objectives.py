"""Elementwise objectives of policies and critics."""

from typing import Literal

import torch
from torch import Tensor

Aggregation = Literal["prod", "mean"]

# A ratio beyond e^20 is long past any clip, and would soon overflow.
LOG_RATIO_LIMIT = 20.0


def log_ratio(log_prob: Tensor, old_log_prob: Tensor, aggregation: Aggregation) -> Tensor:
    """Log of the product or the mean of the ratios along the last axis, which becomes size one."""
    each = log_prob - old_log_prob
    if aggregation == "prod":
        return each.sum(-1, keepdim=True).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    return each.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp().mean(-1, keepdim=True).log()


def surrogate(ratio: Tensor, advantage: Tensor, clip: float | None) -> Tensor:
    """``min(ratio A, clip(ratio, 1 - clip, 1 + clip) A)`` (Schulman et al. 2017, equation 7)."""
    if clip is None:
        return ratio * advantage
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def half_square(error: Tensor, huber: float | None) -> Tensor:
    """``e^2 / 2``, which turns linear beyond ``huber`` if that is given."""
    if huber is None:
        return error.square() / 2
    inner = error.clamp(-huber, huber)
    return inner * (error - inner / 2)


def value_loss(
    value: Tensor, old_value: Tensor, target: Tensor, clip: float | None, huber: float | None
) -> Tensor:
    """The larger of the losses of ``value`` and of ``value`` held within ``clip`` of the old."""
    loss = half_square(target - value, huber)
    if clip is None:
        return loss
    held = old_value + (value - old_value).clamp(-clip, clip)
    return torch.maximum(loss, half_square(target - held, huber))


def temperature_loss(log_alpha: Tensor, log_prob: Tensor, target_entropy: Tensor | float) -> Tensor:
    """``-log(alpha) (log pi + H*)``: alpha rises exactly while the entropy is below its target."""
    return -log_alpha * (log_prob + target_entropy).detach()


def duelling(value: Tensor, advantages: Tensor) -> Tensor:
    """``Q = V + A - mean(A)`` (Wang et al. 2016, equation 9)."""
    return value + advantages - advantages.mean(-1, keepdim=True)
