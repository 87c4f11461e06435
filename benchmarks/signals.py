"""Send SIGTERM to every process of a job at random moments, as a scheduler does, and requeue it.

    python benchmarks/signals.py [--signals 25] [--only WAY ...] [--publish]

Each moment is up to a second after the job has finished a new iteration. Timed checkpoints are
off, so each one is the signal's. At the end the job is compared with one that never stopped.
"""

import argparse
import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from resume import identical, read_rows, results
from tables import hardware, markdown_table, publish

COMMON = "algo=mappo num_envs=16 algo.steps=40 threads=1 device=cpu checkpoint.interval=1e6"
VMAS = "task=vmas/simple_spread eval.interval=64000 eval.episodes=16 eval.final_episodes=16"
TRAIN = "-m trl_marl train --continue"
# The rendezvous is a file, so that nothing listens beyond this machine.
TORCHRUN = (
    "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1 --rdzv-backend c10d "
    "--rdzv-conf store_type=file --rdzv-endpoint rendezvous"
)
WAYS = {
    "train": f"{TRAIN} {VMAS}",
    "task.workers": f"{TRAIN} task=pettingzoo/simple_spread task.workers=2 eval.enabled=false",
    "sweep": f"-m trl_marl sweep {VMAS} seed=0,1 --workers=2",
    "torchrun": f"{TORCHRUN} {TRAIN} {VMAS}",
}


def start(way, out, frames):
    (out.parent / "rendezvous").unlink(missing_ok=True)
    # Updates are made slow, so that a short run has time for all the signals.
    epochs = 20 if way == "torchrun" else 100  # The ranks wait for each other at every step.
    settings = [*COMMON.split(), f"algo.epochs={epochs}", f"frames={frames}", f"out={out}"]
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"}
    with open(out.parent / "log", "w") as log:
        command = [sys.executable, *WAYS[way].split(), *settings]
        return psutil.Popen(command, cwd=out.parent, env=environment, stdout=log, stderr=log)


def runs_in(out):
    return sorted(file.parent for file in out.rglob("metrics.csv"))


def frames_of(out):
    return {run: int(rows[-1]["frames"]) for run in runs_in(out) if (rows := read_rows(run))}


def stop_once(way, out, frames, moments):
    """Whether every run is saved up to its last row when the job ends, and how long that took."""
    before, job = frames_of(out), start(way, out, frames)
    while sum(x > before.get(run, 0) for run, x in frames_of(out).items()) < 1 + (way == "sweep"):
        if job.poll() is not None:
            raise SystemExit(f"The job ended by itself:\n{(out.parent / 'log').read_text()}")
        time.sleep(0.02)
    time.sleep(moments.uniform(0, 1))
    processes, signalled = [job, *job.children(recursive=True)], time.perf_counter()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGTERM)
    job.wait()
    seconds = time.perf_counter() - signalled
    saved = all((run / "checkpoints" / f"{x:012d}").exists() for run, x in frames_of(out).items())
    return saved, seconds


def measure(way, count, scratch, moments):
    stopped, whole, frames = scratch / "stopped", scratch / "whole", 640 * 12 * (count + 1)
    stops = [stop_once(way, stopped, frames, moments) for _ in range(count)]
    same = "its episodes restart"
    if VMAS in WAYS[way]:
        for out in (stopped, whole):
            if code := start(way, out, frames).wait():
                raise subprocess.CalledProcessError(code, way, (scratch / "log").read_text())
        ends = [list(map(results, runs_in(out))) for out in (stopped, whole)]
        same = "yes" if identical(*ends) else "NO"
    saved, seconds = zip(*stops, strict=True)
    return [f"`{way}`", count, sum(saved), f"{max(seconds):.1f}", same]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--signals", type=int, default=25)
    parser.add_argument("--only", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--publish", action="store_true", help="write docs/cluster.md")
    args, moments, rows = parser.parse_args(), random.Random(0), []
    for way in args.only:
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(measure(way, args.signals, Path(scratch), moments))
        print(rows[-1], file=sys.stderr, flush=True)
    header = ["Launched with", "Signals", "Saved in full", "Longest stop, s", "Bit-identical"]
    text = f"{markdown_table(header, rows)}\n\nMeasured on: {hardware()}."
    publish("cluster.md", "signals", text) if args.publish else print(text)


if __name__ == "__main__":
    main()
