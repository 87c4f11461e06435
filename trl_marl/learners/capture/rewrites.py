"""Operators restated in those that the kernels know. NotImplemented leaves one as it is."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions

from trl_marl.functional.gru import OPERATOR_BODIES

aten = torch.ops.aten


def _cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    if len({(x.dtype, x.ndim) for x in tensors}) > 1:
        return NotImplemented
    sizes, shape = [x.shape[dim] for x in tensors], list(tensors[0].shape)
    shape[dim] = sum(sizes)
    joined = tensors[0].new_empty(shape)
    for part, x in zip(joined.split(sizes, dim), tensors, strict=True):
        part.copy_(x)
    return joined


def _converted(x: Tensor, **options: Any) -> Tensor:
    options.pop("non_blocking", None)
    return torch.empty_like(x, **options).copy_(x)


def _placed(grad: Tensor, shape: Sequence[int], part: Callable[[Tensor], Tensor]) -> Tensor:
    whole = grad.new_empty(shape).fill_(0)
    part(whole).copy_(grad)
    return whole


def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    x = x if low is None else x.clamp_min(low)
    return x if high is None else x.clamp_max(high)


def _power(x: Tensor, exponent: float) -> Tensor:
    return x * x if exponent == 2 else x.clone() if exponent == 1 else NotImplemented


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.sum(dim, keepdim, dtype=dtype)
    return total / (x.numel() // total.numel())


def _norm(
    x: Tensor, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    return (x * x).sum(dim, keepdim, dtype=dtype).sqrt() if ord == 2 else NotImplemented


def _addmm(bias: Tensor, x: Tensor, y: Tensor, **scales: float) -> Tensor:
    return NotImplemented if scales else torch.baddbmm(bias, x[None], y[None])[0]


def _bmm(x: Tensor, y: Tensor) -> Tensor:
    return torch.baddbmm(x.new_zeros(()), x, y)


def _for_each(method: str) -> Callable[..., None]:
    def rewrite(
        targets: Sequence[Tensor], others: Sequence[Tensor], *args: Any, **options: Any
    ) -> None:
        for target, other in zip(targets, others, strict=True):
            getattr(target, method)(other, *args, **options)

    return rewrite


def _fill(x: Tensor, value: Any) -> Tensor:
    if isinstance(value, Tensor) or (x.dtype == torch.float32 and not math.isnan(value)):
        return x.copy_(value if isinstance(value, Tensor) else x.new_full((), value))
    return NotImplemented


SOFTMAXES = [
    aten._softmax,
    aten._log_softmax,
    aten._softmax_backward_data,
    aten._log_softmax_backward_data,
]

REWRITES: dict[Any, Callable[..., Any]] = {
    **get_decompositions([op.default for op in SOFTMAXES]),
    **OPERATOR_BODIES,
    aten.cat.default: _cat,
    aten.stack.default: lambda tensors, dim=0: _cat([x.unsqueeze(dim) for x in tensors], dim),
    aten.clone.default: _converted,
    aten._to_copy.default: _converted,
    # What is done to a tensor made from Python data must not last.
    aten.lift_fresh.default: _converted,
    # In place, as torch draws them itself, so that they wait for nothing and need no copy.
    aten.rand_like.default: lambda x, **options: torch.empty_like(x, **options).uniform_(),
    aten.randn_like.default: lambda x, **options: torch.empty_like(x, **options).normal_(),
    aten.fill_.Scalar: _fill,
    aten.fill_.Tensor: _fill,
    aten.zero_.default: lambda x: _fill(x, 0),
    aten.select_backward.default: lambda grad, shape, *at: _placed(
        grad, shape, lambda x: x.select(*at)
    ),
    aten.slice_backward.default: lambda grad, shape, *at: _placed(
        grad, shape, lambda x: aten.slice(x, *at)
    ),
    aten.diagonal_backward.default: lambda grad, shape, *at: _placed(
        grad, shape, lambda x: x.diagonal(*at)
    ),
    aten.index_add.default: lambda x, *args, **options: x.clone().index_add_(*args, **options),
    aten.clamp.default: _clamp,
    aten.clamp.Tensor: _clamp,
    aten.pow.Tensor_Scalar: _power,
    aten.mean.default: _mean,
    aten.mean.dim: _mean,
    aten.sum.default: lambda x, dtype=None: aten.sum.dim_IntList(x, None, dtype=dtype),
    aten.linalg_vector_norm.default: _norm,
    aten.mm.default: lambda x, y: _bmm(x[None], y[None])[0],
    aten.addmm.default: _addmm,
    aten.bmm.default: _bmm,
    aten._foreach_sub_.List: _for_each("sub_"),
    aten._foreach_lerp_.Scalar: _for_each("lerp_"),
}
