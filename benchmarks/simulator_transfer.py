"""Train MAPPO on the compiled env, and score the policy there and in TorchRL's `VmasEnv`.

python benchmarks/simulator_transfer.py [--frames N] [--episodes N] [--device D] [--publish]
"""

import argparse
import math
import sys
import tempfile

import torch
from tables import markdown_table, publish
from torchrl.envs import VmasEnv

import trl_marl
from trl_marl import cli

TASKS = {"navigation": {"n_agents": 3, "shared_rew": False}, "balance": {"n_agents": 4}}


@torch.no_grad()
def returns(env, policy):
    """Of each env's first episode."""
    outcome = env.rollout(100, policy, break_when_any_done=False)["next"]
    ended_before = outcome["done"].cumsum(1) - outcome["done"].long()
    return (outcome["agents", "reward"].mean(2) * (ended_before == 0)).sum((1, 2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=500_000)
    parser.add_argument("--episodes", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    rows, gaps = [], []
    for name, kwargs in TASKS.items():
        with tempfile.TemporaryDirectory() as folder:
            settings = [f"frames={arguments.frames}", f"device={arguments.device}"]
            task = [f"task=vmas/{name}", "task.compile=true", f"out={folder}/run"]
            if cli.main(["train", "algo=mappo", *task, *settings]):
                sys.exit(f"Training on {name} failed.")
            policy = trl_marl.load_policy(f"{folder}/run", device=arguments.device)
        batch = {"num_envs": arguments.episodes, "device": arguments.device, "max_steps": 100}
        scores = [
            returns(trl_marl.make_env(f"vmas/{name}", seed=1, compile=True, **batch), policy),
            returns(VmasEnv(name, seed=2, **batch, **kwargs), policy),
        ]
        errors = [float(score.std()) / math.sqrt(len(score)) for score in scores]
        gaps.append(abs(float(scores[0].mean() - scores[1].mean())) / math.hypot(*errors))
        cells = [f"{x.mean():.3f} ± {e:.3f}" for x, e in zip(scores, errors, strict=True)]
        rows.append([name, *cells, f"{gaps[-1]:.1f}"])
    text = markdown_table(["Scenario", "Compiled", "`VmasEnv`", "Gap, in standard errors"], rows)
    text += (
        f"\n\nMAPPO after {arguments.frames:,} frames; mean and standard error of "
        f"{arguments.episodes:,} episodes, with another seed on each side."
    )
    if arguments.publish:
        publish("vmas-compiler.md", "simulator-transfer", text)
    else:
        print(text)
    sys.exit(max(gaps) > 3)


if __name__ == "__main__":
    main()
