"""From a task's settings to its environment."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torchrl.envs import EnvBase

from trl_marl.config.convert import convert, settings_of
from trl_marl.config.load import load_task
from trl_marl.config.schema import Config
from trl_marl.config.support import common_kinds, reads_state
from trl_marl.config.task import TaskConfig
from trl_marl.run.machine import choose_device
from trl_marl.team import ActionKind, Roster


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
        task: ``vmas/NAME``, ``game/NAME``, ``jaxmarl/NAME``, ``mamujoco/NAME``,
            ``pettingzoo/NAME``, ``gymnasium/NAME`` or ``KIND/custom``.
        num_envs: copies of the task.
        seed: of the env's own random stream.
        device: ``cpu``, ``cuda[:N]`` or ``auto``.
        compile: whether to compile the VMAS simulator.
        actions: ``auto`` (continuous if the task allows it), ``continuous``, ``discrete`` or
            ``multidiscrete``.
        max_steps: the time limit, in place of the task's.
        scenario: ``FILE.py``, ``FILE.py:NAME`` or ``module:NAME``, for ``vmas/custom``.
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
    config: Config,
    *,
    num_envs: int,
    seed: int,
    compile: bool | Literal["auto"] = False,
    training: bool = True,
) -> EnvBase:
    """An env of a run's task, with the kind of actions that the run's algorithm takes.

    Args:
        training: false for an env that is only played, to evaluate or film a policy.
    """
    return build_env(
        config.task,
        num_envs=num_envs,
        seed=seed,
        device=config.device,
        compile=compile,
        actions=config.actions,
        prefer=common_kinds(config),
        training=training,
        needs_state=training and reads_state(config),
    )


def roster_of(config: Config) -> Roster:
    """The groups and teams of a run's task, from one copy on the CPU."""
    small = replace(config, device="cpu", task=replace(config.task, workers=0))
    with closing(env_from_config(small, num_envs=1, seed=config.seed)) as env:
        return Roster.from_env(env, config.task.teams, config.task.team_reward)


def build_env(
    task: TaskConfig,
    *,
    compile: bool | Literal["auto"],
    prefer: tuple[ActionKind, ...] = get_args(ActionKind),
    training: bool = True,
    needs_state: bool = True,
    **settings: Any,
) -> EnvBase:
    """Call the builder of the task's kind; only its libraries are imported."""
    settings |= {"prefer": prefer, "max_steps": task.max_steps, "kwargs": dict(task.kwargs)}
    env: EnvBase
    if task.kind == "vmas":
        from trl_marl.envs.vmas import make_vmas_env

        env = make_vmas_env(
            task.scenario or task.short_name,
            compile=compile,
            info=task.info,
            # Only training restarts episodes one by one.
            resets=task.resets if training else "vmas",
            isolated=not training,
            **settings,
        )
    elif task.kind == "game":
        from trl_marl.envs.games import make_game

        env = make_game(task.short_name, **settings)
    elif task.kind == "jaxmarl":
        from trl_marl.envs.jaxmarl import make_jaxmarl_env

        read: dict[str, Any] = {"info": task.info, "state": task.state, "teams": task.teams}
        env = make_jaxmarl_env(task.short_name, factory=task.factory, **read, **settings)
    else:
        from trl_marl.envs.external import make_external_env

        kind: Any = task.kind
        workers = min(task.workers, settings["num_envs"])
        env = make_external_env(
            kind,
            task.short_name,
            factory=task.factory,
            workers=workers,
            info=task.info,
            state=task.state,
            needs_state=needs_state,
            shared_reward=task.shared_reward,
            teams=task.teams,
            **settings,
        )
    if task.teams is not None:
        env.teams = task.teams
    elif against := [name for name in env.group_map if name in task.opponents]:
        others = [name for name in env.group_map if name not in against]
        env.teams = [others, against] if others else None
    return env
