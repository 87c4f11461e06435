"""How a group chooses actions from its actor's outputs, when it explores and when it does not."""

import math
from typing import Any, ClassVar

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.functional.discrete import (
    best_choices,
    component_sums,
    mask_illegal,
    one_hot,
    sample_choices,
)
from trl_marl.functional.distributions import Categoricals, Gaussian
from trl_marl.modules.actors import Outputs
from trl_marl.modules.reading import ActionCodec, read
from trl_marl.team import Group


def uniform_actions(codec: ActionCodec, like: Tensor, legal: Tensor | None) -> Tensor:
    """Legal actions ``[..., n, components]``, for a tensor ``like`` of ``[..., n, width]``."""
    if codec.space.continuous:
        return codec.to_bounds(torch.empty_like(like).uniform_(-1, 1))
    return best_choices(mask_illegal(torch.rand_like(like), legal), codec.space.choices)


class Head(nn.Module):
    """Chooses actions ``[..., n, components]``. ``outputs`` also holds any ``action_mask``.

    It ``reads`` entries of the actor's, each ``[..., n, action width]``, and the policy stores
    what it ``writes``, all under the group.

    Args:
        group: whose actions it chooses.
    """

    reads: ClassVar[tuple[str, ...]]
    continuous: ClassVar[bool]
    writes: tuple[str, ...] = (keys.ACTION,)
    off_policy: ClassVar[bool] = False

    def __init__(self, group: Group) -> None:
        super().__init__()
        if group.action.continuous != self.continuous:
            raise UsageError(
                f"{type(self).__name__} cannot choose the {group.action.kind} actions of "
                f"group '{group.name}'."
            )
        self.group, self.choices, self.codec = group, group.action.choices, ActionCodec(group)

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments after the group."""
        return {}

    def run(self, actor: Any, data: TensorDictBase) -> tuple[TensorDictBase, Outputs]:
        """Call any TensorDict module: what it wrote, and the outputs that this head reads."""
        written, name, shape = (
            actor(data),
            self.group.name,
            (self.group.size, self.group.action.width),
        )
        return written, {key: read(written, (name, key), *shape) for key in self.reads}

    def read_log_prob(self, data: TensorDictBase, key: NestedKey) -> Tensor:
        """The log-probability that it recorded, shaped as its distribution's."""
        return read(data, key, self.group.size, self.group.action.components)

    def scores(self, outputs: Outputs) -> Tensor:
        """A discrete head's logits or values, with illegal actions forbidden."""
        return mask_illegal(outputs[self.reads[0]], outputs.get(keys.ACTION_MASK))

    def best(self, outputs: Outputs) -> Tensor:
        """The action that an evaluation takes: ``[..., n, components]``."""
        return best_choices(self.scores(outputs), self.choices)

    def distribution(self, outputs: Outputs) -> Any:
        """Has ``sample``, ``log_prob``, ``entropy`` and ``kl``, each ``[..., n, components]``."""
        if self.continuous:
            return Gaussian(outputs[keys.LOC], outputs[keys.SCALE])
        return Categoricals(self.scores(outputs), self.choices)

    def explore(self, outputs: Outputs) -> Outputs:
        """The entries named in ``writes``."""
        raise NotImplementedError

    def exploit(self, outputs: Outputs) -> Outputs:
        """The same entries for the best action: a collector looks at them to size its batch."""
        return {keys.ACTION: self.best(outputs)}


class GivenHead(Head):
    """Passes on the ``action`` of a script, of any kind."""

    reads = (keys.ACTION,)

    def __init__(self, group: Group) -> None:
        vars(self)["continuous"] = group.action.continuous
        super().__init__(group)

    def best(self, outputs: Outputs) -> Tensor:
        return outputs[keys.ACTION]

    def explore(self, outputs: Outputs) -> Outputs:
        return self.exploit(outputs)


