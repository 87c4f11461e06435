"""A GRU over stacked weights, with resets inside a sequence; the gates are ``torch.nn.GRU``'s.

Shapes: ``driven`` is the input's affine map, ``[time, nets, rows, 3H]``; ``memory`` is
``[nets, rows, H]``; ``keep`` is ``[time, 1, rows, 1]``, zero where an episode starts; ``weight``
is ``[nets, H, 3H]`` and ``bias`` is ``[nets, 1, 3H]``.

The loops over time are operators of their own. Autograd then records one node instead of ten a
step, and a compiled graph does not grow with the sequence.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from trl_marl.functional.kernels import affine, tanh

aten = torch.ops.aten

_twice_differentiable = ContextVar("twice_differentiable", default=False)


@contextmanager
def twice_differentiable() -> Iterator[None]:
    """Unroll with plain autograd, which is slower but has second derivatives."""
    token = _twice_differentiable.set(True)
    try:
        yield
    finally:
        _twice_differentiable.reset(token)


def _gates(driven: Tensor, recalled: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    split = driven.shape[-1] // 3 * 2
    reset, update = (driven[..., :split] + recalled[..., :split]).sigmoid().chunk(2, -1)
    return reset, update, tanh(torch.addcmul(driven[..., split:], reset, recalled[..., split:]))


def gru_step(driven: Tensor, memory: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """One step, so ``driven`` has no time axis."""
    _, update, candidate = _gates(driven, affine(memory, weight, bias))
    return torch.lerp(candidate, memory, update)


def gru_unroll(
    driven: Tensor, memory: Tensor, keep: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """The memory after each step: ``[time, nets, rows, H]``."""
    unroll = _unroll if _twice_differentiable.get() else _unroll_operator
    return unroll(driven, memory, keep, weight, bias)


def _unroll(driven: Tensor, memory: Tensor, keep: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    memories = []
    for step, kept in zip(driven.unbind(), keep.unbind(), strict=True):
        memory = gru_step(step, memory * kept, weight, bias)
        memories.append(memory)
    return torch.stack(memories)


def _unroll_backward(
    grad: Tensor,
    memories: Tensor,
    driven: Tensor,
    first: Tensor,
    keep: Tensor,
    weight: Tensor,
    bias: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of ``driven``, the first memory, ``weight`` and ``bias``.

    The gates are computed again: one step's fit in the cache, and a whole sequence's do not.
    """
    grad_driven, carried = driven.new_empty(driven.shape), first.new_zeros(first.shape)
    grad_weight, grad_bias = weight.new_zeros(weight.shape), bias.new_zeros(bias.shape)
    transposed, size = weight.mT.contiguous(), first.shape[-1]
    for t in reversed(range(len(driven))):
        before = (memories[t - 1] if t else first) * keep[t]
        recalled = affine(before, weight, bias)
        reset, update, candidate = _gates(driven[t], recalled)
        total = grad[t] + carried
        kept = total * update
        by_candidate = aten.tanh_backward(total - kept, candidate)
        by_reset = aten.sigmoid_backward(by_candidate * recalled[..., 2 * size :], reset)
        by_update = aten.sigmoid_backward(total * (before - candidate), update)
        by_recalled = torch.cat([by_reset, by_update, by_candidate * reset], -1)
        grad_driven[t, ..., : 2 * size] = by_recalled[..., : 2 * size]
        grad_driven[t, ..., 2 * size :] = by_candidate
        grad_weight.baddbmm_(before.mT, by_recalled)
        grad_bias += by_recalled.sum(1, keepdim=True)
        carried = torch.baddbmm(kept, by_recalled, transposed) * keep[t]
    return grad_driven, carried, grad_weight, grad_bias


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(output, *inputs)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    driven, first, weight, bias = _backward_operator(grad, *ctx.saved_tensors)
    return driven, first, None, weight, bias


_unroll_operator = torch.library.custom_op("trl_marl::gru_unroll", _unroll, mutates_args=())
_unroll_operator.register_autograd(_backward, setup_context=_save)
_unroll_operator.register_fake(lambda driven, first, *_: first.new_empty(len(driven), *first.shape))
_backward_operator = torch.library.custom_op(
    "trl_marl::gru_back", _unroll_backward, mutates_args=()
)
_backward_operator.register_fake(
    lambda grad, memories, driven, first, keep, weight, bias: tuple(
        x.new_empty(x.shape) for x in (driven, first, weight, bias)
    )
)
OPERATOR_BODIES: dict[Any, Callable[..., Any]] = {
    torch.ops.trl_marl.gru_unroll.default: _unroll,
    torch.ops.trl_marl.gru_back.default: _unroll_backward,
}
