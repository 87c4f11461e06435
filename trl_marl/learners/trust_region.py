"""HATRPO's step: the natural gradient, scaled to a KL limit, with a line search."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from trl_marl.functional.conjugate_gradient import conjugate_gradient
from trl_marl.functional.descent import trust_region_step
from trl_marl.functional.gru import twice_differentiable
from trl_marl.functional.masked import masked_mean, networks_in_use
from trl_marl.functional.ranks import mean_over_ranks
from trl_marl.learners.optimiser import FlatWeights
from trl_marl.losses.base import outputs_of, total_loss
from trl_marl.losses.policy_gradient import PolicyGradientLoss


@dataclass(frozen=True)
class TrustRegion:
    """One full-batch step of an actor, in place of an optimiser (Kuba et al. 2022).

    It improves the sum of the loss's ``loss_*`` terms, except for the entropy bonus.

    Args:
        max_kl: the limit on the mean KL divergence from the policy before the step.
        damping: added to the diagonal of the Fisher matrix.
        iterations: of conjugate gradient, at most.
        trials: of the line search, each ``backtrack`` times as long as the one before.
        accept: the share of the predicted gain that a trial must reach.
    """

    full_batch: ClassVar[bool] = True  # A learner calls `step` once, in place of its epochs.
    max_kl: float = 0.01
    damping: float = 0.1
    iterations: int = 10
    trials: int = 10
    backtrack: float = 0.8
    accept: float = 0.5

    def step(
        self, loss: PolicyGradientLoss, data: TensorDictBase, agents: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Improve ``agents``, or leave them exactly as they were if no trial passes."""
        training = loss.policy.training
        # Dropout would make the KL nonzero at the start, and fused attention has no Hessian.
        loss.policy.eval()
        try:
            with sdpa_kernel(SDPBackend.MATH):
                return self._step(loss, data, agents)
        finally:
            loss.policy.train(training)

    def _step(
        self, loss: PolicyGradientLoss, data: TensorDictBase, agents: Tensor | None
    ) -> dict[str, Tensor]:
        weights, weight = FlatWeights(loss.policy, loss.policy.copies), loss.weight(data, agents)
        in_use = networks_in_use(loss.acting(data), weights.copies, agents)[:, None]

        def gradient_of(scalar: Tensor, **options: Any) -> Tensor:
            parts = torch.autograd.grad(scalar, weights.params, materialize_grads=True, **options)
            return (weights.flatten(parts) * in_use).flatten()

        def divergence() -> Tensor:
            kl = before.kl(loss.distribution(data, agents)).sum(-1, keepdim=True)
            return masked_mean(kl, weight)

        outputs = outputs_of(loss, data, agents)
        gradient = mean_over_ranks(gradient_of(-_cost(outputs)))
        with torch.no_grad():
            before = loss.distribution(data, agents)
        with twice_differentiable():
            kl_gradient = gradient_of(divergence(), create_graph=True)

        def fisher_times(vector: Tensor) -> Tensor:
            curvature = gradient_of(kl_gradient.dot(vector), retain_graph=True)
            return mean_over_ranks(curvature) + self.damping * vector

        direction = conjugate_gradient(fisher_times, gradient, self.iterations)
        curvature = direction.dot(fisher_times(direction))
        zero = torch.zeros_like(curvature)
        outputs |= {"actor_grad_norm": gradient.norm(), "kl": zero, "step_size": zero}
        if not (curvature > 0 and curvature.isfinite()):
            return outputs

        full_step = trust_region_step(direction, curvature, self.max_kl)
        with torch.no_grad():
            start = weights.flatten(weights.params).flatten()
            for trial in range(self.trials):
                size = self.backtrack**trial
                torch._foreach_copy_(weights.params, weights.split(start + size * full_step))
                tried = outputs_of(loss, data, agents)
                gain = mean_over_ranks(_cost(outputs) - _cost(tried))
                kl, predicted = divergence(), size * gradient.dot(full_step)
                if (
                    mean_over_ranks(kl) < self.max_kl
                    and gain > 0
                    and gain > self.accept * predicted
                ):
                    return outputs | {"kl": kl, "ratio": tried["ratio"], "step_size": zero + size}
            torch._foreach_copy_(weights.params, weights.split(start))
        return outputs


def _cost(outputs: dict[str, Tensor]) -> Tensor:
    return total_loss({name: x for name, x in outputs.items() if name != "loss_entropy"})
