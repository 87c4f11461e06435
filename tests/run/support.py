"""Tiny runs, in this process or in real ones, and what to compare of their results."""

import csv
import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch

from trl_marl import cli
from trl_marl.experiments import worker
from trl_marl.run.checkpoints import Checkpoints

NUM_ENVS, STEPS = 4, 6
BATCH = NUM_ENVS * STEPS
TINY = [
    f"num_envs={NUM_ENVS}",
    f"algo.steps={STEPS}",
    "preset=none",
    "device=cpu",
    "threads=1",
    "compile=false",
    "task.compile=false",
    "eval.episodes=4",
    "eval.final_episodes=4",
    f"eval.interval={2 * BATCH}",
    "model.hidden=[8]",
    "model.normalise_observations=true",
]
# For tests that are not about resets: proving a pool of start states takes longer than a tiny run.
NO_POOL = "task.resets=vmas"
# The buffer wraps round in the fourth iteration.
_REPLAY = ["algo.updates=3", f"algo.warm_up={BATCH}", f"algo.buffer_size={3 * BATCH + NUM_ENVS}"]
FAMILIES = {
    "on_policy": ["algo=happo", "algo.epochs=1", "algo.minibatches=2"],
    "off_policy": ["algo=hasac", *_REPLAY, "algo.policy_delay=2"],
    "q_learning": ["algo=qmix", *_REPLAY, "algo.target_period=4", "algo.hypernetwork=8"],
}


def _sizes(family, recurrent):
    if not recurrent:
        return [] if family == "on_policy" else ["algo.batch_size=8"]
    model = ["model.memory=8", "model.encoder=[]", "model.previous_action=true"]
    sequences = ["algo.batch_sequences=4", "algo.sequence_length=3", "algo.burn_in=1"]
    return model + (["algo.chunk_length=3"] if family == "on_policy" else sequences)


def settings(out, family="on_policy", task="game/mixed", iterations=4, extra=()):
    run = [f"task={task}", f"frames={iterations * BATCH}", f"out={out}"]
    return [*TINY, *FAMILIES[family], *_sizes(family, "model=gru" in extra), *run, *extra]


def train(out, *args, **kwargs):
    assert cli.main(["train", *settings(out, *args, **kwargs)]) == 0
    return Path(out)


def rows(run, timings=False):
    with open(Path(run) / "metrics.csv", newline="") as file:
        table = list(csv.DictReader(file))
    return [{k: v for k, v in row.items() if timings or "seconds" not in k} for row in table]


def checkpoints(run):
    return Checkpoints(Path(run)).newest_first()


def final_state(run, rank=0):
    """All that the newest checkpoint holds, timings aside."""
    parts = torch.load(checkpoints(run)[0] / f"rank{rank}.pt", weights_only=True)["parts"]
    return {name: part for name, part in parts.items() if name != "run.clock"}


def assert_identical(left, right, where="state"):
    if isinstance(left, dict):
        assert left.keys() == right.keys(), where
        for key in left:
            assert_identical(left[key], right[key], f"{where}/{key}")
    elif isinstance(left, list | tuple):
        assert len(left) == len(right), where
        for index, pair in enumerate(zip(left, right, strict=True)):
            assert_identical(*pair, f"{where}/{index}")
    elif isinstance(left, torch.Tensor):
        torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True, msg=where)
    else:
        assert left == right, where


def assert_same_run(left, right):
    assert rows(left) == rows(right)
    assert_identical(final_state(left), final_state(right))
    for name in ("policy.pt", "best_policy.pt"):
        assert_identical(*(torch.load(Path(run) / name) for run in (left, right)))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


# Forked from a server that has done the imports, a real process starts in milliseconds.
PROCESSES = multiprocessing.get_context("forkserver")
# Sweeps use the same server, and whoever starts it first decides what it imports.
worker._PRELOADED += ["trl_marl.envs.vmas", "vmas", "torch._dynamo"]
PROCESSES.set_forkserver_preload(worker._PRELOADED)


class Command:
    """``trl-marl ARGV`` in a process of its own; ``prepare()`` runs there first."""

    def __init__(self, argv, log, prepare=None, environment=None):
        self.log = Path(log)
        arguments = ([*map(str, argv)], self.log, prepare, environment or {})
        self.process = PROCESSES.Process(target=_main, args=arguments)
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.join()

    def send(self, signal):
        os.kill(self.process.pid, signal)

    def wait(self):
        self.process.join(300)
        return self.process.exitcode

    def wait_until(self, condition):
        while not condition():
            assert self.process.is_alive() or condition(), self.output
            time.sleep(0.005)

    @property
    def output(self):
        return self.log.read_text()


def _main(argv, log, prepare, environment):
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(environment)
    if prepare:
        prepare()
    sys.exit(cli.main(argv))


def count_rows(run):
    path = Path(run) / "metrics.csv"
    return max(path.read_bytes().count(b"\n") - 1, 0) if path.exists() else 0


def signal_at_row(row, signal, patch=setattr):
    """Make this process get ``signal`` in the iteration that writes the given row."""
    from trl_marl.run.context import Run

    end = Run._end_iteration

    def signal_and_end(run):
        if count_rows(run.path) + 1 == row:
            os.kill(os.getpid(), signal)
        end(run)

    patch(Run, "_end_iteration", signal_and_end)
