"""Time our collector beside TorchRL's `Collector` on its `VmasEnv`, with the same policy.

    python benchmarks/collection.py [--device DEVICE] [SCENARIO ...]

The last line is JSON: by scenario, the seconds of a step on their side and on ours.
"""

import argparse
import json
import statistics
import sys
import time
import warnings

import torch
import vmas
from torchrl.collectors import Collector
from torchrl.envs import VmasEnv

from trl_marl import build
from trl_marl.config import load_config
from trl_marl.data.collector import TeamCollector
from trl_marl.envs.vmas import make_vmas_env
from trl_marl.run.allocator import keep_freed_memory
from trl_marl.team import Roster

ENVS, STEPS, ROUNDS = 256, 100, 3
BUDGET = 3  # seconds of a batch; a slower side collects a part of an episode, and so resets less


def timed(next_batch):
    began = time.perf_counter()
    batch = next_batch()
    batch["next", "done"].any().item()  # It waits for a GPU.
    return (time.perf_counter() - began) / batch.shape[1]


def compare(name, device):
    settings = {"num_envs": ENVS, "device": device, "max_steps": STEPS, "seed": 0}
    env = make_vmas_env(name, **settings)
    config = load_config(["preset=bench/mappo-navigation", f"device={device}"])
    policy = build.policy(config, Roster.from_env(env))
    plain = VmasEnv(name, group_map=env.group_map, **settings)
    with torch.no_grad():
        steps = max(2, min(STEPS, int(BUDGET / timed(lambda: plain.rollout(2, policy)))))
    theirs = Collector(plain, policy, frames_per_batch=ENVS * steps, track_traj_ids=False)
    is_whole = "compiled whole" in env.route
    ours = TeamCollector(env, policy, steps=STEPS if is_whole else steps, compile=True)
    # Kernels for start states, and for other goals, are built at the first resets.
    for _ in range(30 if is_whole and env.shares_episode_state else 2):
        ours.rollout()
    sides = iter(theirs).__next__, ours.rollout
    rounds = [[timed(side) for side in sides] for _ in range(ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", default=vmas.scenarios + vmas.mpe_scenarios)
    parser.add_argument("--device", default="cpu")
    args, seconds = parser.parse_args(), {}
    warnings.simplefilter("ignore")
    keep_freed_memory()  # as training does; both sides share the process
    for name in args.scenarios:
        theirs, ours = seconds[name] = compare(name, args.device)
        line = f"{name}: {theirs * 1e6:,.0f} against {ours * 1e6:,.0f} µs, {theirs / ours:.1f}x"
        print(line, file=sys.stderr, flush=True)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
