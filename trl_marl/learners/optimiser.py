"""Gradient descent on weights that are stacked by agent.

``torch.optim`` would clip all agents' gradients together, and its momentum would move an agent
whose turn it is not. Here each slice of the first axis has its own clip, moments and step count.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trl_marl.errors import UsageError
from trl_marl.functional.descent import adam_step, clipped
from trl_marl.functional.ranks import mean_over_ranks
from trl_marl.modules.weights import weight_slots


@dataclass(frozen=True)
class Descent:
    """How to descend.

    Args:
        lr: the first learning rate.
        final_lr: the share of it that is left at the end of the run; it falls linearly.
        max_grad_norm: the clip; None for none.
        rule: ``adam``, ``sgd``, or a ``torch.optim`` class, which is called as ``rule(weights,
            lr=lr)``. Steps that use such a class are not compiled.
        eps: Adam's.
    """

    lr: float = 1e-3
    final_lr: float = 1.0
    max_grad_norm: float | None = None
    rule: Literal["adam", "sgd"] | Callable[..., torch.optim.Optimizer] = "adam"
    eps: float = 1e-8

    def lr_at(self, progress: float) -> float:
        """The learning rate at this share of the run."""
        return self.lr * (1 - (1 - self.final_lr) * progress)


class FlatWeights:
    """A module's trainable weights as one ``[copies, size]`` matrix."""

    def __init__(self, module: nn.Module, copies: int = 1) -> None:
        self.slots = [slot for slot in weight_slots(module) if slot[0].requires_grad]
        self.params: list[Tensor] = [p for slot in self.slots for p in slot]
        self.copies = copies
        self.left_out = {name: p for name, p in module.named_parameters() if not p.requires_grad}
        self.sizes = [len(slot) * slot[0].numel() // copies for slot in self.slots]

    def flatten(self, tensors: Sequence[Tensor]) -> Tensor:
        """Tensors shaped like ``params`` as ``[copies, size]``."""
        given = iter(tensors)
        slots = [[next(given) for _ in slot] for slot in self.slots]
        stacked = [slot[0] if len(slot) == 1 else torch.stack(slot) for slot in slots]
        return torch.cat([x.reshape(self.copies, -1) for x in stacked], 1)

    def split(self, flat: Tensor) -> list[Tensor]:
        """The inverse of ``flatten``."""
        parts, tensors = flat.reshape(self.copies, -1).split(self.sizes, 1), list[Tensor]()
        for part, slot in zip(parts, self.slots, strict=True):
            shape = slot[0].shape
            tensors += part.view(len(slot), *shape).unbind() if slot[1:] else [part.view(shape)]
        return tensors


class BaseOptimiser(nn.Module):
    """Moves one module's weights, as ``copies`` independent optimisers."""

    lr: Tensor
    compiles = True

    def __init__(self, module: nn.Module, descent: Descent, copies: int) -> None:
        super().__init__()
        self.weights, self.descent = FlatWeights(module, copies), descent
        if not self.weights.params:
            raise UsageError(f"The {type(module).__name__} has no weights that can be trained.")
        lr = self.weights.params[0].detach().new_tensor(descent.lr)
        self.register_buffer("lr", lr, persistent=False)

    def set_progress(self, progress: float) -> None:
        self.lr.fill_(self.descent.lr_at(progress))

    def step(self, gradient: Tensor, norm: Tensor, active: Tensor) -> None:
        """Clip by ``norm``, and move the copies that are ``active``; both are ``[copies, 1]``."""
        raise NotImplementedError


class Optimiser(BaseOptimiser):
    """Adam or SGD.

    Args:
        lazy: leave a weight and its moments alone while its gradient is exactly zero. Agents
            that take turns need this if some weights are one agent's, and nothing says which.
    """

    steps: Tensor
    first_moment: Tensor
    second_moment: Tensor

    def __init__(
        self, module: nn.Module, descent: Descent, copies: int = 1, lazy: bool = False
    ) -> None:
        super().__init__(module, descent, copies)
        if descent.rule not in ("adam", "sgd"):
            raise UsageError(f"No rule '{descent.rule}'. Use adam, sgd or a torch.optim class.")
        self.lazy, size = lazy, sum(self.weights.sizes)
        self.register_buffer("steps", self.lr.new_zeros(copies, size if lazy else 1))
        self.register_buffer("first_moment", self.lr.new_zeros(copies, size))
        self.register_buffer("second_moment", self.lr.new_zeros(copies, size))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:  # type: ignore[override]
        steps = state.get(f"{prefix}steps")
        if self.lazy and steps is not None and steps.shape == (len(self.steps), 1):
            state[f"{prefix}steps"] = steps.expand_as(self.steps)  # Format 1 counted by network.
        super()._load_from_state_dict(state, prefix, *others)

    @torch.no_grad()
    def step(self, gradient: Tensor, norm: Tensor, active: Tensor) -> None:
        gradient = clipped(gradient, norm, self.descent.max_grad_norm)
        gate = (active & (gradient != 0) if self.lazy else active).to(gradient.dtype)
        if self.descent.rule == "sgd":
            change = gradient * (gate * self.lr)
        else:
            state = (self.first_moment, self.second_moment, self.steps)
            change = adam_step(gradient, *state, gate, self.lr, self.descent.eps)
        torch._foreach_sub_(self.weights.params, self.weights.split(change))


def descend(
    loss: Tensor, parts: Sequence[tuple[BaseOptimiser, Tensor]], clip_together: bool = False
) -> list[Tensor]:
    """One step of each optimiser on its active copies, ``[copies]``. Returns the gradient norms.

    The norms are taken before clipping, and averaged over the active copies.
    """
    params = [p for optimiser, _ in parts for p in optimiser.weights.params]
    for name in (k for x, _ in parts for k, p in x.weights.left_out.items() if p.requires_grad):
        raise UsageError(
            f"The weight '{name}' was frozen when the learner was built, so no optimiser holds it. "
            "To train it later, freeze it only after the learner is built."
        )
    # Momentum would move a weight that has been frozen since, so it is put back.
    frozen = [(p, p.clone()) for p in params if not p.requires_grad]
    gradients = iter(_gradients(loss, params))
    flat = [
        mean_over_ranks(
            optimiser.weights.flatten([next(gradients) for _ in optimiser.weights.params])
        )
        for optimiser, _ in parts
    ]
    norms = [torch.linalg.vector_norm(gradient, dim=1, keepdim=True) for gradient in flat]
    if clip_together:
        norms = [torch.linalg.vector_norm(torch.cat(norms), dim=0, keepdim=True)] * len(parts)
    reported = []
    for (optimiser, active), gradient, norm in zip(parts, flat, norms, strict=True):
        optimiser.step(gradient, norm, active[:, None])
        mean = (norm[:, 0] * active).sum() / active.sum().clamp_min(1)
        reported.append(norm[0, 0] if clip_together else mean)
    for weight, before in frozen:
        weight.copy_(before)
    return reported


def _gradients(loss: Tensor, params: Sequence[Tensor]) -> list[Tensor]:
    """Zero for a weight that is frozen, or that the loss does not use."""
    free = [p for p in params if p.requires_grad]
    found = iter(torch.autograd.grad(loss, free, materialize_grads=True) if free else ())
    return [next(found) if p.requires_grad else torch.zeros_like(p) for p in params]


class TargetUpdater(nn.Module):
    """Moves lagged copies: by ``tau`` at each call or, given a ``period``, fully that often."""

    calls: Tensor

    def __init__(
        self, pairs: Sequence[tuple[nn.Module, nn.Module]], tau: float, period: int | None = None
    ) -> None:
        super().__init__()
        # Several losses can name one network, which must still move only once.
        pairs = list({id(target): (online, target) for online, target in pairs}.values())
        self.online: list[Tensor] = [p for online, _ in pairs for p in online.parameters()]
        self.targets: list[Tensor] = [p for _, target in pairs for p in target.parameters()]
        self.tau, self.period = tau, period
        self.register_buffer("calls", self.online[0].new_zeros((), dtype=torch.int64))

    @torch.no_grad()
    def forward(self) -> None:
        if self.period is None:
            torch._foreach_lerp_(self.targets, self.online, self.tau)
            return
        due = self.calls.add_(1) % self.period == 0
        for target, online in zip(self.targets, self.online, strict=True):
            target.copy_(torch.where(due, online, target))
