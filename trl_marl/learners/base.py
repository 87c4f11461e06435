"""What all learners share: metrics, hooks, schedules and normalisers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.errors import UsageError, suggest
from trl_marl.functional.ranks import mean_over_ranks
from trl_marl.learners.steps import Compiler, CompileSetting, Step, StepOutputs, StepResult
from trl_marl.losses.base import TeamLoss, unique
from trl_marl.modules.normalisers import observers
from trl_marl.modules.policies import Policy

Metrics = dict[str, Tensor]
Moment = Literal["start", "step", "end"]
# A step's output that is false if none of its agents acted; its metrics then do not count.
ACTED = "acted"


@dataclass(frozen=True)
class UpdateEvent:
    """What a hook sees.

    Args:
        batch: the data of the update, or of the step.
        group: at a step, whose it was.
        outputs: at a step, the group's losses and diagnostics and, after a critic's step, its
            ``target`` and ``td_error``. At the end, all metrics so far.
    """

    learner: "Learner"
    batch: TensorDictBase
    group: str | None = None
    outputs: Mapping[str, Tensor] = field(default_factory=dict)


Hook = Callable[[UpdateEvent], Mapping[str, Tensor | float] | None]


class Learner(nn.Module):
    """Losses, optimisers and targets. ``state_dict`` holds all that a run needs to go on.

    Build it from modules that are already on their device.
    """

    def __init__(self, policies: Sequence[Policy], compile: CompileSetting) -> None:
        super().__init__()
        # Plain containers, because the losses already hold these as submodules.
        self.trained = {policy.group.name: policy for policy in policies}
        self.compiler = Compiler(compile, [policy.group for policy in policies])
        self.compiled = self.compiler.enabled
        self.hooks: dict[str, list[Hook]] = {"start": [], "step": [], "end": []}
        self._steps: list[Step] = []
        self._scalars: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)

    def add_hook(self, moment: Moment, hook: Hook) -> None:
        """Call ``hook`` at an update's ``start``, after each group's ``step``, or at its ``end``.

        What it returns joins the metrics, averaged over its calls.
        """
        if moment not in self.hooks:
            raise UsageError(f"There is no hook at '{moment}'. {suggest(moment, self.hooks)}")
        self.hooks[moment].append(hook)
        for step in self._steps:
            step.graphs.clear()  # They were traced without the tensors that only hooks read.

    def set_progress(self, progress: float) -> None:
        """Move the learning rates and coefficients to this share of the run, from 0 to 1."""
        for module in self.modules():
            if module is not self and callable(move := getattr(module, "set_progress", None)):
                move(progress)

    def observe(self, batch: TensorDictBase) -> None:
        """Add newly collected steps to the observation normalisers, once each."""
        losses: list[Any] = [m for m in self.modules() if hasattr(type(m), "target_pairs")]
        # Target networks share their originals' normalisers.
        targets = {id(target) for loss in losses for _, target in loss.target_pairs()}
        for part in (part for child in self.children() for part in observers(child, targets)):
            if id(part) not in targets:
                targets.add(id(part))
                part.observe(batch)

    @property
    def replay_keys(self) -> list[NestedKey]:
        """The collected keys that the losses read; replay works out memory and starts itself."""
        return stored(unique(*(m.in_keys for m in self.modules() if isinstance(m, TeamLoss))))

    def _step(self, function: Callable[..., StepOutputs], compile: bool = True) -> Step:
        self._steps.append(Step(function, self.compiler if compile else False))
        return self._steps[-1]

    def _named(self, groups: Iterable[str], outputs: Mapping[str, Tensor]) -> StepOutputs:
        """A loss's outputs under each of its groups; whole tensors only for hooks."""
        named: StepOutputs = {}
        for group in groups:
            for name, value in outputs.items():
                if value.ndim == 0:
                    named[f"{group}/{name}"] = value
                elif self.hooks["step"]:
                    named[group, name] = value
        return named

    def _run(
        self, step: Step, data: TensorDictBase, *tensors: Tensor, rows: Tensor | None = None
    ) -> StepResult:
        """Take a step. One that gathers its own ``rows`` of ``data`` gets them first."""
        result = step(data, *tensors) if rows is None else step(data, rows, *tensors)
        if result.names:
            self._scalars[result.names].append(result.scalars)
        if self.hooks["step"]:
            data = data if rows is None else data[rows]
            by_group: dict[str, dict[str, Tensor]] = defaultdict(dict)
            for name, value in zip(result.names, result.scalars, strict=True):
                if name != ACTED:
                    group, _, metric = name.rpartition("/")
                    by_group[group][metric] = value
            for group, outputs in by_group.items():
                outputs |= {name: x for (of, name), x in result.tensors.items() if of == group}
                self._call_hooks("step", UpdateEvent(self, data, group, outputs))
        return result

    def _call_hooks(self, moment: Moment, event: UpdateEvent) -> None:
        for hook in self.hooks[moment]:
            for name, value in (hook(event) or {}).items():
                device = next(self.parameters()).device
                scalar = torch.as_tensor(value, dtype=torch.float32, device=device).detach()
                self._scalars[(name,)].append(scalar.reshape(1))

    def _begin(self, batch: TensorDictBase) -> None:
        if self.hooks["start"]:
            self._call_hooks("start", UpdateEvent(self, batch))

    def _end(self, batch: TensorDictBase) -> None:
        if self.hooks["end"]:
            self._call_hooks("end", UpdateEvent(self, batch, outputs=self._means()))

    def _means(self) -> Metrics:
        totals: dict[str, Any] = defaultdict(float)
        counts: dict[str, Any] = defaultdict(float)
        for names, rows in self._scalars.items():
            table = torch.stack(rows, 1)
            weights = table[names.index(ACTED)] if ACTED in names else torch.ones_like(table[0])
            count = weights.sum()
            for name, total in zip(names, (table * weights).sum(1), strict=True):
                totals[name], counts[name] = totals[name] + total, counts[name] + count
        totals.pop(ACTED, None)
        return {name: totals[name] / counts[name].clamp_min(1) for name in sorted(totals)}

    def _take_metrics(self) -> Metrics:
        """The means over this update's steps and over the ranks, still on the device."""
        metrics = self._means()
        self._scalars.clear()
        if metrics:
            values = mean_over_ranks(torch.stack(list(metrics.values())))
            metrics = dict(zip(metrics, values, strict=True))
        for name, policy in self.trained.items():
            if policy.head.off_policy:
                metrics[f"{name}/epsilon"] = policy.off_policy_head.epsilon.clone()
        return metrics


class ReplayLearner(Learner):
    """A learner that takes one update per replayed minibatch."""

    def update(self, batches: TensorDictBase | Iterable[TensorDictBase]) -> Metrics:
        """Update on one minibatch, ``[batch, time]``, or on each of several in turn."""
        for batch in [batches] if isinstance(batches, TensorDictBase) else batches:
            self._begin(batch)
            self._update(batch)
            self._end(batch)
        return self._take_metrics()

    def _update(self, batch: TensorDictBase) -> None:
        raise NotImplementedError


def stored(read: Iterable[NestedKey]) -> list[NestedKey]:
    derived = (keys.MEMORY, keys.IS_INIT)
    return [key for key in read if (key if isinstance(key, str) else key[-1]) not in derived]


def total_loss(outputs: Mapping[str, Tensor]) -> Tensor:
    first, *others = (value for name, value in outputs.items() if name.startswith("loss"))
    return sum(others, first)
