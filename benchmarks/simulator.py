"""Time `env.rollout` of the compiled VMAS env beside TorchRL's `VmasEnv`.

python benchmarks/simulator.py [--only sizes|scenarios|swarms] [--scenarios NAME ...] [--publish]
"""

import argparse
import itertools
import os
import re
import runpy
import statistics
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import vmas
from tables import hardware, markdown_table, publish
from torchrl.envs import VmasEnv

from trl_marl.envs.vmas import make_vmas_env

LIMIT = 100  # steps of an episode
ROUNDS = 3
EPISODE_BUDGET = 12  # seconds; a slower side plays a part of one episode
MOST_BYTES = 2**29  # of one rollout's observations
AGENTS = {"navigation": 3, "balance": 4, "simple_spread": 3}
ROOMY = {"world_spawning_x": 2, "world_spawning_y": 2}  # 30 agents and goals do not fit otherwise
SWARMS = [("navigation", n, ROOMY) for n in (15, 30)] + [
    ("simple_spread", n, {}) for n in (50, 100)
]
EXAMPLE = Path(__file__).parents[1] / "examples" / "curriculum.py"


class Player:
    """Rolls an env out with random actions that are drawn beforehand, so that they cost nothing."""

    def __init__(self, env):
        self.env = env
        self.actions = itertools.cycle([env.rand_action() for _ in range(37)])
        self.start = env.reset()
        self.longest = max(1, MOST_BYTES // (2 * self.start.bytes()))

    def seconds_per_step(self, steps):
        began = time.perf_counter()
        for done in range(0, steps, self.longest):
            self.play(min(self.longest, steps - done))
        if self.env.device is not None and self.env.device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps

    def play(self, steps):
        rollout = self.env.rollout(
            steps,
            lambda tensordict: tensordict.update(next(self.actions)),
            break_when_any_done=False,
            auto_reset=False,
            tensordict=self.start,
        )
        self.start = self.env.maybe_reset(self.env.step_mdp(rollout[:, -1]))


def timed_build(name, num_envs, kwargs, device):
    began = time.perf_counter()
    env = make_vmas_env(name, num_envs=num_envs, device=device, max_steps=LIMIT, kwargs=kwargs)
    return env, time.perf_counter() - began


def compare(env, name, kwargs, device, budget=EPISODE_BUDGET):
    """Seconds a step, VmasEnv's and ours: medians of episodes, as many as fit into `budget`."""
    settings = {"num_envs": env.num_envs, "device": device, "group_map": env.group_map}
    scenario = runpy.run_path(str(name))["Scenario"]() if isinstance(name, Path) else name
    players = Player(VmasEnv(scenario, max_steps=LIMIT, seed=0, **settings, **kwargs)), Player(env)
    # Our first step is VMAS's. Both take two, so that a short round covers the same steps.
    for _ in range(2):
        first = [player.seconds_per_step(1) for player in players]
    if "compiled whole" in env.route:
        # Kernels for start states, and for other goals, are built at the first resets.
        for _ in range(30 * env.shares_episode_state):
            players[1].start = env.reset()
            players[1].play(1)
        first[1] = players[1].seconds_per_step(LIMIT)
    times = [], []
    for number in range(ROUNDS):
        for player, seconds, own in zip(players, first, times, strict=True):
            if not number or ROUNDS * LIMIT * seconds < budget:
                own.append(player.seconds_per_step(max(1, min(LIMIT, int(budget / seconds)))))
    return [statistics.median(own) for own in times]


def cold_cache(folder):
    os.environ["TRL_MARL_CACHE"] = tempfile.mkdtemp(dir=folder)


def timing_row(name, num_envs, kwargs, device, folder, budget, threads=1):
    cold_cache(folder)
    env, cold = timed_build(name, num_envs, kwargs, device)
    torch.set_num_threads(threads)
    theirs, ours = compare(env, name, kwargs, device, budget)
    torch.set_num_threads(1)
    size = re.search(r"to ([\d,]+) operations", env.route)
    times = [f"{theirs * 1e6:,.0f}", f"{ours * 1e6:,.0f}", f"{theirs / ours:.0f}x"]
    row = [Path(name).stem, f"{num_envs:,}", sum(map(len, env.group_map.values()))]
    row += [threads, *times, size[1] if size else "", f"{cold:.1f}"]
    print(*row, file=sys.stderr, flush=True)
    return row


def timing_table(rows):
    header = ["Scenario", "Envs", "Agents", "Threads", "`VmasEnv`, µs a step", "Ours, µs a step"]
    return markdown_table([*header, "Speed-up", "Operations an env", "Cold build, s"], rows)


def sizes_table(names, device, folder):
    rows = [
        timing_row(name, num_envs, {"n_agents": AGENTS[name]}, device, folder, 3, threads)
        for name in AGENTS
        for num_envs, threads in ((32, 1), (256, 1), (4096, 1), (4096, 2))
        if name in names
    ]
    return timing_table([*rows, timing_row(EXAMPLE, 256, {}, device, folder, EPISODE_BUDGET)])


def swarms_table(names, device, folder):
    return timing_table(
        [
            timing_row(name, 256, {"n_agents": count, **kwargs}, device, folder, 5)
            for name, count, kwargs in SWARMS
            if name in names
        ]
    )


def scenarios_table(names, device, folder):
    rows, gains = [], []
    for name in names:
        cold_cache(folder)
        env, built = timed_build(name, 256, {}, device)
        theirs, ours = compare(env, name, {}, device)
        steps, own, rest = env.route.partition("; VMAS's own resets")
        route = "whole" if "compiled whole" in steps else "parts" if env.compiled else "plain"
        resets = "kernel" if "resets compiled" in steps else "pool"
        resets = "VMAS, unless all end" if rest.startswith(" unless") else "VMAS" if own else resets
        gains.append(theirs / ours)
        reason = "" if route == "whole" else steps.partition(", because ")[2]
        reason = reason.replace(os.path.dirname(vmas.__file__) + "/scenarios/", "")
        rows.append([name, route, resets, f"{gains[-1]:.1f}x", f"{built:.1f}", reason])
        print(*rows[-1], file=sys.stderr, flush=True)
    table = markdown_table(
        ["Scenario", "Route", "Resets", "Speed-up", "Cold build, s", "Why not whole"], rows
    )
    return (
        f"{table}\n\nOf {len(names)} scenarios, {sum(row[1] == 'whole' for row in rows)} compile "
        f"whole and {sum(gain >= 8 for gain in gains)} gain 8x or more. The geometric mean of the "
        f"speed-up is {statistics.geometric_mean(gains):.1f}x, with one thread."
    )


def main():
    tables = {"sizes": sizes_table, "scenarios": scenarios_table, "swarms": swarms_table}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(tables))
    parser.add_argument("--scenarios", nargs="+", default=vmas.scenarios + vmas.mpe_scenarios)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for part, measure in tables.items():
            if arguments.only in (None, part):
                text = measure(arguments.scenarios, arguments.device, folder)
                text += f"\n\nMeasured on {hardware(arguments.device)}."
                if arguments.publish:
                    publish("vmas-compiler.md", f"simulator-{part}", text)
                else:
                    print(text)


if __name__ == "__main__":
    main()
