"""Play generated scenarios beside VMAS's own env, and count the routes and the differences.

python benchmarks/simulator_grammar.py [--scenarios N] [--seed S] [--publish]
"""

import argparse
import logging
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from tables import markdown_table, publish

sys.path.append(str(Path(__file__).parent.parent))
from tests.envs.vmas import grammar


def kind_of(route):
    steps = next(x for x in ("compiled whole", "physics compiled", "plain VMAS") if x in route)
    resets = "VMAS's own" if "own resets" in route else "pool"
    return steps, "pool if all end together" if "unless all envs" in route else resets


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--publish", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    cases = {}

    @seed(args.seed)
    @settings(
        max_examples=2 * args.scenarios,
        phases=[Phase.generate],
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(grammar.cases)
    def collect(case):
        cases[repr(case)] = case

    collect()
    chosen = list(cases.values())[: args.scenarios]
    routes, declared, differences = Counter(), Counter(), 0
    with tempfile.TemporaryDirectory(prefix="grammar_") as folder:
        for number, case in enumerate(chosen):
            for compile in (False, "auto"):
                try:
                    route = grammar.compare(case, Path(folder), compile)
                except Exception as error:
                    differences += 1
                    print(f"{number}, compile={compile}: {error!r}\n  {case}", flush=True)
                    continue
                routes[kind_of(route)] += 1
                declared[kind_of(route)] += "rewards can differ" in route
            if number % 100 == 99:
                print(f"{number + 1} scenarios, {differences} differences", flush=True)
    rows = [[*kind, f"{count:,}", declared[kind]] for kind, count in sorted(routes.items())]
    table = markdown_table(["Steps", "Resets", "Runs", "With a declared difference"], rows)
    table += (
        f"\n\n{len(chosen):,} scenarios, each compiled and not: {differences} other differences."
    )
    print(table)
    if args.publish:
        publish("vmas-resets.md", "simulator-grammar", table)


if __name__ == "__main__":
    main()
