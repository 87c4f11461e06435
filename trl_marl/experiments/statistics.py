"""The statistics of Agarwal et al. (2021), "Deep RL at the Edge of the Statistical Precipice".

Scores come as one array for each task, `[..., seeds]`. Tasks may have different numbers of seeds
and still weigh the same, so that a lost run does not shift a result towards the other tasks.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from trl_marl.errors import UsageError, import_extra

Scores = Sequence[np.ndarray]
RESAMPLES = 2000
CONFIDENCE = 0.95


class Estimate(NamedTuple):
    """A statistic and the ends of its 95% interval, which are NaN if a task has one seed."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interquartile_mean(scores: Scores) -> np.ndarray:
    """The mean of all runs but the lowest and highest quarter, each rounded down to whole runs."""
    pooled = np.concatenate(scores, axis=-1)
    sizes = [task.shape[-1] for task in scores]
    runs = sum(sizes)
    weights = np.repeat([runs / (len(sizes) * size) for size in sizes], sizes)
    order = pooled.argsort(axis=-1)
    # Laid end to end in order of score, the runs cover [0, runs]; keep what lies in the middle.
    cut = runs // 4
    ends = weights[order].cumsum(axis=-1)
    kept = ends.clip(cut, runs - cut) - (ends - weights[order]).clip(cut, runs - cut)
    return (np.take_along_axis(pooled, order, axis=-1) * kept).sum(axis=-1) / (runs - 2 * cut)


def mean(scores: Scores) -> np.ndarray:
    """The mean over tasks of each task's mean."""
    return np.mean([task.mean(axis=-1) for task in scores], axis=0)


def median(scores: Scores) -> np.ndarray:
    """The median over tasks of each task's mean."""
    return np.median([task.mean(axis=-1) for task in scores], axis=0)


def estimate(
    statistic: Callable[[Scores], np.ndarray],
    scores: Sequence[ArrayLike],
    *,
    resamples: int = RESAMPLES,
) -> Estimate:
    """A statistic with its stratified percentile bootstrap interval: seeds are redrawn by task.

    The draws come from a generator of their own with a fixed seed, so a report repeats exactly.
    """
    tasks = [np.asarray(task, dtype=float) for task in scores]
    if not tasks or any(task.ndim == 0 or task.size == 0 for task in tasks):
        raise UsageError("Give the scores as one non-empty array for each task: [[1, 2], [3, 4]].")
    value = statistic(tasks)
    if min(task.shape[-1] for task in tasks) < 2:
        # One seed resamples to itself, which would pass for certainty.
        return Estimate(value, value * np.nan, value * np.nan)
    result = import_extra("scipy.stats", "report").bootstrap(
        tasks,
        lambda *drawn, axis: statistic(drawn),
        vectorized=True,
        axis=-1,
        n_resamples=resamples,
        batch=500,
        confidence_level=CONFIDENCE,
        method="percentile",
        rng=np.random.default_rng(0),
    )
    return Estimate(value, *result.confidence_interval)


def performance_profile(
    scores: Sequence[ArrayLike], thresholds: ArrayLike, *, resamples: int = RESAMPLES
) -> Estimate:
    """The fraction of runs that score above each threshold, `[thresholds]`."""
    column = np.asarray(thresholds, dtype=float)[:, None]
    return estimate(mean, [np.asarray(task) > column for task in scores], resamples=resamples)


def probability_of_improvement(
    first: Sequence[ArrayLike], second: Sequence[ArrayLike], *, resamples: int = RESAMPLES
) -> Estimate:
    """The chance that a run of `first` beats one of `second` on a random task; ties count half."""
    if len(first) != len(second):
        raise UsageError(f"Compare on the same tasks: got {len(first)} and {len(second)} tasks.")

    def chance(both: Scores) -> np.ndarray:
        pairs = zip(both[: len(first)], both[len(first) :], strict=True)
        signs = [np.sign(x[..., :, None] - y[..., None, :]).mean(axis=(-2, -1)) for x, y in pairs]
        return (np.mean(signs, axis=0) + 1) / 2

    return estimate(chance, [*first, *second], resamples=resamples)
