"""Draw replayed items in proportion to a power of their errors."""

from typing import Any

import torch
from torch import Tensor

from trl_marl.errors import UsageError
from trl_marl.functional.descent import linear_schedule
from trl_marl.functional.priorities import importance_weights

_BLOCK = 32  # slots under one running sum
_LEAST = 1e-6  # added to each priority, so that every item can be drawn again
_UNREPORTED = -1.0


class Priorities:
    """The priorities of a ``Replay``'s transitions or windows, each under its first frame's slot.

    An item is drawn with ``P = p^alpha / sum(p^alpha)``. Its steps then hold ``"importance"``,
    ``(size P)^-beta`` over the minibatch's largest, and ``"slot"``. Our learners write each item's
    new ``p`` to ``reported[slot]``; a loop of your own must do the same.

    Args:
        alpha: 0 draws uniformly.
        beta: at the start and at the end of the run, between which ``progress`` moves it.
        period: the most minibatches that are drawn before their priorities take effect; None for
            all that are gathered together.
    """

    def __init__(
        self, alpha: float = 0.6, beta: tuple[float, float] = (0.4, 1.0), period: int | None = None
    ) -> None:
        self.alpha, self.beta, self.period, self.progress = alpha, beta, period, 0.0

    def allocate(
        self, slots: int, most_drawn: int, home: torch.device, device: torch.device
    ) -> None:
        """Replay calls this once. ``home`` holds the frames, and ``device`` the minibatches."""
        blocks = -(-slots // _BLOCK)
        self.mass = torch.zeros(blocks * _BLOCK, dtype=torch.float64, device=home)  # p^alpha
        self.block_mass, self.largest = self.mass.new_zeros(blocks), self.mass.new_ones(())
        self.reported = torch.zeros(most_drawn, device=device)

    @property
    def can_draw(self) -> bool:
        return bool(self.block_mass.any())

    def clear(self, slots: Tensor) -> None:
        self._write(slots, self.mass.new_zeros(()))

    def admit(self, slots: Tensor) -> None:
        """Give those of the items that are new the largest priority yet seen."""
        self._write(slots[self.mass[slots] == 0], self.largest**self.alpha)

    def update(self, slots: Tensor, errors: Tensor) -> None:
        """An item that was drawn twice gets the larger of its errors, whatever their order."""
        priority = errors.to(self.mass).nan_to_num(0.0, 0.0) + _LEAST
        self.largest = torch.maximum(self.largest, priority.max())
        self.mass.scatter_reduce_(0, slots, priority**self.alpha, "amax", include_self=False)
        self._add_up(slots)

    def draw(self, minibatches: int, batch_size: int) -> tuple[Tensor, Tensor]:
        """The items' slots and their weights, both ``[minibatches * batch_size]``."""
        draws = torch.rand(
            2, minibatches * batch_size, dtype=torch.float64, device=self.mass.device
        )
        running = self.block_mass.cumsum(0)
        blocks = torch.searchsorted(running, draws[0] * running[-1], right=True)
        within = self._blocks(blocks).cumsum(1)
        places = torch.searchsorted(within, draws[1, :, None] * within[:, -1:], right=True)
        slots = blocks * _BLOCK + places[:, 0]
        beta = linear_schedule(*self.beta, self.progress)
        weights = importance_weights(self.mass[slots].view(minibatches, -1), beta)
        self.reported.fill_(_UNREPORTED)
        return slots, weights.float().view(-1)

    def take_reports(self, slots: Tensor) -> None:
        """After the updates on the items of the last ``draw``."""
        errors = self.reported[: len(slots)]
        if (errors == _UNREPORTED).any():
            raise UsageError(
                "Prioritised replay got no errors for the minibatches that it drew. Give "
                "replay.sample(...) itself to learner.update, or in a loop of your own set "
                "replay.priorities.reported[minibatch['slot'][:, 0, 0]] before you take the next."
            )
        self.update(slots, errors)

    def _blocks(self, blocks: Tensor) -> Tensor:
        return self.mass.view(-1, _BLOCK).index_select(0, blocks)

    def _write(self, slots: Tensor, mass: Tensor) -> None:
        self.mass[slots] = mass
        self._add_up(slots)

    def _add_up(self, slots: Tensor) -> None:
        """From the slots alone, so that no rounding builds up and a resumed run draws alike."""
        blocks = (slots // _BLOCK).unique_consecutive()
        self.block_mass[blocks] = self._blocks(blocks).sum(1)

    def state_dict(self) -> dict[str, Any]:
        return {"mass": self.mass, "block_mass": self.block_mass, "largest": self.largest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])
