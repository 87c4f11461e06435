"""What a trace must know beforehand, and can only learn from an earlier one."""

from dataclasses import dataclass, field
from types import FrameType

from trl_marl.envs.vmas.compiler.program import Untraceable

#: A loop's test: its file, the first line of its function, and its place there.
Site = tuple[str, int, int]


def site_of(frame: FrameType, place: int) -> Site:
    return frame.f_code.co_filename, frame.f_code.co_firstlineno, place


@dataclass
class Plan:
    """What earlier traces have learnt of a scenario.

    Attributes:
        own_draws: whether the kernel must make all random draws itself.
        loops: the answer that repeats each loop on the state.
        unrolled: the loops that give up soon, and so are traced round by round.
        repeats: whether a long trace may give one result for equal calls.
        excused: files and lines that are run but not traced, to find the obstacles beyond them.
    """

    own_draws: bool = False
    loops: dict[Site, bool] = field(default_factory=dict)
    unrolled: set[Site] = field(default_factory=set)
    repeats: bool = True
    excused: set[tuple[str, int]] = field(default_factory=set)


class Again(Untraceable):
    """The plan has changed, so the trace must start anew."""
