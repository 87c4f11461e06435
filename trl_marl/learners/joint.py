"""The learner of MAT: PPO for actors and critics that share weights."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl.errors import UsageError
from trl_marl.functional.masked import networks_in_use, standardise
from trl_marl.functional.ranks import mean_over_ranks
from trl_marl.learners.base import Learner, Metrics
from trl_marl.learners.epochs import chunk_steps, read_by, run_epochs, take
from trl_marl.learners.estimates import Estimates
from trl_marl.learners.optimiser import BaseOptimiser, descend
from trl_marl.learners.steps import CompileSetting, StepOutputs
from trl_marl.learners.torch_optimiser import Update, optimiser_for
from trl_marl.losses.base import outputs_of, total_loss
from trl_marl.losses.policy_gradient import PolicyGradientLoss
from trl_marl.losses.value import ValueLoss
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.normalisers import observers

Pairs = Sequence[tuple[PolicyGradientLoss, ValueLoss]]


class JointLearner(Learner):
    """Each team descends on the sum of its policy and value losses, with one optimiser and clip.

    Means and the advantages' statistics are over all of a team's active entries together. A part
    with ``share(minibatch)``, such as a ``TeamEncoder``, is called first to leave its result there.

    Args:
        policy_losses: one per trained group.
        value_losses: one for each of those, in their order.
        descent: a ``Descent``, a ``torch.optim`` optimiser, or a function from weights to one.
        epochs: passes over a rollout.
        minibatches: in each pass; they hold whole steps, with all agents.
        chunk_length: the steps over which recurrent actors are trained; None for the rollout.
        normalise_advantages: over the rollout.
        compile: record each step and replay it; ``"auto"`` falls back where it cannot.
    """

    def __init__(
        self,
        policy_losses: Sequence[PolicyGradientLoss],
        value_losses: Sequence[ValueLoss],
        *,
        descent: Update,
        epochs: int = 4,
        minibatches: int = 1,
        chunk_length: int | None = 10,
        normalise_advantages: bool = True,
        compile: CompileSetting = False,
    ) -> None:
        super().__init__([loss.policy for loss in policy_losses], compile)
        if [loss.groups for loss in policy_losses] != [loss.groups for loss in value_losses]:
            raise UsageError(
                "JointLearner needs one ValueLoss for each policy loss, in their order."
            )
        if any(loss.target_pairs() for loss in value_losses):
            raise UsageError("JointLearner moves no target critic. Leave out ValueLoss's `tau`.")
        self.policy_losses, self.value_losses = ModuleList(policy_losses), ModuleList(value_losses)
        pairs = list(zip(policy_losses, value_losses, strict=True))
        teams = [
            [x for x in pairs if x[0].group.name in team] for team in value_losses[0].roster.teams
        ]
        self.teams: list[Pairs] = [team for team in teams if team]
        wholes = [ModuleList(loss for pair in team for loss in pair) for team in self.teams]
        self.optimisers = ModuleList(optimiser_for(whole, descent) for whole in wholes)
        self._train_own_layers(())
        self.epochs, self.minibatches = epochs, minibatches
        self.normalise_advantages = normalise_advantages
        self.chunk_length = chunk_length if any(x.policy.recurrent for x in policy_losses) else 1
        self.team_steps = [
            self._step(partial(self._fit, team, _sharers(whole), optimiser))
            for team, whole, optimiser in zip(self.teams, wholes, self.optimisers, strict=True)
        ]
        self.estimates = Estimates(self, value_losses)

    def observe(self, batch: TensorDictBase) -> None:
        """Add newly collected steps to the observation normalisers, once each."""
        roots = [x.actor if x.direct else x for x in self.trained.values()] + [
            x.critic for x in self.value_losses
        ]
        for part in observers(ModuleList(roots)):
            part.observe(batch)

    def update(self, batch: TensorDictBase) -> Metrics:
        """Learn from one rollout, ``[envs, steps]``, which is left unchanged."""
        length, batch = chunk_steps(batch, self.chunk_length, self.minibatches), batch.copy()
        self.estimates.write(batch)
        for team in self.teams if self.normalise_advantages else ():
            _standardise_advantages([loss for loss, _ in team], batch)
        self._begin(batch)
        for team, step in zip(self.teams, self.team_steps, strict=True):
            data = read_by((loss for pair in team for loss in pair), batch)
            run_epochs(self, step, data, length, self.epochs, self.minibatches)
        self.estimates.tell_refusal(self.team_steps)
        # Only now, so that the ratios above compare networks that saw the same inputs.
        self.observe(batch)
        self._end(batch)
        return self._take_metrics()

    def _fit(
        self,
        team: Pairs,
        sharers: Sequence[Any],
        optimiser: BaseOptimiser,
        chunks: TensorDictBase,
        rows: Tensor,
    ) -> StepOutputs:
        data = take(chunks, rows)
        for part in sharers:
            part.share(data)
        outputs = [outputs_of(actor, data) | outputs_of(critic, data) for actor, critic in team]
        acting = [actor.acting(data) for actor, _ in team]
        counts = mean_over_ranks(torch.stack([mask.float().sum() for mask in acting]))
        total = (torch.stack([total_loss(x) for x in outputs]) * counts).sum()
        in_use = networks_in_use(torch.cat(acting, -2), 1)
        (norm,) = descend(total / counts.sum().clamp_min(1e-6), [(optimiser, in_use)])
        named: StepOutputs = {}
        for (actor, _), own in zip(team, outputs, strict=True):
            named |= self._named(actor.groups, own | {"grad_norm": norm, "lr": optimiser.lr})
        return named


def _sharers(module: torch.nn.Module) -> list[Any]:
    return [part for part in module.modules() if hasattr(type(part), "share")]


def _standardise_advantages(losses: Sequence[PolicyGradientLoss], batch: TensorDictBase) -> None:
    advantages = torch.cat([batch.get(loss.key("advantage")) for loss in losses], -2)
    acting = torch.cat([loss.acting(batch) for loss in losses], -2)
    parts = standardise(advantages, acting, False).split([x.group.size for x in losses], -2)
    for loss, part in zip(losses, parts, strict=True):
        batch.set(loss.key("advantage"), part)
