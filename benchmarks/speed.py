"""Training speed: beside peers and the arithmetic limit, from a cold start, and as the task grows.

    python benchmarks/speed.py --benchmarl PYTHON --jaxmarl PYTHON --release PYTHON [--publish]

Each PYTHON is the interpreter of an environment with that library; see docs/performance.md.
"""

import argparse
import json
import os
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean, median
from types import SimpleNamespace

from launch import train
from tables import hardware, markdown_table, publish

# Frames in one iteration.
WORKLOADS = {
    "mappo-navigation": 25_600,
    "mappo-simple_spread": 25_600,
    "mappo-balance": 25_600,
    "maddpg-navigation": 3_200,
    "masac-navigation": 3_200,
    "qmix-navigation": 3_200,
    "qmix-gru-navigation": 3_200,
}
SPREAD, IPPO, PLAIN = "mappo-simple_spread", "algo=ippo", "task.compile=false"
VARIANTS = ["algo=happo", "bfloat16=true", "compile=false", PLAIN]  # of the first workload
ITERATIONS, SLOW_ITERATIONS, BENCHMARL_ITERATIONS = 16, 5, 3


def workload(name, *overrides, frames=None, iterations=ITERATIONS, **how):
    frames = (frames or WORKLOADS[name]) * iterations
    settings = [f"preset=bench/{name}", f"frames={frames}", f"device={arguments().device}"]
    # A run of the preset's own length compiles, so this short one is told to.
    return train(*settings, "compile=true", *overrides, **how)


def script(python, name, *options):
    """The JSON that another script of this folder prints."""
    command = [python, str(Path(__file__).with_name(name)), *map(str, options)]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    if ended.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{ended.stderr}")
    return json.loads(ended.stdout.splitlines()[-1])


def peer(library, *options, iterations):
    args = arguments()
    options = *options, "--iterations", iterations, "--device", args.device
    return SimpleNamespace(**script(getattr(args, library), f"{library}_side.py", *options))


