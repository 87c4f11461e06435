"""Train on the field's benchmarks, and put the results beside the published ones.

    python benchmarks/published.py [NAME ...] [--seeds S ...] [--out DIR] [--results DIR]
    python benchmarks/published.py --publish

Each finished run leaves one JSON file in benchmarks/results, with its commit, and is not repeated.
All of them take about six CPU hours. Their seeds were not used for tuning.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from launch import read_rows
from tables import hardware, markdown_table, publish

HERE = Path(__file__).parent
TRL_MARL = (sys.executable, "-m", "trl_marl")
EPISODES, EVALUATION_SEED = 1000, 10_000
ONE, THREE = (101,), (101, 102, 103)
COOP, MIXED = "Foraging-8x8-2p-2f-coop-v3", "Foraging-10x10-3p-3f-v3"


@dataclass(frozen=True)
class Case:
    """A row of a table. Its score is `figure` of `trl-marl evaluate --json`, times `factor`."""

    table: str
    overrides: str
    seeds: tuple[int, ...] = ONE
    published: str = ""
    figure: tuple[str, ...] = ("return",)
    factor: float = 1.0
    sample: bool = False


def smax(algo, map_name, seeds, published=""):
    overrides = f"algo={algo} task=jaxmarl/smax_{map_name}"
    return Case("smax", overrides, seeds, published, ("info", "won"))


def foraging(algo, published, sample=False):
    """The papers add up the returns of the two agents, which we average."""
    overrides = f"algo={algo} task=gymnasium/{COOP}"
    return Case("foraging", overrides, THREE, published, factor=2, sample=sample)


def estimator(name, task, agents):
    overrides = f"preset=published/maddpg-foraging task=gymnasium/{task} algo.estimator={name}"
    overrides += " algo.estimator_temperature=0.7" * (name == "gst")
    return Case("estimators", overrides, factor=agents, sample=True)


def cheetah(algo, published):
    return Case("mujoco", f"algo={algo} task=mamujoco/HalfCheetah_2x3", ONE, published)


def spread(method, published):
    overrides = f"{method} task=pettingzoo/simple_spread actions=continuous"
    return Case("spread", overrides, ONE, published)


def sampling(algo, seeds=THREE):
    return Case("sampling", f"algo={algo} task=vmas/sampling", seeds)


CASES = {
    "3m-mappo": smax("mappo", "3m", THREE),
    "3m-qmix": smax("qmix model=gru", "3m", THREE),
    "3m-mat": smax("mat", "3m", (102,)),  # An earlier preset was tried on 101.
    "3m-pqn_vdn": smax("pqn_vdn", "3m", ONE),
    "2s3z-mappo": smax("mappo", "2s3z", ONE, "about 0.95 at 1M, recurrent"),
    "2s3z-qmix": smax("qmix model=gru", "2s3z", ONE),
    "foraging-qmix": foraging("qmix", "0.96 at 2M"),
    "foraging-mappo": foraging("mappo", "1.00 at 20M, sampled", sample=True),
    "coop-stgs": estimator("stgs", COOP, 2),
    "coop-gst": estimator("gst", COOP, 2),
    "mixed-stgs": estimator("stgs", MIXED, 3),
    "mixed-gst": estimator("gst", MIXED, 3),
    "cheetah-happo": cheetah("happo", "about 7,000 at 10M"),
    "cheetah-hatd3": cheetah("hatd3", "about 8,800 at 10M"),
    "spread-mappo": spread("preset=published/mappo-spread", "-11.6 ± 1.5 at 10M"),
    "spread-maddpg": spread("algo=maddpg", "-9.6 ± 0.3 at 10M"),
    "sampling-mappo": sampling("mappo"),
    "sampling-masac": sampling("masac", (102, 103, 104)),  # likewise
    "sampling-qmix": sampling("qmix"),
}


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def cpu_seconds_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def score_of(case, run, *flags):
    flags = f"--episodes={EPISODES}", f"--seed={EVALUATION_SEED}", *flags
    score = json.loads(output(*TRL_MARL, "evaluate", run, "--json", *flags))
    for key in case.figure:
        score = score[key]
    return round(score * case.factor, 4)


def measure(case, seed, run):
    commit = output("git", "-C", HERE, "describe", "--always", "--dirty", "--exclude=*")
    before = cpu_seconds_of_children()
    output(*TRL_MARL, "train", *case.overrides.split(), f"seed={seed}", "threads=1", f"out={run}")
    cpu_seconds = cpu_seconds_of_children() - before
    scores = {"score": score_of(case, run)}
    if case.sample:
        scores = {"score": score_of(case, run, "--sample"), "deterministic": scores["score"]}
    rows, column = read_rows(run), "/".join(("eval", *case.figure))
    return {
        "overrides": case.overrides,
        "seed": seed,
        "commit": commit,
        "hardware": hardware(),
        "frames": int(rows[-1]["frames"]),
        "cpu_seconds": round(cpu_seconds),
        **scores,
        "curve": [
            [int(row["frames"]), round(row[column] * case.factor, 4)]
            for row in rows
            if column in row
        ],
    }


def number(x):
    return f"{x:,.0f}" if abs(x) >= 1000 else f"{x:.1f}" if abs(x) >= 2 else f"{x:.3f}"


def row(case, results):
    if not results:
        return [f"`{case.overrides}`", "not measured", "", "", "", "", case.published]
    scores = [result["score"] for result in results]
    ours = f"**{number(statistics.median(scores))}**" + " sampled" * case.sample
    if greedy := [result["deterministic"] for result in results if "deterministic" in result]:
        ours += f", {number(statistics.median(greedy))} deterministic"
    return [
        f"`{case.overrides}`",
        ours,
        ", ".join(map(number, sorted(scores))) if len(scores) > 1 else "one seed",
        f"{results[0]['frames'] / 1e6:.1f}M",
        f"{statistics.median(result['cpu_seconds'] for result in results) / 60:.0f}",
        ", ".join(sorted({result["commit"] for result in results})),
        case.published,
    ]


def publish_tables(folder):
    tables = {}
    for name, case in CASES.items():
        files = [folder / f"{name}-{seed}.json" for seed in case.seeds]
        results = [json.loads(file.read_text()) for file in files if file.exists()]
        tables.setdefault(case.table, []).append(row(case, results))
    header = ["`trl-marl train`", "Ours", "Seeds", "Frames", "CPU minutes", "Commit", "Published"]
    for table, rows in tables.items():
        kept = len(header) - (not any(each[-1] for each in rows))
        publish("published.md", table, markdown_table(header[:kept], [x[:kept] for x in rows]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--seeds", nargs="+", type=int, help="in place of each row's")
    parser.add_argument("--out", type=Path, default=Path("runs/published"))
    parser.add_argument("--results", type=Path, default=HERE / "results")
    parser.add_argument("--publish", action="store_true", help="only write docs/published.md")
    args = parser.parse_args()
    if args.publish:
        return publish_tables(args.results)
    if unknown := set(args.names) - set(CASES):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    args.results.mkdir(parents=True, exist_ok=True)
    for name in args.names or CASES:
        for seed in args.seeds or CASES[name].seeds:
            if not (file := args.results / f"{name}-{seed}.json").exists():
                result = measure(CASES[name], seed, args.out / file.stem)
                file.write_text(json.dumps(result) + "\n")
                print(f"{file.stem}: {number(result['score'])}")


if __name__ == "__main__":
    main()
