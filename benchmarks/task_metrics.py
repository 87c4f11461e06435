"""What an env's info and a curriculum cost in collection, on a compiled VMAS scenario.

    python benchmarks/task_metrics.py [--scenario FILE.py] [--publish]

Collection is a sampling 64x2 policy, the env, the stacked batch, and the episodes' statistics.
The default scenario is that of docs/study.md, with eight agents.
"""

import argparse
import re
import statistics
import tempfile
import time
from pathlib import Path

import torch
from tables import DOCS, hardware, markdown_table, publish

from trl_marl.build.env import build_env
from trl_marl.config.load import load_task
from trl_marl.data.collector import TeamCollector
from trl_marl.modules import Actor, GaussianHead, Policy, TeamPolicy
from trl_marl.run.returns import EpisodeReturns
from trl_marl.team import Roster

SIDES = {
    "No info, a fixed level": {"info": False, "curriculum": False},
    "With info": {"info": True, "curriculum": False},
    "With a new level at every batch": {"info": False, "curriculum": True},
}


def side(scenario, num_envs, steps, *, info, curriculum):
    task = load_task("vmas/custom", scenario=str(scenario), kwargs={"n_agents": 8}, info=info)
    env = build_env(task, compile=True, num_envs=num_envs, seed=0, device="cpu", actions="auto")
    roster = Roster.from_env(env)
    policy = TeamPolicy([Policy(Actor(g, "gaussian"), GaussianHead(g)) for g in roster.values()])
    collector = TeamCollector(env, policy, steps=steps, progress=0.0)
    batches, returns = iter(collector), EpisodeReturns(roster, num_envs, torch.device("cpu"))

    def collect(progress):
        collector.set_progress(progress * curriculum)
        batch = next(batches)
        returns.add(batch)
        assert bool(returns.info.add(batch.get("next"))) == info

    return collect


def measure(scenario, num_envs, steps, repeats):
    sides = {name: side(scenario, num_envs, steps, **traits) for name, traits in SIDES.items()}
    seconds = {name: [] for name in sides}
    for repeat in range(-3, repeats):  # The first changes of level may build a kernel.
        for name, collect in sides.items():
            start = time.process_time()
            collect((repeat + 4) / 1000)
            seconds[name].append(time.process_time() - start)
    plain, rows = next(iter(seconds.values()))[3:], []
    for name, times in seconds.items():
        ratio = statistics.median(a / b for a, b in zip(times[3:], plain, strict=True))
        rate = num_envs * steps / statistics.median(times[3:])
        rows.append([name, f"{rate:,.0f}", f"{ratio:.2f}"])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenario", type=Path, help="it must take the argument n_agents")
    parser.add_argument("--num-envs", type=int, default=128)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--repeats", type=int, default=60)
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        scenario = arguments.scenario or Path(folder, "couriers.py")
        if not arguments.scenario:
            page = (DOCS / "study.md").read_text()
            scenario.write_text(re.search(r"# couriers\.py\n(.*?)```", page, re.S)[1])
        rows = measure(scenario, arguments.num_envs, arguments.steps, arguments.repeats)
    note = (
        f"`{scenario.name}`, 8 agents, {arguments.num_envs} envs, {arguments.steps} steps a batch. "
        f"CPU time, median of {arguments.repeats} alternating batches; one thread on {hardware()}."
    )
    text = f"{markdown_table(['Collection', 'Frames/s', 'Time ratio'], rows)}\n\n{note}"
    if arguments.publish:
        publish("evaluation.md", "task-metrics", text)
    else:
        print(text)


if __name__ == "__main__":
    main()
