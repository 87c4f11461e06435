"""From a task's settings to its environment."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torchrl.envs import EnvBase

from trl_marl.config.convert import convert, settings_of
from trl_marl.config.load import load_task
from trl_marl.config.schema import Config
from trl_marl.config.support import action_kinds
from trl_marl.config.task import EXTERNAL_KINDS, TaskConfig
from trl_marl.run.machine import choose_device
from trl_marl.team import ActionKind

logger = logging.getLogger(__name__)

_MOST_EVALUATION_ENVS = 1024
_ENVS_THAT_SHARE_A_RESET = 10


def make_env(
    task: str,
    *,
    num_envs: int = 1,
    seed: int = 0,
    device: str | torch.device = "cpu",
    compile: bool | Literal["auto"] = False,
    actions: str = "auto",
    max_steps: int | None = None,
    scenario: str | Path | None = None,
    factory: str | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> EnvBase:
    """A TorchRL env with batch size ``[num_envs]``, with the defaults that training uses.

    Args:
        task: ``vmas/NAME``, ``game/NAME``, ``pettingzoo/NAME``, ``gymnasium/NAME`` or
            ``KIND/custom``.
        num_envs: copies of the task.
        seed: of the env's own random stream.
        device: ``cpu``, ``cuda[:N]`` or ``auto``.
        compile: whether to compile the VMAS simulator.
        actions: ``auto`` (continuous if the task allows it), ``continuous``, ``discrete`` or
            ``multidiscrete``.
        max_steps: the time limit, in place of the task's.
        scenario: the ``.py`` file of ``vmas/custom``.
        factory: ``FILE.py:NAME`` or ``module:NAME``, for the other custom tasks.
        kwargs: arguments of the scenario or factory, on top of the task's.
    """
    settings = load_task(
        task,
        compile=compile,
        max_steps=max_steps,
        scenario=None if scenario is None else str(scenario),
        factory=factory,
        kwargs=kwargs,
    )
    given = {"num_envs": num_envs, "seed": seed, "actions": actions}
    checked = {key: convert(value, settings_of(Config)[key], key) for key, value in given.items()}
    return build_env(settings, device=choose_device(device), compile=settings.compile, **checked)


def env_from_config(
    config: Config, *, num_envs: int, seed: int, compile: bool | Literal["auto"] = False
) -> EnvBase:
    """An env of a run's task, with the kind of actions that the run's algorithm takes."""
    return build_env(
        config.task,
        num_envs=num_envs,
        seed=seed,
        device=config.device,
        compile=compile,
        actions=config.actions,
        prefer=action_kinds(config.algo),
    )


def build_env(
    task: TaskConfig,
    *,
    compile: bool | Literal["auto"],
    prefer: tuple[ActionKind, ...] = get_args(ActionKind),
    **settings: Any,
) -> EnvBase:
    """Call the builder of the task's kind; only its libraries are imported."""
    settings |= {"prefer": prefer, "max_steps": task.max_steps, "kwargs": dict(task.kwargs)}
    env: EnvBase
    if task.kind == "vmas":
        from trl_marl.envs.vmas import make_vmas_env

        env = make_vmas_env(task.scenario or task.short_name, compile=compile, **settings)
    elif task.kind == "game":
        from trl_marl.envs.games import make_game

        env = make_game(task.short_name, **settings)
    else:
        from trl_marl.envs.external import make_external_env

        kind: Any = task.kind
        workers = min(task.workers, settings["num_envs"])
        env = make_external_env(
            kind, task.short_name, factory=task.factory, workers=workers, **settings
        )
    if task.teams is not None:
        env.teams = task.teams
    return env


def announce_code(task: TaskConfig) -> None:
    """Say which code a config is about to run: the config may be a stranger's."""
    if source := task.scenario or task.factory:
        logger.warning("Importing %s, which this run names as its task.", source)


def evaluation_batch(config: Config, episodes: int, shares_episode_state: bool) -> int:
    """How many of an evaluation's episodes are played side by side."""
    if shares_episode_state:
        return min(episodes, _ENVS_THAT_SHARE_A_RESET)
    external = config.task.kind in EXTERNAL_KINDS  # Each copy costs as much as the first.
    return min(episodes, config.num_envs if external else _MOST_EVALUATION_ENVS)


class EvaluationEnvs:
    """Builds the env that plays a number of episodes of a run's task, once for each size."""

    def __init__(self, config: Config, compile: bool, shares_episode_state: bool | None) -> None:
        self._config, self._compile = config, compile
        self._shared = shares_episode_state  # None: ask the first env.
        self._built: dict[int, EnvBase] = {}

    def __call__(self, episodes: int) -> EnvBase:
        if self._shared is None:
            env = self._env(evaluation_batch(self._config, episodes, False))
            self._shared = bool(getattr(env, "shares_episode_state", False))
        return self._env(evaluation_batch(self._config, episodes, self._shared))

    def _env(self, size: int) -> EnvBase:
        if size not in self._built:
            envs_logger = logging.getLogger("trl_marl.envs")
            level = envs_logger.level
            envs_logger.setLevel(logging.WARNING)  # It would repeat what the training env said.
            try:
                self._built[size] = env_from_config(
                    self._config, num_envs=size, seed=0, compile=self._compile
                )
            finally:
                envs_logger.setLevel(level)
        return self._built[size]
