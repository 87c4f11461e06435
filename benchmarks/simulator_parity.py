"""Compare single compiled steps with VMAS's, along trajectories of every scenario.

python benchmarks/simulator_parity.py [--scenarios NAME ...] [--device D] [--publish]
"""

import argparse
import sys
import warnings

import torch
from tables import markdown_table, publish

from trl_marl.envs.vmas import make_vmas_env, scenario_names
from trl_marl.envs.vmas.compiler.parity import TOLERANCE, compare_step, crowd

CASES = [(1, "multidiscrete"), (3, "discrete"), (17, "continuous"), (256, "continuous")]


def check(env, generator):
    """Errors and verdicts at states along a trajectory; at every other one, agents are crowded."""
    engine, tensordict, results = env._engine, env.reset(), []
    checks, apart = (6, 24) if "compiled whole" in env.route else (3, 1)
    for number in range(checks):
        for _ in range(apart):
            _, tensordict = env.step_and_maybe_reset(env.rand_action(tensordict))
        if number % 2:
            crowd(engine.release(), generator)
        results.append(compare_step(engine, engine.simulator.random_actions(generator), generator))
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", nargs="+", default=scenario_names())
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    rows, plain, failures = [], [], 0
    for name in arguments.scenarios:
        torch.manual_seed(0)
        results, routes, generator = [], set(), torch.Generator().manual_seed(0)
        for num_envs, actions in CASES:
            settings = {"num_envs": num_envs, "actions": actions, "device": arguments.device}
            # Where steps are slow, short episodes bring resets within reach.
            env = make_vmas_env(name, max_steps=5 if "parts" in routes else 100, **settings)
            if not env.compiled:
                plain.append(name)
                break
            routes.add("whole" if "compiled whole" in env.route else "parts")
            results += check(env, generator)
        if results:
            error = torch.cat([result.error for result in results])
            wrong = torch.cat([result.wrong for result in results])
            over = error > TOLERANCE
            counts = [f"{len(error):,}", f"{error[~over].max():.0e}", int((over & ~wrong).sum())]
            rows.append([name, ", ".join(sorted(routes)), *counts, int(wrong.sum())])
            failures += int(wrong.sum())
            print(
                *rows[-1], *{r.culprit for r in results if r.culprit}, file=sys.stderr, flush=True
            )
    header = ["Scenario", "Route", "Steps of one env", "Largest error", "Left aside", "Wrong"]
    text = markdown_table(header, rows)
    if plain:
        text += f"\n\nThese run in plain VMAS: {', '.join(plain)}."
    if arguments.publish:
        publish("vmas-compiler.md", "simulator-parity", text)
    else:
        print(text)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
