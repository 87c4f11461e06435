"""What a trace takes for constant, and what becomes of the trace when that changes.

A number that is seen to change becomes a *parameter*: later traces follow it as a stand-in, and
hold for all its values, apart from the conditions that Python's own looks at it impose.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas import state
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.envs.vmas.standins import Formula, Standin, plain
from trl_marl.envs.vmas.state import Link, Path, State, spell
from trl_marl.envs.vmas.survey import Survey, differences, first_difference

MAX_VARIANTS = 16  # values of one thing that each get a trace, such as which landmark is the goal
_LARGEST_PARAMETER = 64  # elements of a tensor

T = TypeVar("T")


class Values(dict[Path, Any]):
    """The parameters of a simulator and, when asked for, its steady slots.

    A tensor is a tuple of its elements. A slot is one env's part, or None if its envs differ.
    """

    def __init__(self, simulator: Simulator, survey: Survey) -> None:
        self._simulator, self._survey = simulator, survey

    def copy(self) -> "Values":
        other = Values(self._simulator, self._survey)
        other.update(self)
        return other

    def __missing__(self, path: Path) -> Any:
        self[path] = None
        for slot in self._survey.steady:
            if slot.path == path and ((rows := slot.require(self._simulator)) == rows[:1]).all():
                self[path] = _elements(rows[0])
        return self[path]


@dataclass(frozen=True)
class Reading:
    """A simulator's Python side: ``key`` is all of it but the values of the ``parameters``."""

    simulator: Simulator
    key: Hashable
    parameters: tuple[Path, ...]
    values: dict[Path, Any]


@dataclass(frozen=True)
class Condition:
    """Python saw ``result`` when it applied ``look`` to a formula of the parameters."""

    formula: Formula
    look: Callable[[Any], Any]
    result: Any
    source: Path

    def holds(self, values: Mapping[Path, Any]) -> bool:
        try:
            return bool(self.look(self.formula(values)) == self.result)
        except (ArithmeticError, TypeError, ValueError):
            return False


class Conditions(dict[str, Condition]):
    """What one trace assumes of the parameters, by a text that names each assumption.

    Attributes:
        reads: the parameters that it uses in any way.
    """

    def __init__(self, values: Mapping[Path, Any]) -> None:
        self._values = values
        self.reads: set[Path] = set()

    def note(self, number: Standin, look: Callable[[Any], Any]) -> Any:
        result = look(number.value)
        self.reads |= number.sources
        condition = Condition(number.formula, look, result, min(number.sources, key=spell))
        self[f"{look.__name__} {number.text}"] = condition
        return result

    def pin(self, path: Path) -> None:
        """Assume that a parameter keeps its value."""
        plain(Standin.of(path, self._values[path], self))


