"""Where a sweep's attempts run: in local processes, or on Ray."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Protocol
from unittest import mock

import psutil

from trl_marl.errors import UsageError, import_extra
from trl_marl.experiments import worker
from trl_marl.experiments.records import beside
from trl_marl.experiments.resources import Resources, Workers
from trl_marl.experiments.worker import Job, Outcome
from trl_marl.run import locks
from trl_marl.signals import StopRequest

logger = logging.getLogger(__name__)


class Pool(Protocol):
    def submit(self, job: Job) -> None: ...

    def poll(self, timeout: float) -> list[tuple[Job, Outcome]]:
        """The attempts that have ended, waiting up to `timeout` seconds for the first."""

    def close(self) -> None:
        """Stop whatever still runs, letting it save a checkpoint."""


@contextmanager
def stoppable_pool(workers: Workers, share: Resources) -> Iterator[tuple[Pool, StopRequest]]:
    """Signals stay requests until the runs have saved, since a job ends when this process does."""
    pool = _open_pool(workers, share)  # First, because Ray sets a handler of its own.
    with StopRequest() as stop, closing(pool):
        yield pool, stop


def _open_pool(workers: Workers, share: Resources) -> Pool:
    if not (workers.ray or workers.ray_address):
        return LocalPool(share.slots)
    return RayPool(workers.ray_address, workers=len(share.slots), cpus=share.cpus, gpus=share.gpus)


class LocalPool:
    """One process at a time for each entry of `slots`, which is its extra environment."""

    def __init__(self, slots: Sequence[dict[str, str]]) -> None:
        self._free = list(slots)
        self._waiting: deque[Job] = deque()
        self._running: dict[BaseProcess, tuple[Job, dict[str, str]]] = {}
        # If a signal ends the fork server, multiprocessing takes all its children for dead.
        self._started: list[psutil.Process] = []

    def submit(self, job: Job) -> None:
        self._waiting.append(job)

    def poll(self, timeout: float) -> list[tuple[Job, Outcome]]:
        while self._free and self._waiting:
            job, slot = self._waiting.popleft(), self._free.pop(0)
            self._running[process := worker.start(job, slot)] = job, slot
            with suppress(psutil.NoSuchProcess):
                self._started = [*self._living(), psutil.Process(process.pid)]
        wait([process.sentinel for process in self._running], timeout)
        ended = []
        for process in [process for process in self._running if not process.is_alive()]:
            job, slot = self._running.pop(process)
            self._free.append(slot)
            ended.append((job, worker.outcome(job, process)))
        return ended

    def close(self) -> None:
        try:
            self._send(psutil.Process.terminate)
            while self._living():
                time.sleep(0.05)
        finally:  # A second Ctrl-C does not wait for checkpoints.
            self._send(psutil.Process.kill)

    def _send(self, send: Callable[[psutil.Process], None]) -> None:
        for process in self._living():
            with suppress(psutil.NoSuchProcess):
                send(process)

    def _living(self) -> list[psutil.Process]:
        living = []
        for process in self._started:
            with suppress(psutil.NoSuchProcess):
                living += [process] * (process.is_running() and process.status() != "zombie")
        return living


class RayPool:
    """Each attempt is a Ray task. With no `address`, it starts a private Ray of `workers` slots."""

    def __init__(self, address: str | None, *, workers: int, cpus: int, gpus: float) -> None:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        self._ray: Any = import_extra("ray", "ray")
        if self._ray.is_initialized():
            raise UsageError("This process already uses Ray. Call ray.shutdown() before a sweep.")
        quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
        if address is None:
            self._start_private_ray(num_cpus=workers * cpus, **quiet)
        else:
            try:
                self._ray.init(address=address, **quiet)
            except (ConnectionError, ValueError) as error:
                raise UsageError(f"Cannot reach Ray at --ray-address {address}: {error}") from None
        if not any(
            node["Resources"].get("CPU", 0) >= cpus and node["Resources"].get("GPU", 0) >= gpus
            for node in self._ray.nodes()
        ):
            logger.warning(
                "No Ray node has %d CPUs and %g GPUs. Runs will wait until one joins.", cpus, gpus
            )
        # The sweep does its own retrying. A worker is reused, and with it its fork server.
        self._task = self._ray.remote(num_cpus=cpus, num_gpus=gpus, max_retries=0)(_attempt_on_ray)
        self._running: dict[Any, Job] = {}

    def _start_private_ray(self, **options: Any) -> None:
        with (
            # With clusters off, Ray listens on loopback only. Its new processes read the variable;
            # this one read it when TorchRL imported Ray.
            mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            # By default its workers yield to every other program, unlike local ones.
            mock.patch.dict(os.environ, RAY_worker_niceness="0"),
            # Even with no dashboard and no usage statistics, Ray starts an API server, which asks
            # the clouds' metadata addresses where it is. No option turns that off.
            mock.patch("ray._private.node.Node.start_api_server"),
        ):
            self._ray.init(
                address="local",
                include_dashboard=False,
                object_store_memory=100 * 2**20,  # Results go through files.
                **options,
            )

    def submit(self, job: Job) -> None:
        self._running[self._task.remote(job, Path.cwd())] = job

    def poll(self, timeout: float) -> list[tuple[Job, Outcome]]:
        ready, _ = self._ray.wait(list(self._running), timeout=timeout)
        return [(self._running.pop(task), self._outcome(task)) for task in ready]

    def _outcome(self, task: Any) -> Outcome:
        try:
            return self._ray.get(task)
        except self._ray.exceptions.RayTaskError as error:
            return Outcome(f"Its Ray task failed: {error.cause}")
        except self._ray.exceptions.RayError as error:
            return Outcome(f"Ray lost its worker ({type(error).__name__}).", lost=True)

    def close(self) -> None:
        # This ends the workers, and a run whose worker has ended saves a checkpoint and stops.
        self._ray.shutdown()
        for job in self._running.values():  # It holds this until then.
            locks.acquire(beside(job.run, ".lock"), wait=True).release()


def _attempt_on_ray(job: Job, directory: Path) -> Outcome:
    if not beside(job.run, ".yaml").exists():
        return Outcome(f"A Ray node cannot see {job.run.parent}. Put `out` on shared storage.")
    if directory.is_dir():
        os.chdir(directory)  # A task's factory may be a module in it.
    return worker.outcome(job, worker.start(job))
