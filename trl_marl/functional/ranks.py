"""Reductions over the ranks of a distributed run; a single process is the run of one rank."""

import torch.distributed as dist
from torch import Tensor


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def mean_over_ranks(x: Tensor) -> Tensor:
    """The mean of ``x`` over the ranks. No gradient crosses ranks."""
    if world_size() == 1:
        return x
    # Unlike dist.all_reduce, this form can be traced and compiled.
    from torch.distributed._functional_collectives import all_reduce, wait_tensor

    return wait_tensor(all_reduce(x.detach(), "sum", dist.group.WORLD)) / world_size()


def from_first_rank(x: Tensor) -> Tensor:
    """Rank 0's ``x``, on every rank."""
    if world_size() > 1:
        dist.broadcast(x, src=0)
    return x
