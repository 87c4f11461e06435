"""Replay's memory, and the time of an update as it fills, with MADDPG's parts on navigation.

python benchmarks/replay.py [--device D] [--publish]
"""

import argparse
import statistics
import time

import psutil
import torch
from tables import hardware, markdown_table, publish

from trl_marl import build
from trl_marl.config import load_config
from trl_marl.learners import ActorCriticLearner

CAPACITY, STAGES, UPDATES = 1_000_000, (100_000, 1_000_000, 3_000_000), 100


def parts(device):
    settings = ["algo=maddpg", "task=vmas/navigation", f"algo.buffer_size={CAPACITY}"]
    config = load_config([*settings, f"device={device}", "threads=1"])
    env, roster = build.task(config)
    policy = build.policy(config, roster)
    critics = build.q_critics(config, roster, policy)
    actor_losses = build.actor_losses(config, policy, critics, None)
    critic_losses = build.critic_losses(config, policy, critics, actor_losses)
    descent = build.descent(config, config.algo.lr)
    learner = ActorCriticLearner(
        actor_losses, critic_losses, actor=descent, critic=descent, compile=True
    )
    collector = build.collector(config, env, policy)
    return collector, learner, build.replay(config, roster, collector, learner.replay_keys)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--publish", action="store_true", help="write docs/performance.md")
    args = parser.parse_args()
    collector, learner, replay = parts(args.device)
    rows, written, batch = [], 0, collector.rollout()
    for stage in STAGES:
        while written < stage:
            replay.extend(batch)  # What the frames hold does not matter here.
            written += batch.numel()
        times = []
        for _ in range(15):
            start = time.perf_counter()
            torch.stack(list(learner.update(replay.sample(UPDATES)).values())).cpu()
            times.append((time.perf_counter() - start) / UPDATES)
        stored = sum(x.nbytes for x in replay.state_dict()["frames"].values())
        resident = psutil.Process().memory_info().rss
        sizes = [f"{size / 1e6:,.0f}" for size in (stored, resident)]
        rows.append([f"{stage:,}", *sizes, f"{statistics.median(times) * 1e3:.2f}"])
    header = ["Frames written", "Stored, MB", "Whole process, MB", "Sample and update, ms"]
    text = f"{markdown_table(header, rows)}\n\nMeasured on: {hardware(args.device)}, one thread."
    publish("performance.md", "replay", text) if args.publish else print(text)


if __name__ == "__main__":
    main()
