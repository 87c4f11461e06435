"""The loss of the value-decomposition family."""

from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.functional.discrete import component_sums
from trl_marl.functional.masked import masked_mean
from trl_marl.functional.objectives import squared_error
from trl_marl.losses.base import ReturnLoss, report, unique
from trl_marl.modules.actors import Outputs
from trl_marl.modules.critics import Payoff
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.mixers import mix, mixer_state
from trl_marl.modules.policies import Policy, require_policy
from trl_marl.modules.reading import in_next, zero_dead
from trl_marl.modules.targets import target_copy
from trl_marl.modules.views import View, join
from trl_marl.team import Roster


class QLoss(ReturnLoss):
    """``<(Q - y)^2>`` for a team's mixed value or, with no mixer, for each agent of one group.

    Reads ``[batch, time]`` steps with their ``"next"`` entries. Returns the scalars ``loss_q`` and
    ``q`` or ``q_total``, and ``target`` and ``td_error``, ``[..., rows, 1]``. Outside a learner,
    TorchRL's ``SoftUpdate`` or ``HardUpdate`` moves its target networks.

    Args:
        policies: those of the team's groups, with greedy heads.
        roster: the task's groups and teams.
        mixer: see ``trl_marl.modules.mixers`` for its keys.
        view: gives the mixer its ``"mixer_state"``.
        gamma: the discount.
        double: the online network chooses the next action, and the target network values it.
        n_step: rewards per target within sequences. Transitions bring their own ``"discount"``.
        td_lambda: use TD(lambda) targets, which need sequences.
        huber: where the squared error turns linear; None for never.
        lagged: false keeps no target networks, and bootstraps from the networks themselves.
    """

    def __init__(
        self,
        policies: Sequence[Policy],
        roster: Roster,
        *,
        mixer: TensorDictModuleBase | None = None,
        view: View | None = None,
        gamma: float = 0.95,
        double: bool = True,
        n_step: int = 1,
        td_lambda: float | None = None,
        huber: float | None = None,
        lagged: bool = True,
    ) -> None:
        if hasattr(policies, "in_keys"):
            raise UsageError("QLoss takes a list of policies: [Policy(actor, GreedyHead(group))].")
        groups = [require_policy(policy, "QLoss").group.name for policy in policies]
        if mixer is None and len(groups) > 1:
            raise UsageError(f"Without a mixer, each of the groups {groups} needs its own QLoss.")
        if mixer is not None and keys.MIXER_STATE in mixer.in_keys and (not view or view.per_agent):
            raise UsageError(
                "This mixer reads a state. Give QLoss a central view, such as 'joined'."
            )
        payoff: Payoff = "agent" if mixer is None else "team"
        super().__init__(roster, groups, payoff, gamma, n_step, td_lambda)
        self.policies, self.mixer, self.view = ModuleList(policies), mixer, view
        self.target_policies = target_copy(self.policies) if lagged else None
        self.target_mixer = target_copy(mixer) if lagged and mixer is not None else None
        self.double, self.huber = double, huber
        self._show_targets()
        self.out_keys = ["loss_q", "q" if mixer is None else "q_total", "target", "td_error"]

    @property
    def in_keys(self) -> list[NestedKey]:
        seen = [key for part in (*self.policies, self.view) if part for key in part.in_keys]
        actions = [self.key("action", group) for group in self.members]
        return unique(seen, map(in_next, seen), actions, self._return_keys(), self.extra_keys)

    def target_pairs(self) -> list[tuple[nn.Module, nn.Module]]:
        pairs: list = [(self.policies, self.target_policies), (self.mixer, self.target_mixer)]
        return [pair for pair in pairs if pair[1] is not None]

    def taken(self, data: TensorDictBase) -> list[Tensor]:
        """Each group's stored actions as one-hots, ``[..., n, width]``."""
        return [p.head.codec.stored(data, self.key("action", p.group)) for p in self.policies]

    def greedy(self, outputs: Sequence[Outputs]) -> list[Tensor]:
        """Each group's best legal actions, likewise."""
        pairs = zip(self.policies, outputs, strict=True)
        return [policy.off_policy_head.propose(out)[keys.ENCODED_ACTION] for policy, out in pairs]

    def next_outputs(self, data: TensorDictBase, outputs: Sequence[Outputs]) -> list[Outputs]:
        """Of the online networks, whose ``outputs`` at the steps themselves are at hand."""
        return [p.next_outputs(data, now) for p, now in zip(self.policies, outputs, strict=True)]

    def value(
        self,
        mixer: TensorDictModuleBase | None,
        step: TensorDictBase,
        outputs: Sequence[Outputs],
        actions: Sequence[Tensor],
    ) -> Tensor:
        """Of one-hot ``actions``: ``[..., 1, 1]`` if mixed, else ``[..., n, components]``."""

        def utilities(chosen: Sequence[Tensor]) -> list[Tensor]:
            return [
                zero_dead(component_sums(out[keys.ACTION_VALUE] * a, g.action.choices), step, g)
                for g, out, a in zip(self.members, outputs, chosen, strict=True)
            ]

        if mixer is None:
            return utilities(actions)[0]
        inputs = {keys.UTILITIES: join(utilities(actions)).mT}
        if self.view is not None:
            inputs[keys.MIXER_STATE] = mixer_state(mixer, self.view, step).squeeze(-2)
        if keys.BEST_UTILITIES in mixer.in_keys:
            inputs[keys.BEST_UTILITIES] = join(utilities(self.greedy(outputs))).mT
        if keys.JOINT_ACTION in mixer.in_keys:
            living = [zero_dead(a, step, g) for g, a in zip(self.members, actions, strict=True)]
            inputs[keys.JOINT_ACTION] = join(living).squeeze(-2)
        return mix(mixer, inputs).unsqueeze(-1)

    @torch.no_grad()
    def target(self, data: TensorDictBase, outputs: Sequence[Outputs]) -> Tensor:
        """``y``, shaped as ``value``."""
        if self.target_policies is None:
            mixer, valuing = self.mixer, self.next_outputs(data, outputs)
            choosing = valuing
        else:
            mixer, valuing = self.target_mixer, [p.next_outputs(data) for p in self.target_policies]
            choosing = self.next_outputs(data, outputs) if self.double else valuing
        value = self.value(mixer, data.get(keys.NEXT), valuing, self.greedy(choosing))
        return self.returns(data, value)

    def regression(
        self, data: TensorDictBase, value: Tensor, target: Tensor, weight: Tensor | None = None
    ) -> dict[str, Tensor]:
        """What ``forward`` returns for a prediction; ``weight`` scales each squared error."""
        counted = self.counted(data, value.shape[-2])
        error = torch.where(counted, target - value, 0.0)
        loss = squared_error(error, self.huber)
        copies = self.policies[0].copies if self.mixer is None else 1
        return {
            "loss_q": self.error_mean(loss if weight is None else weight * loss, data, copies),
            "target": target,
            "td_error": error,
            "q" if self.mixer is None else "q_total": masked_mean(value, counted),
        }

    @property
    def fixed_target_key(self) -> NestedKey:
        """Where the data may bring its own ``y``, at the root."""
        return f"{keys.VALUE_TARGET}_{self.group.name}"

    def estimate(self, batch: TensorDictBase) -> TensorDictBase:
        """Write ``y`` there, for a rollout of networks without memory."""
        return batch.set(self.fixed_target_key, self.target(batch, [{}] * len(self.policies)))

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        outputs = [policy.outputs(data) for policy in self.policies]
        value = self.value(self.mixer, data, outputs, self.taken(data))
        target = data.get(self.fixed_target_key, None)
        target = self.target(data, outputs) if target is None else target
        return report(**self.regression(data, value, target))
