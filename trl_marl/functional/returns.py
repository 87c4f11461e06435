"""Returns and advantages of sequences ``[batch, time, ...]``.

``terminated`` removes the bootstrap. ``stop`` ends the recursion: the episode is done, or the
next entry is not its next step. ``next_value[:, t]`` is the value of what step ``t`` led to, so
a time limit bootstraps from the episode's own last observation.
"""

import torch
from torch import Tensor


def shift_back(x: Tensor, steps: int = 1) -> Tensor:
    """``x[:, t + steps]``, and zero beyond the end."""
    return torch.cat([x[:, steps:], torch.zeros_like(x[:, :steps])], 1)


def team_reward(rewards: Tensor, reduction: str) -> Tensor:
    """The ``sum`` or the ``mean`` of a team's rewards, ``[..., agents, 1]`` to ``[..., 1, 1]``."""
    total = rewards.sum(-2, keepdim=True)
    return total if reduction == "sum" else total / rewards.shape[-2]


def td_target(
    reward: Tensor, next_value: Tensor, terminated: Tensor, discount: Tensor | float
) -> Tensor:
    """``reward + discount * (1 - terminated) * next_value``; the tensors broadcast.

    ``discount`` is gamma, or gamma to the power of the steps that each reward spans.
    """
    return reward + discount * torch.where(terminated, 0.0, next_value)


def constant_value(reward: Tensor, ending: Tensor, gamma: float) -> Tensor:
    """The ``c`` whose TD errors, ``r + gamma (1 - terminated) c - c``, have a mean of zero.

    ``reward`` is the mean reward, and ``ending`` the share of steps that are terminated. The result
    is zero where nothing ends and ``gamma`` is 1, since any constant then does as well.
    """
    leak = 1 - gamma * (1 - ending)
    return torch.where(leak > 0, reward / leak, 0.0)


def _continues(terminated: Tensor, stop: Tensor) -> Tensor:
    goes_on = ~(stop | terminated)
    return torch.cat([goes_on[:, :-1], torch.zeros_like(goes_on[:, :1])], 1)


def lambda_returns(
    reward: Tensor, next_value: Tensor, terminated: Tensor, stop: Tensor, gamma: float, lam: float
) -> Tensor:
    """TD(lambda): ``G_t = r_t + gamma (1 - term_t) ((1 - lam) V'_t + lam G_{t+1})``.

    Sutton and Barto 2018, equation 12.18. The arguments and the result are shaped as in ``gae``.
    """
    carry = lam * _continues(terminated, stop).to(reward.dtype)
    total, decay = td_target(reward, (1 - carry) * next_value, terminated, gamma), gamma * carry
    # G_t = total_t + decay_t G_{t+1}, solved by doubling the span in log2(time) passes.
    span = 1
    while span < reward.shape[1]:
        total, decay = total + decay * shift_back(total, span), decay * shift_back(decay, span)
        span *= 2
    return total


def gae(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    stop: Tensor,
    gamma: float,
    lam: float,
) -> Tensor:
    """``A_t = sum_k (gamma lam)^k delta_{t+k}``, with ``delta_t = r_t + gamma V'_t - V_t``.

    Generalised advantage estimation (Schulman et al. 2016, equation 16), computed as the
    TD(lambda) return less ``V``.

    Args:
        reward: ``[batch, time, agents or 1, 1]``.
        value: ``V`` of each step, ``[batch, time, agents, 1]``, which is the result's shape.
        next_value: ``V'`` of what each step led to, in the same shape.
        terminated: bool, true where nothing is bootstrapped; it broadcasts against ``value``.
        stop: bool, true where the sum ends, as at any episode's end; likewise.
        gamma: the discount.
        lam: 0 gives the one-step error, and 1 the whole return less ``V``.
    """
    return lambda_returns(reward, next_value, terminated, stop, gamma, lam) - value


def n_step_returns(
    reward: Tensor, next_value: Tensor, terminated: Tensor, stop: Tensor, gamma: float, steps: int
) -> Tensor:
    """For every step of a sequence, the return of up to ``steps`` rewards and then a bootstrap.

    ``G_t = sum_{k<n} gamma^k r_{t+k} + gamma^n V'_{t+n-1}``, cut short by ``stop`` or the end of
    the sequence. The arguments and the result are shaped as in ``gae``.
    """
    continues = _continues(terminated, stop)
    returns = td_target(reward, next_value, terminated, gamma)
    for _ in range(min(steps, reward.shape[1]) - 1):
        ahead = torch.where(continues, shift_back(returns), next_value)
        returns = td_target(reward, ahead, terminated, gamma)
    return returns


def discounted_sum(reward: Tensor, taken: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """``R = sum_{j<k} gamma^j r_j`` and ``gamma^k``, over the ``k`` steps marked in ``taken``.

    ``reward`` is ``[batch, time, ...]``, ``taken`` is ``[batch, time]``; time shrinks to size one.
    """
    weights = taken * gamma ** torch.arange(taken.shape[1], device=taken.device)
    weights = weights.reshape(*weights.shape, *[1] * (reward.ndim - 2))
    return (weights * reward).sum(1, keepdim=True), gamma ** taken.sum(1, keepdim=True)
