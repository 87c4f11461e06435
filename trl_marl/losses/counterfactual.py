"""COMA's critic loss, and the advantages that its critic gives (Foerster et al. 2018)."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.functional.discrete import component_sums
from trl_marl.functional.objectives import counterfactual_advantage
from trl_marl.functional.returns import shift_back
from trl_marl.losses.value import ValueLoss
from trl_marl.modules.counterfactual import CounterfactualCritic
from trl_marl.modules.policies import TeamPolicy
from trl_marl.modules.reading import in_next, read, read_action


class CounterfactualLoss(ValueLoss):
    """Fits Q of the actions that were taken to TD(lambda) returns, as ``ValueLoss`` fits V.

    ``estimate`` writes ``Q_i(a_i) - sum_k pi_i(k) Q_i(k)`` as ``(group, "advantage")``,
    ``[..., n, components]``, for a ``PolicyGradientLoss`` with ``aggregation="each"``.

    Args:
        critic: one group's.
        policy: of all groups. It draws the next actions where the rollout does not hold them.
        options: ``ValueLoss``'s.
    """

    def __init__(self, critic: CounterfactualCritic, policy: TeamPolicy, **options: Any) -> None:
        super().__init__(critic, critic.roster, **options)
        # Not as submodules: `self.critic` holds the one, and the policy losses the other.
        self.__dict__.update(joint_action=critic.joint_action, team=policy)
        self.last_joint_action: Tensor | None = None

    def get_extra_state(self) -> dict[str, Tensor | None]:
        return super().get_extra_state() | {keys.LAST_JOINT_ACTION: self.last_joint_action}

    def set_extra_state(self, state: dict[str, Tensor | None]) -> None:
        super().set_extra_state(state)
        self.last_joint_action = state[keys.LAST_JOINT_ACTION]

    @property
    def spans_rollouts(self) -> bool:
        return True

    def _taken(self, data: TensorDictBase) -> Tensor:
        return self.team[self.group.name].head.codec.stored(data)

    def _choice_values(self, written: TensorDictBase) -> Tensor:
        group = self.group
        return read(written, (group.name, keys.CHOICE_VALUES), group.size, group.action.width)

    def value_in(self, written: TensorDictBase) -> Tensor:
        chosen = self._choice_values(written) * self._taken(written)
        return component_sums(chosen, self.group.action.choices)

    def following(self, batch: TensorDictBase) -> TensorDictBase:
        following, stop = super().following(batch), self.stop(batch)
        following.set(keys.LAST_JOINT_ACTION, self.joint_action(batch).squeeze(-2))
        for name, policy in self.team.policies.items():
            drawn = policy.head.explore(policy.next_outputs(batch))[keys.ACTION]
            action = torch.where(stop, drawn, shift_back(read_action(batch, policy.group)))
            following.set((name, keys.ACTION), action.view_as(batch.get((name, keys.ACTION))))
        return following

    def advantages(self, batch: TensorDictBase, written: TensorDictBase, error: Tensor) -> Tensor:
        policy, values = self.team[self.group.name], self._choice_values(written)
        if self.value_norm is not None:  # Its mean would cancel.
            values = values * self.value_norm.mean_and_std()[1]
        probabilities = policy.head.distribution(policy.outputs(batch)).log_probs.exp()
        choices = self.group.action.choices
        return counterfactual_advantage(values, probabilities, self._taken(batch), choices)

    @torch.no_grad()
    def estimate(self, batch: TensorDictBase) -> TensorDictBase:
        done = read(batch, in_next(self.tensor_keys.done), 1)
        after = torch.where(done, 0.0, self.joint_action(batch).squeeze(-2))
        first = self.last_joint_action
        if first is None or len(first) != len(after):
            first = torch.zeros_like(after[:, :1])
        batch.set(keys.LAST_JOINT_ACTION, torch.cat([first.to(after.device), after[:, :-1]], 1))
        self.last_joint_action = after[:, -1:].clone()
        return super().estimate(batch)
