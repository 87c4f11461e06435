"""Play generated scenarios beside VMAS's own env, and count the routes and the differences.

python benchmarks/simulator_grammar.py [--scenarios N] [--seed S] [--publish]
"""

import argparse
import logging
import multiprocessing
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from tables import markdown_table, publish
from tqdm import tqdm

sys.path.append(str(Path(__file__).parent.parent))
from tests.envs.vmas import grammar


def kind_of(route):
    steps, _, resets = route.partition("; VMAS's own resets")
    if "compiled whole" in steps or "plain VMAS" in steps:
        steps = "compiled whole" if "compiled whole" in steps else "plain VMAS"
    else:
        steps = "physics compiled" if ": physics compiled" in steps else "compiled in parts"
    if "own resets" in route:
        return steps, "VMAS's own, unless all end" if resets.startswith(" unless") else "VMAS's own"
    return steps, "kernel" if "resets compiled" in route else "pool"


def distinct_cases(count, first_seed):
    cases = {}

    @seed(first_seed)
    @settings(
        max_examples=2 * count,
        phases=[Phase.generate],
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(grammar.cases)
    def collect(case):
        cases[repr(case)] = case

    collect()
    return list(cases.values())[:count]


def play(case):
    """The route of each run of a case, or None where it differs from VMAS."""
    routes = []
    with tempfile.TemporaryDirectory(prefix="grammar_") as folder:
        for compile in (False, True):
            try:
                routes.append(grammar.compare(case, Path(folder), compile))
            except Exception as error:
                print(f"compile={compile}: {error!r}\n  {case}", flush=True)
                routes.append(None)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    return routes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--publish", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    cases = distinct_cases(args.scenarios, args.seed)
    # Each worker is replaced now and then, since modules and kernels pile up in it.
    with multiprocessing.get_context("fork").Pool(args.workers, maxtasksperchild=100) as pool:
        played = list(tqdm(pool.imap(play, cases), total=len(cases), mininterval=60))
    routes = [route for pair in played for route in pair]
    runs = Counter(kind_of(route) for route in routes if route)
    declared = Counter(kind_of(x) for x in routes if x and "rewards can differ" in x)
    rows = [[*kind, f"{count:,}", declared[kind]] for kind, count in sorted(runs.items())]
    table = markdown_table(["Steps", "Resets", "Runs", "With a declared difference"], rows)
    table += f"\n\n{len(cases):,} scenarios, each compiled and not: "
    table += f"{routes.count(None)} runs with any other difference."
    publish("vmas-resets.md", "simulator-grammar", table) if args.publish else print(table)


if __name__ == "__main__":
    main()
