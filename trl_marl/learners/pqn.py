"""The learner of PQN: Q-learning on each fresh rollout (Gallici et al. 2025)."""

from collections.abc import Sequence

from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.learners.base import Metrics
from trl_marl.learners.epochs import chunk_steps, read_by, run_epochs, take
from trl_marl.learners.estimates import Estimates
from trl_marl.learners.q_learning import QLearner
from trl_marl.learners.steps import CompileSetting, StepOutputs
from trl_marl.learners.torch_optimiser import Update
from trl_marl.losses.q_learning import QLoss
from trl_marl.modules.rewards import RewardScaler


class PQNLearner(QLearner):
    """Takes some epochs of shuffled minibatches on a rollout, which is then used no more.

    Without memory the targets are computed once, and minibatches are of single steps. With memory
    a minibatch is a set of envs, unrolled from the stored state, and that pass gives its targets.

    Args:
        losses: ``QLoss``es, as a rule with ``lagged=False`` and a ``td_lambda``.
        descent: a ``Descent``, a ``torch.optim`` optimiser, or a function from weights to one.
        epochs: passes over a rollout.
        minibatches: in each pass.
        reward_scaler: learns from each rollout, and is then applied to it.
        compile: record each step and replay it; ``"auto"`` falls back where it cannot.
    """

    def __init__(
        self,
        losses: Sequence[QLoss],
        *,
        descent: Update,
        epochs: int = 4,
        minibatches: int = 16,
        reward_scaler: RewardScaler | None = None,
        compile: CompileSetting = False,
    ) -> None:
        super().__init__(losses, descent=descent, compile=compile)
        self.epochs, self.minibatches, self.reward_scaler = epochs, minibatches, reward_scaler
        self.recurrent = any(policy.recurrent for loss in losses for policy in loss.policies)
        self.step, self.estimates = self._step(self._fit_rows), Estimates(self, losses, "targets")

    def update(self, batch: TensorDictBase) -> Metrics:  # type: ignore[override]
        """Learn from one rollout, ``[envs, steps]``, which is left unchanged."""
        length = chunk_steps(batch, None if self.recurrent else 1, self.minibatches)
        self.observe(batch)
        batch = batch.copy() if self.reward_scaler is None else self.reward_scaler(batch.copy())
        data = self._unrolled(batch) if self.recurrent else self._with_targets(batch)
        self._begin(batch)
        run_epochs(self, self.step, data, length, self.epochs, self.minibatches)
        self.estimates.tell_refusal([self.step])
        self._end(batch)
        return self._take_metrics()

    def _unrolled(self, batch: TensorDictBase) -> TensorDictBase:
        own_rewards = ((keys.NEXT, name, keys.OWN_REWARD) for name in self.trained)
        return read_by(self.losses, batch, *own_rewards)

    def _with_targets(self, batch: TensorDictBase) -> TensorDictBase:
        self.estimates.write(batch)
        data = read_by(self.losses, batch, *(loss.fixed_target_key for loss in self.losses))
        is_read = any(key[0] == keys.NEXT for loss in self.losses for key in loss.extra_keys)
        return data if is_read else data.exclude(keys.NEXT)

    def _fit_rows(self, chunks: TensorDictBase, rows: Tensor) -> StepOutputs:
        return self._fit(take(chunks, rows))