class CategoricalHead(Head):
    """Samples from ``logits``, and records the log-probability for on-policy learning.

    Reads ``logits``, ``[..., n, sum of choices]``, under ``group``. Writes ``action`` and
    ``action_log_prob``, ``[..., n, components]``.
    """

    reads, continuous = (keys.LOGITS,), False
    writes = (keys.ACTION, keys.LOG_PROB)

    def explore(self, outputs: Outputs) -> Outputs:
        distribution = self.distribution(outputs)
        action = distribution.sample()
        return {keys.ACTION: action, keys.LOG_PROB: distribution.log_prob(action)}

    def exploit(self, outputs: Outputs) -> Outputs:
        action = self.best(outputs)
        return {keys.ACTION: action, keys.LOG_PROB: self.distribution(outputs).log_prob(action)}


class GaussianHead(Head):
    """Samples from ``loc`` and ``scale``, then clips. The log-probability is the raw sample's.

    Reads ``loc`` and ``scale`` under ``group``, in units where the bounds are -1 and 1. Writes
    ``action``, ``action_sample`` and ``action_log_prob``. All are ``[..., n, dimensions]``.
    """

    reads, continuous = (keys.LOC, keys.SCALE), True
    writes = (keys.ACTION, keys.LOG_PROB, keys.SAMPLE)

    def best(self, outputs: Outputs) -> Tensor:
        return self.codec.to_bounds(outputs[keys.LOC])

    def explore(self, outputs: Outputs) -> Outputs:
        # A shared scale comes expanded, and torch broadcasts slowly over a short last axis.
        distribution = self.distribution({**outputs, keys.SCALE: outputs[keys.SCALE].contiguous()})
        return self._record(distribution, distribution.sample())

    def exploit(self, outputs: Outputs) -> Outputs:
        return self._record(self.distribution(outputs), outputs[keys.LOC])

    def _record(self, distribution: Gaussian, sample: Tensor) -> Outputs:
        action, log_prob = self.codec.to_bounds(sample), distribution.log_prob(sample)
        return {keys.ACTION: action, keys.LOG_PROB: log_prob, keys.SAMPLE: sample}


class OffPolicyHead(Head):
    """Explores in its own way or, with probability ``epsilon``, uniformly over legal actions.

    There is one coin per environment, agent and component. Warm-up is ``epsilon`` = 1.
    """

    epsilon: Tensor
    off_policy = True
    stochastic: ClassVar[bool] = False  # Whether a proposal has a log-probability.

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        if not group.action.bounded:
            raise UsageError(
                f"Group '{group.name}' has infinite action bounds, and off-policy actors squash "
                "into finite ones. Give the env's action space bounds, or learn on-policy."
            )
        self.register_buffer("epsilon", torch.zeros(()))

    def mark_exploration(self) -> None:
        """Also write ``explored``, before which multi-step targets stop. Call it first."""
        self.writes = (*self.writes, keys.EXPLORED)

    def exploit(self, outputs: Outputs) -> Outputs:
        action = self.best(outputs)
        return self._marked(action, torch.zeros_like(action, dtype=torch.bool))

    def _marked(self, action: Tensor, is_uniform: Tensor) -> Outputs:
        if keys.EXPLORED not in self.writes:
            return {keys.ACTION: action}
        return {keys.ACTION: action, keys.EXPLORED: is_uniform.any(-1, keepdim=True)}

    def behave(self, outputs: Outputs) -> Tensor:
        """The head's own way to explore, before epsilon: ``[..., n, components]``."""
        return self.best(outputs)

    def propose(self, outputs: Outputs) -> Outputs:
        """The policy's own ``encoded_action``, free of exploration, for a critic to score.

        A stochastic head adds its ``action_log_prob``, summed to ``[..., n, 1]``.
        """
        return {keys.ENCODED_ACTION: self.codec.encode(self.best(outputs))}

    def target_entropy(self, outputs: Outputs, share: float) -> Tensor | float:
        """Minus ``share`` per continuous dimension, or ``share`` of the legal actions' largest."""
        if self.continuous:
            return -share * self.group.action.width
        if (legal := outputs.get(keys.ACTION_MASK)) is None:
            return share * math.log(math.prod(self.choices))
        counts = component_sums(legal.float(), self.choices).clamp_min(1)
        return share * counts.log().sum(-1, keepdim=True)

    def explore(self, outputs: Outputs) -> Outputs:
        action = self.behave(outputs)
        like = action if self.continuous else outputs[self.reads[0]]
        uniform = uniform_actions(self.codec, like, outputs.get(keys.ACTION_MASK))
        is_uniform = torch.rand(action.shape, device=action.device) < self.epsilon
        return self._marked(torch.where(is_uniform, uniform, action), is_uniform)


