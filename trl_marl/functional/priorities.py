"""The equations of prioritised replay (Schaul et al. 2016; Kapturowski et al. 2019)."""

import torch
from torch import Tensor

SHARE_OF_LARGEST = 0.9


def window_priority(error: Tensor, counted: Tensor) -> Tensor:
    """``0.9 max_t d_t + 0.1 mean_t d_t`` over the steps that carry a loss: ``[batch]``.

    ``d_t`` is the mean of a step's sizes of errors. Both arguments are ``[batch, time, errors]``.
    """
    counts = counted.to(error.dtype).sum(-1)
    each = torch.where(counted, error, 0.0).sum(-1) / counts.clamp_min(1)
    mean = each.sum(-1) / counts.clamp_max(1).sum(-1).clamp_min(1)
    return SHARE_OF_LARGEST * each.amax(-1) + (1 - SHARE_OF_LARGEST) * mean


def importance_weights(probability: Tensor, beta: float) -> Tensor:
    """``(size P)^-beta`` over its largest along the last axis; any multiple of ``P`` will do."""
    return (probability.amin(-1, keepdim=True) / probability) ** beta
