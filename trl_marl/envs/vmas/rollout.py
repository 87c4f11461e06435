"""TorchRL's ``rollout`` without breaks, in which only the policy runs in Python."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase
from torchrl.envs.utils import _make_compatible_policy

from trl_marl import keys
from trl_marl.envs import tape
from trl_marl.envs.batches import batch_of, entries_of, leaves_of
from trl_marl.envs.fixed import FLAGS
from trl_marl.envs.info import fill_missing_info
from trl_marl.envs.tape import Call, Then
from trl_marl.envs.vmas.fixed import KernelSteps

Policy = Callable[[TensorDictBase], TensorDictBase]
#: The keys of a TensorDict, with None for each leaf.
Layout = dict[str, Any]

_FORM = attrgetter("shape", "dtype", "requires_grad")


def roll_out(
    fixed: KernelSteps, policy: Policy | None, start: TensorDictBase, steps: int
) -> TensorDictBase:
    """The policy gets new tensors at each step, which it may keep or change."""
    env, starts, latest = fixed.env, _Starts(fixed, steps), start
    choose: Policy = env.rand_action
    if policy is not None:
        choose = _make_compatible_policy(policy, env.observation_spec, env=env, fast_wrap=True)
    blanks = torch.zeros(len(FLAGS) * steps, env.num_envs, 1, dtype=torch.bool, device=env.device)
    flags = iter(blanks.unbind())

    def act(number: int, _: int) -> Then | None:
        nonlocal latest
        if number:
            shown = {key: x.clone() for key, x in fixed.shown.items()}
            shown.update(zip(FLAGS, flags, strict=False))
            latest = env._carry_over(latest, env._nest(shown))
        if (acted := choose(latest)) is not latest:
            latest.update(acted)
        is_usual = env._is_ordinary(latest) and fixed.is_undisturbed()
        return None if is_usual and starts.add(latest, number) else Then.STOP

    with env.uninterrupted():
        taken = env._with_new_info(fixed.play, lambda: [Call(act)])
    env.info_keys.promised &= taken < steps
    batch = starts.batch().set(keys.NEXT, fixed.outcomes()) if taken else None
    if batch is None or taken < steps:
        played = [] if batch is None else list(batch[:, :taken].unbind(1))
        batch = _finished(env, played, latest, choose, steps - taken)
    return batch.refine_names(..., "time")


class _Starts:
    """Writes each step, as the policy leaves it, to the batch, and hands its actions to the env."""

    def __init__(self, fixed: KernelSteps, steps: int) -> None:
        self._fixed, self._steps, self._columns = fixed, steps, tape.Columns(steps)

    def add(self, step: TensorDictBase, number: int) -> bool:
        """False unless it holds only tensors without gradients, which are like the first step's."""
        if not number:
            self._layout = _layout_of(step)
        leaves: list[Tensor] = []
        if not _gather(step, self._layout, leaves):
            return False
        if not number:
            if any(x.requires_grad for x in leaves):
                return False
            self._begin(step, leaves)
        elif list(map(_FORM, leaves)) != self._forms:
            return False
        tape.redirect(self._writing, leaves)
        tape.make_once(self._writing, number)
        for action, position in self._actions:
            action.copy_(leaves[position])
        return True

    def batch(self) -> TensorDict:
        return batch_of(self._columns.leaves, self._first, self._steps)

    def _begin(self, step: TensorDictBase, leaves: list[Tensor]) -> None:
        fixed, paths = self._fixed, list(leaves_of(step))
        fixed.env.read_actions(step)
        actions = {
            (name, keys.ACTION): paths.index((name, keys.ACTION)) for name in fixed.env.groups
        }
        self._actions = [(torch.empty_like(leaves[i]), i) for i in actions.values()]
        fixed.act_with({key: x for key, (x, _) in zip(actions, self._actions, strict=True)})
        self._first, self._forms = step.copy(), list(map(_FORM, leaves))
        self._writing = self._columns.writing(dict(zip(paths, leaves, strict=True)))


def _layout_of(data: TensorDictBase) -> Layout:
    entries = entries_of(data).items()
    return {key: _layout_of(x) if type(x) is TensorDict else None for key, x in entries}


def _gather(data: Any, layout: Layout, leaves: list[Tensor]) -> bool:
    """Add the leaves of ``data``, contiguous and in the layout's order; False if it has another."""
    if type(data) is not TensorDict or (entries := data._tensordict).keys() != layout.keys():
        return False
    for key, inner in layout.items():
        if inner is None:
            if type(leaf := entries[key]) is not Tensor:
                return False
            leaves.append(leaf.contiguous())
        elif not (inner and _gather(entries[key], inner, leaves)):
            return False
    return True


def _finished(
    env: EnvBase, played: list[Any], acted: TensorDictBase, policy: Policy, steps: int
) -> TensorDictBase:
    """TorchRL's own loop takes over at a step that is unlike the first, and has its actions."""
    played += env._rollout_nonstop(
        tensordict=acted,
        policy=lambda step: step if step is acted else policy(step),
        max_steps=steps,
        auto_cast_to_device=False,
        **dict.fromkeys(("policy_device", "env_device", "storing_device", "callback")),
    )
    fill_missing_info(played)
    return LazyStackedTensorDict.maybe_dense_stack(played, 1)
