"""Exponential, logarithm, tanh and the normal law of float32 vectors, without branches or calls."""

import math
from collections.abc import Sequence

import torch

from trl_marl.learners.codegen.ir import Vector, where

# x P(x^2) / Q(x^2), fitted for the least relative error up to 9, where tanh rounds to 1.
_TANH_ABOVE = (1.0, 0.133826871, 0.00349745751, 2.06358194e-05, 1.33842864e-08)
_TANH_BELOW = (1.0, 0.467160084, 0.0258843603, 0.000328851706, 7.79024739e-07)
_NORMAL_TAIL = (0.31938153, -0.356563782, 1.781477937, -1.821255978, 1.330274429)


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.alike(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.fma(x, coefficient)
    return total


def _clamped(x: Vector, low: float, high: float) -> Vector:
    """NaN stays."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def exp(x: Vector) -> Vector:
    """``2^k e^r`` with ``|r| <= log(2) / 2``. At the ends ``2^k`` becomes 0 and infinity."""
    x, rounder = _clamped(x, -88.0, 89.0), 1.5 * 2**23 + 127
    shifted = x.fma(1 / math.log(2), rounder)
    k, high = shifted - rounder, 0.693359375  # log(2) to so few bits that its multiples are exact
    r = k.fma(high - math.log(2), k.fma(-high, x))
    power = (shifted.bits_as(torch.int32) << 23).bits_as(torch.float32)
    return _polynomial(r, [1 / math.factorial(n) for n in range(8)]) * power


def log(x: Vector) -> Vector:
    """``k log(2) + log(m)`` with ``m`` near 1, and ``log(m) = 2 atanh((m - 1) / (m + 1))``."""
    denormal = x < torch.finfo(torch.float32).tiny
    bits = where(denormal, x * 2**23, x).bits_as(torch.int32)
    k = (bits - 0x3F3504F3) >> 23  # the bits of sqrt(1/2)
    m = (bits - (k << 23)).bits_as(torch.float32)
    s = (m - 1) / (m + 1)
    series = s * _polynomial(s * s, [2 / n for n in (1, 3, 5, 7, 9)])
    y = where(denormal, k - 23, k).to(torch.float32).fma(math.log(2), series)
    y = where(x.equals(0), -math.inf, where(x < math.inf, y, x))
    return where(x < 0, math.nan, y)


def log_of_one_plus(x: Vector) -> Vector:
    """For a finite ``x >= 0``; corrected for the digits that the sum loses."""
    total = 1 + x
    return log(total) + (x - (total - 1)) / total


def logistic(x: Vector) -> Vector:
    return 1 / (1 + exp(-x))


def normal_density(x: Vector) -> Vector:
    return exp(x * x * -0.5) * (2 * math.pi) ** -0.5


def normal_cdf(x: Vector) -> Vector:
    """To within 1e-7 (Abramowitz and Stegun 1964, 26.2.17)."""
    t = 1 / x.intrinsic("fabs").fma(0.2316419, 1)
    tail = normal_density(x) * t * _polynomial(t, _NORMAL_TAIL)
    return where(x < 0, tail, 1 - tail)


def tanh(x: Vector) -> Vector:
    square = x * x
    square = where(square < 81, square, 81)
    ratio = x * _polynomial(square, _TANH_ABOVE) / _polynomial(square, _TANH_BELOW)
    return _clamped(ratio, -1, 1)
