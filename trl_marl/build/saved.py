"""Read a run folder: its config, its policy, and how well that policy does."""

from collections.abc import Sequence
from pathlib import Path

import torch
from tensordict.nn import TensorDictModuleBase

from trl_marl.build import training
from trl_marl.build.env import EvaluationEnvs, announce_code
from trl_marl.build.machine import choose_device
from trl_marl.config import Config, read_config
from trl_marl.config.text import parse_override
from trl_marl.errors import UsageError
from trl_marl.modules import TeamPolicy
from trl_marl.run import folder
from trl_marl.run.evaluation import Evaluation
from trl_marl.run.policies import read_policy

# What may change when a saved policy plays: where its task's code is now, and for how long.
TASK_SETTINGS = ("task.scenario", "task.factory", "task.max_steps", "eval.max_steps")


def open_run(
    run: str | Path, overrides: Sequence[str] = (), changeable: Sequence[str] = TASK_SETTINGS
) -> Config:
    """A run's config, with ``out`` set to where the folder is now.

    The ``overrides`` may touch only the settings and sections in ``changeable``.
    """
    for key, _ in map(parse_override, overrides):
        if not any(key == name or key.startswith(f"{name}.") for name in changeable):
            raise UsageError(
                f"'{key}' is fixed by the run. These can change: {', '.join(changeable)}."
            )
    path = Path(run).expanduser()
    folder.read_record(path)
    config = read_config(path / folder.CONFIG, overrides)
    config.out = str(path)
    return config


def load_policy(
    run: str | Path, device: str | torch.device = "cpu", *, best: bool = False
) -> TensorDictModuleBase:
    """A run's deterministic policy, with its normalisers inside. It runs no code of the run's.

    A recurrent policy needs the env that ``prepare_env(env, policy)`` returns.

    Args:
        run: the run folder.
        device: ``cpu``, ``cuda[:N]`` or ``auto``.
        best: take the policy that evaluated best, in place of the latest.
    """
    saved = read_policy(Path(run).expanduser(), best)
    if saved["description"] is None:
        raise UsageError(
            f"The policy of {run} holds a module of your own, which cannot be rebuilt from data. "
            f"Build it as its recipe does, and load the 'weights' entry of {folder.POLICY}."
        )
    try:
        policy = TeamPolicy.from_description(saved["description"])
        policy.load_state_dict(saved["weights"])
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"The policy of {run} does not match its description: {error}") from None
    return policy.to(choose_device(device)).requires_grad_(False).deterministic()


def evaluate(config: Config, episodes: int, seed: int, best: bool = False) -> Evaluation:
    """Play the policy of the run that ``open_run`` gave ``config`` for."""
    config.device = choose_device(config.device)
    policy = load_policy(str(config.out), config.device, best=best)
    announce_code(config.task)
    envs = EvaluationEnvs(config, compile=False, shares_episode_state=None)
    evaluator = training.evaluator(config, policy, envs, seed)
    try:
        return evaluator(episodes)
    finally:
        evaluator.close()
