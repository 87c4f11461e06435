"""The weight of entropy in soft actor-critic."""

import math

import torch
from torch import Tensor, nn

from trl_marl.errors import UsageError
from trl_marl.functional.masked import network_mean
from trl_marl.functional.objectives import temperature_loss
from trl_marl.modules.reading import pick


class Temperature(nn.Module):
    """One alpha, or one per agent, fixed or learned towards a target entropy.

    Args:
        initial: alpha at the start.
        learned: false keeps it there.
        copies: 1, or the size of a group with separate actors.
        continuous_target: the target is minus this for each continuous dimension.
        discrete_target: the target is this share of the legal actions' largest entropy.
    """

    def __init__(
        self,
        initial: float,
        *,
        learned: bool = True,
        copies: int = 1,
        continuous_target: float = 1.0,
        discrete_target: float = 0.2,
    ) -> None:
        super().__init__()
        if learned and initial <= 0:
            raise UsageError("A learned temperature must start above 0.")
        self.learned, self.copies = learned, copies
        self.continuous_target, self.discrete_target = continuous_target, discrete_target
        start = torch.full((copies, 1), math.log(initial) if initial else -math.inf)
        self.log_alpha = nn.Parameter(start, requires_grad=learned)

    def target_share(self, continuous: bool) -> float:
        """``continuous_target`` or ``discrete_target``, whichever applies."""
        return self.continuous_target if continuous else self.discrete_target

    def _log_alpha(self, agents: Tensor | None) -> Tensor:
        return pick(self.log_alpha, agents if self.copies > 1 else None)

    def forward(self, agents: Tensor | None = None) -> Tensor:
        """Alpha as a constant: ``[agents or 1, 1]``."""
        return self._log_alpha(agents).detach().exp()

    def loss(
        self, log_prob: Tensor, target: Tensor | float, mask: Tensor, agents: Tensor | None = None
    ) -> Tensor:
        """The scalar that moves alpha; ``log_prob`` and ``mask`` are ``[..., agents, 1]``."""
        return network_mean(
            temperature_loss(self._log_alpha(agents), log_prob, target), mask, self.copies
        )
