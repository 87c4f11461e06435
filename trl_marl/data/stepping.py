"""Step an env in turns with a policy, and quickly if its transforms only add a memory."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import Compose, EnvBase, InitTracker, TensorDictPrimer, Transform, TransformedEnv

from trl_marl import keys
from trl_marl.envs.batches import entries_of, leaves_of, stack_steps
from trl_marl.envs.fixed import Wanted

Stepper = Callable[[TensorDictBase], tuple[TensorDictBase, TensorDictBase]]


def stepper(env: EnvBase, must_restart: bool = True) -> Stepper:
    """``env.step_and_maybe_reset``, or an equal function that skips TorchRL's transform machinery.

    That machinery costs several times a compiled simulator's step, and asks the host at every
    step whether an episode ended. It is skipped for the transforms that ``prepare_env`` adds.
    Unless it ``must_restart`` them, an env whose episode has ended may simply be stepped on.
    The steps may differ in the keys of their ``info``; ``stack_steps`` copes with that.
    """
    base = env.base_env if isinstance(env, TransformedEnv) else env
    # Asked of the class: a ParallelEnv would pass the question on to its workers.
    if not getattr(type(base), "carries_other_keys", False):
        return env.step_and_maybe_reset
    if hasattr(base, "info_keys"):
        base.info_keys.can_grow = True
    if env is base:
        return env.step_and_maybe_reset if must_restart else partial(_step_on, env)
    if (carried := memory_keys(env)) is None:
        return env.step_and_maybe_reset
    return partial(_step_with_memory, stepper(base, must_restart), carried)


def in_turns(
    policy: Callable[[TensorDictBase], TensorDictBase],
    step_env: Stepper,
    start: TensorDictBase,
    count: int,
    ends: Callable[[Tensor], bool] | None,
    wanted: Wanted,
) -> tuple[TensorDictBase, TensorDictBase]:
    """``Rollouts.play``, by a loop in Python."""
    steps, first = [], start
    for _ in range(count):
        try:
            step, start = step_env(policy(start))
        except Exception:
            first.update(start.exclude(keys.NEXT))
            raise
        steps.append(step.select(*filter(wanted, leaves_of(step))) if wanted else step)
        if ends and ends(step.get((keys.NEXT, keys.DONE))):
            break
    batch = stack_steps(steps, start.batch_dims)
    private = [key for key in entries_of(batch) if key.startswith("_")]  # such as "_reset"
    return batch.exclude(*private, inplace=True), start


def memory_keys(env: TransformedEnv) -> list[tuple[str, ...]] | None:
    """The keys that ``prepare_env``'s transforms blank at a reset; None if it has others too."""
    transforms = list(env.transform) if isinstance(env.transform, Compose) else [env.transform]
    primers = [transform for transform in transforms if _primes_zeros(transform)]
    trackers = [t for t in transforms if type(t) is InitTracker and t.init_key == keys.IS_INIT]
    if len(trackers) != 1 or len(primers) + 1 != len(transforms):
        return None
    names = (key for primer in primers for key in primer.primers.keys(True, True))
    return [(key,) if isinstance(key, str) else key for key in names]


def blanked(memory: Tensor, is_init: Tensor) -> Tensor:
    return memory.masked_fill(is_init.view(-1, *[1] * (memory.ndim - 1)), 0)


def uninterrupted(env: EnvBase) -> AbstractContextManager[None]:
    """The env's context for a loop of steps, if it has one."""
    base = env.base_env if isinstance(env, TransformedEnv) else env
    return base.uninterrupted() if hasattr(type(base), "uninterrupted") else nullcontext()


def _step_on(env: EnvBase, step: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
    step = env.step(step)
    return step, env.step_mdp(step)


def _primes_zeros(transform: Transform) -> bool:
    if type(transform) is not TensorDictPrimer or transform.random:
        return False
    defaults = transform.default_value
    return isinstance(defaults, dict) and all(value == 0 for value in defaults.values())


def _step_with_memory(
    step_env: Stepper, carried: Sequence[tuple[str, ...]], step: TensorDictBase
) -> tuple[TensorDictBase, TensorDictBase]:
    written = step.pop(keys.NEXT, step)  # The policy leaves its next memory there.
    step, following = step_env(step)
    outcome = step.get(keys.NEXT)
    done = outcome.get(keys.DONE)
    outcome.set(keys.IS_INIT, torch.zeros_like(done))
    following.set(keys.IS_INIT, done)
    for key in carried:
        value = written.get(key, None)
        value = step.get(key) if value is None else value
        outcome.set(key, value)
        following.set(key, blanked(value, done))
    return step, following
