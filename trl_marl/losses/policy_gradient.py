"""The actor loss of the on-policy family."""

from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.functional.masked import masked_mean, network_mean
from trl_marl.functional.objectives import Aggregation, approximate_kl, log_ratio, surrogate
from trl_marl.losses.base import TeamLoss, report, unique
from trl_marl.modules.policies import Policy, require_policy
from trl_marl.modules.reading import pick, read, read_action


class PolicyGradientLoss(TeamLoss):
    """``-<M min(ratio A, clip(ratio) A)> - entropy_coeff <entropy>`` for one group.

    Reads the collected action and log-probability, ``(group, "advantage")`` and, if it is there,
    the factor ``M`` in ``(group, "factor")``, both ``[..., n, 1]``. Returns the scalars
    ``loss_objective``, ``loss_entropy``, ``entropy``, ``ratio`` and ``kl``.

    Args:
        policy: one group's, with an on-policy head.
        clip: PPO's epsilon; None leaves the ratio unclipped, as HAA2C and HATRPO do.
        entropy_coeff: the weight of the entropy bonus.
        aggregation: how the ratios of an action's dimensions or components make one. With
            ``each``, each has an objective of its own, and may have an advantage of its own.
        active_masks: False counts the steps of dead agents too.
    """

    @dataclass
    class _AcceptedKeys:
        action: NestedKey = keys.ACTION
        sample: NestedKey = keys.SAMPLE
        log_prob: NestedKey = keys.LOG_PROB
        advantage: NestedKey = keys.ADVANTAGE
        factor: NestedKey = keys.FACTOR

    def __init__(
        self,
        policy: Policy,
        *,
        clip: float | None = 0.2,
        entropy_coeff: float = 0.0,
        aggregation: Aggregation = "prod",
        active_masks: bool = True,
    ) -> None:
        super().__init__([require_policy(policy, "PolicyGradientLoss").group])
        self.policy, self.clip, self.entropy_coeff = policy, clip, entropy_coeff
        self.aggregation, self.active_masks = aggregation, active_masks
        self.out_keys = ["loss_objective", "loss_entropy", "entropy", "ratio", "kl"]

    @property
    def _drawn_key(self) -> NestedKey:
        return self.key("sample" if keys.SAMPLE in self.policy.head.writes else "action")

    @property
    def in_keys(self) -> list[NestedKey]:
        own = [self._drawn_key, self.key("log_prob"), self.key("advantage")]
        return unique(self.policy.in_keys, own, self._alive_keys(), self.extra_keys)

    def weight(self, data: TensorDictBase, agents: Tensor | None) -> Tensor:
        """``[..., agents, 1]``, bool: the entries that count in the loss."""
        acting = self.acting(data)
        return pick(acting if self.active_masks else self.valid(data).expand_as(acting), agents)

    def distribution(self, data: TensorDictBase, agents: Tensor | None = None) -> Any:
        """The policy's present distribution, with ``log_prob``, ``entropy`` and ``kl(other)``.

        Each of those gives ``[..., agents, components]``.
        """
        return self.policy.head.distribution(self.policy.outputs(data, agents))

    def log_prob(
        self, data: TensorDictBase, agents: Tensor | None = None, given: Any = None
    ) -> Tensor:
        """Of the collected actions under the present policy: ``[..., agents, components]``."""
        drawn = pick(read_action(data, self.group, self._drawn_key), agents)
        return (given or self.distribution(data, agents)).log_prob(drawn)

    def collected_log_prob(self, data: TensorDictBase, agents: Tensor | None = None) -> Tensor:
        """As recorded when the actions were chosen: ``[..., agents, components]``."""
        return pick(self.policy.head.read_log_prob(data, self.key("log_prob")), agents)

    def forward(self, data: TensorDictBase, agents: Tensor | None = None) -> TensorDictBase:
        """The losses of ``agents``, an index into the group, or of all its agents."""
        weight, distribution = self.weight(data, agents), self.distribution(data, agents)
        log_prob = self.log_prob(data, agents, distribution)
        change = log_ratio(log_prob, self.collected_log_prob(data, agents), self.aggregation)
        ratio = torch.where(weight, change, 0.0).exp()
        advantage = data.get(self.key("advantage"), None)
        has_several = advantage is not None and advantage.shape[-1] == ratio.shape[-1]
        width = ratio.shape[-1] if has_several else 1
        advantage = pick(read(data, self.key("advantage"), self.group.size, width), agents)
        objective = surrogate(ratio, advantage, self.clip)
        if self.aggregation == "each":
            objective = objective.sum(-1, keepdim=True)
        if data.get(self.key("factor"), None) is not None:
            objective = objective * pick(read(data, self.key("factor"), self.group.size, 1), agents)
        entropy, copies = distribution.entropy().sum(-1, keepdim=True), self.policy.copies
        return report(
            loss_objective=-network_mean(objective, weight, copies),
            loss_entropy=-self.entropy_coeff * network_mean(entropy, weight, copies),
            entropy=masked_mean(entropy, weight),
            ratio=masked_mean(ratio, weight),
            kl=masked_mean(approximate_kl(ratio, change), weight),
        )
