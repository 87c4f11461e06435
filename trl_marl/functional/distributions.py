"""Action distributions. Results have one entry per action dimension or component.

``torch.distributions`` checks its arguments on the host and knows no components of unlike size.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from trl_marl.functional.discrete import component_sums, one_hot, per_component, sample_choices

HALF_LOG_TWO_PI = math.log(2 * math.pi) / 2


@dataclass
class Gaussian:
    loc: Tensor
    scale: Tensor

    def sample(self) -> Tensor:
        return torch.addcmul(self.loc, self.scale, torch.randn_like(self.loc))

    def log_prob(self, sample: Tensor) -> Tensor:
        return ((sample - self.loc) / self.scale).square() / -2 - self.scale.log() - HALF_LOG_TWO_PI

    def entropy(self) -> Tensor:
        return self.scale.log() + (HALF_LOG_TWO_PI + 0.5)

    def kl(self, other: "Gaussian") -> Tensor:
        """KL(self || other)."""
        spread = self.scale.square() + (self.loc - other.loc).square()
        return (other.scale / self.scale).log() + spread / (2 * other.scale.square()) - 0.5

    def squashed_sample(self) -> tuple[Tensor, Tensor]:
        """A reparameterised draw of ``tanh(u)``, and its log-density on (-1, 1)."""
        noise = torch.randn_like(self.loc)
        raw = torch.addcmul(self.loc, self.scale, noise)
        # From the noise, because (raw - loc) / scale loses every digit when the scale is tiny.
        log_prob = noise.square() / -2 - self.scale.log() - HALF_LOG_TWO_PI
        return raw.tanh(), log_prob - 2 * (math.log(2) - raw - softplus(-2 * raw))


class Categoricals:
    """Independent components, from logits that are already masked."""

    def __init__(self, logits: Tensor, choices: tuple[int, ...]) -> None:
        self.choices = choices
        self.log_probs = per_component(lambda part: part.log_softmax(-1), logits, choices)

    def sample(self) -> Tensor:
        return sample_choices(self.log_probs.detach(), self.choices)

    def log_prob(self, sample: Tensor) -> Tensor:
        return component_sums(one_hot(sample, self.choices) * self.log_probs, self.choices)

    def entropy(self) -> Tensor:
        return -component_sums(self.log_probs.exp() * self.log_probs, self.choices)

    def kl(self, other: "Categoricals") -> Tensor:
        """KL(self || other)."""
        gaps = self.log_probs - other.log_probs
        return component_sums(self.log_probs.exp() * gaps, self.choices)
