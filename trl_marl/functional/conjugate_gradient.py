"""Solve ``A x = b`` from products with ``A`` alone."""

from collections.abc import Callable

import torch
from torch import Tensor


def conjugate_gradient(
    product: Callable[[Tensor], Tensor], b: Tensor, iterations: int, tolerance: float = 1e-10
) -> Tensor:
    """Start from zero, and stop early once the squared residual is below ``tolerance``."""
    x, residual, direction = torch.zeros_like(b), b, b
    size = residual.dot(residual)
    for _ in range(iterations):
        if size < tolerance:
            break
        curved = product(direction)
        step = size / direction.dot(curved)
        x, residual = x + step * direction, residual - step * curved
        size, previous = residual.dot(residual), size
        direction = residual + size / previous * direction
    return x
