"""Settle a run's device, threads and ranks, and refuse what cannot fit in memory."""

import os
from typing import Literal

import torch

from trl_marl.errors import UsageError
from trl_marl.run import ranks
from trl_marl.run.allocator import keep_freed_memory
from trl_marl.run.device_names import check_device_name
from trl_marl.run.limits import free_memory, usable_cores

_MOST_THREADS = 8  # With tensors as small as ours, more only adds waiting.


class TooLargeError(UsageError):
    """Something does not fit in this machine's memory; it may in another's."""


def choose_device(device: str | torch.device) -> str:
    """``cpu``, ``cuda`` or ``cuda:N``, checked to be there."""
    name = check_device_name(str(device))
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return "cuda" if gpus else "cpu"
    if name != "cpu" and (torch.device(name).index or 0) >= gpus:
        found = f"only {gpus} CUDA device(s), from cuda:0" if gpus else "no CUDA device"
        raise UsageError(f"device={name} is not there: torch sees {found}. Try device=cpu.")
    return name


def choose_threads(threads: int | Literal["auto"]) -> int:
    """The number of torch's threads, checked to suit the cores here."""
    if threads == "auto":
        cores = max(usable_cores() // ranks.on_this_machine(), 1)
        return min(torch.get_num_threads(), cores, _MOST_THREADS)
    if threads > (most := max(64, 4 * usable_cores())):
        raise UsageError(f"threads={threads} is far above the cores here. Use up to {most}.")
    return threads


def set_up(device: torch.device, *, threads: int, tf32: bool, rank_timeout: float) -> None:
    """Apply the choices to this process, and join the other ranks."""
    if device.type == "cuda":
        torch.cuda.set_device(_gpu_of_this_rank(device))
        torch.set_float32_matmul_precision("high" if tf32 else "highest")
    torch.set_num_threads(threads)
    keep_freed_memory()
    ranks.join(device, rank_timeout)


def _gpu_of_this_rank(device: torch.device) -> int:
    if ranks.launched() == 1:
        return device.index or 0
    if device.index is not None:
        raise UsageError(f"Under torchrun each rank takes its own GPU: use cuda, not {device}.")
    if ranks.on_this_machine() > torch.cuda.device_count():
        raise UsageError(
            f"There are {ranks.on_this_machine()} ranks here but {torch.cuda.device_count()} "
            "GPU(s). Lower --nproc-per-node, or use device=cpu."
        )
    return int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))


def require_memory(n_bytes: float, device: str | torch.device, what: str, setting: str) -> None:
    """Refuse ``what`` (say "The replay buffer") if it cannot fit; ``setting`` is what to lower."""
    free = _free_memory(torch.device(device))
    if n_bytes > free:
        raise TooLargeError(
            f"{what[0].upper()}{what[1:]} would take about {n_bytes / 1e9:,.1f} GB of memory on "
            f"{device}, and {free / 1e9:,.1f} GB is free. Lower {setting}."
        )


def _free_memory(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return free_memory() / ranks.on_this_machine()
