"""The learner of the off-policy actor-critic family."""

from collections.abc import Sequence
from functools import partial

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.functional.masked import networks_in_use
from trl_marl.learners.base import ACTED, ReplayLearner, stored
from trl_marl.learners.optimiser import BaseOptimiser, Descent, TargetUpdater, descend
from trl_marl.learners.steps import CompileSetting, StepOutputs
from trl_marl.learners.torch_optimiser import Update, optimiser_for
from trl_marl.learners.turns import Order, Turns
from trl_marl.losses.actor import CriticGuidedLoss
from trl_marl.losses.base import outputs_of, total_loss, unique
from trl_marl.losses.critic import CriticLoss
from trl_marl.losses.temperature import Temperature
from trl_marl.modules.lists import ModuleList

PROPOSAL = (keys.ENCODED_ACTION, keys.LOG_PROB)


class ActorCriticLearner(ReplayLearner):
    """Each update fits the critics; every ``policy_delay``-th then moves actors and targets.

    In a sequential ``order`` all agents first propose an action. Each then improves against the
    others' proposals and replaces its own, so later agents see the earlier ones updated.

    Args:
        actor_losses: one per trained group.
        critic_losses: one per critic, all with the same ``NextActions``.
        actor: a ``Descent``, a ``torch.optim`` optimiser, or a function from weights to one.
        critic: likewise.
        temperature: likewise, for learned temperatures.
        order: ``simultaneous``, or agents take turns in a ``random`` or a ``fixed`` order.
        policy_delay: critic updates for each one of the actors.
        tau: the share by which targets move towards their networks.
        target_period: copy the targets this often instead.
        compile: record each step and replay it; ``"auto"`` falls back where it cannot.
        head_start: the first updates, in which only critics and their targets move.
    """

    def __init__(
        self,
        actor_losses: Sequence[CriticGuidedLoss],
        critic_losses: Sequence[CriticLoss],
        *,
        actor: Update,
        critic: Update,
        temperature: Update = Descent(3e-4),  # noqa: B008 (frozen)
        order: Order = "simultaneous",
        policy_delay: int = 1,
        tau: float = 0.005,
        target_period: int | None = None,
        compile: CompileSetting = False,
        head_start: int = 0,
    ) -> None:
        policies = [loss.policy for loss in actor_losses]
        super().__init__(policies, compile)
        self.actor_losses, self.critic_losses = ModuleList(actor_losses), ModuleList(critic_losses)
        self.turns, self.policy_delay, self.updates = Turns(policies, order), policy_delay, 0
        self.actor_optimisers = ModuleList(self.turns.optimiser(p, actor) for p in policies)
        self.critic_optimisers = ModuleList(
            optimiser_for(loss.critic, critic, loss.copies) for loss in critic_losses
        )
        temperatures = [loss.temperature for loss in actor_losses]
        temperatures += [loss.joint_temperature for loss in critic_losses]
        self.tuned = [each for each in dict.fromkeys(temperatures) if each and each.learned]
        self.temperature_optimisers = ModuleList(
            optimiser_for(part, temperature, part.copies) for part in self.tuned
        )
        self._train_own_layers(
            [*((x, actor) for x in actor_losses), *((x, critic) for x in critic_losses)]
        )
        pairs = [pair for loss in critic_losses for pair in loss.target_pairs()]
        self.target_updater = TargetUpdater(pairs, tau, target_period)

        self.head_start = head_start
        self.critics_and_targets = self._step(self._fit_critics_and_targets)
        self.critics_only = self._step(self._fit_critics)
        self.everything = self._step(self._fit_critics_and_actors)
        self.opening = self._step(self._fit_critics_and_propose)
        self.turn_steps = {
            name: self._step(partial(self._take_turn, index))
            for index, name in enumerate(self.trained)
        }
        self.closing = self._step(self._finish)

    @property
    def updates(self) -> int:
        """How many it has made."""
        # Guards watch attributes by name, and a step may well read some other object's `updates`.
        return self._updates_of_learner

    @updates.setter
    def updates(self, count: int) -> None:
        self._updates_of_learner = count

    def get_extra_state(self) -> dict[str, int]:
        return {"updates": self.updates}

    def set_extra_state(self, state: dict[str, int]) -> None:
        self.updates = state["updates"]

    @property
    def replay_keys(self) -> list[NestedKey]:
        # Frozen groups have no loss that would ask for their observations, yet they propose too.
        team = self.critic_losses[0].next_actions.policy
        return unique(super().replay_keys, stored(team.in_keys) if self._proposes else ())

    @property
    def _proposes(self) -> bool:
        """Whether an update needs every group's present actions."""
        several = len(self.critic_losses[0].roster) > 1  # A loss proposes for its own group itself.
        return (
            self.turns.sequential
            or (several and any(loss.teammates == "current" for loss in self.actor_losses))
            or any(loss.joint_temperature for loss in self.critic_losses)
        )

    def _update(self, batch: TensorDictBase) -> None:
        self.updates += 1
        if self.updates <= self.head_start:
            self._run(self.critics_and_targets, batch)
        elif self.updates % self.policy_delay:
            self._run(self.critics_only, batch)
        elif not self.turns.sequential:
            self._run(self.everything, batch)  # One block, so one graph.
        else:
            batch = _with_proposals(batch, self._run(self.opening, batch).tensors)
            for block in self.turns.draw():
                result = self._run(self.turn_steps[block.groups[0]], batch, *block.arguments)
                batch = _with_proposals(batch, result.tensors)
            self._run(self.closing, batch)

    def _update_each(self, stack: TensorDictBase) -> None:
        if self.updates + len(stack) <= self.head_start:
            step = self.critics_and_targets
        elif self.updates < self.head_start or self.policy_delay > 1 or self.turns.sequential:
            return super()._update_each(stack)
        else:
            step = self.everything
        self.updates += len(stack)
        return self._run_each(step, stack)

    def _fit_critics(self, batch: TensorDictBase) -> StepOutputs:
        batch, named = self.critic_losses[0].next_actions(batch.copy()), StepOutputs()
        errors = []
        for loss, optimiser in zip(self.critic_losses, self.critic_optimisers, strict=True):
            outputs = outputs_of(loss, batch)
            errors.append((loss, outputs))
            in_use = networks_in_use(loss.counted(batch, loss.group.size), loss.copies)
            norm = self._descend(loss, outputs, [(optimiser, in_use)])
            outputs |= {"critic_grad_norm": norm, "critic_lr": optimiser.lr}
            named |= self._named(loss.groups, outputs)
        self._report_errors(batch, errors)
        for estimator in dict.fromkeys(loss.estimator for loss in self.actor_losses):
            if estimator is not None:
                estimator.step()
        return named

    def _fit_critics_and_targets(self, batch: TensorDictBase) -> StepOutputs:
        named = self._fit_critics(batch)
        self.target_updater()
        return named

    @torch.no_grad()
    def _propose(self, batch: TensorDictBase) -> StepOutputs:
        policies = self.critic_losses[0].next_actions.policy.policies
        return {
            (name, key): value
            for name, policy in policies.items()
            for key, value in policy.off_policy_head.propose(policy.outputs(batch)).items()
        }

    def _fit_critics_and_propose(self, batch: TensorDictBase) -> StepOutputs:
        return self._fit_critics(batch) | self._propose(batch)

    def _fit_critics_and_actors(self, batch: TensorDictBase) -> StepOutputs:
        named = self._fit_critics(batch)
        proposed = _with_proposals(batch, self._propose(batch)) if self._proposes else batch
        for index, loss in enumerate(self.actor_losses):
            named |= self._improve(index, proposed if loss.teammates == "current" else batch, None)
        return named | self._finish(proposed)

    def _optimiser_of(self, temperature: Temperature) -> BaseOptimiser:
        return self.temperature_optimisers[self.tuned.index(temperature)]

    def _improve(self, index: int, batch: TensorDictBase, agents: Tensor | None) -> StepOutputs:
        loss, optimiser = self.actor_losses[index], self.actor_optimisers[index]
        outputs, optimisers = outputs_of(loss, batch, agents), [optimiser]
        if loss.temperature in self.tuned:
            optimisers.append(self._optimiser_of(loss.temperature))
            outputs["temperature_lr"] = optimisers[1].lr
        acting = loss.acting(batch)
        parts = [
            (each, networks_in_use(acting, each.weights.copies, agents)) for each in optimisers
        ]
        outputs |= {
            "actor_grad_norm": self._descend(loss, outputs, parts),
            "actor_lr": optimiser.lr,
        }
        named = self._named(loss.groups, outputs)
        return named if agents is None else named | {ACTED: parts[0][1].any()}

    def _take_turn(self, index: int, batch: TensorDictBase, agents: Tensor) -> StepOutputs:
        loss, named = self.actor_losses[index], self._improve(index, batch, agents)
        for key, own in loss.hand_over(batch, agents).items():
            named[loss.group.name, key] = batch.get((loss.group.name, key)).index_copy(
                -2, agents, own
            )
        return named

    def _finish(self, batch: TensorDictBase) -> StepOutputs:
        named: StepOutputs = {}
        for loss in self.critic_losses:
            if (temperature := loss.joint_temperature) is None:
                continue
            outputs = {"joint_temperature": temperature().mean()}
            if temperature.learned:
                outputs["loss_joint_temperature"] = loss.joint_temperature_loss(batch)
                in_use = networks_in_use(loss.valid(batch), 1)
                descend(total_loss(outputs), [(self._optimiser_of(temperature), in_use)])
            named |= self._named(loss.groups, outputs)
        self.target_updater()
        return named


def _with_proposals(batch: TensorDictBase, outputs: StepOutputs) -> TensorDictBase:
    batch = batch.copy()
    for key, value in outputs.items():
        if key[1] in PROPOSAL:
            batch.set(key, value)
    return batch
