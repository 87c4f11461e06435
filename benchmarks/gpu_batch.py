"""Whether the batch that a GPU gets by default learns. It needs no GPU.

python benchmarks/gpu_batch.py [--seeds S ...] [--publish]
"""

import argparse
import math
import tempfile

from tables import markdown_table, publish

from trl_marl import launch
from trl_marl.config import load_config
from trl_marl.config.gpu_batch import enlarge

CASES = [
    ("mappo", "navigation", 0.9),
    ("happo", "navigation", 0.9),
    ("maddpg", "navigation", 0.9),
    ("masac", "navigation", 0.9),
    ("qmix", "navigation", 0.9),
    ("mappo", "simple_spread", -220),
]
ITERATIONS_BETWEEN_EVALUATIONS = 2


def iterations_to(target, settings, most_envs):
    """The number of envs, the iteration in which a run reaches the return, and how many it has."""
    config, returns = load_config(settings), []
    enlarge(config, most_envs)
    batch = config.num_envs * config.algo.steps

    def has_reached(row):
        returns.append(row.get("eval/return", -math.inf))
        return returns[-1] >= target

    config.eval.interval, config.eval.episodes = ITERATIONS_BETWEEN_EVALUATIONS * batch, 200
    with tempfile.TemporaryDirectory() as folder:
        config.out, config.callback = f"{folder}/run", has_reached
        launch.start(config)
    reached = len(returns) if returns[-1] >= target else "none"
    return f"{config.num_envs:,}", str(reached), math.ceil(config.frames / batch)


def by_seed(target, settings, most_envs, seeds):
    runs = (iterations_to(target, [*settings, f"seed={seed}"], most_envs) for seed in seeds)
    envs, reached, iterations = zip(*runs, strict=True)
    return envs[0], f"{', '.join(reached)} of {iterations[0]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--publish", action="store_true", help="write docs/gpu.md")
    args, rows = parser.parse_args(), []
    for algo, task, target in CASES:
        settings = [f"algo={algo}", f"task=vmas/{task}"]
        small, large = (by_seed(target, settings, most, args.seeds) for most in (0, math.inf))
        rows.append([f"`{algo}`", f"`vmas/{task}`", target, *large, small[1]])
        print(*rows[-1], flush=True)
    header = ["Algorithm", "Task", "Return", "Envs", "Reached in iteration", "With the CPU's batch"]
    table = markdown_table(header, rows)
    publish("gpu.md", "gpu-batch", table) if args.publish else print(table)


if __name__ == "__main__":
    main()
