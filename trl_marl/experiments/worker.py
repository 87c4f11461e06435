"""One attempt at one run, in a process of its own. Local and Ray sweeps both use it."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from trl_marl.experiments.records import beside
from trl_marl.run import folder, locks

# Forking from a server that has imported these saves each run several seconds.
_PRELOADED = ["trl_marl.build", "trl_marl.experiments.worker", "hydra", "matplotlib.figure"]
_START = "=== trl-marl "

Command = Callable[[Sequence[str]], int]


@dataclass(frozen=True)
class Job:
    """A run folder, and the command line's `main`, whose `train` or `resume` fills it.

    `operational` holds the settings that a resumed run takes from this sweep, as they are typed.
    """

    run: Path
    command: Command
    operational: Mapping[str, str]


@dataclass(frozen=True)
class Outcome:
    """How an attempt ended. `lost` means that it was stopped from outside, and may be retried."""

    error: str | None = None
    lost: bool = False


def start(job: Job, environment: Mapping[str, str] | None = None) -> BaseProcess:
    # CUDA does not survive a fork, and neither do macOS's system libraries.
    context: Any = multiprocessing.get_context("spawn")
    if sys.platform == "linux" and job.operational["device"] == "cpu":
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOADED)
    variables = {**os.environ, "OMP_NUM_THREADS": job.operational["threads"], **(environment or {})}
    process = context.Process(target=_attempt, args=(job, variables), name=job.run.name)
    process.start()
    return process


def outcome(job: Job, process: BaseProcess) -> Outcome:
    """Wait for the process to end."""
    process.join()
    code = process.exitcode or 0
    if folder.status(job.run) == "finished":
        return Outcome()
    if code in (1, 2):  # An error in the run, or in its settings.
        return Outcome(_last_words(job.run))
    cause = f"signal {-code}" if code < 0 else f"exit status {code}"
    return Outcome(f"Its process ended early, with {cause}.", lost=True)


def _attempt(job: Job, environment: Mapping[str, str]) -> None:
    if sys.platform != "win32":
        # The sweep passes Ctrl-C on. A second one is for the sweep to act on.
        os.setpgid(0, 0)
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    os.environ.update(environment)
    # The run of a sweep that was killed a moment ago may still be saving its checkpoint.
    with ExitStack() as exits:
        exits.callback(locks.acquire(beside(job.run, ".lock"), wait=True).release)
        status = folder.status(job.run)
        if status == "finished":
            return
        if status == "absent":
            arguments = ["train", "--config", str(beside(job.run, ".yaml")), f"out={job.run}"]
        else:
            arguments = ["resume", str(job.run), *map("=".join, job.operational.items())]
        with beside(job.run, ".log").open("a", encoding="utf-8") as log:
            print(_START + " ".join(arguments), file=log, flush=True)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        sys.exit(job.command(arguments))


def _stop_when_orphaned() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)


def _last_words(run: Path) -> str:
    log = beside(run, ".log")
    text = log.read_text(encoding="utf-8", errors="replace") if log.exists() else ""
    output = text.rpartition(_START)[2].partition("\n")[2].strip()
    # An error that we foresaw is the whole message; any other is the last line of its traceback.
    _, found, message = f"\n{output}".rpartition("\nerror: ")
    return message if found else output.rpartition("\n")[2] or "It failed without a word."
