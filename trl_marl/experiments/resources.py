"""How many runs go at once, and on which cores and GPUs."""

import os
from collections.abc import Collection
from dataclasses import dataclass

import torch

from trl_marl.config import Config
from trl_marl.errors import UsageError
from trl_marl.run.limits import usable_cores


@dataclass(frozen=True)
class Resources:
    """What each run takes, and the extra environment of each run that this machine has room for."""

    cpus: int
    gpus: float
    slots: list[dict[str, str]]


@dataclass(frozen=True)
class Workers:
    """What the command line asks for; None is for the machine to settle."""

    count: int | None = None
    cpus: int | None = None
    gpus: float | None = None
    retries: int = 2
    ray: bool = False
    ray_address: str | None = None

    def allot(self, configs: Collection[Config]) -> Resources:
        if self.retries < 0:
            raise UsageError(f"--retries must be 0 or more, but it is {self.retries}.")
        return allot(
            configs,
            workers=self.count,
            cpus=self.cpus,
            gpus=self.gpus,
            cores=usable_cores(),
            gpu_names=None if self.ray_address else visible_gpus(),
        )


def visible_gpus() -> list[str]:
    """This process's GPUs, as `CUDA_VISIBLE_DEVICES` names them."""
    count = torch.cuda.device_count()
    names = os.environ.get("CUDA_VISIBLE_DEVICES")
    return names.split(",")[:count] if names else [str(index) for index in range(count)]


def allot(
    configs: Collection[Config],
    *,
    workers: int | None,
    cpus: int | None,
    gpus: float | None,
    cores: int,
    gpu_names: list[str] | None,
) -> Resources:
    """Settle what was left as None, and each config's `threads` and `device` to match, in place.

    `gpu_names` is None if the runs go to a cluster, whose GPUs are not known here.
    """
    for option, count in [("--workers", workers), ("--cpus-per-run", cpus)]:
        if count is not None and count < 1:
            raise UsageError(f"{option} must be at least 1, but it is {count}.")
    if gpus is not None and not 0 <= gpus <= 1:
        raise UsageError(f"--gpus-per-run must be from 0 to 1 (0.5 shares a GPU), not {gpus}.")
    devices = {config.device for config in configs}
    if any(device.startswith("cuda:") for device in devices):
        raise UsageError(
            "A sweep hands out the GPUs itself. Use device=cuda, and choose among them with "
            "CUDA_VISIBLE_DEVICES."
        )
    if gpus is None:
        gpus = float("cuda" in devices or ("auto" in devices and bool(gpu_names)))
    if "cuda" in devices and not gpus:
        raise UsageError("device=cuda needs --gpus-per-run above 0.")
    if gpus and devices == {"cpu"}:
        raise UsageError("device=cpu would not use the GPU that --gpus-per-run reserves.")
    if gpus and gpu_names == []:
        raise UsageError("This machine has no GPU. Use device=cpu, without --gpus-per-run.")

    needed = 1
    for config in configs:
        if config.threads == "auto":
            config.threads = cpus or 1
        if config.device == "auto":
            config.device = "cuda" if gpus else "cpu"
        needed = max(needed, config.threads, config.task.workers)
    cpus = cpus or needed
    room = max(1, cores // cpus)
    if not (gpus and gpu_names):
        return Resources(cpus, gpus, [{} for _ in range(workers or room)])
    count = workers or min(room, len(gpu_names) * int(1 / gpus))
    slots = [{"CUDA_VISIBLE_DEVICES": gpu_names[i % len(gpu_names)]} for i in range(count)]
    return Resources(cpus, gpus, slots)
