"""Regenerate rliable_reference.json, rliable's answers for the scores that it also holds.

rliable does not import beside pandas 3, so it gets an environment of its own:

    python -m venv rliable-env && rliable-env/bin/pip install rliable==1.2.0 "pandas<3"
    rliable-env/bin/python tests/experiments/rliable_reference.py
"""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
from rliable import library, metrics

THRESHOLDS = [0.2, 0.4, 0.5, 0.6, 0.8]


def answers(runs, tasks, generator):
    # Tasks differ in difficulty, so an unstratified bootstrap gives much wider intervals.
    # Rounding makes ties, among the scores and with the thresholds.
    level = np.linspace(0.2, 0.8, tasks)
    first = (level + generator.normal(0, 0.1, (runs, tasks))).round(2)
    second = (level + generator.normal(-0.04, 0.15, (runs, tasks))).round(2)
    result = {"first": first.T.tolist(), "second": second.T.tolist(), "thresholds": THRESHOLDS}

    def store(name, estimates):
        value, interval = (np.asarray(part["scores"]).squeeze() for part in estimates)
        result[name] = [value.tolist(), *interval.tolist()]

    for name in ("iqm", "mean", "median"):
        function = getattr(metrics, f"aggregate_{name}")
        store(name, library.get_interval_estimates({"scores": first}, function, reps=20000))
    store("profile", library.create_performance_profile({"scores": first}, THRESHOLDS, reps=5000))
    improvement = metrics.probability_of_improvement
    pair = {"scores": (first, second)}
    store("improvement", library.get_interval_estimates(pair, improvement, reps=3000))
    return result


if __name__ == "__main__":
    np.random.seed(0)  # rliable resamples with the global generator.
    generator = np.random.default_rng(0)
    cases = [answers(runs, tasks, generator) for runs, tasks in [(3, 2), (5, 3), (10, 5)]]
    text = json.dumps({"rliable": version("rliable"), "cases": cases})
    Path(__file__).with_suffix(".json").write_text(text + "\n")
