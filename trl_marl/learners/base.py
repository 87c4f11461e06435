"""What all learners share: metrics, hooks, schedules and normalisers."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.errors import UsageError, suggest
from trl_marl.functional.priorities import window_priority
from trl_marl.functional.ranks import mean_over_ranks
from trl_marl.learners.capture.blame import is_foreign
from trl_marl.learners.optimiser import BaseOptimiser, descend
from trl_marl.learners.steps import Compiler, CompileSetting, Step, StepOutputs, StepResult
from trl_marl.learners.torch_optimiser import Update, optimiser_for
from trl_marl.losses.base import ReturnLoss, TeamLoss, total_loss, unique
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.normalisers import observers
from trl_marl.modules.policies import Policy
from trl_marl.modules.reading import is_entry

logger = logging.getLogger(__name__)

Metrics = dict[str, Tensor]
Moment = Literal["start", "step", "end"]
# A step's output that is false if none of its agents acted; its metrics then do not count.
ACTED = "acted"


@dataclass(frozen=True)
class UpdateEvent:
    """What a hook sees.

    Args:
        learner: the one that calls the hook.
        batch: the data of the update, or of the step, ``[batch, time]``.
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
        self.compiled, self._compiles = self.compiler.enabled, True
        self.hooks: dict[str, list[Hook]] = {"start": [], "step": [], "end": []}
        self._steps: list[Step] = []
        self.extra_optimisers = ModuleList[BaseOptimiser]()
        self._extra_of: dict[TeamLoss, BaseOptimiser] = {}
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
        # Target networks share their originals' normalisers.
        done = {id(target) for loss in self._losses() for _, target in loss.target_pairs()}
        for part in (part for child in self.children() for part in observers(child, done)):
            if id(part) not in done:
                done.add(id(part))
                part.observe(batch)

    @property
    def replay_keys(self) -> list[NestedKey]:
        """The collected keys that the losses read; replay works out memory and starts itself."""
        return stored(unique(*(loss.in_keys for loss in self._losses())))

    def _losses(self) -> list[Any]:
        return [module for module in self.modules() if hasattr(type(module), "target_pairs")]

    def _optimisers(self) -> list[Any]:
        return [
            module
            for module in self.modules()
            if "weights" in vars(module) and hasattr(module, "compiles")
        ]

    def _train_own_layers(self, losses: Iterable[tuple[TeamLoss, Update | None]]) -> None:
        """Give an optimiser to the layers that a user's loss holds, once all others exist."""
        taken = {id(p) for optimiser in self._optimisers() for p in optimiser.weights.params}
        for loss, update in losses:
            if not (weights := [p for p in loss.own_parameters() if id(p) not in taken]):
                continue
            if update is None:
                raise UsageError(
                    f"{type(loss).__name__} has layers of its own, and a trust region moves only "
                    "the policy. Use a Descent, or freeze them with requires_grad_(False)."
                )
            self._extra_of[loss] = optimiser_for(nn.ParameterList(weights), update)
            self.extra_optimisers.append(self._extra_of[loss])
        self._compiles = all(optimiser.compiles for optimiser in self._optimisers())
        if self.compiled and not self._compiles:
            self.compiled = False
            logger.warning("The learner is not compiled, because it has a torch.optim optimiser.")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:  # type: ignore[override]
        # Format 1 did not train such layers, so their optimisers start afresh.
        for key, value in self.extra_optimisers.state_dict().items():
            state.setdefault(f"{prefix}extra_optimisers.{key}", value)
        super()._load_from_state_dict(state, prefix, *others)

    def _descend(
        self,
        loss: TeamLoss,
        outputs: Mapping[str, Tensor],
        parts: Sequence[tuple[BaseOptimiser, Tensor]],
        clip_together: bool = False,
    ) -> Tensor:
        """Step ``parts``, and the loss's own layers, on its terms. Gives the first part's norm."""
        if loss in self._extra_of:
            parts = [*parts, (self._extra_of[loss], parts[0][1].any(0, keepdim=True))]
        return descend(total_loss(outputs), parts, clip_together)[0]

    def _step(self, function: Callable[..., StepOutputs], compile: bool = True) -> Step:
        self._steps.append(Step(function, self.compiler if compile and self._compiles else False))
        return self._steps[-1]

    def _consecutive_steps(self, inert: bool = True) -> AbstractContextManager[None]:
        """Guards are checked once for all these steps, unless a hook or a subclass intervenes."""
        ours = not is_foreign(type(self).__module__)
        return self.compiler.undisturbed(inert and ours and not any(self.hooks.values()))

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
        try:
            result = step(data, *tensors) if rows is None else step(data, rows, *tensors)
        except KeyError as error:
            if "not found in TensorDict" not in str(error):
                raise
            raise UsageError(
                f"A loss reads an entry that its minibatch lacks: {error.args[0]}. If it is a loss "
                "of your own, list the whole key in its `extra_keys`."
            ) from error
        if result.names:
            self._scalars[result.names].append(result.scalars[None])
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

    def _run_each(
        self, step: Step, data: TensorDictBase, *tensors: Tensor, rows: Tensor | None = None
    ) -> None:
        """Take a step for each entry of ``rows``, or else of ``data``; in one call if it can be."""
        count = len(data if rows is None else rows)
        for i in range(count):
            if step.graphs and self.compiler.is_undisturbed:
                given = [data[i:] if i else data] if rows is None else [data, rows[i:]]
                stacked = [rows is None, True][: len(given)] + [False] * len(tensors)
                if result := step.repeat(count - i, [*given, *tensors], stacked):
                    if result.names:
                        self._scalars[result.names].append(result.scalars)
                    return
            if rows is None:
                self._run(step, data[i], *tensors)
            else:
                self._run(step, data, *tensors, rows=rows[i])

    def _call_hooks(self, moment: Moment, event: UpdateEvent) -> None:
        for hook in self.hooks[moment]:
            for name, value in (hook(event) or {}).items():
                device = next(self.parameters()).device
                scalar = torch.as_tensor(value, dtype=torch.float32, device=device).detach()
                self._scalars[(name,)].append(scalar.reshape(1, 1))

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
            table = torch.cat(rows).T.contiguous()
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

    _progress_of_learner = 0.0
    _priorities: Tensor | None = None  # Prioritised replay's, for the minibatches at hand.

    def set_progress(self, progress: float) -> None:
        super().set_progress(progress)
        self._progress_of_learner = progress

    def update(self, batches: TensorDictBase | Iterable[TensorDictBase]) -> Metrics:
        """Update on one minibatch, ``[batch, time]``, or on each of several in turn."""
        batches = [batches] if isinstance(batches, TensorDictBase) else batches
        if priorities := getattr(batches, "priorities", None):
            priorities.progress, self._priorities = self._progress_of_learner, priorities.reported
        # Any other iterable may run the user's code for each minibatch.
        inert = type(batches) in (list, tuple) or getattr(batches, "only_gathers", False)
        with self._consecutive_steps(inert):
            if self.compiled and self.compiler.is_undisturbed and hasattr(batches, "stacks"):
                for stack in batches.stacks():
                    self._update_each(stack)
            else:
                for batch in batches:
                    self._begin(batch)
                    self._update(batch)
                    self._end(batch)
        return self._take_metrics()

    @torch.no_grad()
    def _report_errors(
        self, batch: TensorDictBase, outputs: Sequence[tuple[ReturnLoss, Mapping[str, Tensor]]]
    ) -> None:
        """Tell prioritised replay the mean size of each step's errors, over all of the losses."""
        if self._priorities is None or batch.get(keys.SLOT, None) is None:
            return
        errors = [(loss, x["td_error"]) for loss, x in outputs]
        counted = [loss.counted(batch, x.shape[-2]).expand_as(x) for loss, x in errors]
        size = torch.cat([x.abs().flatten(-2) for _, x in errors], -1)
        priority = window_priority(size, torch.cat([x.flatten(-2) for x in counted], -1))
        self._priorities.index_copy_(0, batch.get(keys.SLOT)[:, 0, 0], priority)

    def _update_each(self, stack: TensorDictBase) -> None:
        """On the minibatches of ``[count, batch, time]`` in turn, where no hook is to be called."""
        for batch in stack.unbind(0):
            self._update(batch)

    def _update(self, batch: TensorDictBase) -> None:
        raise NotImplementedError


def stored(read: Iterable[NestedKey]) -> list[NestedKey]:
    """Without what replay works out itself: ``is_init``, and each group's memory."""
    derived = (keys.IS_INIT, (keys.NEXT, keys.IS_INIT))
    return [key for key in read if key not in derived and not is_entry(key, keys.MEMORY)]
