"""Number types that carry their legal range, for the fields of config dataclasses."""

import math
from dataclasses import dataclass
from typing import Annotated


@dataclass(frozen=True)
class Range:
    """The legal values of a setting; ``wording`` completes "must be ..." in an error."""

    wording: str
    low: float = -math.inf
    high: float = math.inf
    includes_low: bool = True

    def __contains__(self, value: float) -> bool:
        above = value >= self.low if self.includes_low else value > self.low
        return above and value <= self.high


Count = Annotated[int, Range("at least 1", low=1)]
Natural = Annotated[int, Range("at least 0", low=0)]
Positive = Annotated[float, Range("above 0", low=0, includes_low=False)]
NonNegative = Annotated[float, Range("at least 0", low=0)]
Fraction = Annotated[float, Range("between 0 and 1", low=0, high=1)]
