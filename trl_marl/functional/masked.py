"""Statistics over the entries that count. Tensors are ``[..., agent, feature]``.

Counts span all ranks, so gradients averaged over ranks equal those of the joined batch.
"""

import torch
from torch import Tensor

from trl_marl.functional.ranks import mean_over_ranks, world_size


def _total(x: Tensor, keep: int | None) -> Tensor:
    if keep is None:
        return x.sum()
    return x.sum([axis for axis in range(x.ndim) if axis != x.ndim + keep])


def masked_mean(x: Tensor, mask: Tensor, keep: int | None = None) -> Tensor:
    """``sum(mask * x) / max(sum(mask), 1)`` over every axis but ``keep``, a negative index.

    ``mask`` is boolean, with the axes of ``x``; its last may have size one.
    """
    if mask.ndim != x.ndim or mask.shape[:-1] != x.shape[:-1]:
        raise ValueError(f"A mask of shape {list(mask.shape)} cannot weigh {list(x.shape)}.")
    count = mean_over_ranks(_total(mask.expand(x.shape).to(x.dtype), keep))
    return _total(torch.where(mask, x, 0.0), keep) / count.clamp_min(1 / world_size())


def masked_moments(x: Tensor, mask: Tensor, keep: int | None = None) -> tuple[Tensor, Tensor]:
    """Mean and population variance over all ranks, shaped to broadcast against ``x``."""
    shape = (-1,) + (1,) * (-keep - 1) if keep else ()
    mean = mean_over_ranks(masked_mean(x, mask, keep)).reshape(shape)
    return mean, mean_over_ranks(masked_mean((x - mean).square(), mask, keep)).reshape(shape)


def standardise(x: Tensor, mask: Tensor, per_agent: bool) -> Tensor:
    """``(x - mean) / (std + 1e-5)``, with the statistics of the masked entries."""
    mean, variance = masked_moments(x, mask, -2 if per_agent else None)
    return (x - mean) / (variance.sqrt() + 1e-5)


def any_active(mask: Tensor) -> Tensor:
    """For each agent, whether any rank has an entry of it: ``[agents]``."""
    return mean_over_ranks(_total(mask.float(), -2)) > 0


def network_mean(x: Tensor, mask: Tensor, copies: int) -> Tensor:
    """The masked mean for a shared network; for separate ones, the sum of each one's own mean."""
    return masked_mean(x, mask) if copies == 1 else masked_mean(x, mask, keep=-2).sum()


def networks_in_use(mask: Tensor, copies: int, agents: Tensor | None = None) -> Tensor:
    """``[copies]``: which networks have an entry in ``mask``, among those of ``agents``."""
    if copies == 1:
        own = mask if agents is None else mask.index_select(-2, agents)
        return any_active(own).any(0, keepdim=True)
    active = any_active(mask)
    if agents is None:
        return active
    return active & (torch.arange(copies, device=mask.device)[:, None] == agents).any(1)
