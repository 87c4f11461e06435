"""Lower ATen's arithmetic to scalar operations.

A lowering takes the ``Cells`` and then all of the operator's arguments in the order of its
schema. It returns the cells of the result, or a tuple of them; axes of size one may be left out.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.cells import MIXED, MIXES_ENVS, Cells
from trl_marl.envs.vmas.compiler.program import Untraceable

Lowering = Callable[..., Any]


def _direct(op: str) -> Lowering:
    return lambda c, *operands: c.apply(op, *operands)


def _bitwise(lowering: Lowering) -> Lowering:
    def on_booleans(c: Cells, *operands: Any) -> Any:
        if not all(isinstance(x, bool) or getattr(x, "dtype", 0) is torch.bool for x in operands):
            raise Untraceable("it works on the bits of integers")
        return lowering(c, *operands)

    return on_booleans


def _either(logic: str, arithmetic: str) -> Lowering:
    """torch adds booleans with ``or``, and multiplies them with ``and``."""

    def lowering(c: Cells, a: Tensor, b: Any, alpha: float = 1) -> np.ndarray:
        if a.dtype is torch.bool and getattr(b, "dtype", None) is torch.bool:
            return c.apply(logic, a, b)
        return c.apply(arithmetic, a, b if alpha == 1 else c.apply("mul", b, alpha))

    return lowering


def _xor(c: Cells, a: Any, b: Any) -> np.ndarray:
    return c.where(a, c.apply("not", b), c.map(c.program.truth, b))


def _remainder(c: Cells, a: Any, b: Any) -> np.ndarray:
    rest = c.apply("fmod", a, b)
    unlike = _xor(c, c.apply("lt", rest, 0), c.apply("lt", b, 0))
    return c.where(c.apply("and", rest, unlike), c.apply("add", rest, b), rest)


def _is_integer(x: Any) -> bool:
    return not x.is_floating_point() if isinstance(x, Tensor) else isinstance(x, int)


def _modulo(c: Cells, a: Any, b: Any) -> np.ndarray:
    if _is_integer(a) and _is_integer(b):  # As exact, and no call of the C library.
        return c.apply("sub", a, c.apply("mul", _divide(c, a, b, "floor"), b))
    return _remainder(c, a, b)


def _divide(c: Cells, a: Any, b: Any, rounding: str | None = None) -> np.ndarray:
    if rounding == "floor" and not (_is_integer(a) and _is_integer(b)):
        # The rounded quotient of 1 and 0.1 is 10, but the floor of the true one is 9.
        whole = c.apply("round", c.apply("div", c.apply("sub", a, _remainder(c, a, b)), b))
        by_infinity = c.apply("neg", c.apply("lt", c.apply("mul", a, b), 0))
        is_limit = c.apply(
            "and",
            c.apply("eq", c.apply("abs", b), math.inf),
            c.apply("eq", c.apply("sub", a, a), 0),
        )
        return c.where(b, c.where(is_limit, by_infinity, whole), c.apply("div", a, b))
    quotient = c.apply("div", a, b)
    return c.apply(rounding, quotient) if rounding else quotient


def _power(c: Cells, x: Any, exponent: Any) -> np.ndarray:
    if not isinstance(exponent, int | float) or exponent not in (0.5, 1, 2, 3, -1, -2):
        return c.apply("pow", x, exponent)
    if exponent == 0.5:
        return c.apply("sqrt", x)
    product = functools.reduce(lambda a, b: c.apply("mul", a, b), [c.of(x)] * abs(int(exponent)))
    return product if exponent > 0 else c.apply("div", 1, product)


def _clamp(c: Cells, x: Any, low: Any, high: Any = None) -> np.ndarray:
    x = x if low is None else c.map(c.program.maximum, x, low)
    return c.of(x) if high is None else c.map(c.program.minimum, x, high)


def _sign(c: Cells, x: Tensor) -> np.ndarray:
    return c.apply("sub", c.apply("lt", 0, x), c.apply("lt", x, 0))


def _logaddexp(c: Cells, a: Tensor, b: Tensor) -> np.ndarray:
    gap = c.apply("abs", c.apply("sub", a, b))
    if all(map(c.varies, (a, b))) or any(not c.varies(x) and x.isinf().any() for x in (a, b)):
        gap = c.where(c.apply("eq", a, b), 0, gap)  # Two infinities are no distance apart.
    return c.apply("add", c.map(c.program.maximum, a, b), c.apply("softplus_tail", gap))


def _nan_to_num(c: Cells, x: Tensor, nan: Any, high: Any, low: Any) -> np.ndarray:
    largest = torch.finfo(torch.float32).max
    y = c.where(c.apply("eq", x, math.inf), largest if high is None else high, x)
    y = c.where(c.apply("eq", x, -math.inf), -largest if low is None else low, y)
    return c.where(c.map(c.program.is_nan, x), nan or 0, y)


def _norm(c: Cells, x: Any, order: float | None = 2, dims: Any = None, *_: Any) -> np.ndarray:
    if order in (2, None) and len(c.lines(x, dims)) > 1:  # torch does not square a lone element.
        return c.apply("sqrt", c.total(c.apply("mul", x, x), dims))
    if order in (1, 2, None):
        return c.total(c.apply("abs", x), dims)
    if order == math.inf:
        return c.fold(c.program.maximum, c.apply("abs", x), dims)
    if order is not None and order > 0:
        return _power(c, c.total(_power(c, c.apply("abs", x), order), dims), 1 / order)
    raise Untraceable(f"it takes a norm of order {order}")


def reduced_axes(rest: tuple[Any, ...]) -> Any:
    """The axes of a reduction; overloads that reduce everything start with a dtype, or nothing."""
    return rest[0] if rest and isinstance(rest[0], int | list | tuple) else None


def _mean(c: Cells, x: Any, *rest: Any) -> np.ndarray:
    return c.apply("div", c.total(x, reduced_axes(rest)), len(c.lines(x, reduced_axes(rest))))


def _variance(c: Cells, x: Tensor, dims: Any, correction: Any, _: bool) -> np.ndarray:
    lines = np.stack(c.lines(x, dims))
    deviations = c.apply("sub", lines, _mean(c, lines, 0))
    count = len(lines) - (1 if correction is None else correction)
    return c.apply("div", c.total(c.apply("mul", deviations, deviations), 0), count)


def for_one_env(c: Cells, op: str, cells: np.ndarray) -> int:
    """The node of ``and`` or ``or`` over one env's part of ``cells`` ``[n]``."""
    combine = functools.partial(c.program, op)
    first, second = (c.fold(combine, cells[(cells & 3) != env], 0) >> 2 for env in (2, 1))
    if first != second:
        raise Untraceable(MIXES_ENVS)
    return int(first)


