"""Copies of an unbatched env, shared out among worker processes.

A worker is a fresh interpreter that runs ``serve``. Unlike one of ``multiprocessing``, it does not
import the user's main script again, nor torch unless the env does.
"""

import contextlib
import os
import subprocess
import sys
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle

from trl_marl.envs.external.codec import Fault
from trl_marl.envs.external.copies import Copies
from trl_marl.envs.external.layout import common_layout
from trl_marl.envs.external.report import Report, join_reports
from trl_marl.errors import RunError, UsageError
from trl_marl.signals import ignore_stops, kept_from_children

POLL_SECONDS = 0.5
CLOSE_SECONDS = 5.0


class Worker:
    """The parent's end of one worker, which holds the copies in ``span``."""

    def __init__(self, span: slice) -> None:
        self.span = span
        self.connection, theirs = Pipe()
        program = f"from {__name__} import serve; serve({theirs.fileno()})"
        with theirs, kept_from_children():
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": os.pathsep.join(sys.path)},
                # Ctrl-C is for the parent, and not for any process that an env starts.
                start_new_session=True,
            )

    def send(self, method: str, *arguments: Any) -> None:
        try:
            self.connection.send((method, arguments))
        except OSError:
            raise self._death() from None

    def receive(self) -> Any:
        try:
            # A process that the env started can hold the pipe open after the worker has died.
            while not self.connection.poll(POLL_SECONDS):
                if self.process.poll() is not None:
                    raise EOFError
            succeeded, result = self.connection.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if succeeded:
            return result
        if isinstance(result, Fault):
            result.env += self.span.start
        raise RunError(f"{self} raised an error:\n{result}") if isinstance(result, str) else result

    def __str__(self) -> str:
        return f"The worker of envs {self.span.start} to {self.span.stop - 1}"

    def _death(self) -> RunError:
        _stop([self])
        code = self.process.returncode
        cause = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        return RunError(f"{self} {cause}. Run with task.workers=0 to debug the env.")


class Workers:
    """A ``Batch`` of ``Copies`` in ``count`` processes. Any failure stops them all."""

    def __init__(
        self, build: Callable[[int], Any], seeds: Sequence[int], count: int, info: bool
    ) -> None:
        edges = [len(seeds) * i // count for i in range(count + 1)]
        self.workers: list[Worker] = []
        self.close = weakref.finalize(self, _stop, self.workers)
        self.workers.extend(Worker(slice(*edges[i : i + 2])) for i in range(count))
        recipe = cloudpickle.dumps(build)
        built = self._ask("build", lambda span: (recipe, seeds[span], info))
        self.layout = common_layout(layout for layout, _ in built)
        self.first = join_reports([first for _, first in built])

    def seed(self, seeds: Sequence[int]) -> None:
        self._ask("seed", lambda span: (seeds[span],))

    def reset(self, chosen: Any) -> Report:
        return join_reports(self._ask("reset", lambda span: (chosen[span],)))

    def step(self, actions: Sequence[Any]) -> Report:
        return join_reports(self._ask("step", lambda span: ([part[span] for part in actions],)))

    def set_progress(self, progress: float) -> None:
        self._ask("set_progress", lambda span: (progress,))

    def draw(self, index: int) -> Any:
        worker = next(worker for worker in self.workers if index < worker.span.stop)
        worker.send("draw", index - worker.span.start)
        return worker.receive()

    def _ask(self, method: str, arguments: Callable[[slice], tuple[Any, ...]]) -> list[Any]:
        try:
            for worker in self.workers:
                worker.send(method, *arguments(worker.span))
            return [worker.receive() for worker in self.workers]
        except BaseException:
            self.close()
            raise


def _stop(workers: Sequence[Worker]) -> None:
    for worker in workers:
        worker.connection.close()
    end = time.monotonic() + CLOSE_SECONDS
    for worker in workers:
        try:
            worker.process.wait(max(end - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            worker.process.kill()
            worker.process.wait()


def serve(descriptor: int) -> None:
    """Answer the parent until it closes the pipe or dies."""
    ignore_stops()
    connection, copies = Connection(descriptor), None
    with contextlib.suppress(EOFError, OSError):
        while True:
            method, arguments = connection.recv()
            reply: tuple[bool, Any]
            try:
                if method == "build":
                    copies = Copies(cloudpickle.loads(arguments[0]), *arguments[1:])
                    reply = True, (copies.layout, copies.first)
                else:
                    reply = True, getattr(copies, method)(*arguments)
            except (Fault, UsageError) as error:
                reply = False, error
            except Exception:
                reply = False, traceback.format_exc()  # the env's own class may not unpickle
            connection.send(reply)
    if copies is not None:
        copies.close()
