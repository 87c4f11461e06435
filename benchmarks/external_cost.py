"""The cost of collecting from another library's envs, as a ratio to stepping the bare envs.

    python benchmarks/external_cost.py [--publish]

The bare side steps and resets the same number of envs on actions drawn beforehand. Our side is
the whole collector: a sampling 64x2 policy, the env's state, fault checks and the stacked batch.
"""

import argparse
import statistics
import time

import torch
from mpe2 import simple_spread_v4
from pettingzoo.sisl import multiwalker_v10, pursuit_v6
from tables import hardware, markdown_table, publish

from trl_marl.data.collector import TeamCollector
from trl_marl.envs.external import make_external_env
from trl_marl.envs.external.mamujoco import make_robot
from trl_marl.modules import Actor, CategoricalHead, GaussianHead, Policy, TeamPolicy

BARE = {
    "pettingzoo/simple_spread": simple_spread_v4.parallel_env,
    "pettingzoo/pursuit": pursuit_v6.parallel_env,
    "pettingzoo/multiwalker": multiwalker_v10.parallel_env,
    "mamujoco/HalfCheetah_2x3": lambda: make_robot("HalfCheetah_2x3", {}, None),
}


def bare_side(task, num_envs, steps):
    envs = [BARE[task]() for _ in range(num_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    agents = envs[0].possible_agents
    moves = [{a: envs[0].action_space(a).sample() for a in agents} for _ in range(steps)]

    def run():
        for move in moves:
            for env in envs:
                env.step({agent: move[agent] for agent in env.agents})
                if not env.agents:
                    env.reset()

    return run


def our_collector(task, num_envs, steps, workers):
    options = {"num_envs": num_envs, "workers": workers, "prefer": ["discrete"]}
    env = make_external_env(*task.split("/"), **options)
    (group,) = env.groups.values()
    output, head = (
        ("gaussian", GaussianHead) if group.action.continuous else ("logits", CategoricalHead)
    )
    return TeamCollector(env, TeamPolicy([Policy(Actor(group, output), head(group))]), steps=steps)


def measure(task, num_envs, workers, *, steps, repeats):
    collector = our_collector(task, num_envs, steps, workers)
    batches = iter(collector)
    sides = {"bare": bare_side(task, num_envs, steps), "ours": lambda: next(batches)}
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
    return [f"`{task}`", num_envs, workers, *rates, f"{ours / bare:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    cases = [(task, 8 if "pursuit" in task else 32, workers) for task in BARE for workers in (0, 2)]
    rows = [measure(*case, steps=arguments.steps, repeats=arguments.repeats) for case in cases]
    header = ["Task", "Envs", "Workers", "Bare frames/s", "Collected frames/s", "Time ratio"]
    note = f"Median of {arguments.repeats} alternating runs, one thread a process; {hardware()}."
    text = f"{markdown_table(header, rows)}\n\n{note}"
    if arguments.publish:
        publish("environments.md", "external-cost", text)
    else:
        print(text)


if __name__ == "__main__":
    main()
