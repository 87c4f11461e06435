"""Sweeps, and the comparison of their runs."""

from trl_marl.experiments.comparison import Comparison
from trl_marl.experiments.results import load_runs

__all__ = ["Comparison", "load_runs"]
