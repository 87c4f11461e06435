"""Run the shipped recipes in this process, with no run folder, on settings that tests fix."""

import importlib
import warnings
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from trl_marl import build
from trl_marl.config import groups
from trl_marl.config.load import compose_config
from trl_marl.run.evaluation import Evaluator

ALGORITHMS = groups.names("algo")

# All that tuning may change in conf/. What makes an algorithm itself is left to its file.
FIXED = {
    "hidden": [32],
    "critic_hidden": [48],
    "activation": "relu",
    "critic_share_params": True,
    "agent_ids": False,
    "previous_action": False,
    "normalise_observations": False,
    "steps": 10,
    "gamma": 0.9,
    "lr": 0.01,
    "critic_lr": 0.01,
    "final_lr": 0.1,
    "adam_eps": 1e-8,
    "max_grad_norm": 10.0,
    "huber": None,
    "epochs": 3,
    "critic_epochs": 3,
    "minibatches": 1,
    "chunk_length": 10,
    "gae_lambda": 0.9,
    "value_clip": None,
    "entropy": 0.01,
    "log_std": -0.7,
    "normalise_advantages": True,
    "normalise_values": True,
    "updates": 2,
    "batch_size": 128,
    "batch_sequences": 32,
    "sequence_length": 5,
    "burn_in": 0,
    "n_step": 1,
    "td_lambda": None,
    "buffer_size": 20_000,
    "warm_up": 0,
    "reward_scaling": "none",
    "tau": 0.1,
    "target_period": None,
    "epsilon_start": 1.0,
    "epsilon_end": 0.3,
    "epsilon_frames": None,
    "noise": 0.3,
    "critic_head_start": 0,
    "estimator": "auto",
    "estimator_temperature": 1.0,
    "logit_regulariser": 0.02,
    "temperature": 0.02,
    "learn_temperature": True,
    "temperature_lr": 1e-3,
    "continuous_entropy": 1.0,
    "discrete_entropy": 0.2,
    "mixer_width": 8,
    "hypernetwork": 16,
    "double": True,
    "duelling": False,
    "fit": "all",
    "width": 16,
    "free_hidden": [32],
}
GRU = {"encoder": [], "memory": 16}


def configure(algo, game="mixed", *overrides, **settings):
    """``settings`` are bare names of any section. Nothing is refused for having no effect."""
    plain = ["preset=none", "device=cpu", "threads=1", "compile=false", "num_envs=16"]
    config = compose_config([f"algo={algo}", "task=game/match", *plain, *overrides])
    config.task.name = f"game/{game}"
    sections = (config.algo, config, config.task, config.model)
    fixed = FIXED | ({"td_lambda": 0.3} if config.algo.recipe == "pqn" else {})
    for name, value in (fixed | settings).items():
        owners = [section for section in sections if hasattr(section, name)]
        assert owners or name in fixed, f"{algo} has no setting {name}"
        if name not in settings and name == "n_step" and not hasattr(config.algo, "buffer_size"):
            continue  # On-policy, it would replace GAE.
        for section in owners[:1]:
            setattr(section, name, value)
    return config


class Trial(SimpleNamespace):
    """Stands in for ``build.run``: the recipe's parts, and the metrics of each iteration."""

    def __iter__(self):
        for done in range(self.iterations):
            self.batch, self.progress = self.collector.rollout(), done / self.iterations
            self.frames = (done + 1) * self.batch.numel()
            yield self.batch

    def log(self, metrics):
        self.metrics.append(metrics)

    def score(self, episodes=256):
        """The mean return of the deterministic policy."""
        env = self.collector.base_env
        return Evaluator(lambda _: env, self.policy, seed=1, max_steps=20)(episodes).mean_return


def run_recipe(config, iterations, before=None):
    """Train with the config's recipe. ``before(trial)`` sees the parts before the first batch."""
    trial = Trial(config=config, iterations=iterations, metrics=[])
    config.frames = max(iterations, 1) * config.num_envs * config.algo.steps

    @contextmanager
    def run(_, **parts):
        vars(trial).update(parts)
        if before:
            before(trial)
        yield trial

    with (
        mock.patch.object(build, "run", run),
        mock.patch("trl_marl.config.rules.unused", return_value=()),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "The agents of .* share weights")
        importlib.import_module(f"trl_marl.recipes.{config.algo.recipe}").train(config)
    return trial


def train(algo, game="mixed", *overrides, iterations=1, before=None, **settings):
    return run_recipe(configure(algo, game, *overrides, **settings), iterations, before)


def weights(module):
    return {name: x.detach().clone() for name, x in module.named_parameters()}


def moved(module, before, index=...):
    """Whether any weight, or any of the slice ``index`` of stacked weights, has changed."""
    return any((x[index] != before[name][index]).any() for name, x in module.named_parameters())
