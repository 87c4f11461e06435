"""What a search may vary, as the overrides of ``trl-marl tune`` say it."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trl_marl.config.text import Plain
from trl_marl.errors import UsageError
from trl_marl.experiments.grid import split_values
from trl_marl.experiments.settings import Settings, is_operational

_FORMS = "uniform(LOW,HIGH), log(LOW,HIGH), int(LOW,HIGH), logint(LOW,HIGH) or choices A,B,C"
_NOT_SEARCHED = ("task", "task.name", "preset", "seed")


@dataclass(frozen=True)
class Range:
    """Both ends are included."""

    low: float
    high: float
    log: bool
    whole: bool

    @property
    def extremes(self) -> list[Any]:
        return [self.low, self.high]

    def find(self, value: Any) -> Any:
        """``value`` as a point of the search; None if it is none."""
        number = type(value) in ((int,) if self.whole else (int, float))
        return value if number and self.low <= value <= self.high else None


@dataclass(frozen=True)
class Choices:
    extremes: list[str]  # all of them, as typed

    def find(self, value: Any) -> Any:
        typed = (text.replace(" ", "") for text in self.extremes)
        same = (Plain(text).guess() in (value, str(value).replace(" ", "")) for text in typed)
        return next((text for text, equal in zip(self.extremes, same, strict=True) if equal), None)


Space = dict[str, Range | Choices]


def parse_space(axes: Mapping[str, Sequence[str]]) -> tuple[dict[str, str], Space]:
    """The overrides that are fixed, and those that are searched."""
    fixed: dict[str, str] = {}
    space: Space = {}
    for typed, values in axes.items():
        key = typed.lstrip("+")
        calls = [re.fullmatch(r"(\w+)\((.*)\)", value) for value in values]
        if len(values) == 1 and calls[0]:
            space[key] = _range(key, *calls[0].groups())
        elif any(calls):
            raise UsageError(f"{key} takes one range, or choices, and not both.")
        elif len(values) == 1:
            fixed[key] = values[0]
        elif len(set(values)) < len(values):
            raise UsageError(f"{key}={','.join(values)} has a choice twice. Give each once.")
        else:
            space[key] = Choices(list(values))
    for key in space:
        if key in _NOT_SEARCHED or is_operational(key) or key.startswith("eval."):
            raise UsageError(f"{key} cannot be tuned. Give it one value.")
    if not space:
        raise UsageError(f"There is nothing to tune. Give a setting {_FORMS}.")
    return fixed, space


def _range(key: str, form: str, arguments: str) -> Range:
    typed = f"{key}={form}({arguments})"
    if form not in ("uniform", "log", "int", "logint"):
        raise UsageError(f"{typed} is no range that tune knows. Write {_FORMS}.")
    try:
        low, high = map(float, split_values(arguments))
    except ValueError:
        raise UsageError(f"{typed} needs two numbers: {form}(LOW,HIGH).") from None
    log, whole = form.startswith("log"), form.endswith("int")
    if not -math.inf < low < high < math.inf:
        raise UsageError(f"The ends of {typed} must be finite, with the lower one first.")
    if log and low <= 0:
        raise UsageError(f"{typed} is on a log scale, so its ends must be above 0.")
    if whole and not (low.is_integer() and high.is_integer()):
        raise UsageError(f"The ends of {typed} must be whole numbers.")
    return Range(int(low), int(high), log, whole) if whole else Range(low, high, log, whole)


def probes(space: Space) -> Iterator[list[dict[str, Any]]]:
    """For every choice and each end of every range, two points that have it.

    A value that is refused at both is refused for itself, and not for the company that it keeps.
    """
    corners = [{key: each.extremes[end] for key, each in space.items()} for end in (0, -1)]
    for key, each in space.items():
        values = list(each.extremes)
        if isinstance(each, Range) and not each.whole and each.low % 1 == each.high % 1 == 0:
            values.append(each.low + 0.5)  # The ends of uniform(1,4) pass for whole numbers.
        for value in values:
            yield [corner | {key: value} for corner in corners]


def point_of(space: Space, settings: Settings) -> dict[str, Any] | None:
    """The point that gives these settings, if the space has it."""
    point = {
        key: each.find(settings[name])
        for key, each in space.items()
        if (name := f"{key}.name" if key in ("algo", "model") else key) in settings
    }
    return point if len(point) == len(space) and None not in point.values() else None
