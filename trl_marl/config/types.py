"""Number types that carry their legal range, for the fields of config dataclasses."""

from typing import Annotated

from annotated_types import Interval

Count = Annotated[int, Interval(ge=1)]
Natural = Annotated[int, Interval(ge=0)]
Positive = Annotated[float, Interval(gt=0)]
NonNegative = Annotated[float, Interval(ge=0)]
Fraction = Annotated[float, Interval(ge=0, le=1)]


class Provisional(int):
    """A number in the place of ``auto``, which the run may adapt. It is stored as ``auto``."""
