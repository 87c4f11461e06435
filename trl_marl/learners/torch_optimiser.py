"""A ``torch.optim`` optimiser where a learner expects one of ours."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trl_marl.errors import UsageError, blamed
from trl_marl.functional.descent import clipped
from trl_marl.learners.optimiser import BaseOptimiser, Descent, Optimiser

# A Descent, a torch.optim optimiser, or a function from a list of tensors to one.
Update = Descent | torch.optim.Optimizer | Callable[..., torch.optim.Optimizer]


def optimiser_for(
    module: nn.Module, update: Update, copies: int = 1, lazy: bool = False
) -> BaseOptimiser:
    """The optimiser of ``module``; ``copies`` and ``lazy`` are ``Optimiser``'s."""
    rule = getattr(update, "rule", update)
    if isinstance(rule, str):
        return Optimiser(module, update, copies, lazy)  # type: ignore[arg-type]
    if not (callable(rule) or isinstance(rule, torch.optim.Optimizer)):
        raise UsageError(
            f"A {type(rule).__name__} cannot move these weights. Give the learner a Descent, a "
            "torch.optim optimiser, or a class such as partial(torch.optim.AdamW, lr=1e-3)."
        )
    return TorchOptimiser(module, rule, None if rule is update else update, copies, lazy)  # type: ignore[arg-type]


class TorchOptimiser(BaseOptimiser):
    """Steps ``torch.optim`` optimisers, and never moves an agent whose turn it is not.

    Args:
        rule: an optimiser that holds the module's weights, or a function that makes one. The
            function is called for each agent that has separate weights.
        descent: the schedule and clip; None leaves the optimiser's own learning rate.
    """

    compiles = False  # Its state lives in Python.

    def __init__(
        self, module: nn.Module, rule: Any, descent: Descent | None, copies: int, lazy: bool
    ) -> None:
        super().__init__(module, descent or Descent(), copies)
        self.scheduled, self.lazy = descent is not None, lazy
        self.given = isinstance(rule, torch.optim.Optimizer)
        if self.given:
            held = {id(p) for group in rule.param_groups for p in group["params"]}
            for name, weight in module.named_parameters():
                if weight.requires_grad and id(weight) not in held:
                    raise UsageError(
                        f"The {type(rule).__name__} does not hold the weight '{name}' that it is "
                        "to train. Build it over the parameters of the loss, or give its class."
                    )
            self.tensors, self.optimisers = [self.weights.params], [rule]
        else:
            self.tensors = [self._of_copy(index) for index in range(copies)]
            options = {} if descent is None else {"lr": descent.lr}
            with blamed("The optimiser cannot be made from a list of tensors"):
                self.optimisers = [rule(tensors, **options) for tensors in self.tensors]
        self.set_progress(0.0)

    def _of_copy(self, index: int) -> list[Tensor]:
        if self.weights.copies == 1:
            return self.weights.params
        return [s[index] if len(s) > 1 else s[0].detach()[index] for s in self.weights.slots]

    def set_progress(self, progress: float) -> None:
        if self.scheduled:
            super().set_progress(progress)
            for group in (group for each in self.optimisers for group in each.param_groups):
                group["lr"] = self.descent.lr_at(progress)

    def get_extra_state(self) -> list[dict[str, Any]]:
        return [optimiser.state_dict() for optimiser in self.optimisers]

    def set_extra_state(self, state: list[dict[str, Any]]) -> None:
        for optimiser, saved in zip(self.optimisers, copy.deepcopy(state), strict=True):
            optimiser.load_state_dict(saved)

    @torch.no_grad()
    def step(self, gradient: Tensor, norm: Tensor, active: Tensor) -> None:
        weights, turns = self.weights, active.flatten().tolist()
        gradient = clipped(gradient, norm, self.descent.max_grad_norm)
        # One optimiser over all agents would move the others by its momentum, so they are put back.
        restores = self.lazy or (self.given and not all(turns))
        before = weights.flatten(weights.params) if restores else None
        if self.given:
            turns, parts = [any(turns)], [weights.split(gradient)]
        else:
            parts = [row.split(weights.sizes) for row in gradient]
            parts = [weights.split(gradient)] if weights.copies == 1 else parts
        for optimiser, tensors, slopes, on in zip(
            self.optimisers, self.tensors, parts, turns, strict=True
        ):
            if on:
                optimiser.zero_grad()
                for tensor, slope in zip(tensors, slopes, strict=True):
                    tensor.grad = slope.reshape(tensor.shape).clone()
                optimiser.step()
                optimiser.zero_grad()
        if before is not None:
            moves = active & (gradient != 0) if self.lazy else active
            after = torch.where(moves, weights.flatten(weights.params), before)
            torch._foreach_copy_(weights.params, weights.split(after))
        self.lr.fill_(self.optimisers[0].param_groups[0]["lr"])
