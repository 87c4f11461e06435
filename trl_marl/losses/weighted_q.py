"""Weighted QMIX (Rashid et al. 2020)."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.functional.masked import masked_mean
from trl_marl.losses.base import report
from trl_marl.losses.q_learning import QLoss
from trl_marl.modules.actors import Outputs
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.policies import Policy
from trl_marl.modules.reading import read_alive
from trl_marl.modules.targets import target_copy
from trl_marl.team import Roster


class WeightedQLoss(QLoss):
    """``<w (Q_tot - y)^2> + <(Q* - y)^2>``, where ``y`` bootstraps from an unrestricted ``Q*``.

    ``w`` is 1 where a joint action may be the best, and ``alpha`` elsewhere. Only ``Q*`` has target
    networks. It returns ``QLoss``'s entries, ``loss_free_q``, and the mean ``weight``.

    Args:
        policies: those of the team's groups, with greedy heads.
        roster: the task's groups and teams.
        free_policies: ``Q*``'s own agent networks, one for each of ``policies``.
        free_mixer: makes ``Q*`` of their utilities, as ``FreeMixer`` does.
        weighting: ``optimistic`` gives 1 where ``Q_tot < y``. ``central`` gives 1 to the greedy
            joint action, and where ``y`` exceeds the target ``Q*`` of that action.
        alpha: the other weight.
        options: ``QLoss``'s, among them the monotone ``mixer`` and its ``view``.
    """

    def __init__(
        self,
        policies: Sequence[Policy],
        roster: Roster,
        *,
        free_policies: Sequence[Policy],
        free_mixer: TensorDictModuleBase,
        weighting: Literal["optimistic", "central"] = "optimistic",
        alpha: float = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(policies, roster, lagged=False, **options)
        if self.mixer is None or self.view is None:
            raise UsageError("WeightedQLoss needs a mixer, and a view that gives Q* its state.")
        self.weighting, self.alpha = weighting, alpha
        self.free_policies, self.free_mixer = ModuleList(free_policies), free_mixer
        self.target_free_policies = target_copy(self.free_policies)
        self.target_free_mixer = target_copy(free_mixer)
        self.out_keys += ["loss_free_q", "weight"]

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        agents = self.free_policies, self.target_free_policies
        return [agents, (self.free_mixer, self.target_free_mixer)]

    @torch.no_grad()
    def _target_and_weight(
        self, data: TensorDictBase, outputs: Sequence[Outputs], value: Tensor
    ) -> tuple[Tensor, Tensor]:
        policies, mixer = self.target_free_policies, self.target_free_mixer
        central = self.weighting == "central"
        now = [policy.outputs(data) if central else None for policy in policies]
        following = [policy.next_outputs(data, x) for policy, x in zip(policies, now, strict=True)]
        best = self.greedy(self.next_outputs(data, outputs))
        target = self.returns(data, self.value(mixer, data.get(keys.NEXT), following, best))
        if central:
            greedy = self.greedy(outputs)
            best_value = self.value(mixer, data, now, greedy)  # type: ignore[arg-type]
            matters = self._were_taken(data, greedy) | (target > best_value)
        else:
            matters = value < target
        return target, torch.where(matters, 1.0, self.alpha)

    def _were_taken(self, data: TensorDictBase, actions: Sequence[Tensor]) -> Tensor:
        """``[..., 1, 1]``: whether every living agent took its action."""
        agrees = [
            (taken == action).all(-1, keepdim=True) | ~read_alive(data, group)
            for group, taken, action in zip(self.members, self.taken(data), actions, strict=True)
        ]
        return torch.cat(agrees, -2).all(-2, keepdim=True)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        outputs, taken = [policy.outputs(data) for policy in self.policies], self.taken(data)
        value = self.value(self.mixer, data, outputs, taken)
        target, weight = self._target_and_weight(data, outputs, value)
        free_outputs = [policy.outputs(data) for policy in self.free_policies]
        free_value = self.value(self.free_mixer, data, free_outputs, taken)
        return report(
            **self.regression(data, value, target, weight),
            loss_free_q=self.regression(data, free_value, target)["loss_q"],
            weight=masked_mean(weight, self.valid(data)),
        )
