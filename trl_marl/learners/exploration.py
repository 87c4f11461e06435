"""How often off-policy agents act at random, as a run goes on."""

from dataclasses import dataclass

from trl_marl.functional.descent import linear_schedule


@dataclass(frozen=True)
class EpsilonSchedule:
    """1 for ``warm_up`` frames; then on the line from ``start`` to ``end`` at ``frames``.

    Call it with the frames collected so far, and give the result to ``TeamPolicy.set_epsilon``.

    Args:
        warm_up: the frames in which every action is uniform.
        start: the line's value at 0 frames.
        end: its last value, which then stays.
        frames: where it reaches that.
    """

    warm_up: int = 0
    start: float = 0.0
    end: float = 0.0
    frames: int = 1

    def __call__(self, collected: int) -> float:
        if collected < self.warm_up:
            return 1.0
        return linear_schedule(self.start, self.end, collected / self.frames)
