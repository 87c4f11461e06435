"""Symbolic memory: the node that each element of each tensor stands for.

A trace runs two envs. An element's *cell* is ``4 * node + env``, where ``env`` is 0 for a
constant, and 1 or 2 for a value of the first or second env. Both envs read the same input nodes,
so a step treats them alike if it ends with equal nodes, and keeps them apart if no cell is 3.
Cells are kept per storage, so views and in-place writes need no handling of their own.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.program import Program, Untraceable

ENVS = np.array([1, 2])
MIXED = 3
UNLIKE = "it treats one env unlike another"
MIXES_ENVS = "it mixes values of different envs"
_EXACT = 2**24  # float32 holds every integer up to here
_MOST_CANCELLED = 1024  # a factor that leaves an error of about 1e-4


def of_one_env(cells: np.ndarray) -> list[int]:
    """The nodes of ``cells`` ``[2, ...]`` for one env, provided that they are so for both."""
    cells = cells.reshape(len(ENVS), -1)
    if (cells & 3 & ~ENVS[:, None]).any():
        raise Untraceable(MIXES_ENVS)
    if (cells[0] >> 2 != cells[1] >> 2).any():
        raise Untraceable(UNLIKE)
    return (cells[0] >> 2).tolist()


class Cells:
    """The symbolic contents of tensors, and the assertions made about them.

    Attributes:
        faults: a message for each node that must never be true.
        given: conditions without which the present code does nothing in an env.
    """

    def __init__(self, program: Program) -> None:
        self.program = program
        self.faults: dict[int, str] = {}
        self.given: list[int] = []
        self.has_inputs_of_no_env = False
        self._memory: dict[int, tuple[np.ndarray, Any]] = {}

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage()._cdata in self._memory

    def of_an_env(self, value: Any) -> bool:
        """Whether ``value`` depends on the state, the actions or a random draw."""
        return isinstance(value, Tensor) and self.holds(value) and bool((self.of(value) & 3).any())

    def varies(self, value: Any) -> bool:
        """Whether it does, or depends on an input that all envs share."""
        if self.has_inputs_of_no_env and isinstance(value, Tensor) and self.holds(value):
            nodes = (self.of(value) >> 2).ravel().tolist()
            if not all(map(self.program.values.__contains__, nodes)):
                return True
        return self.of_an_env(value)

    def owners(self, value: Any) -> np.ndarray:
        """For each element, a code for the env that it belongs to; 0 for none."""
        return self.of(value) & 3

    def of(self, value: Any) -> np.ndarray:
        """The cells of a tensor or a number; an array of cells is returned as it is."""
        if isinstance(value, np.ndarray):
            return value
        if not isinstance(value, Tensor):
            return np.array(4 * self.program.constant(value))
        entry = self._memory.get(value.untyped_storage()._cdata)
        if entry is None:
            numbers = value.flatten().tolist()
            nodes = {number: self.program.constant(number) for number in set(numbers)}
            return np.array([4 * nodes[x] for x in numbers], np.int64).reshape(value.shape)
        if not value.numel():
            return np.empty(value.shape, np.int64)
        strides = [8 * stride for stride in value.stride()]
        return np.ndarray(value.shape, np.int64, entry[0], 8 * value.storage_offset(), strides)

    def whole(self, tensor: Tensor) -> np.ndarray:
        """The cells of all of a tracked tensor's storage, to read or change."""
        return self._memory[tensor.untyped_storage()._cdata][0]

    def adopt(self, tensor: Tensor) -> None:
        """Start to track a storage, before a part of it is overwritten."""
        if not self.holds(tensor):
            storage = tensor.untyped_storage()
            whole = tensor.as_strided([storage.nbytes() // tensor.itemsize], [1], 0)
            self._keep(storage, self.of(whole))

    def write(self, tensor: Tensor, cells: np.ndarray) -> None:
        """Set a tensor's cells. A storage that is not yet tracked must be the tensor's alone."""
        if tensor.dtype.is_complex or (tensor.is_floating_point() and tensor.itemsize < 4):
            raise Untraceable(f"it computes in {tensor.dtype}, and kernels in float32")
        is_boolean = self.program.is_boolean.__getitem__
        if tensor.dtype is torch.bool and not all(map(is_boolean, (cells >> 2).ravel().tolist())):
            cells = self.map(self.program.truth, cells)
        self._store(tensor, cells)

    def _store(self, tensor: Tensor, cells: np.ndarray) -> None:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._memory:
            self._keep(storage, np.zeros(storage.nbytes() // tensor.itemsize, np.int64))
        self.of(tensor)[...] = (
            cells.reshape(tensor.shape) if cells.size == tensor.numel() else cells
        )

    def _keep(self, storage: Any, cells: np.ndarray) -> None:
        """Holding a storage keeps its address from being used again."""
        self._memory[storage._cdata] = cells, storage

    def map(self, function: Callable[..., int], *operands: Any) -> np.ndarray:
        """Apply a function of nodes to each element, with broadcasting."""
        arrays: Sequence[np.ndarray] = [self.of(operand) for operand in operands]
        envs = functools.reduce(np.bitwise_or, arrays) & 3
        if (envs == MIXED).any():
            raise Untraceable(MIXES_ENVS)
        columns = [((array | envs) >> 2).ravel().tolist() for array in arrays]
        rows = list(zip(*columns, strict=True))
        results = {row: 4 * function(*row) for row in dict.fromkeys(rows)}
        nodes = np.array([results[row] for row in rows], np.int64).reshape(envs.shape)
        return np.asarray(nodes | envs)

    def apply(self, op: str, *operands: Any) -> np.ndarray:
        return self.map(functools.partial(self.program, op), *operands)

    def where(self, condition: Any, a: Any, b: Any) -> np.ndarray:
        return self.map(self.program.select, condition, a, b)

    def pick(self, tables: np.ndarray, position: np.ndarray) -> np.ndarray:
        """From each of ``tables`` ``[..., entries]``, the entry at its ``position`` ``[...]``."""
        envs, rows = self._table_rows(tables, position)
        return 4 * np.array([self.program.pick(*row) for row in rows]).reshape(envs.shape) | envs

    def put(self, tables: np.ndarray, position: np.ndarray, values: np.ndarray) -> np.ndarray:
        """``tables`` with one entry of each replaced."""
        envs, rows = self._table_rows(tables, position, values)
        results = {row: self.program.put(*row) for row in dict.fromkeys(rows)}
        return 4 * np.array([results[row] for row in rows]).reshape(tables.shape) | envs[..., None]

    def _table_rows(self, tables: np.ndarray, *others: np.ndarray) -> tuple[np.ndarray, list[Any]]:
        envs = functools.reduce(np.bitwise_or, others, np.bitwise_or.reduce(tables, -1)) & 3
        if (envs == MIXED).any():
            raise Untraceable(MIXES_ENVS)
        entries = map(tuple, (tables >> 2).reshape(-1, tables.shape[-1]).tolist())
        columns = [((x | envs) >> 2).ravel().tolist() for x in others]
        return np.asarray(envs), list(zip(entries, *columns, strict=True))

    def lines(self, x: Any, dims: int | Sequence[int] | None) -> list[np.ndarray]:
        """The slices of ``x`` along ``dims``, which are all of them if None or empty."""
        cells = np.atleast_1d(self.of(x))
        axes = [dims] if isinstance(dims, int) else list(dims or range(cells.ndim))
        moved = np.moveaxis(cells, axes, range(len(axes)))
        if not cells.size:
            raise Untraceable("it reduces an empty tensor")
        return [np.asarray(line) for line in moved.reshape(-1, *moved.shape[len(axes) :])]

    def fold(self, function: Callable[[int, int], int], x: Any, dims: Any) -> np.ndarray:
        return self.map(lambda *nodes: functools.reduce(function, nodes), *self.lines(x, dims))

    def total(self, x: Any, dims: Any) -> np.ndarray:
        return self.fold(functools.partial(self.program, "add"), x, dims)

    def forbid(self, condition: np.ndarray, message: str) -> None:
        """Make it a fault if ``condition`` ever holds."""
        for node in dict.fromkeys((condition >> 2).ravel().tolist()):
            for given in self.given:
                node = self.program("and", node, given)
            if self.program.values.get(node, True):
                self.faults.setdefault(node, message)

    def check_cancellation(self, a: Any, total: Tensor) -> None:
        """Kernels hold float64 as float32, which shows only if large terms cancel."""
        scale = self.apply("mul", self.apply("add", self.apply("abs", total), 1), _MOST_CANCELLED)
        self.forbid(
            self.apply("lt", scale, self.apply("abs", a)),
            "A sum of the scenario needs the precision of float64, which the compiled step "
            "lacks. Set task.compile=false.",
        )

    def check_integers(self, tensor: Tensor) -> None:
        """Kernels hold integers as float32, which neither wraps around nor counts for ever."""
        if not tensor.is_floating_point() and tensor.dtype is not torch.bool:
            limits = torch.iinfo(tensor.dtype)
            above = self.apply("le", max(limits.min, 1 - _EXACT), tensor)
            inside = self.apply("and", above, self.apply("le", tensor, min(limits.max, _EXACT - 1)))
            self.forbid(
                self.apply("not", inside),
                "An integer of the scenario overflowed or passed 2**24, where the compiled step "
                "is no longer exact. Set task.compile=false.",
            )
