"""QTRAN-base (Son et al. 2019)."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.losses.base import report
from trl_marl.losses.q_learning import QLoss
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.mixers import JointValue, mixer_state, relu_network
from trl_marl.modules.policies import Policy
from trl_marl.modules.reading import read_alive
from trl_marl.modules.targets import target_copy
from trl_marl.modules.views import View
from trl_marl.team import Roster


class QTranLoss(QLoss):
    """Fits a free ``Q_jt`` by TD, and ties the agents' values to it.

    With ``D(a) = sum_i Q_i(a_i) - Q_jt(s, a) + V(s)`` and ``Q_jt`` held fixed, ``loss_optimal`` is
    ``<D^2>`` at the greedy joint action, and ``loss_non_optimal`` is ``<min(D, 0)^2>`` at the
    stored one. The other entries are ``QLoss``'s, for ``Q_jt``.

    Args:
        policies: those of the team's groups, with greedy heads.
        roster: the task's groups and teams.
        joint: ``Q_jt``, which reads each agent's features.
        readers: where the features are not the policies' last hidden layers, a network for each
            group whose action values serve as them.
        optimal_weight: of ``loss_optimal``.
        non_optimal_weight: of ``loss_non_optimal``.
        options: ``QLoss``'s, among them the ``view``, and the ``mixer`` that adds up the ``Q_i``.
    """

    view: View

    def __init__(
        self,
        policies: Sequence[Policy],
        roster: Roster,
        *,
        joint: JointValue,
        readers: Sequence[Policy] = (),
        optimal_weight: float = 1.0,
        non_optimal_weight: float = 0.1,
        **options: Any,
    ) -> None:
        super().__init__(policies, roster, lagged=False, **options)
        if self.mixer is None or self.view is None:
            raise UsageError("QTranLoss needs a SumMixer, and a view that gives Q_jt its state.")
        if not readers and not all(policy.feature_size for policy in policies):
            raise UsageError("These policies show no hidden layer. Give QTranLoss `readers`.")
        self.optimal_weight, self.non_optimal_weight = optimal_weight, non_optimal_weight
        self.joint, self.readers = joint, ModuleList(readers)
        self.state_value = relu_network(joint.state_size, joint.hidden, 1)
        self.target_joint = target_copy(joint)
        self.target_readers = target_copy(self.readers or self.policies)
        self.out_keys += ["loss_optimal", "loss_non_optimal"]

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        readers = self.readers or self.policies, self.target_readers
        return [readers, (self.joint, self.target_joint)]

    def _joint_value(
        self,
        joint: JointValue,
        step: TensorDictBase,
        state: Tensor,
        features: Sequence[Tensor],
        actions: Sequence[Tensor],
    ) -> Tensor:
        agents = [torch.cat(pair, -1) for pair in zip(features, actions, strict=True)]
        return joint(state, agents, [read_alive(step, group) for group in self.members])

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        own, following = not self.readers, data.get(keys.NEXT)
        name = keys.FEATURES if own else keys.ACTION_VALUE
        outputs = [policy.outputs(data, features=own) for policy in self.policies]
        read = outputs if own else [reader.outputs(data) for reader in self.readers]
        features, state = [x[name] for x in read], mixer_state(self.joint, self.view, data)
        taken, greedy = self.taken(data), self.greedy(outputs)
        value = self._joint_value(self.joint, data, state, features, taken)
        with torch.no_grad():
            best_value = self._joint_value(self.joint, data, state, features, greedy)
            lagged = [x.next_outputs(data, features=own)[name] for x in self.target_readers]
            best = self.greedy(self.next_outputs(data, outputs))
            next_state = mixer_state(self.target_joint, self.view, following)
            next_value = self._joint_value(self.target_joint, following, next_state, lagged, best)
        baseline = self.state_value(state.detach())
        at_greedy = self.value(self.mixer, data, outputs, greedy) - best_value + baseline
        at_taken = self.value(self.mixer, data, outputs, taken) - value.detach() + baseline
        shortfall = at_taken.clamp_max(0)
        return report(
            **self.regression(data, value, self.returns(data, next_value)),
            loss_optimal=self.optimal_weight * self.error_mean(at_greedy.square(), data),
            loss_non_optimal=self.non_optimal_weight * self.error_mean(shortfall.square(), data),
        )
