"""The learner of IQL, VDN, QMIX and their kin."""

from collections.abc import Sequence

from tensordict import TensorDictBase

from trl_marl.functional.masked import networks_in_use
from trl_marl.learners.base import ReplayLearner
from trl_marl.learners.optimiser import BaseOptimiser, TargetUpdater
from trl_marl.learners.steps import CompileSetting, StepOutputs
from trl_marl.learners.torch_optimiser import Update, optimiser_for
from trl_marl.losses.base import outputs_of
from trl_marl.losses.q_learning import QLoss
from trl_marl.modules.lists import ModuleList


class QLearner(ReplayLearner):
    """Each update steps every loss once, then moves the targets.

    A mixer and the agents that feed it share one gradient clip.

    Args:
        losses: one per team, or one per group where there is no mixer.
        descent: a ``Descent``, a ``torch.optim`` optimiser, or a function from weights to one.
        tau: the share by which targets move towards their networks.
        target_period: copy the targets this often instead.
        compile: record each step and replay it; ``"auto"`` falls back where it cannot.
    """

    def __init__(
        self,
        losses: Sequence[QLoss],
        *,
        descent: Update,
        tau: float = 0.005,
        target_period: int | None = None,
        compile: CompileSetting = False,
    ) -> None:
        super().__init__([p for loss in losses for p in loss.policies if not p.frozen], compile)
        self.losses = ModuleList(losses)
        self.optimisers = ModuleList[ModuleList[BaseOptimiser]]()
        for loss in losses:
            parts = [optimiser_for(p, descent, p.copies) for p in loss.policies if not p.frozen]
            if loss.mixer is not None and any(p.requires_grad for p in loss.mixer.parameters()):
                parts.append(optimiser_for(loss.mixer, descent))
            self.optimisers.append(ModuleList(parts))
        self._train_own_layers((loss, descent) for loss in losses)
        pairs = [pair for loss in losses for pair in loss.target_pairs()]
        self.target_updater = TargetUpdater(pairs, tau, target_period) if pairs else None
        self.step = self._step(self._fit)

    def _update(self, batch: TensorDictBase) -> None:
        self._run(self.step, batch)

    def _update_each(self, stack: TensorDictBase) -> None:
        self._run_each(self.step, stack)

    def _fit(self, batch: TensorDictBase) -> StepOutputs:
        named: StepOutputs = {}
        errors = []
        for loss, optimisers in zip(self.losses, self.optimisers, strict=True):
            outputs = outputs_of(loss, batch)
            errors.append((loss, outputs))
            masks = [loss.acting(batch, p.group) for p in loss.policies if not p.frozen]
            parts = [
                (optimiser, networks_in_use(mask, optimiser.weights.copies))
                # The last mask is the mixer's, if it has weights.
                for optimiser, mask in zip(optimisers, [*masks, loss.valid(batch)], strict=False)
            ]
            norm = self._descend(loss, outputs, parts, clip_together=loss.mixer is not None)
            named |= self._named(loss.groups, outputs | {"grad_norm": norm, "lr": optimisers[0].lr})
        self._report_errors(batch, errors)
        if self.target_updater is not None:
            self.target_updater()
        return named
