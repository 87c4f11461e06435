"""Torch's elementwise operators, as functions of vectors with the operator's own arguments."""

import math
from collections.abc import Callable

from trl_marl.learners.codegen.ir import Vector, where
from trl_marl.learners.codegen.special import (
    exp,
    log,
    log_of_one_plus,
    logistic,
    normal_cdf,
    normal_density,
    tanh,
)

Formulas = dict[str, Callable[..., Vector]]


def larger(a: Vector, b: Vector) -> Vector:
    """NaN if either is."""
    return where((a > b) | a.differs(a), a, b)


def smaller(a: Vector, b: Vector) -> Vector:
    return where((a < b) | a.differs(a), a, b)


def _lerp(start: Vector, end: Vector, weight: Vector) -> Vector:
    """From the nearer end, so that a weight of 0 or 1 is exact."""
    near = weight.intrinsic("fabs") < 0.5
    return where(near, weight, weight - 1).fma(end - start, where(near, start, end))


def _logaddexp(a: Vector, b: Vector) -> Vector:
    rest = log_of_one_plus(exp(-(a - b).intrinsic("fabs")))
    return larger(a, b) + where(a.equals(b), math.log(2), rest)


def _elu_backward(
    grad: Vector, alpha: Vector, scale: Vector, steepness: Vector, is_result: Vector, x: Vector
) -> Vector:
    below = where(is_result.differs(0), x + alpha * scale, alpha * scale * exp(x * steepness))
    return grad * where(x > 0, scale, steepness * below)


def _silu_backward(grad: Vector, x: Vector) -> Vector:
    gate = logistic(x)
    return grad * gate * x.fma(1 - gate, 1)


# These work in the type of their result. The others work in that which their arguments promote to.
CHOICES: Formulas = {
    "copy": lambda x: x,
    "where": lambda condition, a, b: where(condition, a, b),
    "masked_fill": lambda x, mask, value: where(mask, value, x),
}
CONDITIONS = {"where": 0, "masked_fill": 1}  # the position of the argument that stays boolean
_LOGIC: Formulas = {"and": lambda a, b: a & b, "or": lambda a, b: a | b, "not": lambda a: ~a}
ON_BOOLEANS = {f"{kind}_{name}": _LOGIC[name] for kind in ("logical", "bitwise") for name in _LOGIC}
COMPARISONS: Formulas = {
    "eq": Vector.equals,
    "ne": Vector.differs,
    "lt": Vector.__lt__,
    "le": Vector.__le__,
    "gt": Vector.__gt__,
    "ge": Vector.__ge__,
}
ON_NUMBERS: Formulas = {
    "add": lambda a, b, alpha: a + b * alpha,
    "sub": lambda a, b, alpha: a - b * alpha,
    "rsub": lambda a, b, alpha: b - a * alpha,
    "mul": lambda a, b: a * b,
    "neg": lambda a: -a,
    "maximum": larger,
    "minimum": smaller,
    "clamp_min": larger,
    "clamp_max": smaller,
}
ON_FLOATS: Formulas = {
    "div": lambda a, b: a / b,
    "abs": lambda a: a.intrinsic("fabs"),
    "sgn": lambda a: (a > 0).to(a.dtype) - (a < 0).to(a.dtype),
    "reciprocal": lambda a: 1 / a,
    "sqrt": lambda a: a.intrinsic("sqrt"),
    "rsqrt": lambda a: 1 / a.intrinsic("sqrt"),
    "pow": lambda a, b: a.intrinsic("pow", b),
    "addcmul": lambda a, b, c, value: (value * b).fma(c, a),
    "lerp": _lerp,
    "relu": lambda x: where(x < 0, 0, x),
    "threshold_backward": lambda grad, x, threshold: where(x <= threshold, 0, grad),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "leaky_relu_backward": lambda grad, x, slope, _: where(x > 0, grad, grad * slope),
    "sigmoid_backward": lambda grad, y: grad * y * (1 - y),
    "tanh_backward": lambda grad, y: grad * (-y).fma(y, 1),
}
ON_FLOAT32: Formulas = {
    "exp": exp,
    "log": log,
    "logaddexp": _logaddexp,
    "sigmoid": logistic,
    "tanh": tanh,
    "elu": lambda x, alpha, scale, steepness: where(
        x > 0, x * scale, alpha * scale * (exp(x * steepness) - 1)
    ),
    "elu_backward": _elu_backward,
    "gelu": lambda x: x * normal_cdf(x),
    "gelu_backward": lambda grad, x: grad * x.fma(normal_density(x), normal_cdf(x)),
    "silu": lambda x: x * logistic(x),
    "silu_backward": _silu_backward,
    "softplus": lambda x, beta, threshold: where(
        x * beta > threshold, x, log_of_one_plus(exp(x * beta)) / beta
    ),
    "softplus_backward": lambda grad, x, beta, threshold: where(
        x * beta > threshold, grad, grad * logistic(x * beta)
    ),
}
FORMULAS = CHOICES | ON_BOOLEANS | COMPARISONS | ON_NUMBERS | ON_FLOATS | ON_FLOAT32
