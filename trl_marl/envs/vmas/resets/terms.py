"""Cells for a whole batch at once: what each element is computed from, and by which formula.

A cell is one integer. Its high bits are the *term*, a hash of the formula, in which the same
quantity of two envs has the same name. Its low bits are *marks*, which a result inherits from
all its operands. A cell without marks is a constant, and its term is the value.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.cells import Cells
from trl_marl.envs.vmas.compiler.program import BOOLEAN_OPS, COMMUTATIVE, MEANING, Untraceable

#: Marks whose env it is. No env's code lies within another's, so a mixture is no env's.
OWNER = (1 << 27) - 1
PAST = 1 << 27  # the state before the reset
DRAWN = 1 << 28  # a random draw
SETTING = 1 << 29  # a parameter or a steady slot
_MARKS = (1 << 30) - 1
_BOOLEAN = 1 << 30
_TERM = np.int64(-1 << 31)
_ODD = np.int64(-0x61C8864680B583EB)
_MOST_OPERATIONS = 60_000  # a few seconds


def owner_codes(envs: Any) -> np.ndarray:
    """An env's number, and above it the count of its zero bits: a Berger code."""
    envs = np.asarray(envs, np.int64)
    return envs | (22 - np.bitwise_count(envs).astype(np.int64)) << 22


def leaves(name: Any, count: int) -> np.ndarray:
    """Terms for ``count`` new quantities."""
    return _hash(name, np.arange(count))


def without_owner(cells: np.ndarray) -> np.ndarray:
    return cells & ~OWNER


def is_constant(cells: np.ndarray) -> np.ndarray:
    return cells & _MARKS == 0


def _hash(name: Any, *parts: Any) -> np.ndarray:
    result = np.asarray(hash((name,)), np.int64)
    with np.errstate(over="ignore"):
        for part in parts:
            result = (result + part) * _ODD
            result = result ^ (result >> 29)
        return np.asarray(result * _ODD & _TERM)


def _constants(values: Any) -> np.ndarray:
    with np.errstate(all="ignore"):
        bits = np.asarray(np.asarray(values, np.float32) + np.float32(0)).view(np.uint32)
    return np.asarray(bits.astype(np.int64) << 31)


def _values(cells: np.ndarray) -> np.ndarray:
    return np.asarray(cells >> 31).astype(np.uint32).view(np.float32)


_MEANING: dict[str, Any] = MEANING | {
    "minimum": np.minimum,
    "maximum": np.maximum,
    "truth": lambda x: x != 0,
    "is_nan": np.isnan,
}


class Terms:
    """Stands for a ``Program``, but works on whole arrays of cells."""

    def __init__(self) -> None:
        self._count = 0

    def __call__(self, op: str, *args: np.ndarray) -> np.ndarray:
        if op == "mul" and not np.ndim(args[1]) and args[1] == _constants(1):
            return args[0]
        self._count += 1
        if self._count > _MOST_OPERATIONS:
            raise Untraceable(f"it takes over {_MOST_OPERATIONS:,} operations")
        parts = [x >> 30 for x in args]
        if op in COMMUTATIVE:
            parts = [np.minimum(*parts), np.maximum(*parts)]
        marks = args[0] & _MARKS
        for x in args[1:]:
            marks = marks | x & _MARKS
        is_boolean = op in BOOLEAN_OPS or op in ("truth", "is_nan")
        cells = _hash(op, *parts) | marks | _BOOLEAN * is_boolean
        if op not in _MEANING or marks.all():
            return cells
        with np.errstate(all="ignore"):
            return np.where(marks, cells, _constants(_MEANING[op](*map(_values, args))))

    def truth(self, x: np.ndarray) -> np.ndarray:
        return x if (x & _BOOLEAN).all() else np.where(x & _BOOLEAN, x, self("truth", x))

    def is_nan(self, x: np.ndarray) -> np.ndarray:
        return self("is_nan", x)

    def minimum(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self("minimum", a, b)

    def maximum(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return self("maximum", a, b)

    def select(self, condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        known, chosen = is_constant(condition), np.where(condition, a, b)
        return chosen if known.all() else np.where(known, chosen, self("select", condition, a, b))


class TermCells(Cells):
    """``Cells`` for terms. A storage is forgotten when it is freed, since a batch is large.

    Attributes:
        touched: the storages that have been looked at.
    """

    def __init__(self) -> None:
        super().__init__(Terms())  # type: ignore[arg-type]
        self.touched: set[int] = set()

    def of_an_env(self, value: Any) -> bool:
        return self._has(value, PAST | DRAWN)

    def varies(self, value: Any) -> bool:
        return self._has(value, _MARKS)

    def owners(self, value: Any) -> np.ndarray:
        return self.of(value) & OWNER

    def of(self, value: Any) -> np.ndarray:
        if isinstance(value, np.ndarray | np.int64):  # NumPy makes a scalar of a lone cell.
            return np.asarray(value)
        if not isinstance(value, Tensor):
            return _constants(value)
        if not self.holds(value):
            return _constants(value.detach().to("cpu", torch.float32).numpy())
        self.touched.add(value.untyped_storage()._cdata)
        return super().of(value)

    def write(self, tensor: Tensor, cells: np.ndarray) -> None:
        self._store(tensor, self.program.truth(cells) if tensor.dtype is torch.bool else cells)  # type: ignore[arg-type]

    def correct_constants(self, tensor: Tensor) -> None:
        """Take constants from torch, whose last bit may differ from NumPy's."""
        if self.holds(tensor) and (known := is_constant(cells := super().of(tensor))).any():
            cells[known] = _constants(tensor.detach().to("cpu", torch.float32).numpy())[known]

    def map(self, function: Callable[..., Any], *operands: Any) -> np.ndarray:
        return np.asarray(function(*(self.of(operand) for operand in operands)))

    def pick(self, tables: np.ndarray, position: np.ndarray) -> np.ndarray:
        return self.apply("pick", position, *np.moveaxis(tables, -1, 0))

    def put(self, tables: np.ndarray, position: np.ndarray, values: np.ndarray) -> np.ndarray:
        is_here = self.apply("eq", position[..., None], _constants(np.arange(tables.shape[-1])))
        return self.where(is_here, values[..., None], tables)

    def combine(self, name: str, x: Any, dims: int | Sequence[int] | None) -> np.ndarray:
        """A reduction in which the order does not matter, in one go."""
        cells = np.atleast_1d(self.of(x))
        axes = (dims,) if isinstance(dims, int) else tuple(dims or range(cells.ndim))
        marks = np.bitwise_or.reduce(cells & _MARKS, axes)
        return np.asarray(_hash(name, _hash(name, cells >> 30).sum(axes) >> 30) | marks)

    def forbid(self, condition: np.ndarray, message: str) -> None:
        """The real reset will raise, if it comes to that."""

    def check_integers(self, tensor: Tensor) -> None:
        """No kernel runs this."""

    def _keep(self, storage: Any, cells: np.ndarray) -> None:
        memory, key = self._memory, storage._cdata
        memory[key] = cells, weakref.ref(storage, lambda _: memory.pop(key, None))

    def _has(self, value: Any, marks: int) -> bool:
        return (
            isinstance(value, Tensor) and self.holds(value) and bool((self.of(value) & marks).any())
        )
