"""The processes of one run under ``torchrun``. With one process, every call here is local."""

import atexit
import os
import socket
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trl_marl.errors import RunError, UsageError

T = TypeVar("T")

_LOOPBACK = "127.0.0.1"


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def launched() -> int:
    """How many ranks the launcher started; known before they have joined."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else count()


def on_this_machine() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def join(device: torch.device, timeout: float) -> None:
    """Form the process group that the launcher's environment describes, if there is one."""
    size = launched()
    if size == 1 or dist.is_initialized():
        return
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise UsageError(f"WORLD_SIZE is {size}, but {missing[0]} is not set. Use torchrun.")
    index, wait = int(os.environ["RANK"]), timedelta(seconds=timeout)
    store = None
    if on_this_machine() == size:  # Nothing needs to listen to the network.
        for library in ("GLOO", "NCCL"):
            interface = "lo0" if sys.platform == "darwin" else "lo"
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", interface)
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            store = _loopback_store(index, size, wait)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=index, world_size=size, timeout=wait)
    atexit.register(_leave)


def _loopback_store(index: int, size: int, wait: timedelta) -> dist.Store:
    """Left to itself, torch's store would listen on every interface."""
    port = int(os.environ["MASTER_PORT"])
    listener = socket.create_server((_LOOPBACK, port)).detach() if index == 0 else None
    return dist.TCPStore(_LOOPBACK, port, size, index == 0, wait, master_listen_fd=listener)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def total(values: torch.Tensor) -> torch.Tensor:
    """The sum over ranks, in place."""
    if count() > 1:
        dist.all_reduce(values)
    return values


def on_each(action: Callable[[], T]) -> list[T]:
    """Every rank's result. If one is refused or cannot go on, all raise its error."""
    if count() == 1:
        return [action()]
    outcome: Any
    try:
        outcome = action()
    except (UsageError, RunError) as error:
        outcome = error
    outcomes: list[Any] = [None] * count()
    dist.all_gather_object(outcomes, outcome)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def on_first(action: Callable[[], T]) -> T:
    """Rank 0's result or error, on every rank."""
    results: list[Any] = on_each(action if rank() == 0 else lambda: None)  # type: ignore[arg-type]
    return results[0]


def is_lost_contact(error: BaseException | None) -> bool:
    """Whether a collective failed. Gloo raises a bare RuntimeError that names its own source."""
    from_gloo = type(error) is RuntimeError and "gloo" in str(error).lower()
    return count() > 1 and (from_gloo or isinstance(error, dist.DistError))
