"""The actor losses of the off-policy actor-critic family."""

from dataclasses import dataclass
from typing import Literal

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.functional.discrete import (
    best_choices,
    each_choice,
    mask_illegal,
    one_hot,
    per_component,
)
from trl_marl.functional.masked import masked_mean, network_mean
from trl_marl.functional.objectives import entropy_bonus, expected_value, linearised
from trl_marl.losses.base import TeamLoss, report, unique
from trl_marl.losses.temperature import Temperature
from trl_marl.modules.actors import Outputs
from trl_marl.modules.estimators import GradientEstimator
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.policies import Policy, require_policy
from trl_marl.modules.q_critics import ActionCritic, Deviation, require_action_critic
from trl_marl.modules.reading import ActionCodec, pick


class CriticGuidedLoss(TeamLoss):
    """One group's actor, improved against a critic with the other agents' actions held fixed.

    Those are ``(group, "encoded_action")`` where the data has it, else the stored actions.
    """

    @dataclass
    class _AcceptedKeys:
        action: NestedKey = keys.ACTION

    temperature: Temperature | None
    estimator: GradientEstimator | None
    teammates = "current"

    def __init__(self, policy: Policy, critic: ActionCritic) -> None:
        super().__init__([require_policy(policy, type(self).__name__).group])
        require_action_critic(critic, type(self).__name__)
        self.policy, self.critic = policy, critic
        self.codecs = ModuleList(ActionCodec(group) for group in critic.roster.values())

    @property
    def in_keys(self) -> list[NestedKey]:
        actions = [self.key("action", codec.group) for codec in self.codecs]
        return unique(
            self.policy.in_keys, self.critic.in_keys, actions, self._alive_keys(), self.extra_keys
        )

    def joint_action(self, data: TensorDictBase) -> dict[str, Tensor]:
        joint = {}
        for codec in self.codecs:
            given = data.get((codec.group.name, keys.ENCODED_ACTION), None)
            stored = self.key("action", codec.group)
            joint[codec.group.name] = codec.stored(data, stored) if given is None else given
        return joint

    def _one_value(self, twins: Tensor) -> Tensor:
        """A soft actor takes the lowest of the twins, any other the first."""
        return twins[..., :1] if self.temperature is None else twins.amin(-1, keepdim=True)

    @torch.no_grad()
    def choice_values(
        self, data: TensorDictBase, joint: dict[str, Tensor], own: Tensor, agents: Tensor | None
    ) -> Tensor:
        """Q for each choice in place of its component of ``own``: ``[..., agents, width]``."""
        alternatives = each_choice(own, self.group.action.choices)
        values = self.critic.scorer(data)(joint, Deviation(self.group.name, alternatives, agents))
        return self._one_value(values).squeeze(-1).movedim(0, -1)

    @torch.no_grad()
    def hand_over(self, data: TensorDictBase, agents: Tensor) -> Outputs:
        """What the agents after ``agents`` take them to do, now that they have had their turn."""
        return self.policy.off_policy_head.propose(self.policy.outputs(data, agents))


