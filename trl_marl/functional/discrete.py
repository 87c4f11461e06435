"""Discrete actions, as the multi-discrete case: all components' choices side by side."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

# Finite, so that a row with no legal action still gives finite numbers.
FORBIDDEN = -1e9


def mask_illegal(scores: Tensor, legal: Tensor | None) -> Tensor:
    return scores if legal is None else torch.where(legal, scores, FORBIDDEN)


def per_component(
    function: Callable[[Tensor], Tensor], x: Tensor, choices: Sequence[int]
) -> Tensor:
    """Apply ``function`` to each component's slice of the last axis, and join the results."""
    if len(choices) == 1:
        return function(x)
    return torch.cat([function(part) for part in x.split(list(choices), -1)], -1)


def component_sums(x: Tensor, choices: Sequence[int]) -> Tensor:
    return per_component(lambda part: part.sum(-1, keepdim=True), x, choices)


def best_choices(scores: Tensor, choices: Sequence[int]) -> Tensor:
    """The index of each component's largest score: ``[..., components]``."""
    return per_component(lambda part: part.argmax(-1, keepdim=True), scores, choices)


def one_hot(indices: Tensor, choices: Sequence[int]) -> Tensor:
    """``[..., components]`` to ``[..., sum of choices]``."""
    parts = [
        indices[..., component, None] == torch.arange(size, device=indices.device)
        for component, size in enumerate(choices)
    ]
    return (parts[0] if len(parts) == 1 else torch.cat(parts, -1)).float()


def each_choice(action: Tensor, choices: Sequence[int]) -> Tensor:
    """One-hot ``action``, ``[..., width]``, with each choice in turn put in its component's place.

    The result is ``[width, ..., width]``.
    """
    shape = (-1,) + (1,) * (action.ndim - 1) + (action.shape[-1],)
    same = torch.block_diag(*(action.new_ones(size, size) for size in choices)).bool()
    each = torch.eye(sum(choices), device=action.device)
    return torch.where(same.view(shape), each.view(shape), action)


def exponential_like(x: Tensor) -> Tensor:
    """Draws of Exp(1) that are never zero or infinite."""
    return -torch.rand_like(x).clamp_min(torch.finfo(x.dtype).tiny).log()


def gumbel_like(x: Tensor) -> Tensor:
    return -exponential_like(x).log()


def sample_choices(logits: Tensor, choices: Sequence[int]) -> Tensor:
    """Draw each component from the softmax of its logits: ``[..., components]``."""
    return best_choices(logits + gumbel_like(logits), choices)
