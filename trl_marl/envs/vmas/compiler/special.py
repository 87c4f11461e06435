"""Lower the special functions to ``exp``, ``log`` and arithmetic."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trl_marl.envs.vmas.compiler.cells import Cells
from trl_marl.envs.vmas.compiler.operators import Lowering

#: log(erfc(z) / t) + z^2 in powers of t = 2 / (2 + z): Chebyshev interpolation for z up to 11.
_ERFC = (-1.26547553, 0.999213058, 0.381488547, 0.0599563424, -0.0751989287, 0.066837779,
         -0.877499819, 1.2951184, -0.740447491, 0.156007702)  # fmt: skip
_SLOPE = 2 / math.sqrt(math.pi)  # of erf at 0
_ERF_SERIES = [_SLOPE * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(6)]
_WINITZKI = 0.147  # the constant of his approximation of erfinv, which is good to 0.2%


def _polynomial(c: Cells, coefficients: Sequence[float], x: Any) -> np.ndarray:
    total = c.of(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = c.apply("add", c.apply("mul", total, x), coefficient)
    return total


def _odd(c: Cells, x: Any, of_size: Any) -> np.ndarray:
    return c.where(c.apply("lt", x, 0), c.apply("neg", of_size), of_size)


def _log1p(c: Cells, x: Any) -> np.ndarray:
    """The quotient cancels the rounding of the sum."""
    total = c.apply("add", x, 1)
    kept, log = c.apply("sub", total, 1), c.apply("log", total)
    corrected = c.where(c.apply("eq", kept, x), log, c.apply("mul", log, c.apply("div", x, kept)))
    return c.where(c.apply("eq", total, 1), x, corrected)


def _expm1(c: Cells, x: Any) -> np.ndarray:
    near_zero = _polynomial(c, [0, *(1 / math.factorial(n) for n in range(1, 9))], x)
    is_small = c.apply("lt", c.apply("abs", x), 0.5)
    return c.where(is_small, near_zero, c.apply("sub", c.apply("exp", x), 1))


def _tail(c: Cells, z: Any) -> np.ndarray:
    """erfc, for z >= 0."""
    t = c.apply("div", 2, c.apply("add", z, 2))
    exponent = c.apply("sub", _polynomial(c, _ERFC, t), c.apply("mul", z, z))
    return c.apply("mul", t, c.apply("exp", exponent))


def _erfc(c: Cells, x: Any) -> np.ndarray:
    tail = _tail(c, c.apply("abs", x))
    return c.where(c.apply("lt", x, 0), c.apply("sub", 2, tail), tail)


def _erf(c: Cells, x: Any) -> np.ndarray:
    size = c.apply("abs", x)
    series = c.apply("mul", x, _polynomial(c, _ERF_SERIES, c.apply("mul", x, x)))
    return c.where(c.apply("lt", size, 0.5), series, _odd(c, x, c.apply("sub", 1, _tail(c, size))))


def _erfinv(c: Cells, y: Any) -> np.ndarray:
    size = c.apply("abs", y)
    log = c.apply("add", _log1p(c, size), _log1p(c, c.apply("neg", size)))
    half = c.apply("add", c.apply("mul", log, 0.5), 2 / (math.pi * _WINITZKI))
    under = c.apply("sub", c.apply("mul", half, half), c.apply("div", log, _WINITZKI))
    x = c.apply("sqrt", c.apply("abs", c.apply("sub", c.apply("sqrt", under), half)))
    for _ in range(3):  # Newton's steps
        in_tail = c.apply("sub", c.apply("sub", 1, size), _tail(c, x))
        excess = c.where(c.apply("lt", size, 0.5), c.apply("sub", _erf(c, x), size), in_tail)
        run = c.apply("div", c.apply("exp", c.apply("mul", x, x)), _SLOPE)
        x = c.apply("sub", x, c.apply("mul", excess, run))
    return _odd(c, y, c.where(c.apply("eq", size, 1), math.inf, x))


def _hyperbolic(c: Cells, x: Any, is_odd: bool) -> np.ndarray:
    up, down = _expm1(c, x), _expm1(c, c.apply("neg", x))
    half = c.apply("mul", c.apply("sub" if is_odd else "add", up, down), 0.5)
    return half if is_odd else c.apply("add", half, 1)


def _asinh(c: Cells, x: Any) -> np.ndarray:
    size = c.apply("abs", x)
    inverse = c.apply("div", 1, size)
    rest = c.apply("div", size, c.apply("add", inverse, _hypot(c, 1, inverse)))
    return _odd(c, x, _log1p(c, c.apply("add", size, rest)))


def _acosh(c: Cells, x: Any) -> np.ndarray:
    above = c.apply("sub", x, 1)
    root = c.apply("mul", c.apply("sqrt", above), c.apply("sqrt", c.apply("add", x, 1)))
    return _log1p(c, c.apply("add", above, root))


def _atanh(c: Cells, x: Any) -> np.ndarray:
    return c.apply("mul", c.apply("sub", _log1p(c, x), _log1p(c, c.apply("neg", x))), 0.5)


def _hypot(c: Cells, a: Any, b: Any) -> np.ndarray:
    a, b = c.apply("abs", a), c.apply("abs", b)
    large, small = c.map(c.program.maximum, a, b), c.map(c.program.minimum, a, b)
    ratio = c.where(c.apply("eq", large, 0), 0, c.apply("div", small, large))
    root = c.apply("sqrt", c.apply("add", c.apply("mul", ratio, ratio), 1))
    is_endless = c.apply("or", c.apply("eq", a, math.inf), c.apply("eq", b, math.inf))
    return c.where(is_endless, math.inf, c.apply("mul", large, root))


SPECIAL: dict[str, Lowering] = {
    "log1p": _log1p,
    "expm1": _expm1,
    "exp2": lambda c, x: c.apply("pow", 2, x),
    "erf": _erf,
    "erfc": _erfc,
    "erfinv": _erfinv,
    "sinh": lambda c, x: _hyperbolic(c, x, is_odd=True),
    "cosh": lambda c, x: _hyperbolic(c, x, is_odd=False),
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
    "hypot": _hypot,
}
