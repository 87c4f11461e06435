"""An LSTM over stacked weights, with resets inside a sequence; the gates are ``torch.nn.LSTM``'s.

Shapes: ``driven`` is the input's affine map, ``[time, nets, rows, 4H]``; ``memory`` is the hidden
state and then the cell, ``[nets, rows, 2H]``; ``keep`` is ``[time, 1, rows, 1]``, zero where an
episode starts; ``weight`` is ``[nets, H, 4H]`` and ``bias`` is ``[nets, 1, 4H]``.
"""

import torch
from torch import Tensor

from trl_marl.functional.kernels import affine, tanh


def _step(
    driven: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    write, retain, candidate, show = (driven + affine(hidden, weight, bias)).chunk(4, -1)
    cell = torch.addcmul(retain.sigmoid() * cell, write.sigmoid(), tanh(candidate))
    return show.sigmoid() * tanh(cell), cell


def lstm_step(driven: Tensor, memory: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """One step, so ``driven`` has no time axis."""
    hidden, cell = memory.chunk(2, -1)
    return torch.cat(_step(driven, hidden, cell, weight, bias), -1)


def lstm_unroll(
    driven: Tensor, memory: Tensor, keep: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """The memory after each step: ``[time, nets, rows, 2H]``."""
    (hidden, cell), states = memory.chunk(2, -1), []
    for step, kept in zip(driven.unbind(), keep.unbind(), strict=True):
        hidden, cell = _step(step, hidden * kept, cell * kept, weight, bias)
        states.append((hidden, cell))
    return torch.cat([torch.stack(each) for each in zip(*states, strict=True)], -1)
