"""A GRU over stacked weights, with resets inside a sequence; the gates are ``torch.nn.GRU``'s.

Shapes: ``driven`` is the input's affine map, ``[time, nets, rows, 3H]``; ``memory`` is
``[nets, rows, H]``; ``keep`` is ``[time, 1, rows, 1]``, zero where an episode starts; ``weight``
is ``[nets, H, 3H]`` and ``bias`` is ``[nets, 1, 3H]``.

The loops over time are operators of their own. Autograd then records one node instead of ten a
step, and a compiled graph does not grow with the sequence.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from trl_marl.functional.kernels import affine, tanh, transposed_product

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


def _carry_back(grad: Tensor, slopes: Tensor, direct: Tensor, weight: Tensor) -> Tensor:
    """Add to each step's gradient what reaches it from the later steps."""
    total = grad.clone(memory_format=torch.contiguous_format)
    steps, transposed = total.unbind(), weight.mT.contiguous()
    slope_steps, direct_steps = slopes.unbind(), direct.unbind()
    for t in range(len(steps) - 1, 0, -1):
        through_gates = (slope_steps[t] * steps[t].unsqueeze(-2)).flatten(-2)
        steps[t - 1].addcmul_(steps[t], direct_steps[t]).baddbmm_(through_gates, transposed)
    return total


def _backward(context: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    driven, first, keep, weight, bias, memories = context.saved_tensors
    before = torch.cat([first[None], memories[:-1]]) * keep
    flat_before = before.transpose(0, 1).flatten(1, 2)
    recalled = affine(flat_before, weight, bias).unflatten(1, (len(keep), -1)).transpose(0, 1)
    reset, update, candidate = _gates(driven, recalled)

    # Slopes of the new memory in each gate's input, for all steps at once.
    by_candidate = (1 - update) * (1 - candidate.square())
    by_update = (before - candidate) * update * (1 - update)
    by_reset = by_candidate * recalled.chunk(3, -1)[2] * reset * (1 - reset)
    by_recalled = torch.stack([by_reset, by_update, by_candidate * reset], -2) * keep[..., None]
    grad = _carry_back_operator(grad, by_recalled, update * keep, weight)

    common = [grad * by_reset, grad * by_update]
    grad_driven = torch.cat([*common, grad * by_candidate], -1)
    grad_recalled = torch.cat([*common, grad * by_candidate * reset], -1)
    grad_first = torch.baddbmm(grad[0] * update[0], grad_recalled[0], weight.mT) * keep[0]
    grad_recalled = grad_recalled.transpose(0, 1).flatten(1, 2)
    grad_weight = transposed_product(flat_before, grad_recalled)
    return grad_driven, grad_first, None, grad_weight, grad_recalled.sum(1, keepdim=True)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs, output)


_unroll_operator = torch.library.custom_op("trl_marl::gru_unroll", _unroll, mutates_args=())
_carry_back_operator = torch.library.custom_op(
    "trl_marl::gru_carry_back", _carry_back, mutates_args=()
)
OPERATOR_BODIES = {
    torch.ops.trl_marl.gru_unroll.default: _unroll,
    torch.ops.trl_marl.gru_carry_back.default: _carry_back,
}
_unroll_operator.register_autograd(_backward, setup_context=_save)
_unroll_operator.register_fake(
    lambda driven, memory, *_: memory.new_empty(len(driven), *memory.shape)
)
_carry_back_operator.register_fake(lambda grad, *_: grad.new_empty(grad.shape))
