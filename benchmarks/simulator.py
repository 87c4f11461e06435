"""Time `env.rollout` of the compiled VMAS env beside TorchRL's `VmasEnv`, on one thread.

python benchmarks/simulator.py [--only sizes|scenarios] [--scenarios NAME ...] [--publish]
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
import warnings

import torch
import vmas
from tables import hardware, markdown_table, publish
from torchrl.envs import VmasEnv

from trl_marl.envs.vmas import make_vmas_env

LIMIT = 100  # steps of an episode
ROUNDS = 3
AGENTS = {"navigation": 3, "balance": 4, "simple_spread": 3}


class Player:
    """Rolls an env out with random actions that are drawn beforehand, so that they cost nothing."""

    def __init__(self, env):
        self.env = env
        self.actions = itertools.cycle([env.rand_action() for _ in range(37)])
        self.start = env.reset()

    def seconds_per_step(self, steps):
        began = time.perf_counter()
        rollout = self.env.rollout(
            steps,
            lambda tensordict: tensordict.update(next(self.actions)),
            break_when_any_done=False,
            auto_reset=False,
            tensordict=self.start,
        )
        self.start = self.env.maybe_reset(self.env.step_mdp(rollout[:, -1]))
        if self.env.device is not None and self.env.device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps


def timed_build(name, num_envs, kwargs, device):
    began = time.perf_counter()
    env = make_vmas_env(name, num_envs=num_envs, device=device, max_steps=LIMIT, kwargs=kwargs)
    return env, time.perf_counter() - began


def compare(env, name, kwargs, device, budget):
    """Seconds a step, VmasEnv's and ours. A round is an episode, or `budget` seconds if shorter."""
    settings = {"num_envs": env.num_envs, "device": device, "group_map": env.group_map}
    players = Player(VmasEnv(name, max_steps=LIMIT, seed=0, **settings, **kwargs)), Player(env)
    steps = []
    for player in players:
        first = player.seconds_per_step(2)
        if "compiled whole" in getattr(player.env, "route", ""):
            # Kernels for start states, and for other goals, are built at the first resets.
            player.seconds_per_step(3 * LIMIT)
            steps.append(LIMIT)
        else:
            steps.append(max(1, min(LIMIT, int(budget / first))))
    rounds = [
        [player.seconds_per_step(count) for player, count in zip(players, steps, strict=True)]
        for _ in range(ROUNDS)
    ]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def cold_cache(folder):
    os.environ["TRL_MARL_CACHE"] = tempfile.mkdtemp(dir=folder)


def sizes_table(names, device, folder):
    rows = []
    for name in (name for name in AGENTS if name in names):
        usual = AGENTS[name]
        cases = [(envs, usual) for envs in (32, 256, 4096)]
        for num_envs, agents in cases + [(256, n) for n in (3, 6, 12) if n != usual]:
            kwargs = {"n_agents": agents}
            cold_cache(folder)
            _, cold = timed_build(name, num_envs, kwargs, device)
            env, cached = timed_build(name, num_envs, kwargs, device)
            budget = 10 if (num_envs, agents) == (256, usual) else 1
            theirs, ours = compare(env, name, kwargs, device, budget)
            times = [f"{theirs * 1e6:,.0f}", f"{ours * 1e6:,.0f}", f"{theirs / ours:.0f}x"]
            rows.append([name, f"{num_envs:,}", agents, *times, f"{cold:.1f}", f"{cached:.1f}"])
    header = ["Scenario", "Envs", "Agents", "`VmasEnv`, µs a step", "Ours, µs a step", "Speed-up"]
    return markdown_table([*header, "Cold build, s", "Cached build, s"], rows)


def scenarios_table(names, device, folder):
    rows, gains = [], {"whole": [], "physics": [], "plain": []}
    for name in names:
        cold_cache(folder)
        env, built = timed_build(name, 256, {}, device)
        theirs, ours = compare(env, name, {}, device, budget=0.4)
        steps, own, rest = env.route.partition("; VMAS's own resets")
        summary, _, reason = steps.partition(", because ")
        route = next(word for word in gains if word in summary)
        resets = "pool if all end" if rest.startswith(" unless") else "VMAS" if own else "pool"
        gains[route].append(theirs / ours)
        reason = reason.replace(os.path.dirname(vmas.__file__) + "/scenarios/", "")
        rows.append([name, route, resets, f"{theirs / ours:.1f}x", f"{built:.1f}", reason])
    table = markdown_table(
        ["Scenario", "Route", "Resets", "Speed-up", "Cold build, s", "Why not whole"], rows
    )
    whole, compiled = gains["whole"], gains["whole"] + gains["physics"]
    return (
        f"{table}\n\nOf {len(names)} scenarios, {len(whole)} compile whole and {len(compiled)} "
        "have at least their physics compiled. The geometric mean of the speed-up is "
        f"{statistics.geometric_mean(whole or [1]):.1f}x over the former and "
        f"{statistics.geometric_mean(compiled or [1]):.1f}x over the latter."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["sizes", "scenarios"])
    parser.add_argument("--scenarios", nargs="+", default=vmas.scenarios + vmas.mpe_scenarios)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as folder:
        for part, measure in (("sizes", sizes_table), ("scenarios", scenarios_table)):
            if arguments.only in (None, part):
                text = measure(arguments.scenarios, arguments.device, folder)
                text += f"\n\nMeasured on {hardware(arguments.device)}, with one thread."
                if arguments.publish:
                    publish("vmas-compiler.md", f"simulator-{part}", text)
                else:
                    print(text)


if __name__ == "__main__":
    main()
