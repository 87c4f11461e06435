"""Run a recipe's parts without a run folder, and keep them."""

import contextlib
import importlib
from types import SimpleNamespace
from unittest import mock

from trl_marl import build
from trl_marl.config import load_config

TINY = ["task=game/mixed", "num_envs=8", "algo.steps=10", "threads=1", "device=cpu", "out=unused"]
ROLLOUTS = ("on_policy", "mat", "pqn")
TINY_REPLAY = ["algo.warm_up=0", "algo.updates=2", "algo.buffer_size=800"]


def run_recipe(algo, settings="", iterations=2):
    """The parts that the recipe hands to the run, and the metrics of each iteration."""
    on_policy = load_config([f"algo={algo}", "task=game/mixed"]).algo.recipe in ROLLOUTS
    tiny = TINY + (["algo.epochs=1", "algo.minibatches=2"] if on_policy else TINY_REPLAY)
    config = load_config([f"algo={algo}", *tiny, *settings.split()])
    kept = SimpleNamespace(metrics=[])

    class Iterations(contextlib.nullcontext):
        progress, frames, log = 0.25, 1000, kept.metrics.append

        def __init__(self, _, **parts):
            super().__init__(self)
            vars(kept).update(parts)

        def __iter__(self):
            return (kept.collector.rollout() for _ in range(iterations))

    with mock.patch.object(build, "run", Iterations):
        importlib.import_module(f"trl_marl.recipes.{config.algo.recipe}").train(config)
    return kept
