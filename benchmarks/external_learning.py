"""Train with the presets for mpe2's spread and Level-Based Foraging, and score the policies.

    python benchmarks/external_learning.py [--only NAME ...] [--seeds N] [--out DIR] [--publish]

Each policy is scored in the bare env, through `load_numpy_policy`, on episodes that training never
saw. A run that is already in `--out` is resumed or reused.
"""

import argparse
import csv
import itertools
import statistics
from pathlib import Path

import gymnasium
import lbforaging  # noqa: F401 (registers its envs)
import numpy as np
from mpe2 import simple_spread_v4
from tables import hardware, markdown_table, publish

import trl_marl
from trl_marl.cli import main as command
from trl_marl.config import read_config
from trl_marl.run import folder

EPISODES = range(10_000, 10_200)
FORAGING = "Foraging-8x8-2p-2f-coop-v3"
RUNS = {
    "spread-mappo": ["task=pettingzoo/simple_spread", "algo=mappo"],
    "foraging-mappo": [f"task=gymnasium/{FORAGING}", "algo=mappo"],
    "foraging-maddpg-stgs": [f"task=gymnasium/{FORAGING}", "algo=maddpg", "algo.estimator=stgs"],
    "foraging-maddpg-gst": [f"task=gymnasium/{FORAGING}", "algo=maddpg", "algo.estimator=gst"],
}


def spread_return(act, continuous, reset=lambda: None):
    env, total = simple_spread_v4.parallel_env(continuous_actions=continuous), 0.0
    for seed in EPISODES:
        observations, _ = env.reset(seed=seed)
        reset()
        while env.agents:
            observations, rewards, *_ = env.step(act(observations))
            total += statistics.fmean(rewards.values())
    return total / len(EPISODES)


def scripted(observations):
    """Share out the landmarks for the least total distance, and steer there with damping."""
    seen = np.stack(list(observations.values()))
    velocity, offsets = seen[:, :2], seen[:, 4:10].reshape(3, 3, 2)
    agents = range(3)
    distance = np.linalg.norm(offsets, axis=-1)
    targets = min(itertools.permutations(agents), key=lambda order: distance[agents, order].sum())
    force = np.clip(8 * offsets[agents, targets] - 1.5 * velocity, -1, 1)
    # The entries are: nothing, left, right, down, up.
    actions = [np.maximum([0, -x, x, -y, y], 0).astype(np.float32) for x, y in force]
    return dict(zip(observations, actions, strict=True))


def score_spread(run):
    continuous = read_config(run / folder.CONFIG).actions == "continuous"
    space = simple_spread_v4.parallel_env(continuous_actions=continuous).action_space("agent_0")
    space.seed(0)
    chance = spread_return(lambda seen: {agent: space.sample() for agent in seen}, continuous)
    expert = spread_return(scripted, continuous=True)
    policy = trl_marl.load_numpy_policy(run)
    ours = spread_return(policy, continuous, policy.reset)
    share = (ours - chance) / (expert - chance)
    gap = f"the gap from random ({chance:.1f}) to scripted ({expert:.1f})"
    return f"return {ours:.1f}: {share:.0%} of {gap}"


def score_foraging(run):
    env, policy = (
        gymnasium.make(FORAGING, disable_env_checker=True),
        trl_marl.load_numpy_policy(run),
    )
    spawned = left = 0
    for seed in EPISODES:
        (observations, _), over = env.reset(seed=seed), False
        policy.reset()
        spawned += np.count_nonzero(env.unwrapped.field)
        while not over:
            actions = policy(dict(zip(policy.possible_agents, observations, strict=True)))
            observations, _, over, _, _ = env.step([actions[a] for a in policy.possible_agents])
        left += np.count_nonzero(env.unwrapped.field)
    return f"{1 - left / spawned:.1%} of the food"


def measure(name, seed, out, overrides):
    run = out / f"{name}-{seed}"
    settings = [*RUNS[name], f"seed={seed}", "threads=1", f"out={run}", *overrides]
    if folder.status(run) != "finished":
        fresh = folder.status(run) == "absent"
        if status := command(["train", *settings] if fresh else ["resume", str(run)]):
            raise SystemExit(status)
    with open(run / folder.METRICS) as file:
        *_, last = csv.DictReader(file)
    score = score_spread if name.startswith("spread") else score_foraging
    frames = int(float(last["frames"]))
    return [f"`{' '.join(RUNS[name])}`", seed, f"{frames:,}", score(run)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--frames", help="in place of the presets'")
    parser.add_argument("--out", type=Path, default=Path("runs/external-learning"))
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    overrides = [f"device={arguments.device}"]
    overrides += [f"frames={arguments.frames}"] if arguments.frames else []
    rows = [
        measure(name, seed, arguments.out, overrides)
        for name in arguments.only
        for seed in range(arguments.seeds)
    ]
    table = markdown_table(["Overrides", "Seed", "Frames", "Final policy"], rows)
    text = f"{table}\n\n{len(EPISODES)} episodes each; one thread on {hardware(arguments.device)}."
    if arguments.publish:
        publish("environments.md", "external-learning", text)
    else:
        print(text)


if __name__ == "__main__":
    main()
