"""Let losses write a rollout's advantages and targets, from a recording where that can be."""

from collections.abc import Iterable, Sequence

from tensordict import TensorDictBase
from torch import Tensor

from trl_marl.learners.base import Learner
from trl_marl.learners.steps import Step, StepOutputs
from trl_marl.losses.q_learning import QLoss
from trl_marl.losses.value import ValueLoss


class Estimates:
    """Calls each loss's ``estimate``. It is compiled if the ``learner`` is."""

    def __init__(
        self, learner: Learner, losses: Sequence[ValueLoss | QLoss], subject: str = "advantages"
    ) -> None:
        self.losses, self.step = losses, None
        # What a loss keeps between rollouts is Python's state, which no recording keeps.
        if learner.compiled and not any(getattr(loss, "spans_rollouts", False) for loss in losses):
            compiler = learner.compiler.for_optional(f"estimate of {subject}")
            self.step = Step(self._estimate, compiler)

    def write(self, batch: TensorDictBase) -> None:
        step = self.step
        graph, inputs = (
            step.graph_for(_in_order(batch)) if step and _is_plain(batch) else (None, ())
        )
        if step is None or graph is None:
            self._estimate(batch)
            return
        step.history.calls += 1
        for key, value in graph.result(graph.proved.graph(*inputs)).tensors.items():
            batch.set(key, value)

    def tell_refusal(self, critic_steps: Iterable[Step]) -> None:
        """Say why it is not compiled, unless the line of those steps has given the reason."""
        if self.step and not any(step.history.refusal for step in critic_steps):
            self.step.tell_refusal()

    def _estimate(self, batch: TensorDictBase) -> StepOutputs:
        """Returns what the losses wrote."""
        before = dict(batch.items(True, True))
        for loss in self.losses:
            loss.estimate(batch)
        return {
            (key,) if isinstance(key, str) else key: value
            for key, value in batch.items(True, True)
            if value is not before.get(key)
        }


def _in_order(batch: TensorDictBase) -> TensorDictBase:
    """A run's first rollout has its keys in another order, which would be recorded apart."""
    return batch.select(*sorted(batch.keys(True, True), key=str))


def _is_plain(batch: TensorDictBase) -> bool:
    """A GPU gains too little from a graph that runs once an update."""
    return all(type(x) is Tensor and x.is_cpu for x in batch.values(True, True))
