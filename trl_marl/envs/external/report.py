"""What a batch of external envs gives for one step or reset. This is plain NumPy, for workers."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trl_marl import keys
from trl_marl.envs.external.layout import Block

# A group, a path in its agents' info, and one agent's shape there.
InfoField = tuple[str, tuple[str, ...], tuple[int, ...]]

MOST_NUMBERS = 4096  # under one key; more would be a picture, and would fill the memory
_NUMBER = (int, float, np.integer, np.floating, np.bool_)


@dataclass
class Report:
    """The rows of all envs, and what does not fit a fixed row.

    Attributes:
        rows: ``[envs, layout.width]``, as an array or a tensor.
        wants_info: false to leave ``info`` empty.
        info: ``[envs, agents, *shape]`` by field, with NaN where an agent did not give it.
        skipped: why a value of the info is left out, by its path.
        warnings: for the user, each to be shown once.
        state_problem: why the state is NaN in some row.
    """

    rows: Any
    wants_info: bool = True
    info: dict[InfoField, Any] = field(default_factory=dict)
    skipped: dict[tuple[str, ...], str] = field(default_factory=dict)
    warnings: set[str] = field(default_factory=set)
    state_problem: str | None = None

    def add_info(
        self, env: int, block: Block, seats: int | slice, info: Any, path: tuple[str, ...] = ()
    ) -> None:
        """Enter the numbers of a dict, at any depth, for the agents in ``seats`` of a block."""
        for name, value in info.items():
            key = (*path, str(name))
            if value is None or key == (keys.ACTION_MASK,):
                continue
            if isinstance(value, _NUMBER):
                self.table(block, key, (1,))[env, seats] = float(value)
            elif isinstance(value, Mapping):
                self.add_info(env, block, seats, value, key)
            elif (array := self._numbers(key, value)) is not None:
                self.table(block, key, array.shape or (1,))[env, seats] = array

    def table(self, block: Block, path: tuple[str, ...], shape: tuple[int, ...]) -> np.ndarray:
        if (found := self.info.get(key := (block.name, path, shape))) is None:
            size = (len(self.rows), len(block.agents), *shape)
            found = self.info[key] = np.full(size, np.nan, np.float32)
        return found

    def fits(self, path: tuple[str, ...], shape: Sequence[int]) -> bool:
        if (size := math.prod(shape)) > MOST_NUMBERS:
            self.skipped[path] = f"has {size:,} numbers, and the most is {MOST_NUMBERS:,}"
        return 0 < size <= MOST_NUMBERS

    def _numbers(self, path: tuple[str, ...], value: Any) -> np.ndarray | None:
        try:
            array = value.numpy(force=True) if hasattr(value, "detach") else np.asarray(value)
        except (ValueError, TypeError):
            array = np.empty(1, object)
        if array.dtype.kind not in "biuf":
            self.skipped[path] = f"is a {type(value).__name__}, not a number or an array of them"
            return None
        return array if self.fits(path, array.shape) else None


def join_reports(parts: Sequence[Report]) -> Report:
    """One report of all the envs of ``parts``, in their order."""
    whole, start = Report(np.concatenate([part.rows for part in parts])), 0
    for part in parts:
        for key, table in part.info.items():
            if key not in whole.info:
                whole.info[key] = np.full((len(whole.rows), *table.shape[1:]), np.nan, np.float32)
            whole.info[key][start : start + len(table)] = table
        start += len(part.rows)
        whole.skipped |= part.skipped
        whole.warnings |= part.warnings
        whole.state_problem = whole.state_problem or part.state_problem
    return whole