class Constants:
    """Keeps the history of the simulator's Python side. A snapshot holds it, since it decides
    which kernel runs, and two kernels may differ in the last bit."""

    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self._expected: dict[Path, Any] | None = None
        self.restore(None, has_stepped=False)

    def snapshot(self) -> dict[str, Any]:
        return {
            "parameters": [list(path) for path in self._parameters],
            "history": {name: list(values) for name, values in self._history.items()},
            "restless": self.restless,
        }

    def restore(self, snapshot: Mapping[str, Any] | None, has_stepped: bool) -> None:
        snapshot = snapshot or {"parameters": [], "history": {}, "restless": None}
        stored = map(tuple, snapshot["parameters"])
        self._parameters = list(dict.fromkeys([*stored, *self.survey.counters]))
        self._history = {name: list(values) for name, values in snapshot["history"].items()}
        #: Something that keeps changing and is no number, or None.
        self.restless: str | None = snapshot["restless"]
        self._last = None if has_stepped else self._expected

    def fork(self) -> "Constants":
        """A copy for a spare simulator, whose changes are nobody's history."""
        other = Constants(self.survey)
        other.restore(self.snapshot(), has_stepped=True)
        return other

    def expected(self, simulator: Simulator) -> Reading:
        """What will be read once a new simulator has taken its first step."""
        self.survey.after_first_step(simulator)
        self._last = None
        reading = self.read(State(self.survey.small))
        self._expected = self._last
        return reading

    def read(self, walk: State) -> Reading:
        """Note what has changed since the last reading."""
        side = self.survey.without_scratch(walk.python_side(self.survey.per_env))
        last, self._last = self._last or side, side
        for path in differences(last, side) if last != side else ():
            if path in self.survey.reset_changes:
                continue
            is_numpy = isinstance(walk.containers.get(path[:-1]), np.generic)
            place = path[:-1] if is_numpy else path
            if (
                place in last
                and place not in self.survey.per_env
                and _number(walk, place) is not None
            ):
                self._parameters += [place] * (place not in self._parameters)
            elif path in last and path in side:
                self._count(path, side[path])
            else:
                self._count(path[:-1], len(walk.entries.get(path[:-1], ())))
        values = Values(walk.simulator, self.survey)
        numbers = {path: _number(walk, path) for path in self._parameters}
        values.update({path: _plain(x) for path, x in numbers.items() if x is not None})
        key = {path: x for path, x in side.items() if path[:-1] not in values}
        key |= {path: _kind(numbers[path]) for path in values}
        return Reading(walk.simulator, frozenset(key.items()), tuple(values), values)

    def read_again(self, reading: Reading) -> Reading | None:
        """If nothing but the parameters can have changed; None if one is now of another kind."""
        values = Values(reading.simulator, self.survey)
        assert isinstance(reading.key, frozenset)
        for path in reading.parameters:
            number = state.read(reading.simulator, path)
            if (path, _kind(number)) not in reading.key:
                return None
            values[path] = _plain(number)
        return Reading(reading.simulator, reading.key, reading.parameters, values)

    def require_rest(self) -> None:
        if self.restless:
            raise Restless(f"{self.restless} keeps changing, and is not a number")

    def is_restless(self, name: str, value: Any) -> bool:
        """Note a value of the thing ``name``; whether it has had too many to trace each."""
        seen = self._history.setdefault(name, [])
        if len(seen) <= MAX_VARIANTS and repr(value) not in seen:
            seen.append(repr(value))
        return len(seen) > MAX_VARIANTS

    def has_been_restless(self, name: str) -> bool:
        return len(self._history.get(name, ())) > MAX_VARIANTS

    def _count(self, path: Path, value: Any) -> None:
        # The third part of a link is a function's code, whose repr holds an address.
        is_link = isinstance(value, tuple) and isinstance(value[1], str)
        if self.is_restless(spell(path), value[:2] if is_link else value):
            self.restless = self.restless or spell(path)

    def copy(self, reading: Reading, target: Simulator) -> None:
        """Give a spare simulator the Python side of a reading, or raise ``Untraceable``."""
        survey = self.survey
        if target is not reading.simulator:
            wanted = survey.python_side(reading.simulator)
            survey.copy_python_side(reading.simulator, target)
            if changed := first_difference(wanted, survey.python_side(target)):
                raise Untraceable(f"{changed} was replaced by something that cannot be copied")

    def copy_values(self, reading: Reading, paths: Any, target: Simulator) -> None:
        """Give a spare simulator some of the parameters and steady slots."""
        steady = {slot.path: slot for slot in self.survey.steady}
        for path in paths:
            if slot := steady.get(path):
                row = slot.require(reading.simulator)[:1]
                slot.write(target, row.expand(target.num_envs, *slot.shape).clone(), in_place=True)
            else:
                value = state.read(reading.simulator, path)
                state.write(target, path, value.clone() if isinstance(value, Tensor) else value)


