"""How often off-policy agents act at random, as a run goes on."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EpsilonSchedule:
    """1 for ``warm_up`` frames; then on the line from ``start`` to ``end`` at ``frames``."""

    warm_up: int = 0
    start: float = 0.0
    end: float = 0.0
    frames: int = 1

    def __call__(self, collected: int) -> float:
        if collected < self.warm_up:
            return 1.0
        return self.start + (self.end - self.start) * min(collected / self.frames, 1.0)
