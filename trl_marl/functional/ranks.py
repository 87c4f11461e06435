"""Reductions over the ranks of a distributed run; a single process is the run of one rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
import torch.distributed as dist
from torch import Tensor

_rehearsing = ContextVar("rehearsing", default=False)


@contextmanager
def rehearsing() -> Iterator[None]:
    """Take the other ranks to hold the same values, so that one rank can try a step alone."""
    token = _rehearsing.set(True)
    try:
        yield
    finally:
        _rehearsing.reset(token)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def mean_over_ranks(x: Tensor) -> Tensor:
    """The mean of ``x`` over the ranks. No gradient crosses ranks."""
    if world_size() == 1:
        return x
    return _sum_over_ranks(x.detach()) / world_size()


@torch.library.custom_op("trl_marl::sum_over_ranks", mutates_args=())
def _sum_over_ranks(x: Tensor) -> Tensor:
    """An operator, so that it can be part of a compiled update."""
    total = x.clone(memory_format=torch.contiguous_format)
    if _rehearsing.get():
        return total.mul_(world_size())
    dist.all_reduce(total)
    return total


_sum_over_ranks.register_fake(lambda x: x.new_empty(x.shape))


def from_first_rank(x: Tensor) -> Tensor:
    """Rank 0's ``x``, on every rank."""
    if world_size() > 1:
        dist.broadcast(x, src=0)
    return x
