"""From deliberately poor settings, time `trl-marl tune` until it has tested a preset.

    python benchmarks/tune.py [--publish]

The time is that of the whole command, with empty kernel caches.
"""

import argparse
import csv
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from tables import hardware, markdown_table, publish

POOR = {"algo.lr": 1e-5, "algo.critic_lr": 1e-5, "algo.entropy": 0.3, "algo.epochs": 1}
SEARCH = [
    "algo=mappo",
    "task=vmas/navigation",
    "frames=250000",
    "algo.lr=log(1e-5,1e-2)",
    "algo.critic_lr=log(1e-5,1e-2)",
    "algo.entropy=log(1e-4,0.3)",
    "algo.epochs=1,2,4",
    "compile=true",
    "eval.interval=64000",  # So short a run would otherwise have no evaluation to be pruned by.
    "--trials=10",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workers", default="2")
    parser.add_argument("--publish", action="store_true", help="write the table into the docs")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        out, poor = Path(scratch, "study"), Path(scratch, "poor.yaml")
        poor.write_text("".join(f"{key}: {value}\n" for key, value in POOR.items()))
        command = [sys.executable, "-m", "trl_marl", "tune", "--config", poor, *SEARCH]
        command += ["preset=none", "device=cpu", f"out={out}", "--workers", args.workers]
        started = time.perf_counter()
        subprocess.run(command, check=True, env={**os.environ, "TRL_MARL_CACHE": scratch})
        seconds = time.perf_counter() - started
        result = json.loads((out / "result.json").read_text())
        with (out / "trials.csv").open(newline="") as file:
            trials = list(csv.DictReader(file))

    def spelled(settings):
        return "`" + " ".join(f"{key}={value}" for key, value in settings.items()) + "`"

    first = {key: trials[0][key] for key in POOR}
    tested = ", ".join(f"{score:.2f}" for score in result["test"]["scores"])
    rows = [
        ["Start", spelled(first), f"{float(trials[0]['score']):.2f}", ""],
        ["Found", spelled(result["settings"]), f"{result['tuning']['mean']:.2f}", tested],
    ]
    states = ", ".join(f"{n} {state}" for state, n in Counter(x["state"] for x in trials).items())
    text = (
        markdown_table(["", "Settings", "Mean return, tuning seeds", "Returns, new seeds"], rows)
        + f"\n\nThe search was `{shlex.join(SEARCH)} preset=none`. Its {len(trials)} trials "
        + f"({states}) and the test took {seconds:.0f} s with {args.workers} workers and empty "
        + f"kernel caches, on {hardware()}."
    )
    publish("tuning.md", "tune", text) if args.publish else print(text)


if __name__ == "__main__":
    main()
