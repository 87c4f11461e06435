"""Settle a config's ``auto``s: the run's device, threads, batch, folder and evaluations."""

import logging
import re
import secrets
import time
from pathlib import Path
from typing import Any

import torch

from trl_marl.config import gpu_batch
from trl_marl.config.footprint import rollout_bytes
from trl_marl.config.schema import Config
from trl_marl.config.task import EXTERNAL_KINDS
from trl_marl.config.types import Provisional
from trl_marl.cuda import hardware
from trl_marl.errors import UsageError
from trl_marl.run import folder, machine, ranks

logger = logging.getLogger(__name__)

_ROLLOUTS_SHARE_OF_A_GPU = 1 / 8  # Activations, graphs and start states need the rest.
_MOST_EVALUATIONS, _FINAL_EPISODES = 20, 200
_MOST_EVALUATION_ENVS = 1024
_ENVS_THAT_SHARE_A_RESET = 10


def settle_machine(config: Config) -> None:
    """Choose ``device`` and ``threads``, apply them, and join the other ranks."""
    config.device = machine.choose_device(config.device)
    if config.tf32 and config.device == "cpu" and not config.resuming:
        raise UsageError("tf32=true needs a CUDA device, but this run is on the CPU.")
    if config.bfloat16 and config.device == "cpu":
        logger.warning(
            "bfloat16=true is for GPUs. The CPU's kernels are float32, so it makes this run slower."
        )
    config.threads = machine.choose_threads(config.threads)
    machine.set_up(
        torch.device(config.device),
        threads=config.threads,
        tf32=config.tf32,
        rank_timeout=config.rank_timeout,
    )


def settle_gpu_batch(config: Config, env: Any) -> None:
    """It goes by all of the GPU's memory, not the free, so that a command gives the same run."""
    room = _ROLLOUTS_SHARE_OF_A_GPU * ranks.on_first(lambda: hardware.total_memory(config.device))
    if (factor := gpu_batch.enlarge(config, room / rollout_bytes(config, env))) > 1:
        logger.info(
            "For the GPU, the default batch is %d times larger: num_envs=%d frames=%d. Set "
            "num_envs to choose your own.",
            *(factor, config.num_envs, config.frames),
        )


def settle_folder(config: Config) -> None:
    """Choose ``out``, and see that this run, with these ranks, may write there."""
    if config.rehearsing:
        return
    config.out = ranks.on_first(lambda: _choose_folder(config))
    if config.resuming and (before := folder.read_record(config.out)["ranks"]) != ranks.count():
        raise UsageError(
            f"{config.out} ran on {before} rank(s), not {ranks.count()}. Resume it with as many"
            + (f", as in: torchrun --nproc-per-node {before} -m trl_marl resume" * (before > 1))
            + "."
        )


def _choose_folder(config: Config) -> str:
    name = re.sub(r"[^\w-]+", "-", f"{config.algo.name}-{config.task.short_name}")
    out = config.out or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    if config.resuming:
        folder.check_unlocked(Path(out))
    else:
        folder.check_unused(out)
    return out


def evaluation_batch(config: Config, episodes: int, like: Any) -> int:
    """How many of an evaluation's episodes are played side by side, given an env of the task."""
    if fixed := getattr(like, "fixed_num_envs", None):
        return fixed
    if getattr(like, "shares_episode_state", False):
        return min(episodes, _ENVS_THAT_SHARE_A_RESET)
    external = config.task.kind in EXTERNAL_KINDS  # Each copy costs as much as the first.
    return min(episodes, config.num_envs if external else _MOST_EVALUATION_ENVS)


def settle_evaluation(config: Config, env: Any) -> None:
    """The most that a run evaluates. Its ``EvaluationBudget`` cuts what is ``Provisional``."""
    settings, shared = config.eval, getattr(env, "shares_episode_state", False)
    fixed = getattr(env, "fixed_num_envs", None)
    if settings.interval == "auto":
        settings.interval = Provisional(max(config.frames // _MOST_EVALUATIONS, 1))
    if settings.final_episodes == "auto":
        settings.final_episodes = Provisional(_FINAL_EPISODES)
    if settings.episodes == "auto":
        # In one batch many episodes cost about as much as few, and one env serves the whole run.
        batched = config.task.kind not in EXTERNAL_KINDS and not (shared or fixed)
        final = int(settings.final_episodes)
        settings.episodes = final if batched else min(final, 32)