def _quantifier(op: str) -> Lowering:
    def lowering(c: Cells, x: Tensor, *rest: Any) -> np.ndarray:
        combine = functools.partial(c.program, op)
        lines = c.lines(c.map(c.program.truth, x), reduced_axes(rest))
        cells = np.stack(lines).ravel()
        if lines[0].size > 1 or np.bitwise_or.reduce(cells & 3) != MIXED:
            return c.fold(combine, np.stack(lines), 0)
        # One answer for the whole batch: it may feed an assertion, and nothing else.
        node = c.program.node(f"{op} over envs", (for_one_env(c, op, cells),), True)
        return np.array(4 * node + MIXED)

    return lowering


def _comes_first(c: Cells, a: np.ndarray, b: np.ndarray, descending: bool) -> np.ndarray:
    """Whether ``a`` is strictly before ``b`` in torch's order, where NaN is the largest."""
    a, b = (b, a) if descending else (a, b)
    only_b_is_nan = c.apply("and", c.map(c.program.is_nan, b), c.apply("eq", a, a))
    return c.apply("or", c.apply("lt", a, b), only_b_is_nan)


def _extreme(c: Cells, x: Tensor, dims: Any, largest: bool) -> tuple[np.ndarray, np.ndarray]:
    """The value and the first index of the extreme; a NaN wins either way."""
    best, *others = c.lines(x, dims)
    index = np.broadcast_to(c.of(0), best.shape)
    for position, line in enumerate(others, 1):
        better = c.apply("lt", best, line) if largest else c.apply("lt", line, best)
        is_nan = c.map(c.program.is_nan, line)
        first_nan = c.apply("and", is_nan, c.apply("eq", best, best))
        index = c.where(c.apply("or", better, first_nan), position, index)
        best = c.where(c.apply("or", better, is_nan), line, best)
    return best, index


