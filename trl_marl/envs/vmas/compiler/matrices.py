"""Lower the linear algebra of small matrices, which are the last two axes."""

from typing import Any

import numpy as np
from torch import Tensor

from trl_marl.envs.vmas.compiler.cells import Cells
from trl_marl.envs.vmas.compiler.operators import Lowering


def _matmul(c: Cells, a: Tensor, b: Tensor) -> np.ndarray:
    return c.total(c.apply("mul", c.of(a)[..., None], c.of(b)[..., None, :, :]), -2)


def _addmm(c: Cells, bias: Tensor, a: Tensor, b: Tensor, beta: float, alpha: float) -> np.ndarray:
    product = c.apply("mul", _matmul(c, a, b), alpha)
    return c.apply("add", product, c.apply("mul", bias, beta)) if beta else product


def _inner(c: Cells, a: Tensor, b: Tensor) -> np.ndarray:
    return c.total(c.apply("mul", a, b), -1)


def _rows(x: np.ndarray) -> list[np.ndarray]:
    return list(np.moveaxis(x, -2, 0))


def _stacked(rows: list[np.ndarray]) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*rows), -2)


def _substitute(c: Cells, a: np.ndarray, b: np.ndarray, upper: bool, unit: bool) -> np.ndarray:
    """Solve ``a x = b`` for a triangular ``a``."""
    rows, order = _rows(b), range(a.shape[-1])[:: -1 if upper else 1]
    for done, i in enumerate(order):
        for j in order[:done]:
            rows[i] = c.apply("sub", rows[i], c.apply("mul", a[..., i, j, None], rows[j]))
        rows[i] = rows[i] if unit else c.apply("div", rows[i], a[..., i, i, None])
    return _stacked(rows)


def _solve_triangular(
    c: Cells, a: Tensor, b: Tensor, upper: bool, left: bool, unit: bool
) -> np.ndarray:
    if left:
        return _substitute(c, c.of(a), c.of(b), upper, unit)
    return _substitute(c, c.of(a).mT, c.of(b).mT, not upper, unit).mT


def _first_failure(c: Cells, failures: list[np.ndarray]) -> np.ndarray:
    """LAPACK's status: 0, or the number of the first column that failed."""
    status = c.of(0)
    for number, failed in reversed(list(enumerate(failures, 1))):
        status = c.where(failed, number, status)
    return status


def _check(c: Cells, status: Any, *_: Any) -> tuple[()]:
    message = "A matrix of the scenario is singular, or is not positive definite."
    c.forbid(c.map(c.program.truth, status), message)
    return ()


def _cholesky(c: Cells, x: Tensor, upper: bool, checks: bool) -> tuple[np.ndarray, np.ndarray]:
    a = c.of(x).mT if upper else c.of(x)
    factor, failures = np.full(a.shape, c.of(0)), []
    for j in range(a.shape[-1]):
        column = a[..., j:, j]
        for k in range(j):
            known = c.apply("mul", factor[..., j:, k], factor[..., j, k, None])
            column = c.apply("sub", column, known)
        failures.append(c.apply("not", c.apply("lt", 0, column[..., :1]))[..., 0])
        factor[..., j : j + 1, j] = root = c.apply("sqrt", column[..., :1])
        factor[..., j + 1 :, j] = c.apply("div", column[..., 1:], root)
    status = _first_failure(c, [np.asarray(failed) for failed in failures])
    if checks:
        _check(c, status)
    return factor.mT if upper else factor, status


def _eliminate(c: Cells, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Make ``[a, b]`` upper triangular, with row swaps for the largest pivots; and their sign."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows = _rows(np.concatenate([np.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b)], -1))
    sign = c.of(1)
    for j in range(len(rows)):
        for i in range(j + 1, len(rows)):
            swaps = c.apply("lt", *(c.apply("abs", rows[k][..., j, None]) for k in (j, i)))
            rows[i], rows[j] = c.where(swaps, rows[j], rows[i]), c.where(swaps, rows[i], rows[j])
            sign = c.where(swaps, c.apply("neg", sign), sign)
        pivot = rows[j][..., j, None]
        for i in range(j + 1, len(rows)):
            share = c.where(pivot, c.apply("div", rows[i][..., j, None], pivot), 0)
            rows[i] = c.apply("sub", rows[i], c.apply("mul", share, rows[j]))
    return _stacked(rows), sign


def _solution(c: Cells, a: np.ndarray, b: np.ndarray, checks: bool) -> tuple[np.ndarray, ...]:
    size = a.shape[-1]
    pivots = _eliminate(c, a, a[..., :0])[0].diagonal(0, -2, -1)
    status = _first_failure(c, c.lines(c.apply("eq", pivots, 0), -1))
    if checks:
        _check(c, status)
    reduced, _ = _eliminate(c, a, b)
    return _substitute(c, reduced[..., :size], reduced[..., size:], True, False), status


def _solve(c: Cells, a: Tensor, b: Tensor, left: bool, checks: bool) -> tuple[Any, ...]:
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    matrix, given = c.of(a), c.of(b)[..., None] if is_vector else c.of(b)
    x, status = _solution(c, *((matrix, given) if left else (matrix.mT, given.mT)), checks)
    return x if left else x.mT, None, None, status  # The factors are only for the gradient.


def _inverse(c: Cells, a: Tensor, checks: bool) -> tuple[np.ndarray, ...]:
    return _solution(c, c.of(a), np.where(np.eye(a.shape[-1]), c.of(1), c.of(0)), checks)


def _determinant(c: Cells, a: Tensor) -> tuple[Any, ...]:
    reduced, result = _eliminate(c, c.of(a), c.of(a)[..., :0])
    for i in range(a.shape[-1]):
        result = c.apply("mul", result, reduced[..., i, i, None])
    return result, None, None


MATRICES: dict[str, Lowering] = {
    "mm": _matmul,
    "bmm": _matmul,
    "addmm": _addmm,
    "mv": _inner,
    "dot": _inner,
    "linalg_solve_triangular": _solve_triangular,
    "linalg_cholesky_ex": _cholesky,
    "linalg_inv_ex": _inverse,
    "_linalg_solve_ex": _solve,
    "_linalg_det": _determinant,
    "_linalg_check_errors": _check,
}
