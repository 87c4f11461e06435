"""The same float32 results as torch's default kernels, by a faster route on the CPU."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

# Below this many rows, a call of oneDNN costs more than it saves.
LARGE_ROWS = 2048
# Below this many entries, one slow call beats four fast ones.
SMALL = 4096
HAS_ONEDNN = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")


_defaults_only = ContextVar("default_kernels", default=False)


@contextmanager
def default_kernels() -> Iterator[None]:
    """For a recording, which is replayed with kernels of its own."""
    token = _defaults_only.set(True)
    try:
        yield
    finally:
        _defaults_only.reset(token)


def _is_plain_cpu(x: Tensor) -> bool:
    """An exported policy keeps torch's own operators, which every runtime knows."""
    keep_defaults = _defaults_only.get() or torch.compiler.is_exporting()
    return x.is_cpu and x.dtype == torch.float32 and not keep_defaults


def tanh(x: Tensor) -> Tensor:
    """To within 2e-7. On the CPU, torch's ``tanh`` takes ten times as long as its ``sigmoid``."""
    if not _is_plain_cpu(x) or x.numel() < SMALL:
        return x.tanh()
    return _Tanh.apply(x) if x.requires_grad else _Tanh.forward(x)


_MINUS_ONE = torch.tensor(-1.0, dtype=torch.float32, device="cpu")


class _Tanh(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor) -> Tensor:
        y = (x + x).sigmoid_()
        return torch.add(_MINUS_ONE, y, alpha=2, out=y)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(grad, *ctx.saved_tensors)


def affine(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``x @ weight + bias`` of ``[nets, rows, I]``, ``[nets, I, O]`` and ``[nets, 1, O]``."""
    if HAS_ONEDNN and _is_plain_cpu(x) and x.shape[1] >= LARGE_ROWS:
        return _product(x, weight, bias)
    return torch.baddbmm(bias, x, weight)


@torch.library.custom_op("trl_marl::product", mutates_args=())
def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Through oneDNN, which uses the widest vectors on every make of processor; MKL does not."""
    linear = torch.ops.mkldnn._linear_pointwise
    products = [
        linear(x[i], weight[i].T, None if bias is None else bias[i, 0], "none", [], "")
        for i in range(len(x))
    ]
    return products[0][None] if len(x) == 1 else torch.stack(products)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
    grad = grad.contiguous()
    grad_x = _product(grad, weight.mT, None) if needed[0] else None
    grad_weight = _transposed_product(x, grad) if needed[1] else None
    return grad_x, grad_weight, grad.sum(1, keepdim=True) if needed[2:] == (True,) else None


def _transposed_product(x: Tensor, y: Tensor) -> Tensor:
    """``x.mT @ y``, for many rows."""
    # The left factor has to be copied into transposed order, so the narrower one goes there.
    if x.shape[-1] <= y.shape[-1]:
        return _product(x.mT.contiguous(), y.contiguous(), None)
    return _product(y.mT.contiguous(), x.contiguous(), None).mT


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])


_product.register_autograd(_backward, setup_context=_save)
_product.register_fake(lambda x, weight, _: x.new_empty(*x.shape[:2], weight.shape[2]))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """``nn.LayerNorm`` over the last axis, with weights that may differ along the other axes."""
    standard, _ = _Standardise.apply(x) if x.requires_grad else _Standardise.forward(x)
    return torch.addcmul(bias, standard, weight)


class _Standardise(torch.autograd.Function):
    """Autograd would take twice the passes. The scale is an output for second derivatives."""

    @staticmethod
    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        centred = x - x.mean(-1, keepdim=True)
        scale = ((centred * centred).mean(-1, keepdim=True) + 1e-5).rsqrt()
        return centred * scale, scale

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_of_scale: Tensor) -> Tensor:
        standard, scale = ctx.saved_tensors
        along = (grad * standard).mean(-1, keepdim=True) + grad_of_scale * scale / grad.shape[-1]
        return (grad - grad.mean(-1, keepdim=True) - standard * along) * scale