class ActorLoss(CriticGuidedLoss):
    """``<alpha log pi - Q(s, own action, others' actions)> + regulariser <output^2>``.

    Each agent's gradient passes through its own action alone, with shared weights too, and none
    reaches the critic. It reads the policy's and the critic's keys of ``[batch, time]``, and
    returns the scalars in ``out_keys``, ``loss_actor`` first.

    Args:
        policy: one group's, with an off-policy head.
        critic: the action-value critic that serves the group.
        teammates: whether the others' actions are ``replayed`` or their ``current`` policies'.
        temperature: makes this soft actor-critic's loss, and adds ``loss_temperature`` if learned.
        estimator: for discrete actions; None scores every choice, and needs no estimate.
        regulariser: weighs the squares of legal logits, or of continuous actions.
        saturation: weighs the squared excess of a continuous ``|loc|`` over 1, where tanh flattens.
    """

    def __init__(
        self,
        policy: Policy,
        critic: ActionCritic,
        *,
        teammates: Literal["replayed", "current"] = "replayed",
        temperature: Temperature | None = None,
        estimator: GradientEstimator | None = None,
        regulariser: float = 0.0,
        saturation: float = 0.0,
    ) -> None:
        super().__init__(policy, critic)
        self.teammates, self.temperature = teammates, temperature
        self.estimator, self.regulariser = estimator, regulariser
        self.saturation = saturation if policy.head.continuous else 0.0
        written = {
            "loss_actor": True,
            "loss_regulariser": regulariser > 0,
            "loss_saturation": self.saturation > 0,
            "loss_temperature": temperature is not None and temperature.learned,
            "entropy": policy.off_policy_head.stochastic,
            "temperature": temperature is not None,
        }
        self.out_keys = [name for name, present in written.items() if present]

    def _value(
        self, data: TensorDictBase, outputs: Outputs, action: Tensor, agents: Tensor | None
    ) -> Tensor:
        """``[..., agents, 1]``, differentiable in each agent's own outputs."""
        head, name, joint = self.policy.head, self.group.name, self.joint_action(data)
        if not head.continuous and self.estimator is not None:
            action = per_component(self.estimator, head.scores(outputs), head.choices)
        together = self.teammates == "current" and agents is None
        if together:
            joint[name] = action.detach()
        if not head.continuous and self.estimator is None:
            values = self.choice_values(data, joint, action, agents)
            return expected_value(head.distribution(outputs).log_probs, values, len(head.choices))

        with torch.no_grad():
            score = self.critic.scorer(data)
        with torch.enable_grad():
            probe = action.detach().requires_grad_()
            if together and self.critic.single:
                # All agents ask about one joint action and one value, so one pass answers them all.
                value = self._one_value(score({**joint, name: probe}, None))
            else:
                value = self._one_value(score(joint, Deviation(name, probe, agents)))
            (slope,) = torch.autograd.grad(value.sum(), probe, materialize_grads=True)
        return linearised(value, slope, action)

    def _penalty(self, outputs: Outputs, action: Tensor, weight: Tensor) -> Tensor:
        raw = action if self.policy.head.continuous else outputs[keys.LOGITS]
        counted = weight & outputs[keys.ACTION_MASK] if keys.ACTION_MASK in outputs else weight
        return self.regulariser * network_mean(raw.square(), counted, self.policy.copies)

    def forward(self, data: TensorDictBase, agents: Tensor | None = None) -> TensorDictBase:
        """The losses of ``agents``, an index into the group, or of all its agents."""
        head, outputs = self.policy.off_policy_head, self.policy.outputs(data, agents)
        weight, proposal = pick(self.acting(data), agents), head.propose(outputs)
        action = proposal[keys.ENCODED_ACTION]
        value, extra = self._value(data, outputs, action, agents), {}
        if keys.LOG_PROB in proposal:
            extra["entropy"] = -masked_mean(proposal[keys.LOG_PROB], weight)
        if self.temperature is not None:
            alpha, log_prob = self.temperature(agents), proposal[keys.LOG_PROB]
            value, extra["temperature"] = value + entropy_bonus(alpha, log_prob), alpha.mean()
            if self.temperature.learned:
                target = head.target_entropy(
                    outputs, self.temperature.target_share(head.continuous)
                )
                extra["loss_temperature"] = self.temperature.loss(log_prob, target, weight, agents)
        if self.regulariser:
            extra["loss_regulariser"] = self._penalty(outputs, action, weight)
        if self.saturation:
            excess = self.saturation * (outputs[keys.LOC].abs() - 1).relu().square()
            extra["loss_saturation"] = network_mean(excess, weight, self.policy.copies)
        return report(loss_actor=network_mean(-value, weight, self.policy.copies), **extra)


class RegressionLoss(CriticGuidedLoss):
    """HAD3QN's actor loss: fits an agent's own action values to the team critic's.

    Returns ``loss_actor``, and the critic's values as ``actor_target``, ``[..., agents, choices]``.

    Args:
        policy: one group's, with a ``GreedyHead``.
        critic: the team's action-value critic.
        fit: ``all`` legal choices against the others' greedy actions, or only the agent's own
            ``greedy`` one.
    """

    temperature = estimator = None

    def __init__(
        self, policy: Policy, critic: ActionCritic, *, fit: Literal["all", "greedy"] = "all"
    ) -> None:
        super().__init__(policy, critic)
        self.fit = fit
        self.out_keys = ["loss_actor", "actor_target"]

    def _targets(
        self, data: TensorDictBase, outputs: Outputs, agents: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        joint, name = self.joint_action(data), self.group.name
        if data.get((name, keys.ENCODED_ACTION), None) is None and agents is None:
            joint[name] = self.policy.off_policy_head.propose(outputs)[keys.ENCODED_ACTION]
        own = pick(joint[name], agents)
        return self.choice_values(data, joint, own, agents), own

    def forward(self, data: TensorDictBase, agents: Tensor | None = None) -> TensorDictBase:
        outputs = self.policy.outputs(data, agents)
        targets, greedy = self._targets(data, outputs, agents)
        fitted = greedy > 0 if self.fit == "greedy" else outputs.get(keys.ACTION_MASK, True)
        counted = pick(self.acting(data), agents) & fitted
        error = torch.where(counted, targets - outputs[keys.ACTION_VALUE], 0.0)
        loss = network_mean(error.square(), counted, self.policy.copies)
        return report(loss_actor=loss, actor_target=targets)

    @torch.no_grad()
    def hand_over(self, data: TensorDictBase, agents: Tensor) -> Outputs:
        """The critic's best reply to the others' actions."""
        outputs, choices = self.policy.outputs(data, agents), self.group.action.choices
        values = mask_illegal(
            self._targets(data, outputs, agents)[0], outputs.get(keys.ACTION_MASK)
        )
        return {keys.ENCODED_ACTION: one_hot(best_choices(values, choices), choices)}
