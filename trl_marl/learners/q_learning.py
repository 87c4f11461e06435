"""The learner of IQL, VDN, QMIX and QPLEX."""

from collections.abc import Sequence

from tensordict import TensorDictBase

from trl_marl.learners.base import ReplayLearner, total_loss
from trl_marl.learners.optimiser import Descent, Optimiser, TargetUpdater, descend
from trl_marl.learners.steps import CompileSetting, StepOutputs
from trl_marl.losses.base import networks_in_use
from trl_marl.losses.q_learning import QLoss
from trl_marl.modules.lists import ModuleList


class QLearner(ReplayLearner):
    """Each update steps every loss once, then moves the targets.

    A mixer and the agents that feed it share one gradient clip.

    Args:
        losses: one per team, or one per group where there is no mixer.
        tau: the soft target update; given a ``target_period``, targets are copied that often.
    """

    def __init__(
        self,
        losses: Sequence[QLoss],
        *,
        descent: Descent,
        tau: float = 0.005,
        target_period: int | None = None,
        compile: CompileSetting = False,
    ) -> None:
        super().__init__([p for loss in losses for p in loss.policies if not p.frozen], compile)
        self.losses = ModuleList(losses)
        self.optimisers = ModuleList[ModuleList[Optimiser]]()
        for loss in losses:
            parts = [Optimiser(p, descent, p.copies) for p in loss.policies if not p.frozen]
            if loss.mixer is not None and any(p.requires_grad for p in loss.mixer.parameters()):
                parts.append(Optimiser(loss.mixer, descent))
            self.optimisers.append(ModuleList(parts))
        pairs = [pair for loss in losses for pair in loss.target_pairs()]
        self.target_updater = TargetUpdater(pairs, tau, target_period)
        self.step = self._step(self._fit)

    def _update(self, batch: TensorDictBase) -> None:
        self._run(self.step, batch)

    def _fit(self, batch: TensorDictBase) -> StepOutputs:
        named: StepOutputs = {}
        for loss, optimisers in zip(self.losses, self.optimisers, strict=True):
            outputs = dict(loss(batch).items())
            masks = [loss.acting(batch, p.group) for p in loss.policies if not p.frozen]
            parts = [
                (optimiser, networks_in_use(mask, optimiser.weights.copies))
                # The last mask is the mixer's, if it has weights.
                for optimiser, mask in zip(optimisers, [*masks, loss.valid(batch)], strict=False)
            ]
            norm = descend(total_loss(outputs), parts, clip_together=loss.mixer is not None)[0]
            named |= self._named(loss.groups, outputs | {"grad_norm": norm, "lr": optimisers[0].lr})
        self.target_updater()
        return named
