import json
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_marl.errors import UsageError
from trl_marl.experiments import statistics
from trl_marl.experiments.comparison import STATISTICS

scipy_stats = pytest.importorskip("scipy.stats")

CASES = json.loads(Path(__file__).with_name("rliable_reference.json").read_text())["cases"]
RESAMPLES = 20000
scores = st.lists(st.integers(-20, 20).map(float), min_size=1, max_size=6)


def assert_matches(ours, theirs, tolerance):
    """Values are exact. Intervals come from other random draws, and agree to `tolerance`."""
    np.testing.assert_allclose(ours.value, theirs[0], rtol=1e-12)
    np.testing.assert_allclose([ours.low, ours.high], theirs[1:], atol=tolerance)


@pytest.mark.parametrize("name", STATISTICS)
@pytest.mark.parametrize("case", CASES)
def test_aggregates_match_rliable(case, name):
    ours = statistics.estimate(STATISTICS[name], case["first"], resamples=RESAMPLES)
    _, low, high = case[name]
    assert_matches(ours, case[name], 0.03 * (high - low))


@pytest.mark.parametrize("case", CASES)
def test_profile_matches_rliable(case):
    ours = statistics.performance_profile(case["first"], case["thresholds"], resamples=RESAMPLES)
    assert_matches(ours, case["profile"], 0.021)


@pytest.mark.parametrize("case", CASES)
def test_probability_of_improvement_matches_rliable(case):
    ours = statistics.probability_of_improvement(case["first"], case["second"], resamples=RESAMPLES)
    assert_matches(ours, case["improvement"], 0.015)


@given(st.lists(scores, min_size=1, max_size=3))
def test_interquartile_mean_weighs_tasks_equally(tasks):
    # Repeating scores until all tasks have as many makes their weights equal.
    runs = sum(map(len, tasks))
    copies = runs * math.lcm(*map(len, tasks))
    repeated = np.sort(np.concatenate([np.repeat(task, copies // len(task)) for task in tasks]))
    cut = len(repeated) // runs * (runs // 4)
    expected = repeated[cut : len(repeated) - cut].mean()
    ours = statistics.interquartile_mean([np.array(task) for task in tasks])
    assert ours == pytest.approx(expected, abs=1e-9)


@given(scores, scores)
def test_probability_of_improvement_is_mann_whitney_u(first, second):
    u = scipy_stats.mannwhitneyu(first, second, method="exact").statistic
    ours = statistics.probability_of_improvement([first], [second], resamples=2)
    assert ours.value == pytest.approx(u / (len(first) * len(second)))


def test_a_task_with_one_seed_gives_no_interval():
    value, low, high = statistics.estimate(statistics.mean, [[1.0], [2.0, 4.0]])
    assert value == 2
    assert np.isnan(low) and np.isnan(high)


def test_intervals_repeat_and_leave_the_global_generator_alone():
    np.random.seed(1)
    results = [statistics.estimate(statistics.mean, CASES[2]["first"]) for _ in range(2)]
    assert results[0] == results[1]
    assert np.random.rand() == np.random.RandomState(1).rand()


@pytest.mark.parametrize("bad", [[], [[]], [1.0, 2.0]])
def test_scores_of_the_wrong_shape_are_refused(bad):
    with pytest.raises(UsageError, match="for each task"):
        statistics.estimate(statistics.mean, bad)