class Traces(Generic[T]):
    """The results of ``trace``, each kept with the key and the conditions that it holds under."""

    def __init__(self, constants: Constants, trace: Callable[[Reading, Conditions], T]) -> None:
        self._constants, self._trace = constants, trace
        self._kept: list[tuple[Hashable, Conditions, T | Untraceable]] = []

    def __iter__(self) -> Iterator[T]:
        return (result for _, _, result in self._kept if not isinstance(result, Untraceable))

    def __len__(self) -> int:
        return len(self._kept)

    def get(self, reading: Reading) -> T:
        """The trace that holds for a reading, made now if need be; or raise ``Untraceable``."""
        constants = self._constants
        conditions, result = self._find(reading) or self._make(reading)
        for text, each in conditions.items():
            if constants.is_restless(text, each.result):
                raise Restless(
                    f"{spell(each.source)} keeps changing, and Python needs its exact value, as "
                    "for a function of `math` or as a size"
                )
        if isinstance(result, Untraceable):
            raise result.with_traceback(None)
        return result

    def _find(self, reading: Reading) -> tuple[Conditions, T | Untraceable] | None:
        for key, conditions, result in self._kept:
            if (key is reading.key or key == reading.key) and all(
                self._constants.has_been_restless(text) or each.holds(reading.values)
                for text, each in conditions.items()
            ):
                return conditions, result
        return None

    def _make(self, reading: Reading) -> tuple[Conditions, T | Untraceable]:
        conditions, result = self._attempt(reading)
        if isinstance(result, Untraceable) and reading.parameters:
            # Some code takes only a true number.
            exact = Reading(reading.simulator, reading.key, (), reading.values)
            pinned, second = self._attempt(exact)
            if not isinstance(second, Untraceable):
                conditions, result = pinned, second
                for path in reading.parameters:
                    conditions.pin(path)
        self._kept = [*self._kept[1 - 4 * MAX_VARIANTS :], (reading.key, conditions, result)]
        return conditions, result

    def _attempt(self, reading: Reading) -> tuple[Conditions, T | Untraceable]:
        conditions = Conditions(reading.values)
        try:
            with torch.inference_mode(False):
                return conditions, self._trace(reading, conditions)
        except Untraceable as reason:
            return conditions, Untraceable(str(reason))
        finally:
            reading.simulator.enter()


class Restless(Untraceable):
    """Something changes too often to trace each of its values."""


@contextmanager
def standing_in(
    simulator: Simulator,
    reading: Reading,
    conditions: Conditions,
    updates: dict[Path, Any] | None = None,
) -> Iterator[dict[Path, Tensor]]:
    """Put stand-ins in place of a spare simulator's parameters; yields those that are tensors.

    ``updates`` gets the number or stand-in that the code leaves in place of one, as it does in a
    counter. The simulator then gets the old number back.
    """
    found = {path: state.read(simulator, path) for path in reading.parameters}
    tensors = {path: x for path, x in found.items() if isinstance(x, Tensor)}
    standins = {p: Standin.of(p, x, conditions) for p, x in found.items() if p not in tensors}
    versions = {path: tensor._version for path, tensor in tensors.items()}
    for path, standin in standins.items():
        state.write(simulator, path, standin)
    try:
        yield tensors
    finally:
        # Whatever the traced code stored holds for the present values only.
        held = dict(State(simulator).leaves()) if found else {}
        own = set(map(id, standins.values()))
        for path in found:
            if path in tensors:
                kept = held.get(path) is tensors[path] and tensors[path]._version == versions[path]
            elif (new := held.get(path)) is standins[path]:
                kept = True
            elif kept := updates is not None and _is_number(new):
                updates[path], held[path] = new, standins[path]  # type: ignore[index]
            else:
                kept = id(new) in own
            if not kept:
                conditions.pin(path)
        for path, value in held.items():
            if isinstance(value, Standin):
                is_own = path in standins and id(value) in own
                state.write(simulator, path, value.value if is_own else plain(value))


def _number(walk: State, path: Path) -> Any:
    """What lies at ``path``, if it can be a parameter."""
    value = walk.entries.get(path[:-1], {}).get(path[-1])
    if isinstance(value, Link):
        value = walk.containers[value.path]
    if isinstance(value, Tensor):
        fits = value.numel() <= _LARGEST_PARAMETER and value.dtype is not torch.float64
        return value if fits else None
    return value if type(value) in (int, float) or isinstance(value, np.number) else None


def _is_number(value: Any) -> bool:
    """A stand-in passes for its value."""
    return isinstance(value, int | float) and not isinstance(value, bool)


def _kind(number: Any) -> Any:
    return (number.shape, number.dtype) if isinstance(number, Tensor) else type(number)


def _plain(number: Any) -> Any:
    return _elements(number) if isinstance(number, Tensor) else number


def _elements(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.flatten().tolist())
