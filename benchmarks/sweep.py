"""Time one sweep with one and with two single-threaded workers.

    python benchmarks/sweep.py [--publish]

The time is that of the whole command: start-up, validation, training and evaluation.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

from tables import hardware, markdown_table, publish

from trl_marl.experiments import load_runs

WORKERS = (1, 2)


def time_sweep(overrides, workers):
    """The wall seconds of a sweep, and the frames that its runs collected."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "trl_marl", "sweep", *overrides, f"out={out}"]
        started = time.perf_counter()
        subprocess.run([*command, "--workers", str(workers)], check=True)
        return time.perf_counter() - started, sum(run.frames[-1] for run in load_runs(out))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--frames", type=int, default=300_000, help="of each run")
    parser.add_argument("--repeats", type=int, default=1, help="alternating; the median counts")
    parser.add_argument("--publish", action="store_true", help="write the table into the docs")
    args = parser.parse_args()

    # Eager, so that the first sweep does not fill a compiler's cache for the second.
    overrides = [
        "algo=mappo",
        "task=vmas/navigation",
        "seed=0,1,2,3",
        "preset=none",
        "compile=false",
    ]
    overrides += ["task.compile=false", "device=cpu", "threads=1", f"frames={args.frames}"]
    timings = {workers: [] for workers in WORKERS}
    for _ in range(args.repeats):
        for workers in WORKERS:
            seconds, frames = time_sweep(overrides, workers)
            timings[workers].append(seconds)
    medians = {workers: statistics.median(times) for workers, times in timings.items()}
    rows = [
        [workers, f"{seconds:.1f}", f"{frames / seconds:,.0f}", f"{medians[1] / seconds:.2f}x"]
        for workers, seconds in medians.items()
    ]
    samples = f"the median of {args.repeats} sweeps" if args.repeats > 1 else "one sweep"
    text = (
        markdown_table(["Workers", "Seconds", "Frames/s", "Throughput"], rows)
        + f"\n\nEach row is {samples} of `{' '.join(overrides)}`, start-up included, "
        + f"on {hardware()}."
    )
    if args.publish:
        publish("experiments.md", "sweep", text)
    else:
        print(text)


if __name__ == "__main__":
    main()
