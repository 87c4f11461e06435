"""Turn what a scenario's ``info`` returns into tensors by group."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl import keys

InfoPath = tuple[str, ...]


@dataclass
class InfoPlan:
    """When a scenario's ``info`` is called, which all its simulators agree on.

    Attributes:
        reported: whether steps return it.
        at_resets: whether resets do. Not if it needs a step first, or changes the state.
        has_effects: whether it may change the state, so that a step must call it in any case.
        left_out: why each key that is not reported is not.
    """

    reported: bool = True
    at_resets: bool = False
    has_effects: bool = True
    left_out: dict[InfoPath, str] = field(default_factory=dict)

    def rows(self, info: Any, num_envs: int, device: torch.device) -> dict[InfoPath, Tensor]:
        """One agent's info as float32 ``[envs, ...]``, less what is no number for each env."""
        found = {}
        for path, value in _leaves(info, ()):
            if path not in self.left_out:
                if isinstance(rows := _rows(value, num_envs, device), str):
                    self.left_out[path] = rows
                else:
                    found[path] = rows
        return found


def stack_info(
    group: str, infos: Sequence[Mapping[InfoPath, Tensor]], plan: InfoPlan
) -> dict[tuple[str, ...], Tensor]:
    """``(group, "info", *path)`` as ``[envs, agents, ...]``, from each agent's rows.

    A key that only some agents give is zero for the rest, and gets a ``"has_info"`` twin.
    """
    columns: dict[InfoPath, dict[int, Tensor]] = {}
    for agent, info in enumerate(infos):
        for path, rows in info.items():
            columns.setdefault(path, {})[agent] = rows
    leaves = {}
    for path, given in columns.items():
        first = next(iter(given.values()))
        if any(rows.shape != first.shape for rows in given.values()):
            plan.left_out[path] = "has unlike shapes in one group"
        if path in plan.left_out:
            continue
        filled = [given[i] if i in given else torch.zeros_like(first) for i in range(len(infos))]
        leaves[group, keys.INFO, *path] = stacked = torch.stack(filled, 1)
        if len(given) < len(infos):
            leaves[group, keys.HAS_INFO, *path] = has = torch.zeros_like(stacked, dtype=torch.bool)
            for agent in given:
                has[:, agent] = True
    return leaves


def _leaves(info: Any, path: InfoPath) -> Iterator[tuple[InfoPath, Any]]:
    if isinstance(info, Mapping):
        for name, value in info.items():
            yield from _leaves(value, (*path, str(name)))
    elif path:
        yield path, info


def _rows(value: Any, num_envs: int, device: torch.device) -> Tensor | str:
    """``[envs, ...]`` with at least two axes, or why the value is left out."""
    if isinstance(value, int | float | np.number | np.bool_):  # A stand-in passes for one.
        return torch.full((num_envs, 1), value * 1.0, dtype=torch.float32, device=device)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.tensor(value, dtype=torch.float32)
    if not isinstance(value, Tensor):
        return f"is a {type(value).__name__}, not a number"
    if value.ndim and (len(value) != num_envs or not value.numel()):
        return f"has the shape {list(value.shape)}, not a row for each env"
    # A copy, since the scenario may reuse one tensor for the next agent.
    value = value.to(device, torch.float32, copy=True)
    return value if value.ndim > 1 else value.expand(num_envs).unsqueeze(1)