def _min_or_max(largest: bool) -> Lowering:
    def lowering(c: Cells, x: Tensor, dim: Any = None, *_: Any) -> Any:
        if isinstance(dim, Tensor):
            return c.map(c.program.maximum if largest else c.program.minimum, x, dim)
        found = _extreme(c, x, dim, largest)
        return found[0] if dim is None else found

    return lowering


def sorted_along(c: Cells, x: Any, dim: int, descending: bool, keep: int | None = None) -> Any:
    """A stable sort: each element goes to the place given by how many come before it."""
    lines = c.lines(x, dim)
    places = np.arange(len(lines))[:keep]
    wanted = np.stack([c.of(int(place)) for place in places]).reshape(-1, *[1] * lines[0].ndim)
    values = indices = c.of(0)
    for i, line in enumerate(lines):
        rank = c.of(0)
        for j, other in enumerate(lines):
            if j != i:
                ahead = _comes_first(c, *((line, other) if j < i else (other, line)), descending)
                rank = c.apply("add", rank, c.apply("not", ahead) if j < i else ahead)
        here = c.apply("eq", np.broadcast_to(rank, line.shape), wanted)
        values, indices = c.where(here, line, values), c.where(here, i, indices)
    return np.moveaxis(values, 0, dim), np.moveaxis(indices, 0, dim)


def _sort(c: Cells, x: Tensor, *rest: Any) -> Any:
    return sorted_along(c, x, *rest[-2:])


def _running(op: str) -> Lowering:
    def lowering(c: Cells, x: Tensor, dim: int, _: Any) -> np.ndarray:
        return np.stack(
            [*itertools.accumulate(c.lines(x, dim), functools.partial(c.apply, op))], dim
        )

    return lowering


def _softmax(c: Cells, x: Tensor, dim: int, _: bool) -> np.ndarray:
    lines = np.stack(c.lines(x, dim))
    weights = c.apply("exp", c.apply("sub", lines, c.fold(c.program.maximum, lines, 0)))
    return np.moveaxis(c.apply("div", weights, c.total(weights, 0)), 0, dim)


def _cdist(c: Cells, a: Tensor, b: Tensor, order: float = 2, *_: Any) -> np.ndarray:
    return _norm(c, c.apply("sub", c.of(a)[..., None, :], c.of(b)[..., None, :, :]), order, -1)


def _lerp(c: Cells, a: Tensor, b: Tensor, weight: Any) -> np.ndarray:
    return c.apply("add", a, c.apply("mul", weight, c.apply("sub", b, a)))


def _convert(c: Cells, x: Any, dtype: torch.dtype | None) -> np.ndarray:
    to_integer = dtype is not None and not dtype.is_floating_point and dtype is not torch.bool
    return c.apply("trunc", x) if to_integer and not _is_integer(x) else c.of(x).copy()


_SAME_NAME = """fmod atan2 neg abs sqrt floor trunc sin cos tan asin acos atan tanh exp log log2
    log10 lt le eq"""

