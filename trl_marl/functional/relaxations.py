"""Differentiable stand-ins for a categorical draw (Tilbury et al. 2023, arXiv 2302.11793).

Each takes one component's logits and returns a one-hot draw from their softmax, whose gradient
is that of a softmax at ``temperature``. The temperature never changes the draw.
"""

import torch
from torch import Tensor

from trl_marl.functional.discrete import exponential_like, gumbel_like, one_hot, sample_choices


def straight_through(value: Tensor, stand_in: Tensor) -> Tensor:
    """Exactly ``value``, with the gradient of ``stand_in``."""
    return value.detach() + (stand_in - stand_in.detach())


def _draw(logits: Tensor) -> Tensor:
    choices = logits.shape[-1:]
    return one_hot(sample_choices(logits.detach(), choices), choices)


def gumbel_softmax(logits: Tensor, temperature: Tensor | float) -> Tensor:
    """STGS: ``argmax(l + g)``, with the gradient of ``softmax((l + g) / T)`` (Jang et al. 2017)."""
    noisy = logits + gumbel_like(logits)
    draw = one_hot(noisy.argmax(-1, keepdim=True), logits.shape[-1:])
    return straight_through(draw, (noisy / temperature).softmax(-1))


def conditional_gumbels(logits: Tensor, draw: Tensor, samples: int) -> Tensor:
    """Gumbel-perturbed log-probabilities, given that ``draw`` wins: ``[samples, ..., choices]``."""
    log_noise = exponential_like(logits.expand(samples, *logits.shape)).log()
    winner = (log_noise * draw).sum(-1, keepdim=True)
    losers = torch.logaddexp(log_noise - logits.log_softmax(-1), winner)
    return -torch.where(draw > 0, winner, losers)


def gumbel_rao(logits: Tensor, temperature: float, samples: int) -> Tensor:
    """GRMCK: STGS's gradient, averaged over ``samples`` noises (Paulus et al. 2021)."""
    draw = _draw(logits)
    noisy = straight_through(conditional_gumbels(logits.detach(), draw, samples), logits)
    return straight_through(draw, (noisy / temperature).softmax(-1).mean(0))


def gapped(logits: Tensor, temperature: float, gap: float) -> Tensor:
    """GST: the gradient of a softmax whose drawn logit leads by ``gap`` (Fan et al. 2022)."""
    draw, top = _draw(logits), logits.amax(-1, keepdim=True)
    moved = torch.where(draw > 0, top, torch.minimum(logits, top - gap))
    return straight_through(draw, (straight_through(moved, logits) / temperature).softmax(-1))
