"""The learner of MAPPO, HAPPO, COMA and the other on-policy methods with separate critics."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl.errors import UsageError
from trl_marl.functional.masked import networks_in_use, standardise
from trl_marl.functional.objectives import Aggregation, log_ratio, sequential_factor
from trl_marl.learners.base import ACTED, Learner, Metrics
from trl_marl.learners.epochs import chunk_steps, read_by, run_epochs, take
from trl_marl.learners.estimates import Estimates
from trl_marl.learners.optimiser import BaseOptimiser, TargetUpdater
from trl_marl.learners.steps import CompileSetting, StepOutputs
from trl_marl.learners.torch_optimiser import Update, optimiser_for
from trl_marl.learners.trust_region import TrustRegion
from trl_marl.learners.turns import Block, Order, Turns
from trl_marl.losses.base import outputs_of
from trl_marl.losses.policy_gradient import PolicyGradientLoss
from trl_marl.losses.value import ValueLoss
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.reading import pick


class OnPolicyLearner(Learner):
    """Estimates advantages, improves the actors block by block, then fits the critics.

    In a sequential ``order`` each agent's objective is weighted by the factor: the product of the
    probability ratios of its team-mates that have had their turn.

    Args:
        policy_losses: one per trained group.
        value_losses: together they serve each of those groups once.
        actor: a ``Descent``; a ``torch.optim`` optimiser, or a function from weights to one; or a
            ``TrustRegion``, for one full-batch step per block.
        critic: likewise, but no trust region.
        order: ``simultaneous``, or agents take turns in a ``random`` or a ``fixed`` order.
        epochs: passes of each actor over a rollout.
        critic_epochs: by default ``epochs``.
        minibatches: in each pass.
        chunk_length: the steps over which recurrent networks are trained; None for the rollout.
        normalise_advantages: over each network's active entries of the rollout.
        pool_advantages: normalise over a whole group even if its actors are separate.
        compile: record each step and replay it; ``"auto"`` falls back where it cannot.
    """

    def __init__(
        self,
        policy_losses: Sequence[PolicyGradientLoss],
        value_losses: Sequence[ValueLoss],
        *,
        actor: Update | TrustRegion,
        critic: Update,
        order: Order = "simultaneous",
        epochs: int = 4,
        critic_epochs: int | None = None,
        minibatches: int = 1,
        chunk_length: int | None = 10,
        normalise_advantages: bool = True,
        pool_advantages: bool = False,
        compile: CompileSetting = False,
    ) -> None:
        policies = [loss.policy for loss in policy_losses]
        super().__init__(policies, compile)
        served = [name for loss in value_losses for name in loss.groups]
        if unserved := [name for name in self.trained if served.count(name) != 1]:
            raise UsageError(f"The groups {unserved} each need exactly one ValueLoss.")
        self.policy_losses, self.value_losses = ModuleList(policy_losses), ModuleList(value_losses)
        self.loss_of = {loss.group.name: loss for loss in policy_losses}
        self.roster, self.turns = value_losses[0].roster, Turns(policies, order)
        self.epochs, self.critic_epochs = epochs, critic_epochs or epochs
        self.minibatches = minibatches
        self.normalise_advantages, self.pool_advantages = normalise_advantages, pool_advantages
        recurrent = any(p.recurrent for p in policies) or any(v.recurrent for v in value_losses)
        self.chunk_length = chunk_length if recurrent else 1

        given: Any = actor
        region, descent = (given, None) if getattr(actor, "full_batch", False) else (None, given)
        self.trust_region = region
        self.actor_optimisers = ModuleList(
            self.turns.optimiser(policy, descent) for policy in policies if descent is not None
        )
        self.critic_optimisers = ModuleList(
            optimiser_for(loss.critic, critic, loss.copies) for loss in value_losses
        )
        self._train_own_layers(
            [*((x, descent) for x in policy_losses), *((x, critic) for x in value_losses)]
        )
        self.actor_steps = {}
        for index, (name, loss) in enumerate(self.loss_of.items()):
            if region is not None:
                step = self._step(partial(self._trust_region_step, region, loss), compile=False)
            else:
                step = self._step(partial(self._actor_step, loss, self.actor_optimisers[index]))
            self.actor_steps[name] = step
        self.critic_steps = [
            self._step(partial(self._critic_step, *pair))
            for pair in zip(value_losses, self.critic_optimisers, strict=True)
        ]
        self.target_updaters = ModuleList(
            TargetUpdater(x.target_pairs(), x.tau) for x in value_losses if x.tau is not None
        )
        self.estimates = Estimates(self, value_losses)

    def update(self, batch: TensorDictBase) -> Metrics:
        """Learn from one rollout, ``[envs, steps]``, which is left unchanged."""
        length = chunk_steps(batch, self.chunk_length, self.minibatches)
        batch = batch.copy()
        self._estimate_advantages(batch)
        self._begin(batch)
        log_factors: dict[tuple[str, ...], Tensor] = {}
        blocks = self.turns.draw()
        for block in blocks:
            if not self.turns.sequential:
                self._improve(block, batch, length)
                continue
            loss, team = self.loss_of[block.groups[0]], self.roster.team_of(block.groups[0])
            before = self._log_prob_before_turn(loss, batch, block)
            log_factor = log_factors.get(team, before.new_zeros(*batch.shape, 1, 1))
            factor = sequential_factor(log_factor)
            batch.set(loss.key("factor"), factor.expand(*batch.shape, loss.group.size, 1))
            self._improve(block, batch, length)
            if block is not blocks[-1]:
                log_factors[team] = log_factor + self._log_ratio_of_turn(loss, batch, block, before)
        for value_loss, step in zip(self.value_losses, self.critic_steps, strict=True):
            data = read_by([value_loss], batch)
            run_epochs(self, step, data, length, self.critic_epochs, self.minibatches)
        for move_target in self.target_updaters:
            move_target()
        self.estimates.tell_refusal(self.critic_steps)
        # Only now, so that the ratios above compare networks that saw the same inputs.
        self.observe(batch)
        self._end(batch)
        return self._take_metrics()

    def _estimate_advantages(self, batch: TensorDictBase) -> None:
        self.estimates.write(batch)
        for loss in self.policy_losses if self.normalise_advantages else ():
            key, per_agent = loss.key("advantage"), loss.policy.copies > 1
            per_agent = per_agent and not self.pool_advantages
            batch.set(key, standardise(batch.get(key), loss.acting(batch), per_agent))

    @torch.no_grad()
    def _log_prob_before_turn(
        self, loss: PolicyGradientLoss, batch: TensorDictBase, block: Block
    ) -> Tensor:
        if loss.policy.copies == loss.group.size:
            return loss.collected_log_prob(batch, block.agents)
        return loss.log_prob(batch, block.agents)  # Earlier turns have moved the shared weights.

    @torch.no_grad()
    def _log_ratio_of_turn(
        self, loss: PolicyGradientLoss, batch: TensorDictBase, block: Block, before: Tensor
    ) -> Tensor:
        how: Aggregation = "mean" if loss.aggregation == "mean" else "prod"
        change = log_ratio(loss.log_prob(batch, block.agents), before, how)
        return torch.where(pick(loss.acting(batch), block.agents), change, 0.0)

    def _improve(self, block: Block, batch: TensorDictBase, length: int) -> None:
        for name in block.groups:
            loss, step = self.loss_of[name], self.actor_steps[name]
            data = read_by([loss], batch)
            if self.turns.sequential:
                data.set(loss.key("factor"), batch.get(loss.key("factor")))
            if self.trust_region is None:
                run_epochs(self, step, data, length, self.epochs, self.minibatches, block.arguments)
            else:
                self._run(step, data.reshape(-1, length), *block.arguments)

    def _actor_step(
        self,
        loss: PolicyGradientLoss,
        optimiser: BaseOptimiser,
        chunks: TensorDictBase,
        rows: Tensor,
        agents: Tensor | None = None,
    ) -> StepOutputs:
        data = take(chunks, rows)
        outputs = outputs_of(loss, data, agents)
        in_use = networks_in_use(loss.acting(data), loss.policy.copies, agents)
        norm = self._descend(loss, outputs, [(optimiser, in_use)])
        outputs |= {"actor_grad_norm": norm, "actor_lr": optimiser.lr}
        return self._named(loss.groups, outputs) | {ACTED: in_use.any()}

    def _trust_region_step(
        self,
        region: TrustRegion,
        loss: PolicyGradientLoss,
        chunks: TensorDictBase,
        agents: Tensor | None = None,
    ) -> StepOutputs:
        in_use = networks_in_use(loss.acting(chunks), loss.policy.copies, agents)
        return self._named(loss.groups, region.step(loss, chunks, agents)) | {ACTED: in_use.any()}

    def _critic_step(
        self, loss: ValueLoss, optimiser: BaseOptimiser, chunks: TensorDictBase, rows: Tensor
    ) -> StepOutputs:
        data = take(chunks, rows)
        outputs = outputs_of(loss, data)
        in_use = networks_in_use(loss.counted(data, loss.group.size), loss.copies)
        norm = self._descend(loss, outputs, [(optimiser, in_use)])
        return self._named(
            loss.groups, outputs | {"critic_grad_norm": norm, "critic_lr": optimiser.lr}
        )
