"""Follow resident memory through a long run of each family, and time a full buffer's checkpoints.

The off-policy runs fill a replay buffer of a tenth of ``--frames``. They make a tenth of the usual
updates, so that they finish soon, which makes checkpoints a larger share than in a usual run.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from tables import hardware, markdown_table, publish

from trl_marl.config import load_config
from trl_marl.run.metrics import read_metrics


def last_frames(metrics):
    if not metrics.exists():
        return 0
    with open(metrics, "rb") as file:
        file.seek(max(metrics.stat().st_size - 8192, 0))
        lines = file.read().split(b"\n")[1:-1]
    return int(lines[-1].partition(b",")[0]) if lines else 0


def measure(settings, frames, out):
    """Resident MB just after a tenth of the run and just before its end; checkpoint costs."""
    command = [sys.executable, "-m", "trl_marl", "train", *settings, f"out={out}"]
    process = psutil.Popen([*command, f"frames={frames}"], stdout=subprocess.DEVNULL)
    samples = []
    while process.poll() is None:
        resident = process.memory_info().rss / 1e6
        samples.append((last_frames(out / "metrics.csv") / frames, resident))
        time.sleep(0.1)
    if process.wait():
        raise SystemExit("The run failed.")
    early = statistics.median(mb for share, mb in samples if 0.1 <= share < 0.13)
    late = statistics.median(mb for share, mb in samples if 0.97 <= share < 1)

    rows = read_metrics(out / "metrics.csv")
    # The last checkpoint follows the last row, and the policy files are the last that it writes.
    written = [(out / name).stat().st_mtime for name in ("metrics.csv", "best_policy.pt")]
    final = written[1] - written[0]
    spent = final + sum(float(row["time/checkpoint_seconds"]) for row in rows)
    total = final + float(rows[-1]["seconds"])
    size = max(out.glob("checkpoints/*/rank0.pt")).stat().st_size / 1e6
    memory = [f"{early:,.0f}", f"{late:,.0f}", f"{late / early - 1:+.1%}"]
    return [*memory, f"{total:,.0f}", f"{size:,.1f}", f"{final:.2f}", f"{spent / total:.1%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=lambda text: int(float(text)), default=10_000_000)
    parser.add_argument("--algos", nargs="+", default=["mappo", "masac", "qmix"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--publish", action="store_true", help="write the table into docs/runs.md")
    arguments = parser.parse_args()

    frames, table = arguments.frames, []
    for algo in arguments.algos:
        settings = [f"algo={algo}", "task=vmas/navigation", f"device={arguments.device}"]
        if usual_updates := getattr(load_config(settings).algo, "updates", None):
            settings += [f"algo.buffer_size={frames // 10}"]
            settings += [f"algo.updates={max(usual_updates // 10, 1)}"]
        with tempfile.TemporaryDirectory() as scratch:
            table.append([algo, *measure(settings, frames, Path(scratch) / "run")])
    header = ["Algorithm", f"MB at {frames // 10:,} frames", f"MB at {frames:,}", "Growth"]
    header += ["Run, s", "Last checkpoint, MB", "Its time, s", "All checkpoints' share"]
    text = (
        f"{markdown_table(header, table)}\n\n`vmas/navigation` on {hardware(arguments.device)}. "
        f"The off-policy runs hold {frames // 10:,} frames in replay and make a tenth of the usual "
        "updates, which raises the checkpoints' share."
    )
    if arguments.publish:
        publish("runs.md", "memory", text)
    else:
        print(text)


if __name__ == "__main__":
    main()
