"""A GRU over stacked weights, with resets inside a sequence; the gates are ``torch.nn.GRU``'s.

Shapes: ``driven`` is the input's affine map, ``[time, nets, rows, 3H]``; ``memory`` is
``[nets, rows, H]``; ``keep`` is ``[time, 1, rows, 1]``, zero where an episode starts; ``weight``
is ``[nets, H, 3H]`` and ``bias`` is ``[nets, 1, 3H]``.

The loops over time are operators of their own. Autograd then records one node instead of ten a
step, and a compiled graph does not grow with the sequence.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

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


class _Gates(NamedTuple):
    """All that a step's derivative needs, beside the memory that it read."""

    reset: Tensor
    update: Tensor
    candidate: Tensor
    recalled: Tensor  # the memory's part of the candidate, before the reset


def _step(driven: Tensor, memory: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, _Gates]:
    by_input, by_memory = driven.chunk(3, -1), affine(memory, weight, bias).chunk(3, -1)
    reset, update = ((by_input[i] + by_memory[i]).sigmoid() for i in range(2))
    candidate = tanh(torch.addcmul(by_input[2], reset, by_memory[2]))
    return torch.lerp(candidate, memory, update), _Gates(reset, update, candidate, by_memory[2])


def gru_step(driven: Tensor, memory: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """One step, so ``driven`` has no time axis."""
    return _step(driven, memory, weight, bias)[0]


def gru_unroll(
    driven: Tensor, memory: Tensor, keep: Tensor, weight: Tensor, bias: Tensor
) -> Tensor:
    """The memory after each step: ``[time, nets, rows, H]``."""
    inputs = (driven, memory, keep, weight, bias)
    if _twice_differentiable.get():
        return torch.stack([after for after, _ in _steps(*inputs)])
    with_gates = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
    return _unroll_operator(*inputs, with_gates)[0]


def _steps(
    driven: Tensor, memory: Tensor, keep: Tensor, weight: Tensor, bias: Tensor
) -> Iterator[tuple[Tensor, _Gates]]:
    for step, kept in zip(driven.unbind(), keep.unbind(), strict=True):
        memory, gates = _step(step, memory * kept, weight, bias)
        yield memory, gates


def _blank_results(
    driven: Tensor, memory: Tensor, keep: Tensor, weight: Tensor, bias: Tensor, with_gates: bool
) -> list[Tensor]:
    count = 1 + with_gates * len(_Gates._fields)
    return [memory.new_empty(len(driven), *memory.shape) for _ in range(count)]


def _unroll(
    driven: Tensor, memory: Tensor, keep: Tensor, weight: Tensor, bias: Tensor, with_gates: bool
) -> list[Tensor]:
    """The memories and, for a backward pass, each of the gates."""
    results = _blank_results(driven, memory, keep, weight, bias, with_gates)
    places = zip(*(x.unbind() for x in results), strict=True)
    for now, (after, gates) in zip(places, _steps(driven, memory, keep, weight, bias), strict=True):
        for place, x in zip(now, (after, *gates), strict=False):
            place.copy_(x)
    return results


def _unroll_backward(
    grad: Tensor, results: Sequence[Tensor], first: Tensor, keep: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of ``driven``, the first memory, ``weight`` and ``bias``."""
    grad_driven = grad.new_empty(*grad.shape[:-1], weight.shape[-1])
    grad_weight, grad_bias = weight.new_zeros(weight.shape), torch.zeros_like(weight[:, :1])
    transposed, carried = weight.mT.contiguous(), first.new_zeros(first.shape)
    memories = (first, *results[0].unbind()[:-1])
    steps = zip(
        memories, *(x.unbind() for x in (keep, grad, grad_driven, *results[1:])), strict=True
    )
    for memory, kept, given, by_driven, reset, update, candidate, recalled in reversed([*steps]):
        before, total = memory * kept, given + carried
        passed = total * update
        by_candidate = aten.tanh_backward(total - passed, candidate)
        by_reset = aten.sigmoid_backward(by_candidate * recalled, reset)
        by_update = aten.sigmoid_backward(total * (before - candidate), update)
        for place, x in zip(
            by_driven.chunk(3, -1), (by_reset, by_update, by_candidate), strict=True
        ):
            place.copy_(x)
        by_recalled = torch.cat([by_reset, by_update, by_candidate * reset], -1)
        grad_weight.baddbmm_(before.mT, by_recalled)
        grad_bias += by_recalled.sum(1, keepdim=True)
        carried = torch.baddbmm(passed, by_recalled, transposed) * kept
    return grad_driven, carried, grad_weight, grad_bias


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[1:4], *output)


def _backward(ctx: Any, grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    first, keep, weight, *results = ctx.saved_tensors
    driven, first, weight, bias = _backward_operator(grads[0], results, first, keep, weight)
    return driven, first, None, weight, bias, None


_unroll_operator = torch.library.custom_op("trl_marl::gru_unroll", _unroll, mutates_args=())
_unroll_operator.register_autograd(_backward, setup_context=_save)
_unroll_operator.register_fake(_blank_results)
_backward_operator = torch.library.custom_op(
    "trl_marl::gru_back", _unroll_backward, mutates_args=()
)
_backward_operator.register_fake(
    lambda grad, results, first, keep, weight: (
        grad.new_empty(*grad.shape[:-1], weight.shape[-1]),
        *(x.new_empty(x.shape) for x in (first, weight, weight[:, :1])),
    )
)
OPERATOR_BODIES: dict[Any, Callable[..., Any]] = {
    torch.ops.trl_marl.gru_unroll.default: _unroll,
    torch.ops.trl_marl.gru_back.default: _unroll_backward,
}
