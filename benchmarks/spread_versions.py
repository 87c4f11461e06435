"""Whether mpe2's simple_spread_v4 is the task that papers call simple_spread_v3.

    pip install --no-deps --target OLD pettingzoo==1.24.3
    python benchmarks/spread_versions.py OLD [--publish]

Both are played with continuous actions from the same seeds, at random and by a script.
"""

import argparse
import importlib
import itertools
import statistics
import sys

import numpy as np
from tables import markdown_table, publish

EPISODES = 500


def scripted(seen, generator):
    """Share out the landmarks for the least total distance, and steer there with damping."""
    velocity, offsets, agents = seen[:, :2], seen[:, 4:10].reshape(3, 3, 2), range(3)
    distance = np.linalg.norm(offsets, axis=-1)
    targets = min(itertools.permutations(agents), key=lambda order: distance[agents, order].sum())
    force = np.clip(8 * offsets[agents, targets] - 1.5 * velocity, -1, 1)
    # The entries are: nothing, left, right, down, up.
    return np.maximum([[0, -x, x, -y, y] for x, y in force], 0)


def at_random(seen, generator):
    return generator.random((3, 5))


def mean_return(module, act):
    env, generator = module.parallel_env(continuous_actions=True), np.random.default_rng(0)
    returns = []
    for seed in range(EPISODES):
        observations, _ = env.reset(seed=seed)
        returns.append(0.0)
        while env.agents:
            actions = act(np.stack(list(observations.values())), generator).astype(np.float32)
            observations, rewards, *_ = env.step(dict(zip(env.agents, actions, strict=True)))
            returns[-1] += statistics.fmean(rewards.values())
    return f"{statistics.fmean(returns):.2f} ± {statistics.stdev(returns) / EPISODES**0.5:.2f}"


def row(name):
    module = importlib.import_module(name)
    return [f"`{name}`", mean_return(module, at_random), mean_return(module, scripted)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("old", help="a folder that holds pettingzoo 1.24")
    parser.add_argument("--publish", action="store_true")
    args = parser.parse_args()
    new = row("mpe2.simple_spread_v4")
    for name in [name for name in sys.modules if name.startswith("pettingzoo")]:
        del sys.modules[name]
    sys.path.insert(0, args.old)
    rows = [row("pettingzoo.mpe.simple_spread_v3"), new]
    text = markdown_table(["Env", "Random play", "Scripted play"], rows)
    publish("published.md", "spread-versions", text) if args.publish else print(text)


if __name__ == "__main__":
    main()
