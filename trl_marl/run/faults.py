"""Find NaN and infinity, and say where they came from."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.envs.info import is_info
from trl_marl.errors import RunError

_FROM_ENV = {keys.OBSERVATION, keys.STATE, keys.REWARD}

Entries = dict[tuple[str, ...], Tensor]


class NonFiniteError(RunError):
    """A NaN or infinity whose source has been named."""


def raise_env_faults(env: Any) -> None:
    """Let an env raise what it flagged on the device while stepping."""
    if hasattr(env, "raise_faults"):
        env.raise_faults()


def watched_entries(steps: TensorDictBase) -> Entries:
    """The floating-point observations, states, rewards and actions."""
    entries = {}
    for key, value in steps.items(include_nested=True, leaves_only=True):
        path = (key,) if isinstance(key, str) else key
        if is_info(path):  # A NaN there only means that the number is absent.
            continue
        if value.is_floating_point() and (path[-1] == keys.ACTION or _FROM_ENV.intersection(path)):
            entries[path] = value
    return entries


def probe(tensors: Any) -> Tensor:
    """A scalar that is finite if and only if all the tensors are. It reads nothing to the host."""
    extremes = [extreme for x in tensors if x.numel() for extreme in x.detach().aminmax()]
    return (torch.stack(extremes) * 0).sum() if extremes else torch.zeros(())


def explain_entries(entries: Entries, has_time: bool = True) -> str | None:
    """Name the earliest non-finite entry, since later ones are likely to be its effects."""
    found = []
    for path, value in entries.items():
        bad = ~(value if has_time else value.unsqueeze(1)).isfinite()
        if bad.any():
            time, env = bad.transpose(0, 1).nonzero()[0, :2].tolist()
            # Within a step: what the policy saw, what it did, what the env answered.
            stage = 2 if path[0] == keys.NEXT else int(path[-1] == keys.ACTION)
            found.append((time, stage, env, path))
    if not found:
        return None
    _, stage, env, path = min(found)
    source = "policy" if stage == 1 else "environment"
    name = "/".join(path[1:] if stage == 2 else path)
    return f"The {source} gave a non-finite value (NaN or inf) for {name} in env {env}"


def explain_metrics(metrics: Mapping[str, float]) -> str | None:
    """Name the non-finite losses and gradients; over several steps, each causes the other."""
    found = []
    for word, what in (("loss", "loss"), ("grad", "gradient")):
        watched = (name for name in metrics if word in name.rpartition("/")[2])
        if names := [name for name in watched if not math.isfinite(metrics[name])]:
            found.append(f"{what} ({', '.join(names)})")
    return f"The update gave a non-finite (NaN or inf) {' and '.join(found)}" if found else None
