"""The arithmetic of a step on weights. Tensors are ``[copies, size]``, a row for each network."""

from torch import Tensor

BETAS = (0.9, 0.999)


def linear_schedule(start: float, end: float, progress: float) -> float:
    """``start`` at a ``progress`` of 0, and ``end`` from 1 on."""
    return start + (end - start) * min(progress, 1.0)


def clipped(gradient: Tensor, norm: Tensor, limit: float | None) -> Tensor:
    """``g min(1, limit / norm)`` (Pascanu et al. 2013, algorithm 1); None is no limit."""
    return gradient if limit is None else gradient * (limit / norm.clamp_min(limit))


def adam_step(
    gradient: Tensor,
    first_moment: Tensor,
    second_moment: Tensor,
    steps: Tensor,
    gate: Tensor,
    lr: Tensor,
    eps: float,
) -> Tensor:
    """What Adam subtracts from the weights (Kingma and Ba 2015, algorithm 1).

    The moments and ``steps`` advance in place where ``gate`` is 1. Where it is 0 they stay as
    they are, and the result is 0. ``steps`` and ``gate`` have one shape, that of a row or column.
    """
    count = steps.add_(gate).clamp_min(1)
    first = first_moment.lerp_(gradient, gate * (1 - BETAS[0]))
    second = second_moment.lerp_(gradient.square(), gate * (1 - BETAS[1]))
    spread = second.sqrt() * (1 - BETAS[1] ** count).rsqrt() + eps
    return first / spread * (gate * lr / (1 - BETAS[0] ** count))


def trust_region_step(direction: Tensor, curvature: Tensor, max_kl: float) -> Tensor:
    """``x sqrt(2 delta / x'Fx)``, whose KL is ``max_kl`` (Schulman et al. 2015, appendix C).

    ``direction`` is the natural gradient ``x``, and ``curvature`` the scalar ``x'Fx``.
    """
    return direction * (2 * max_kl / curvature).sqrt()
