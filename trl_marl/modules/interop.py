"""TorchRL's distributions under our policies, and ours under TorchRL's losses.

TorchRL has one log-probability for an agent's action, ``[..., n]``. We keep one for each dimension
or component, ``[..., n, components]``.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor
from torch.distributions import Distribution, kl_divergence
from torchrl.modules.distributions.utils import has_analytic_entropy

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.modules.actors import Outputs
from trl_marl.modules.heads import Head
from trl_marl.modules.reading import pick, read
from trl_marl.team import Group

DISTRIBUTION = "distribution"


class ProbabilisticHead(Head):
    """Lets a TorchRL ``ProbabilisticActor`` learn on-policy with its own distribution.

    Use it as ``Policy(actor, ProbabilisticHead(group))``. The distribution draws actions in the
    env's units and shape, and applies any action mask itself. The head writes ``action`` and
    ``action_log_prob``, ``[..., n, 1]``; losses also take the actor's own ``[..., n]``.

    Args:
        group: whose actions it chooses.
    """

    reads = ()
    writes = (keys.ACTION, keys.LOG_PROB)

    def __init__(self, group: Group) -> None:
        self.continuous = group.action.continuous  # type: ignore[misc]
        super().__init__(group)

    def run(self, actor: Any, data: TensorDictBase) -> tuple[TensorDictBase, Outputs]:
        if not hasattr(actor, "get_dist"):
            raise UsageError(
                f"ProbabilisticHead needs a ProbabilisticActor, and a {type(actor).__name__} has "
                "no get_dist. Use a CategoricalHead or GaussianHead."
            )
        wrapped: Any = _AsOurs(actor.get_dist(data), self.group, data.batch_size)
        return data, {DISTRIBUTION: wrapped}

    def distribution(self, outputs: Outputs) -> Any:
        return outputs[DISTRIBUTION]

    def best(self, outputs: Outputs) -> Tensor:
        return self.distribution(outputs).mode()

    def explore(self, outputs: Outputs) -> Outputs:
        return self._record(outputs, self.distribution(outputs).sample())

    def exploit(self, outputs: Outputs) -> Outputs:
        return self._record(outputs, self.best(outputs))

    def _record(self, outputs: Outputs, action: Tensor) -> Outputs:
        return {keys.ACTION: action, keys.LOG_PROB: self.distribution(outputs).log_prob(action)}

    def read_log_prob(self, data: TensorDictBase, key: NestedKey) -> Tensor:
        stored = data.get(key, None)
        if stored is not None and stored.ndim == data.ndim + 1:
            return read(data, key, self.group.size).unsqueeze(-1)
        return read(data, key, self.group.size, 1)


@dataclass(frozen=True)
class _AsOurs:
    """A group's ``torch.distributions`` object, with results ``[..., agents, 1]``."""

    theirs: Any
    group: Group
    batch_size: torch.Size
    agents: Tensor | None = None

    def index_select(self, _: int, agents: Tensor) -> "_AsOurs":
        """As on a tensor, so that ``pick`` takes both."""
        return replace(self, agents=agents)

    def _action(self, drawn: Tensor) -> Tensor:
        discrete, space = self.group.action.kind == "discrete", self.group.action
        expected = (*self.batch_size, self.group.size, *([] if discrete else [space.components]))
        if drawn.shape != expected:
            raise UsageError(
                f"{type(self.theirs).__name__} draws {list(drawn.shape)}, but the actions of "
                f"'{self.group.name}' are {list(expected)}. A discrete one is an index."
            )
        return drawn.unsqueeze(-1) if discrete else drawn

    def _per_agent(self, x: Tensor) -> Tensor:
        total = x.reshape(*self.batch_size, self.group.size, -1).sum(-1, keepdim=True)
        return pick(total, self.agents)

    def _mode_of_all(self) -> Tensor:
        has_own = hasattr(type(self.theirs), "deterministic_sample")
        return self._action(self.theirs.deterministic_sample if has_own else self.theirs.mode)

    def mode(self) -> Tensor:
        return pick(self._mode_of_all(), self.agents)

    def sample(self) -> Tensor:
        return pick(self._action(self.theirs.sample()), self.agents)

    def log_prob(self, action: Tensor) -> Tensor:
        if self.agents is not None:
            action = self._mode_of_all().detach().index_copy(-2, self.agents, action)
        discrete = self.group.action.kind == "discrete"
        return self._per_agent(self.theirs.log_prob(action.squeeze(-1) if discrete else action))

    def entropy(self) -> Tensor:
        """Exact where the distribution has a formula, and else estimated from one draw."""
        if has_analytic_entropy(self.theirs):
            return self._per_agent(self.theirs.entropy())
        drawn = self.theirs.rsample() if self.theirs.has_rsample else self.theirs.sample()
        return -self._per_agent(self.theirs.log_prob(drawn))

    def kl(self, other: "_AsOurs") -> Tensor:
        try:
            return self._per_agent(kl_divergence(self.theirs, other.theirs))
        except NotImplementedError:
            raise UsageError(
                f"A trust region needs the KL divergence of {type(self.theirs).__name__}, which "
                "torch lacks. Use a CategoricalHead or GaussianHead."
            ) from None


class _JointLogProb(Tensor):
    """``[..., n]``. In a difference it sums a collected ``[..., n, components]`` first.

    TorchRL's losses subtract whatever was collected, and would otherwise broadcast the two.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __sub__(self, other: Any) -> Tensor:
        per_component = isinstance(other, Tensor) and other.ndim == self.ndim + 1
        return torch.sub(self, other.sum(-1) if per_component else other)

    def __rsub__(self, other: Any) -> Tensor:  # type: ignore[override]
        return -(self - other)


class JointDistribution(Distribution):
    """A policy's distribution as TorchRL's losses take it, with results ``[..., n]``.

    Args:
        ours: the head's distribution.
        group: whose it is.
        step: the group's entries of the data. A Gaussian's stored ``action`` was clipped, so it
            is scored by the ``action_sample`` beside it, as it was when it was collected.
    """

    def __init__(self, ours: Any, group: Group, step: TensorDictBase) -> None:
        super().__init__(validate_args=False)
        self.ours, self.discrete = ours, group.action.kind == "discrete"
        self.stored, self.drawn = step.get(keys.ACTION, None), step.get(keys.SAMPLE, None)

    def __repr__(self) -> str:
        return f"JointDistribution({type(self.ours).__name__})"

    def sample(self, sample_shape: Any = ()) -> Tensor:
        count = torch.Size(sample_shape).numel()
        draws = torch.stack([self.ours.sample().detach() for _ in range(count)])
        draws = draws.reshape(*sample_shape, *draws.shape[1:])
        return draws.squeeze(-1) if self.discrete else draws

    def log_prob(self, value: Tensor) -> Tensor:
        if value is self.stored and self.drawn is not None:
            value = self.drawn
        each = self.ours.log_prob(value.unsqueeze(-1) if self.discrete else value)
        return each.sum(-1).as_subclass(_JointLogProb)

    def entropy(self) -> Tensor:
        return self.ours.entropy().sum(-1)
