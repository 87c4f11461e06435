"""How fast PQN-VDN is, and what prioritised replay costs.

    python benchmarks/baselines_speed.py [--only PART ...] [--publish]

Both sides of each comparison take turns on a quiet machine, and each figure is a median.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from launch import train
from tables import hardware, markdown_table, publish

SEEDS, ITERATIONS = (101, 102, 103), 30
JAXMARL_SIZES = (
    "algo=pqn_vdn task=vmas/simple_spread preset=none task.max_steps=25 num_envs=256 algo.steps=16 "
    f"algo.epochs=4 algo.minibatches=16 frames={ITERATIONS * 4096} compile=true task.compile=true "
    "eval.enabled=false"
)


def to_solve():
    """From launch to the first evaluation of 0.9 or more."""

    def is_solved(row):
        return row.get("eval/return", 0) >= 0.9

    runs = {algo: [] for algo in ("pqn_vdn", "qmix")}
    for seed in (0, *SEEDS):  # The first fills the cache of kernels.
        for algo, found in runs.items():
            settings = [f"algo={algo}", "task=vmas/navigation", "eval.interval=25600"]
            found.append(train(*settings, f"seed={seed}", until=is_solved))
            if not is_solved(found[-1].rows[-1]):
                raise SystemExit(f"{algo} did not reach 0.9 on seed {seed}.")
    rows = [
        [
            f"`{algo}`",
            f"{median(run.wall_seconds for run in found[1:]):.1f}",
            f"{median(run.rows[-1]['seconds'] for run in found[1:]):.1f}",
            f"{median(run.rows[-1]['frames'] for run in found[1:]):,.0f}",
        ]
        for algo, found in runs.items()
    ]
    return markdown_table(["To 0.9 on `navigation`", "Seconds", "Of them training", "Frames"], rows)


def jaxmarl():
    def theirs(width):
        script = Path(__file__).with_name("jaxmarl_pqn.py")
        command = [sys.executable, script, f"--width={width}", f"--iterations={ITERATIONS}"]
        output = subprocess.check_output(command, text=True)
        return json.loads(output.splitlines()[-1])["frames_per_second"]

    def ours(width):
        return train(*JAXMARL_SIZES.split(), f"model.hidden=[{width},{width}]").frames_per_second

    rows = []
    for width in (64, 256):
        speeds = [(ours(width), theirs(width)) for _ in SEEDS]
        we, they = map(median, zip(*speeds, strict=True))
        rows.append([f"2 x {width}", f"**{we / they:.1f}x**", f"{we:,.0f}", f"{they:,.0f}"])
    return markdown_table(["PQN-VDN's layers", "Ratio", "Frames/s", "On JaxMARL"], rows)


def priorities():
    """Storing a batch, drawing and updating, once 1M frames are stored."""

    def milliseconds(overrides, prioritised):
        sizes = ["algo.buffer_size=1000000", "algo.warm_up=1000000", "frames=2000000", "threads=1"]
        settings = ["task=vmas/navigation", "preset=none", "compile=true", "eval.enabled=false"]
        settings += ["checkpoint.interval=3600"]
        given = [*overrides.split(), *settings, *sizes, f"algo.prioritised={prioritised}"]
        run = train(*given, until=lambda row: row["frames"] >= 1_128_000)
        return 1000 * median(row["time/update_seconds"] for row in run.rows[-30:])

    rows = []
    for overrides in ("algo=qmix", "algo=masac algo.critic_head_start=0", "algo=qmix model=gru"):
        times = [[milliseconds(overrides, on) for on in ("false", "true")] for _ in SEEDS]
        plain, drawn = map(median, zip(*times, strict=True))
        rows.append([f"`{overrides}`", f"{plain:.1f}", f"{drawn:.1f}", f"{drawn / plain - 1:+.0%}"])
    return markdown_table(["32 updates, in ms", "Uniform", "Prioritised", "Cost"], rows)


PARTS = {"pqn-solves": to_solve, "pqn-jaxmarl": jaxmarl, "priorities": priorities}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--publish", action="store_true", help="write docs/performance.md")
    args = parser.parse_args()
    for name in args.only:
        text = f"{PARTS[name]()}\n\nMeasured on: {hardware()}."
        publish("performance.md", name, text) if args.publish else print(text)


if __name__ == "__main__":
    main()
