"""Steps and batches, as TensorDicts and as flat leaves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

#: Tensors by nested key, such as ``("agents", "observation")`` or ``("done",)``.
Leaves = dict[tuple[str, ...], Tensor]

_ALIGNMENT = 64  # as torch's allocator has it: a product's last bits can depend on it


def new_steps(step: Tensor, count: int) -> Tensor:
    """Unfilled CPU memory ``[envs, count, ...]`` for tensors like ``step``."""
    # NumPy asks for huge pages. With torch's small ones, the page faults cost more than the copy.
    size = step.nbytes * count
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    flat = torch.from_numpy(memory[start : start + size]).view(step.dtype)
    return flat.view(len(step), count, *step.shape[1:]).detach()


def stack_steps(steps: Sequence[TensorDictBase], dim: int) -> TensorDict:
    """``torch.stack`` without its checks of every step's keys, which cost more than the copy.

    Info that only some of the steps have is zero, and marked as absent, in the others.
    """
    shape = steps[0].batch_size
    contents = [entries_of(step) for step in steps]
    stacked = {}
    # An env never drops a key of its info, so the last step has them all.
    for key, last in contents[-1].items():
        is_leaf = isinstance(last, Tensor)
        values: list[Any] = [content.get(key) for content in contents]
        if values[0] is None:
            blank = torch.zeros_like(last) if is_leaf else last.empty()
            values = [blank if value is None else value for value in values]
        stacked[key] = torch.stack(values, dim) if is_leaf else stack_steps(values, dim)
    return TensorDict(stacked, (*shape[:dim], len(steps), *shape[dim:]), device=steps[0].device)


def entries_of(data: TensorDictBase) -> Mapping[str, Any]:
    """The top level of a TensorDict, to read only; a plain one gives it without a copy."""
    return data._tensordict if type(data) is TensorDict else dict(data.items())


def leaves_of(data: TensorDictBase, path: tuple[str, ...] = ()) -> Leaves:
    leaves: Leaves = {}
    for key, value in entries_of(data).items():
        if isinstance(value, TensorDictBase):
            leaves |= leaves_of(value, (*path, key))
        else:
            leaves[*path, key] = value
    return leaves


def tree_of(leaves: Leaves) -> dict[str, Any]:
    root: dict[str, Any] = {}
    for key, value in leaves.items():
        branch = root
        for name in key[:-1]:
            branch = branch.setdefault(name, {})
        branch[key[-1]] = value
    return root


def batch_of(leaves: Leaves, like: TensorDictBase, steps: int) -> TensorDict:
    """Nest ``[envs, steps, ...]``. Branches are sized as in the step ``like``, or as parents."""

    def wrapped(entries: dict[str, Any], like: Any, size: torch.Size) -> TensorDict:
        if isinstance(like, TensorDictBase):
            size = torch.Size([like.batch_size[0], steps, *like.batch_size[1:]])
        inside = entries_of(like) if like is not None else {}
        for key, value in entries.items():
            if type(value) is dict:
                entries[key] = wrapped(value, inside.get(key), size)
        return TensorDict._new_unsafe(entries, size, device, nested=False)

    device = like.device
    return wrapped(tree_of(leaves), like, like.batch_size)