def in_turns(sides):
    """Each side's run of median speed."""
    rounds = [[run() for run in sides.values()] for _ in range(arguments().repeats)]
    return {
        side: sorted(runs, key=lambda run: run.frames_per_second)[len(runs) // 2]
        for side, runs in zip(sides, zip(*rounds, strict=True), strict=True)
    }


@cache
def side_by_side(name):
    """All that the chosen tables compare on this workload."""
    args, sides = arguments(), {"ours": partial(workload, name)}
    if "release" in args.only:
        sides["release"] = partial(workload, name, python=args.release)
    for fill_kernel_cache in sides.values():
        fill_kernel_cache(iterations=2)
    if "throughput" in args.only or ("limit" in args.only and args.benchmarl):
        sides["benchmarl"] = partial(peer, "benchmarl", name, iterations=BENCHMARL_ITERATIONS)
    if "jaxmarl" in args.only and name == SPREAD:
        sides["jaxmarl"] = partial(peer, "jaxmarl", iterations=SLOW_ITERATIONS)
        sides[IPPO] = partial(workload, name, IPPO)
    if "variants" in args.only and name == next(iter(WORKLOADS)):
        sides |= {x: partial(workload, name, x, iterations=SLOW_ITERATIONS) for x in VARIANTS}
    runs = in_turns(sides)
    speeds = ", ".join(f"{side} {run.frames_per_second:,.0f}" for side, run in runs.items())
    print(f"{name}: {speeds} frames/s", file=sys.stderr, flush=True)
    return runs


def beside(side, header, columns):
    """Our speed over that side's, by workload. `columns` gives the rest of a row from both runs."""
    rows, ratios = [], []
    for name in WORKLOADS:
        ours, theirs = (side_by_side(name)[each] for each in ("ours", side))
        ratios.append(ours.frames_per_second / theirs.frames_per_second)
        rows.append([f"`{name}`", f"**{ratios[-1]:.1f}x**", *columns(ours, theirs)])
    rows.append(["Geometric mean", f"**{geometric_mean(ratios):.1f}x**", *[""] * len(header)])
    return markdown_table(["Workload", "Ratio", *header], rows)


def throughput():
    def columns(ours, theirs):
        return [
            f"{ours.frames_per_second:,.0f}",
            f"{theirs.frames_per_second:,.0f}",
            f"{ours.share('collect'):.0%}",
            f"{ours.seconds_to_first_row:.1f} / {theirs.startup_seconds:.1f}",
            f"{ours.peak_memory_mb:,.0f} / {theirs.peak_memory_mb:,.0f}",
        ]

    both = ["Start-up, s (ours / theirs)", "Peak MB (ours / theirs)"]
    return beside("benchmarl", ["Frames/s", "BenchMARL", "Collecting", *both], columns)


def release():
    def columns(_, old):
        return [
            f"{old.frames_per_second:,.0f}",
            f"{old.seconds_to_first_row:.1f}",
            f"{old.peak_memory_mb:,.0f}",
        ]

    return beside("release", ["Its frames/s", "Its start-up, s", "Its peak MB"], columns)


def jaxmarl():
    runs, rows = side_by_side(SPREAD), []
    theirs = runs["jaxmarl"].frames_per_second
    for side, label in (("ours", SPREAD), (IPPO, f"{SPREAD} {IPPO}")):
        speed = runs[side].frames_per_second
        rows.append([f"`{label}`", f"**{speed / theirs:.1f}x**", f"{speed:,.0f}", f"{theirs:,.0f}"])
    return markdown_table(["Workload and overrides", "Ratio", "Frames/s", "JaxMARL's IPPO"], rows)


def limit():
    arithmetic, rows, ratios = partial(script, sys.executable, "arithmetic.py"), [], []
    operations, peak = arithmetic(*WORKLOADS), arithmetic()
    for name in WORKLOADS:
        runs, most = side_by_side(name), peak / operations[name]
        share = runs["ours"].frames_per_second / most
        rows.append([f"`{name}`", f"{operations[name] / 1e6:.2f}", f"{most:,.0f}", f"{share:.0%}"])
        if "benchmarl" in runs:
            ratios.append(most / runs["benchmarl"].frames_per_second)
            rows[-1].append(f"{ratios[-1]:.0f}x")
    header = ["Workload", "MFLOP a frame", "Limit, frames/s", "Our share of it"]
    if ratios:
        header.append("The limit over BenchMARL")
        rows.append(["Geometric mean", "", "", "", f"{geometric_mean(ratios):.0f}x"])
    return f"{markdown_table(header, rows)}\n\nThe processor's peak was {peak / 1e9:.0f} GFLOP/s."


def variants():
    name = next(iter(WORKLOADS))
    runs, rows = side_by_side(name), []
    for overrides in VARIANTS:
        speed, peak = runs[overrides].frames_per_second, runs[overrides].peak_memory_mb
        ratio = speed / runs["ours"].frames_per_second
        rows.append([f"`{name} {overrides}`", f"{speed:,.0f}", f"{ratio:.2f}x", f"{peak:,.0f}"])
    header = ["Workload and overrides", "Frames/s", "Against no overrides", "Peak MB"]
    return markdown_table(header, rows)


def cold_start():
    args, rows = arguments(), []
    versions = {"This one": None} | ({"First release": args.release} if args.release else {})
    # The interval is the resolution of the time, so it is not left to the evaluation budget.
    for task, target, interval in (("navigation", 0.9, 64_000), ("simple_spread", -220, 150_000)):

        def reached(row, target=target):
            return row.get("eval/return", -1e9) >= target

        settings = ["algo=mappo", f"task=vmas/{task}", f"device={args.device}"]
        run = partial(train, *settings, f"eval.interval={interval}", empty_caches=True)
        rounds = [
            [run(f"seed={seed}", until=reached, python=python) for python in versions.values()]
            for seed in range(args.repeats)
        ]
        for version, runs in zip(versions, zip(*rounds, strict=True), strict=True):
            times = [f"{x.wall_seconds:.1f}" if reached(x.rows[-1]) else "never" for x in runs]
            frames = [f"{x.rows[-1]['frames'] / 1e6:.2f}M" for x in runs]
            first = f"{median(x.seconds_to_first_row for x in runs):.1f}"
            rows.append(
                [f"`vmas/{task}`", target, version, *map(", ".join, (times, frames)), first]
            )
    header = ["Task", "Return", "Version", "Seconds, by seed", "Frames", "First iteration ends, s"]
    return markdown_table(header, rows)


def scaling():
    """The work is in proportion to envs x agents, but for the pairs of agents in the physics."""

    def run(envs, agents):
        settings = [f"num_envs={envs}", f"task.kwargs.n_agents={agents}"]
        # The smallest spawning area has no room for 30 agents.
        settings += [f"task.kwargs.world_spawning_{axis}=3" for axis in "xy"]
        iterations = ITERATIONS if (envs, agents) == sizes[0] else SLOW_ITERATIONS - 1
        return workload("mappo-navigation", *settings, frames=envs * 100, iterations=iterations)

    sizes, rows, first = [(256, 3), (2560, 3), (256, 30)], [], None
    for (envs, agents), ran in in_turns({size: partial(run, *size) for size in sizes}).items():
        milliseconds = 1000 * envs * 100 / ran.frames_per_second
        parts = [milliseconds * ran.share(part) for part in ("collect", "update")]
        figures = [milliseconds, *parts, ran.peak_memory_mb]
        first = first or figures
        grown = [
            f"{now:,.0f} ({now / base:.1f}x)" for now, base in zip(figures, first, strict=True)
        ]
        rows.append([envs, agents, *grown])
    header = ["Envs", "Agents", "Iteration, ms", "Collecting, ms", "Updating, ms", "Peak MB"]
    return markdown_table(header, rows)


def collection():
    seconds = script(sys.executable, "collection.py", "--device", arguments().device)
    gains = {name: theirs / ours for name, (theirs, ours) in seconds.items()}
    each = ", ".join(f"{name} {gains[name]:.3g}x" for name in sorted(gains, key=gains.get)[::-1])
    mean = geometric_mean(gains.values())
    return f"The geometric mean over {len(gains)} scenarios is **{mean:.1f}x**: {each}."


PARTS = {
    "throughput": throughput,
    "jaxmarl": jaxmarl,
    "release": release,
    "limit": limit,
    "collection": collection,
    "variants": variants,
    "scaling": scaling,
    "cold-start": cold_start,
}
NEEDS = {"throughput": "benchmarl", "jaxmarl": "jaxmarl", "release": "release"}


@cache
def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for library in NEEDS.values():
        parser.add_argument(f"--{library}", metavar="PYTHON")
    parser.add_argument("--only", nargs="+", choices=PARTS, help="by default, all that can be made")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--publish", action="store_true", help="write docs/performance.md")
    args = parser.parse_args()
    lacking = {} if args.device == "cpu" else {"limit": "--device cpu"}
    for part, library in NEEDS.items():
        if (python := getattr(args, library)) is None:
            lacking[part] = f"--{library} PYTHON"
        elif not os.access(python, os.X_OK):
            parser.error(f"--{library} takes the path of an interpreter, and {python} is none")
    for part in args.only or PARTS:
        if part in lacking and args.only:
            parser.error(f"the table {part} needs {lacking[part]}")
        elif part in lacking:
            print(f"The table {part} is left out: it needs {lacking[part]}.", file=sys.stderr)
    args.only = args.only or [part for part in PARTS if part not in lacking]
    return args


def main():
    args = arguments()
    for name in args.only:
        text = f"{PARTS[name]()}\n\nMeasured on: {hardware(args.device)}."
        publish("performance.md", name, text) if args.publish else print(text, flush=True)


if __name__ == "__main__":
    main()
