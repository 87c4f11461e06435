"""Training speed: beside BenchMARL, from a cold start, and as the task grows.

    python benchmarks/speed.py --benchmarl PYTHON [--only PART ...] [--publish]

PYTHON is the interpreter of an environment with BenchMARL; see docs/performance.md.
"""

import argparse
import json
import statistics
import subprocess
from functools import cache
from pathlib import Path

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
PLAIN = "task.compile=false"
VARIANTS = {
    "mappo-navigation": ["algo=happo", "bfloat16=true", "compile=false", PLAIN],
    "mappo-simple_spread": [PLAIN],
    "mappo-balance": [PLAIN],
}
ITERATIONS, BENCHMARL_ITERATIONS = 12, 3


def workload(args, name, *overrides, frames=None, iterations=ITERATIONS):
    frames = (frames or WORKLOADS[name]) * iterations
    # A run of the preset's own length compiles, so this short one is told to.
    settings = [f"preset=bench/{name}", f"frames={frames}", "compile=true", f"device={args.device}"]
    return train(*settings, *overrides)


def benchmarl(args, name):
    command = [args.benchmarl, Path(__file__).with_name("benchmarl_side.py"), name]
    command += ["--iterations", str(BENCHMARL_ITERATIONS), "--device", args.device]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1])


def median_run(runs):
    return sorted(runs, key=lambda run: run.frames_per_second)[len(runs) // 2]


@cache
def side_by_side(name):
    """BenchMARL's medians, and our median run with each of the overrides. All take turns."""
    args = arguments()
    if not args.benchmarl:
        raise SystemExit("This table needs --benchmarl PYTHON.")
    ours, peer = {overrides: [] for overrides in ["", *VARIANTS.get(name, [])]}, []
    for _ in range(args.repeats):
        peer.append(benchmarl(args, name))
        for overrides, runs in ours.items():
            iterations = 5 if PLAIN in overrides else ITERATIONS
            runs.append(workload(args, name, *overrides.split(), iterations=iterations))
    theirs = {key: statistics.median(run[key] for run in peer) for key in peer[0]}
    return {overrides: median_run(runs) for overrides, runs in ours.items()}, theirs


def throughput(args):
    rows, ratios = [], []
    for name in WORKLOADS:
        runs, theirs = side_by_side(name)
        ours = runs[""]
        ratios.append(ours.frames_per_second / theirs["frames_per_second"])
        rows.append(
            [
                f"`{name}`",
                f"{ours.frames_per_second:,.0f}",
                f"{theirs['frames_per_second']:,.0f}",
                f"**{ratios[-1]:.1f}x**",
                f"{ours.share('collect'):.0%}",
                f"{ours.seconds_to_first_row:.1f} / {theirs['startup_seconds']:.1f}",
                f"{ours.peak_memory_mb:,.0f} / {theirs['peak_memory_mb']:,.0f}",
            ]
        )
        print(*rows[-1], flush=True)
    rows.append(
        ["Geometric mean", "", "", f"**{statistics.geometric_mean(ratios):.1f}x**", "", "", ""]
    )
    header = ["Workload", "Frames/s", "BenchMARL", "Ratio", "Collecting"]
    return markdown_table([*header, "Start-up, s (ours / theirs)", "Peak MB (ours / theirs)"], rows)


def variants(args):
    rows = []
    for name, cases in VARIANTS.items():
        runs, theirs = side_by_side(name)
        for overrides in cases:
            speed = runs[overrides].frames_per_second
            rows.append(
                [
                    f"`{name} {overrides}`",
                    f"{speed:,.0f}",
                    f"{speed / runs[''].frames_per_second:.2f}x",
                    f"{speed / theirs['frames_per_second']:.1f}x",
                    f"{runs[overrides].peak_memory_mb:,.0f}",
                ]
            )
    header = ["Workload and overrides", "Frames/s", "Against no overrides"]
    return markdown_table([*header, "Against BenchMARL's MAPPO", "Peak MB"], rows)


def cold_start(args):
    rows = []
    # The interval is the resolution of the time, so it is not left to the evaluation budget.
    for task, target, interval in (("navigation", 0.9, 64_000), ("simple_spread", -220, 150_000)):

        def reached(row, target=target):
            return row.get("eval/return", -1e9) >= target

        settings = ["algo=mappo", f"task=vmas/{task}", f"device={args.device}"]
        settings.append(f"eval.interval={interval}")
        seeds = range(args.repeats)
        runs = [train(*settings, f"seed={s}", empty_caches=True, until=reached) for s in seeds]
        times = [f"{run.wall_seconds:.1f}" if reached(run.rows[-1]) else "never" for run in runs]
        frames = [f"{run.rows[-1]['frames'] / 1e6:.2f}M" for run in runs]
        rows.append([f"`vmas/{task}`", target, ", ".join(times), ", ".join(frames)])
    return markdown_table(["Task", "Return", "Seconds, by seed", "Frames"], rows)


def scaling(args):
    """The work is in proportion to envs x agents, but for the pairs of agents in the physics."""
    rows = []
    for algo in ("mappo", "happo"):
        first = None
        for envs, agents in ((256, 3), (2560, 3), (256, 30)):
            settings = [f"algo={algo}", f"num_envs={envs}", f"task.kwargs.n_agents={agents}"]
            # The smallest spawning area has no room for 30 agents.
            settings += [f"task.kwargs.world_spawning_{axis}=3" for axis in "xy"]
            iterations = 3 if first else ITERATIONS
            run = workload(
                args, "mappo-navigation", *settings, frames=envs * 100, iterations=iterations
            )
            seconds = envs * 100 / run.frames_per_second
            parts = [seconds * run.share(part) for part in ("collect", "update")]
            first = first or parts
            grown = [
                f"{now:.2f} ({now / base:.1f}x)" for now, base in zip(parts, first, strict=True)
            ]
            rows.append([f"`{algo}`", envs, agents, *grown, f"{run.peak_memory_mb:,.0f}"])
    return markdown_table(
        ["Algorithm", "Envs", "Agents", "Collecting, s", "Updating, s", "Peak MB"], rows
    )


PARTS = {
    "throughput": throughput,
    "variants": variants,
    "cold-start": cold_start,
    "scaling": scaling,
}


def arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--benchmarl", metavar="PYTHON")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--publish", action="store_true", help="write docs/performance.md")
    return parser.parse_args()


def main():
    args = arguments()
    for name in args.only:
        text = f"{PARTS[name](args)}\n\nMeasured on: {hardware(args.device)}."
        publish("performance.md", name, text) if args.publish else print(text)


if __name__ == "__main__":
    main()
