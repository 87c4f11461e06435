"""All that traced code can reach at one moment, so that two ways to get there can be compared."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas import objects
from trl_marl.envs.vmas.compiler.bytecode import routine
from trl_marl.envs.vmas.compiler.cells import MIXED, Cells
from trl_marl.envs.vmas.compiler.selections import Selections
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.envs.vmas.standins import Standin
from trl_marl.envs.vmas.state import Link, Path, State, spell

#: The roots of a function's variables: those used after a branch or loop, and only in a loop.
LOCAL, INNER = "local", "inner"


def scenario_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """``frame`` and its callers, up to the simulator's, without torch's and our own."""
    while frame and (module := frame.f_globals.get("__name__", "")) != Simulator.__module__:
        if not module.startswith(("trl_marl.envs.", "torch.", "contextlib")):
            yield frame
        frame = frame.f_back


def variables(frame: FrameType, place: int) -> dict[str, Any]:
    """Those that may be read from a place on. ``.0`` is the iterator of a comprehension."""
    held, live = frame.f_locals, routine(frame.f_code).live(place)
    return {name: held[name] for name in sorted(live) if name in held and name != ".0"}


def named(path: Path) -> str:
    return spell(path[1:] if path[0] in (LOCAL, INNER) else path)


@dataclass
class Held:
    """A tensor as it was: ``value`` is its cells, or a copy if it is constant."""

    tensor: Tensor
    version: int
    value: np.ndarray | Tensor

    @property
    def storage(self) -> int:
        return self.tensor.untyped_storage()._cdata


class Picture:
    """The simulator, the variables of the callers of ``frame``, and the roots ``own``."""

    def __init__(
        self,
        simulator: Simulator,
        cells: Cells,
        selections: Selections,
        frame: FrameType,
        own: Mapping[str, Any],
    ) -> None:
        self._cells = cells
        callers = [
            variables(x, routine(x.f_code).at(x.f_lasti)) for x in scenario_frames(frame.f_back)
        ]
        walk = State(simulator, {"callers": callers, **own})
        self.hidden = walk.hidden
        self.python: dict[Path, Any] = {}
        self.tensors: dict[Path, Held] = {}
        for path, value in walk.leaves():
            if isinstance(value, Standin):
                self.python[path] = value.text
            elif isinstance(value, Tensor):
                copy = cells.of(value).copy() if cells.holds(value) else value.detach().clone()
                self.tensors[path] = Held(value, value._version, copy)
                selection = selections.of(value)
                self.python[path] = value.shape, value.dtype, selection and selection.mask.tobytes()
            elif isinstance(value, Link):
                self.python[path] = value.path, objects.describe(walk.containers[value.path])
            else:
                is_plain = type(value) in objects.PLAIN
                self.python[path] = repr(value) if is_plain else objects.describe(value)

    def cells(self, path: Path) -> np.ndarray:
        return self._cells.of(self.tensors[path].value)

    def unlike_in_python(self, other: "Picture", inner: bool = False) -> list[Path]:
        """Where it differs from ``other``, but for the values of tensors."""
        paths = (path for path in self.python | other.python if inner or path[0] != INNER)
        return [path for path in paths if self.python.get(path) != other.python.get(path)]

    def changed(self, other: "Picture", inner: bool = False) -> Iterator[Path]:
        """The tensors that hold other cells than those of ``other``."""
        for path, held in self.tensors.items():
            if path in other.tensors and (inner or path[0] != INNER):
                a, b = held.value, other.tensors[path].value
                if isinstance(a, Tensor) and isinstance(b, Tensor) and torch.equal(a, b):
                    continue
                if not np.array_equal(self.cells(path), other.cells(path)):
                    yield path

    def difference(
        self,
        other: "Picture",
        assuming: Callable[[int], int],
        first: Callable[[int], int] = int,
    ) -> Path | None:
        """Where it differs from ``other`` under an assumption; ``first`` applies to it alone."""
        if unlike := self.hidden or self.unlike_in_python(other):
            return unlike[0]
        number = self._cells.program.number
        for path in self.changed(other):
            mine, theirs = self.cells(path).ravel(), other.cells(path).ravel()
            if ((mine ^ theirs) & 3 == MIXED).any():
                return path
            for a, b in set(zip((mine >> 2).tolist(), (theirs >> 2).tolist(), strict=True)):
                if a != b and number(assuming(first(a))) != number(assuming(b)):
                    return path
        return None

    def sharing(self, inner: bool = False) -> set[frozenset[Path]]:
        """The sets of paths whose tensors share memory."""
        sets: dict[int, set[Path]] = {}
        for path, held in self.tensors.items():
            if inner or path[0] != INNER:
                sets.setdefault(held.storage, set()).add(path)
        return {frozenset(paths) for paths in sets.values() if len(paths) > 1}
