"""A number that follows a run's progress."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from trl_marl.errors import UsageError


class Coefficient(nn.Module):
    """A scheduled number for a loss or a network. Calling it gives a scalar tensor.

    Make it an attribute of a module that a learner holds, and ``learner.set_progress`` moves it.
    It lies in a buffer, so a compiled update follows it and a checkpoint holds it.

    Args:
        start: the first value, or a function from the run's progress, 0 to 1, to the value.
        end: the last value, which is reached on a straight line.
        between: the progress at which that line starts and ends.
    """

    value: Tensor

    def __init__(
        self,
        start: float | Callable[[float], float],
        end: float | None = None,
        between: tuple[float, float] = (0.0, 1.0),
    ) -> None:
        super().__init__()
        if callable(start) != (end is None) or (callable(start) and tuple(between) != (0, 1)):
            raise UsageError("A Coefficient takes a start and an end, or else one function.")
        if not 0 <= between[0] < between[1] <= 1:
            raise UsageError(f"`between` must be two rising shares from 0 to 1, not {between}.")
        self._line = start, end, between
        self.register_buffer("value", torch.zeros(()))
        self.set_progress(0.0)

    def set_progress(self, progress: float) -> None:
        start, end, (first, last) = self._line
        if callable(start):
            self.value.fill_(start(progress))
        else:
            assert end is not None
            share = min(max((progress - first) / (last - first), 0.0), 1.0)
            self.value.fill_(start + (end - start) * share)

    def forward(self) -> Tensor:
        return self.value
