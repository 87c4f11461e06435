"""The cost of collecting from mpe2, as a ratio to stepping the bare envs.

    python benchmarks/external_cost.py [--publish]

The bare side steps and resets the same number of envs on actions drawn beforehand. Our side is
the whole collector: a sampling 64x2 policy, the env's state, fault checks and the stacked batch.
"""

import argparse
import statistics
import time

import torch
from mpe2 import simple_spread_v4
from tables import hardware, markdown_table, publish

from trl_marl.data.collector import TeamCollector
from trl_marl.envs.external import make_external_env
from trl_marl.modules import Actor, CategoricalHead, GaussianHead, Policy, TeamPolicy


def bare_side(num_envs, steps, actions):
    envs = [
        simple_spread_v4.parallel_env(continuous_actions=actions == "continuous")
        for _ in range(num_envs)
    ]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    agents = envs[0].possible_agents
    moves = [{a: envs[0].action_space(a).sample() for a in agents} for _ in range(steps)]

    def run():
        for move in moves:
            for env in envs:
                env.step(move)
                if not env.agents:
                    env.reset()

    return run


def our_collector(num_envs, steps, actions, workers):
    env = make_external_env(
        "pettingzoo", "simple_spread", num_envs=num_envs, actions=actions, workers=workers
    )
    (group,) = env.groups.values()
    output, head = (
        ("gaussian", GaussianHead) if group.action.continuous else ("logits", CategoricalHead)
    )
    return TeamCollector(env, TeamPolicy([Policy(Actor(group, output), head(group))]), steps=steps)


def measure(num_envs, actions, workers, *, steps, repeats):
    collector = our_collector(num_envs, steps, actions, workers)
    batches = iter(collector)
    sides = {"bare": bare_side(num_envs, steps, actions), "ours": lambda: next(batches)}
    seconds = {name: [] for name in sides}
    for _ in range(repeats + 1):
        for name, run in sides.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    collector.shutdown()
    bare, ours = (statistics.median(times[1:]) for times in seconds.values())
    frames = num_envs * steps
    rates = [f"{frames / bare:,.0f}", f"{frames / ours:,.0f}"]
    return [num_envs, actions, workers, *rates, f"{ours / bare:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cases = [(8, "discrete", 0), (32, "discrete", 0), (32, "continuous", 0), (32, "discrete", 2)]
    rows = [measure(*case, steps=arguments.steps, repeats=arguments.repeats) for case in cases]
    header = ["Envs", "Actions", "Workers", "Bare frames/s", "Collected frames/s", "Time ratio"]
    note = f"Median of {arguments.repeats} alternating runs, one thread a process; {hardware()}."
    text = f"{markdown_table(header, rows)}\n\n{note}"
    if arguments.publish:
        publish("environments.md", "external-cost", text)
    else:
        print(text)


if __name__ == "__main__":
    main()