class GreedyHead(OffPolicyHead):
    """The legal action with the highest ``action_value``, ``[..., n, sum of choices]``.

    Writes ``action`` under ``group``; with probability ``epsilon`` a uniform legal one.
    """

    reads, continuous = (keys.ACTION_VALUE,), False


class SoftmaxHead(OffPolicyHead):
    """Samples ``group``'s ``action`` from its ``logits``, ``[..., n, sum of choices]``."""

    reads, continuous, stochastic = (keys.LOGITS,), False, True

    def behave(self, outputs: Outputs) -> Tensor:
        return sample_choices(self.scores(outputs), self.choices)

    def propose(self, outputs: Outputs) -> Outputs:
        distribution = self.distribution(outputs)
        return {
            keys.ENCODED_ACTION: one_hot(distribution.sample(), self.choices),
            # Its expectation, which is known exactly, serves better than the draw's own.
            keys.LOG_PROB: -distribution.entropy().sum(-1, keepdim=True),
        }


class DeterministicHead(OffPolicyHead):
    """``tanh(loc)`` within the bounds. ``loc`` and ``action`` are ``[..., n, dimensions]``.

    Args:
        group: whose actions it chooses.
        noise: deviation of the Gaussian that it explores with, where the bounds are -1 and 1.
    """

    reads: ClassVar[tuple[str, ...]] = (keys.LOC,)
    continuous = True

    def __init__(self, group: Group, noise: float = 0.1) -> None:
        super().__init__(group)
        self.noise = noise

    def settings(self) -> dict[str, Any]:
        return {"noise": self.noise}

    def best(self, outputs: Outputs) -> Tensor:
        return self.codec.to_bounds(outputs[keys.LOC].tanh())

    def behave(self, outputs: Outputs) -> Tensor:
        mean = outputs[keys.LOC].tanh()
        return self.codec.to_bounds(mean.add(torch.randn_like(mean), alpha=self.noise))

    def propose(self, outputs: Outputs) -> Outputs:
        return {keys.ENCODED_ACTION: outputs[keys.LOC].tanh()}


class SquashedGaussianHead(OffPolicyHead):
    """``tanh`` of a Gaussian draw from ``loc`` and ``scale``, within the bounds.

    Those and the ``action`` that it writes are ``[..., n, dimensions]``, under ``group``.
    """

    reads, continuous, stochastic = (keys.LOC, keys.SCALE), True, True

    def best(self, outputs: Outputs) -> Tensor:
        return self.codec.to_bounds(outputs[keys.LOC].tanh())

    def behave(self, outputs: Outputs) -> Tensor:
        return self.codec.to_bounds(self.distribution(outputs).sample().tanh())

    def propose(self, outputs: Outputs) -> Outputs:
        action, log_prob = self.distribution(outputs).squashed_sample()
        return {keys.ENCODED_ACTION: action, keys.LOG_PROB: log_prob.sum(-1, keepdim=True)}


# The names under which stored policies know their heads.
HEADS: dict[str, type[Head]] = {
    "categorical": CategoricalHead,
    "gaussian": GaussianHead,
    "given": GivenHead,
    "greedy": GreedyHead,
    "softmax": SoftmaxHead,
    "deterministic": DeterministicHead,
    "squashed_gaussian": SquashedGaussianHead,
}
