"""Where a run takes place: settle its device, threads and folder in its config."""

import re
import secrets
import time
from pathlib import Path

import torch

from trl_marl.config.schema import Config
from trl_marl.errors import UsageError
from trl_marl.run import folder, machine, ranks


def settle_machine(config: Config) -> None:
    """Choose ``device`` and ``threads``, apply them, and join the other ranks."""
    config.device = machine.choose_device(config.device)
    if config.tf32 and config.device == "cpu" and not config.resuming:
        raise UsageError("tf32=true needs a CUDA device, but this run is on the CPU.")
    config.threads = machine.choose_threads(config.threads)
    machine.set_up(
        torch.device(config.device),
        threads=config.threads,
        tf32=config.tf32,
        rank_timeout=config.rank_timeout,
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