ARITHMETIC: dict[str, Lowering] = {
    **{name: _direct(name) for name in _SAME_NAME.split()},
    **{f"logical_{op}": _direct(op) for op in ("and", "or", "not")},
    **{f"bitwise_{op}": _bitwise(_direct(op)) for op in ("and", "or", "not")},
    "logical_xor": _xor,
    "bitwise_xor": _bitwise(_xor),
    "add": _either("or", "add"),
    "mul": _either("and", "mul"),
    "sub": lambda c, a, b, alpha: c.apply("sub", a, c.apply("mul", b, alpha)),
    "rsub": lambda c, a, b, alpha: c.apply("sub", b, c.apply("mul", a, alpha)),
    "div": _divide,
    "floor_divide": lambda c, a, b: _divide(c, a, b, "floor"),
    "remainder": _modulo,
    "reciprocal": lambda c, x: c.apply("div", 1, x),
    "rsqrt": lambda c, x: c.apply("div", 1, c.apply("sqrt", x)),
    "pow": _power,
    "round": lambda c, x: c.apply("round", x),
    "ceil": lambda c, x: c.apply("neg", c.apply("floor", c.apply("neg", x))),
    "gt": lambda c, a, b: c.apply("lt", b, a),
    "ge": lambda c, a, b: c.apply("le", b, a),
    "ne": lambda c, a, b: c.apply("not", c.apply("eq", a, b)),
    "isnan": lambda c, x: c.map(c.program.is_nan, x),
    "isinf": lambda c, x: c.apply("eq", c.apply("abs", x), math.inf),
    "sign": _sign,
    "sgn": _sign,
    "minimum": lambda c, a, b: c.map(c.program.minimum, a, b),
    "maximum": lambda c, a, b: c.map(c.program.maximum, a, b),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda c, x, high: _clamp(c, x, None, high),
    "relu": lambda c, x: _clamp(c, x, 0),
    "sigmoid": lambda c, x: c.apply("div", 1, c.apply("add", c.apply("exp", c.apply("neg", x)), 1)),
    "deg2rad": lambda c, x: c.apply("mul", x, math.pi / 180),
    "rad2deg": lambda c, x: c.apply("mul", x, 180 / math.pi),
    "logaddexp": _logaddexp,
    "nan_to_num": _nan_to_num,
    "lerp": _lerp,
    "where": lambda c, condition, a, b: c.where(condition, a, b),
    "masked_fill": lambda c, x, mask, value: c.where(mask, _convert(c, value, x.dtype), x),
    "_to_copy": lambda c, x, dtype, *_: _convert(c, x, dtype),
    "copy": lambda c, x, source, _: np.broadcast_to(_convert(c, source, x.dtype), x.shape),
    "fill": lambda c, x, value: _convert(c, value, x.dtype),
    "zero": lambda c, x: c.of(0),
    "sum": lambda c, x, *rest: c.total(x, reduced_axes(rest)),
    "prod": lambda c, x, *rest: c.fold(functools.partial(c.program, "mul"), x, reduced_axes(rest)),
    "mean": _mean,
    "var": _variance,
    "std": lambda c, *args: c.apply("sqrt", _variance(c, *args)),
    "any": _quantifier("or"),
    "all": _quantifier("and"),
    "_is_all_true": _quantifier("and"),
    "min": _min_or_max(False),
    "max": _min_or_max(True),
    "amin": lambda c, x, dims, _: c.fold(c.program.minimum, x, dims),
    "amax": lambda c, x, dims, _: c.fold(c.program.maximum, x, dims),
    "argmin": lambda c, x, dim, _: _extreme(c, x, dim, False)[1],
    "argmax": lambda c, x, dim, _: _extreme(c, x, dim, True)[1],
    "sort": _sort,
    "cumsum": _running("add"),
    "cumprod": _running("mul"),
    "_softmax": _softmax,
    "linalg_vector_norm": _norm,
    "_cdist_forward": _cdist,
}
