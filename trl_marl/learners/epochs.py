"""Shuffled passes over one rollout, for the learners that have no replay."""

from collections.abc import Iterable, Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.learners.base import Learner
from trl_marl.learners.steps import Step
from trl_marl.losses.base import TeamLoss


def chunk_steps(batch: TensorDictBase, chunk_length: int | None, minibatches: int) -> int:
    """The steps that stay together in a minibatch; a ``chunk_length`` of None is all of them."""
    if batch.ndim != 2:
        raise UsageError(f"A rollout has the axes [envs, steps], not {list(batch.shape)}.")
    length = chunk_length or batch.shape[1]
    if batch.shape[1] % length or batch.numel() // length < minibatches:
        raise UsageError(
            f"A rollout of {list(batch.shape)} cannot be cut into chunks of {length} steps "
            f"that fill {minibatches} minibatches. Change chunk_length or minibatches."
        )
    return length


def run_epochs(
    learner: Learner,
    step: Step,
    data: TensorDictBase,
    length: int,
    epochs: int,
    minibatches: int,
    arguments: Sequence[Tensor] = (),
) -> None:
    """Call ``step(chunks, rows, *arguments)`` for each minibatch; it should ``take`` its rows."""
    chunks = data.reshape(-1, length).contiguous()
    device = next(learner.parameters()).device
    with learner._consecutive_steps():
        for _ in range(epochs):
            order = torch.randperm(len(chunks), device=device)
            size, longer = divmod(len(chunks), minibatches)
            first = longer * (size + 1)  # As `tensor_split` deals them out.
            for rows in (order[:first].view(-1, size + 1), order[first:].view(-1, size)):
                learner._run_each(step, chunks, *arguments, rows=rows)


def take(chunks: TensorDictBase, rows: Tensor) -> TensorDictBase:
    return chunks.apply(lambda x: x.index_select(0, rows), batch_size=[len(rows), chunks.shape[1]])


def read_by(losses: Iterable[TeamLoss], batch: TensorDictBase, *more: NestedKey) -> TensorDictBase:
    """Only what the losses read, so that minibatches gather no more. They name any missing key."""
    read = dict.fromkeys(key for loss in losses for key in loss.in_keys)
    return batch.select(*read, *more, keys.VALID, strict=False)
