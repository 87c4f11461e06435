"""Test a task, and what a config would do with it, without starting a run."""

import contextlib
from collections.abc import Sequence
from typing import get_args

import torch

from trl_marl import launch
from trl_marl.build.env import build_env
from trl_marl.commands import gpu_report
from trl_marl.config import load_config, support
from trl_marl.config.by_group import has_lineup
from trl_marl.config.code import announce_code, has_own_method
from trl_marl.config.compose import compose_config
from trl_marl.config.text import parse_override
from trl_marl.cuda import graphs
from trl_marl.envs.check import check_env
from trl_marl.run.machine import choose_device
from trl_marl.team import ActionKind, Roster


def _names_algo(key: str) -> bool:
    return key.startswith("groups.") and key.endswith((".algo", ".algo.name"))


def check(overrides: Sequence[str]) -> list[str]:
    """Print what the env's test finds, and give the algorithms that fit its actions."""
    keys = {parse_override(override)[0] for override in overrides}
    if "device" in keys and not keys & {"task", "task.name", "preset"}:
        overrides = ["task=vmas/navigation", *overrides]
    has_algo = bool(keys & {"algo", "algo.name", "preset"}) or any(map(_names_algo, keys))
    # A config needs some algorithm; one that the user did not name has no say below.
    stand_in = [] if has_algo else ["algo=mappo", "preset=none"]
    config = compose_config([*stand_in, "num_envs=8", *overrides])
    announce_code(config.task)
    device = choose_device(config.device)
    env = build_env(
        config.task,
        num_envs=config.num_envs,
        seed=config.seed,
        device=device,
        compile=config.task.compile,
        actions=config.actions,
        prefer=support.common_kinds(config) if has_algo else get_args(ActionKind),
        needs_state=not has_algo or support.reads_state(config),
    )
    with contextlib.closing(env):
        print(check_env(env, own_returns=has_algo and support.learns_own_returns(config)))
        roster = Roster.from_env(env, config.task.teams, config.task.team_reward)
        if has_algo and not has_lineup(config):  # Else the rehearsal checks each recipe's share.
            support.check_task(config, roster)
    if has_own_method(config):
        launch.rehearse(load_config([*stand_in, *overrides]))
        print(f"The recipe of algo={config.algo.name} builds, and reads every option.")
    if "device" in keys and graphs.are_for(torch.device(device)):
        for name, fact in gpu_report.report([*stand_in, *overrides], device):
            print(f"{name + ':':<16}{fact}", flush=True)
    return support.algorithms_that_fit(roster, config.config_dir)
