"""Kill a run of each family with SIGKILL at random moments, and compare its end with a whole run.

Each start is a new process, forked from one that has only done the imports; the whole run is a
new interpreter. Checkpoints follow every iteration, so kills also land in the middle of one.
"""

import argparse
import contextlib
import multiprocessing
import operator
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tables import hardware, markdown_table, publish

from trl_marl import cli
from trl_marl.run.metrics import read_metrics

ROLLOUT, REPLAY = "algo.epochs=1 algo.minibatches=2", "algo.warm_up=2000 algo.updates=2"
# What the table shows of each, and what only keeps it small.
RUNS = [
    ("algo=happo task=vmas/navigation model=gru", ROLLOUT),
    ("algo=mat task=vmas/navigation", f"{ROLLOUT} algo.width=16"),
    ("algo=pqn_vdn task=vmas/balance", ROLLOUT),
    ("algo=masac task=vmas/balance algo.prioritised=true", REPLAY),
    ("algo=qmix task=vmas/navigation model=gru algo.prioritised=true", REPLAY),
    ("algo=maddpg task=vmas/navigation model.network=benchmarks/own_network.py:Mlp", REPLAY),
    ("algo=mappo task=vmas/simple_tag self_play.enabled=true", ROLLOUT),
    (
        "algo=masac task=vmas/simple_tag groups.agent.algo=mappo self_play.enabled=true",
        f"{REPLAY} groups.agent.algo.steps=80 groups.agent.algo.epochs=1",
    ),
]
NUM_ENVS, STEPS = 16, 40
SHARED = [
    f"num_envs={NUM_ENVS}",
    f"algo.steps={STEPS}",
    "preset=none",
    "threads=1",
    "device=cpu",
    "checkpoint.interval=0",
    "compile=true",
    f"eval.interval={10 * NUM_ENVS * STEPS}",
]


PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["trl_marl.build", "trl_marl.envs.vmas", "hydra"])


def command(arguments, log):
    with open(log, "w") as file, contextlib.redirect_stderr(file):
        sys.exit(cli.main(arguments))


def start(arguments, log):
    process = PROCESSES.Process(target=command, args=(arguments, log))
    process.start()
    return process


def wait(process, log):
    """Whether a signal ended it."""
    process.join()
    if process.exitcode > 0:
        raise SystemExit(log.read_text())
    return process.exitcode < 0


def read_rows(run):
    return read_metrics(run / "metrics.csv")


def results(run):
    """The metrics and everything in the last checkpoint, timings aside."""
    rows = [{k: v for k, v in row.items() if "seconds" not in k} for row in read_rows(run)]
    parts = torch.load(max(run.glob("checkpoints/*/rank0.pt")), weights_only=True)["parts"]
    del parts["run.clock"]
    return rows, parts, torch.load(run / "policy.pt", weights_only=True)


def identical(left, right):
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(identical(left[k], right[k]) for k in left)
    if isinstance(left, list | tuple):
        return len(left) == len(right) and all(map(identical, left, right))
    if isinstance(left, torch.Tensor):
        return left.shape == right.shape and left.numpy().tobytes() == right.numpy().tobytes()
    return left == right


def compare(settings, kills, scratch, moments):
    whole, killed, log = scratch / "whole", scratch / "killed", scratch / "log"
    iterations = 5 * kills + 15
    train = ["train", *SHARED, *settings, f"frames={iterations * NUM_ENVS * STEPS}"]
    subprocess.run([sys.executable, "-m", "trl_marl", *train, f"out={whole}"], check=True)
    rows = read_rows(whole)
    seconds = [float(row["seconds"]) for row in rows]
    iteration_seconds = statistics.median(map(operator.sub, seconds[1:], seconds))

    arguments, landed, in_writes = [*train, f"out={killed}"], 0, 0
    for _ in range(kills):
        reached = len(read_rows(killed))
        process = start(arguments, log)
        while len(read_rows(killed)) <= reached and process.is_alive():
            time.sleep(0.01)
        time.sleep(moments.uniform(0, 2 * iteration_seconds))
        process.kill()
        landed += wait(process, log)
        in_writes += any(killed.rglob("*.partial"))
        arguments = ["resume", str(killed)]
    wait(start(arguments, log), log)
    same = identical(results(whole), results(killed))
    return [len(rows), landed, in_writes, "yes" if same else "NO"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=25)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    parser.add_argument("--publish", action="store_true", help="write the table into docs/runs.md")
    parser.add_argument("overrides", nargs="*", help="for all runs, such as compile=false")
    arguments = parser.parse_args()

    moments, table = random.Random(arguments.seed), []
    for shown, sizes in RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            settings = [*shown.split(), *sizes.split(), *arguments.overrides]
            table.append(
                [f"`{shown}`", *compare(settings, arguments.kills, Path(scratch), moments)]
            )
    header = ["Run", "Iterations", "Kills", "Of those, in a write", "Bit-identical"]
    text = f"{markdown_table(header, table)}\n\n{hardware()}; one thread."
    if arguments.publish:
        publish("runs.md", "resume", text)
    else:
        print(text)
    sys.exit(any(row[-1] != "yes" for row in table))


if __name__ == "__main__":
    main()
