"""The dataclasses that describe agents and their spaces, to and from data that JSON can hold."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

_BOUNDS = ("low", "high")


def is_image(shape: Sequence[int], is_bytes: bool) -> bool:
    """Three axes or more, or two axes of bytes from 0 to 255; but no vector with axes of one."""
    return len(shape) >= 3 - is_bytes and max(shape) < math.prod(shape)


def describe(record: Any) -> dict[str, Any]:
    """The fields of a dataclass that has an ``action``, whose infinite bounds become text."""
    description = asdict(record)
    for side in _BOUNDS:
        bounds = description["action"][side]
        description["action"][side] = [x if math.isfinite(x) else str(x) for x in bounds]
    return description


def read_fields(description: Mapping[str, Any]) -> dict[str, Any]:
    """The fields as ``asdict`` gave them: tuples in place of lists, and bounds as floats."""
    fields = _with_tuples(description)
    fields["action"] |= {side: tuple(map(float, fields["action"][side])) for side in _BOUNDS}
    return fields


def _with_tuples(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {key: _with_tuples(value) for key, value in data.items()}
    return tuple(map(_with_tuples, data)) if isinstance(data, list | tuple) else data


RANDOM = "random"  # the source of a script that plays uniformly
