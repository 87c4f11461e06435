"""Elementwise objectives of policies and critics."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from trl_marl.functional.discrete import component_sums
from trl_marl.functional.relaxations import straight_through

Aggregation = Literal["prod", "mean", "each"]

# A ratio beyond e^20 is long past any clip, and would soon overflow.
LOG_RATIO_LIMIT = 20.0


def log_ratio(log_prob: Tensor, old_log_prob: Tensor, aggregation: Aggregation) -> Tensor:
    """Log of the product or the mean of the ratios along the last axis, which becomes size one.

    Args:
        log_prob: of each action dimension or component now, ``[..., components]``.
        old_log_prob: the same when the action was collected.
        aggregation: ``prod`` is the joint action's ratio; ``mean`` is gentler on many dimensions.
            ``each`` keeps the axis, so that every ratio is clipped on its own.
    """
    each = log_prob - old_log_prob
    if aggregation == "each":
        return each.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    if aggregation == "prod":
        return each.sum(-1, keepdim=True).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
    return each.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp().mean(-1, keepdim=True).log()


def surrogate(ratio: Tensor, advantage: Tensor, clip: float | None) -> Tensor:
    """``min(ratio A, clip(ratio, 1 - clip, 1 + clip) A)`` (Schulman et al. 2017, equation 7).

    Args:
        ratio: of the action's probability now to that when it was collected, ``[..., 1]``.
        advantage: ``A``, in the same shape.
        clip: PPO's epsilon; None gives ``ratio A``.
    """
    if clip is None:
        return ratio * advantage
    return torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def sequential_factor(log_ratios: Tensor) -> Tensor:
    """``prod_j ratio_j`` over the agents that have had their turn (Kuba et al. 2022, algorithm 3).

    ``log_ratios`` is the sum of their logarithms, ``[..., 1, 1]``.
    """
    return log_ratios.clamp_max(LOG_RATIO_LIMIT).exp()


def approximate_kl(ratio: Tensor, log_ratio: Tensor) -> Tensor:
    """``r - 1 - log r``, whose mean over collected actions is KL(old || new). Never negative."""
    return ratio - 1 - log_ratio


def counterfactual_advantage(
    values: Tensor, probabilities: Tensor, taken: Tensor, choices: Sequence[int]
) -> Tensor:
    """``Q(a) - sum_k pi(k) Q(k)`` for each component (Foerster et al. 2018, equation 4).

    The tensors are ``[..., sum of choices]``, and ``taken`` holds one-hots.
    """
    return component_sums((taken - probabilities) * values, choices)


def smoothed(action: Tensor, noise: Tensor, deviation: float, limit: float) -> Tensor:
    """``clip(a + clip(deviation noise, -limit, limit), -1, 1)`` (Fujimoto et al. 2018, eq. 14)."""
    return (action + (deviation * noise).clamp(-limit, limit)).clamp(-1, 1)


def expected_value(log_probs: Tensor, values: Tensor, components: int) -> Tensor:
    """``sum_a pi(a) Q(a)`` of ``[..., choices]``, as ``[..., 1]``.

    Each of several ``components`` estimates the same value, so the result is their mean. Its
    gradient is their sum, since each has logits of its own.
    """
    total = (log_probs.exp() * values).sum(-1, keepdim=True)
    return straight_through(total / components, total)


def linearised(value: Tensor, slope: Tensor, action: Tensor) -> Tensor:
    """``value``, ``[..., 1]``, with the gradient ``slope = dQ/da`` on ``action``, ``[..., width]``.

    This is the deterministic policy gradient (Silver et al. 2014, equation 7).
    """
    return straight_through(value, (slope * action).sum(-1, keepdim=True))


def squared_error(error: Tensor, huber: float | None) -> Tensor:
    """``e^2``, which turns linear beyond ``huber`` if that is given."""
    return 2 * half_square(error, huber)


def half_square(error: Tensor, huber: float | None) -> Tensor:
    """``e^2 / 2``, which turns linear beyond ``huber`` if that is given."""
    if huber is None:
        return error.square() / 2
    inner = error.clamp(-huber, huber)
    return inner * (error - inner / 2)


def value_loss(
    value: Tensor, old_value: Tensor, target: Tensor, clip: float | None, huber: float | None
) -> Tensor:
    """The larger of the losses of ``value`` and of ``value`` held within ``clip`` of the old.

    Args:
        value: the prediction now; all tensors are ``[..., agents, 1]``.
        old_value: the prediction when the rollout was collected.
        target: the return to fit.
        clip: None gives the plain loss.
        huber: where the loss turns linear; None for never.
    """
    loss = half_square(target - value, huber)
    if clip is None:
        return loss
    held = old_value + (value - old_value).clamp(-clip, clip)
    return torch.maximum(loss, half_square(target - held, huber))


def entropy_bonus(alpha: Tensor, log_prob: Tensor) -> Tensor:
    """``-alpha log pi(a)``, which makes ``Q`` a soft value (Haarnoja et al. 2018, equation 3).

    ``alpha`` is ``[agents or 1, 1]``, and ``log_prob`` is ``[..., agents, 1]``.
    """
    return -alpha * log_prob


def temperature_loss(log_alpha: Tensor, log_prob: Tensor, target_entropy: Tensor | float) -> Tensor:
    """``-log(alpha) (log pi + H*)``: alpha rises exactly while the entropy is below its target."""
    return -log_alpha * (log_prob + target_entropy).detach()


def duelling(value: Tensor, advantages: Tensor) -> Tensor:
    """``Q = V + A - mean(A)`` (Wang et al. 2016, equation 9)."""
    return value + advantages - advantages.mean(-1, keepdim=True)
