"""A policy's step as a function that can be recorded."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.data.stepping import blanked
from trl_marl.envs.batches import Leaves, leaves_of
from trl_marl.learners.capture.blame import Uncompilable

Path = tuple[str, ...]
IS_INIT = (keys.IS_INIT,)


@torch.no_grad()
def act(policy: Any, primed: Sequence[Path] | None, step: TensorDictBase) -> Leaves:
    """Blank the memory of new episodes, and act; returns all that this changes in the step."""
    before, memory = leaves_of(step), primed or ()
    for key in memory:
        step.set(key, blanked(before[key], before[IS_INIT]))
    after = leaves_of(policy(step))
    if primed is not None:
        after[keys.NEXT, keys.IS_INIT] = torch.zeros_like(before[IS_INIT])
    for key in memory:
        after.setdefault((keys.NEXT, *key), after[key])
    if dropped := before.keys() - after.keys():
        raise Uncompilable(f"the policy drops {min(dropped)} from its steps")
    for key, value in after.items():
        is_next = key[0] == keys.NEXT and (primed is None or key[1:] not in (*memory, IS_INIT))
        if is_next or key[0].startswith("_") or type(value) is not Tensor:
            raise Uncompilable(f"the policy writes {key}")
    return {key: value for key, value in after.items() if value is not before.get(key)}
