"""What an env's info and a curriculum cost in collection, on a compiled VMAS scenario.

    python benchmarks/task_metrics.py [--scenario FILE.py] [--publish]

Collection is a sampling 64x2 policy, the env, the stacked batch, and the episodes' statistics.
The scenario is rovers.py. For another one, only its info is measured.
"""

import argparse
import gc
import statistics
import time
from pathlib import Path

import torch
from tables import hardware, markdown_table, publish

from trl_marl.build.env import build_env
from trl_marl.config.load import load_task
from trl_marl.data.collector import TeamCollector
from trl_marl.modules import Actor, GaussianHead, Policy, TeamPolicy
from trl_marl.run.info import means, totals
from trl_marl.run.returns import EpisodeReturns
from trl_marl.team import Roster

ROVERS = Path(__file__).with_name("rovers.py")
WARM_UP = 3  # batches; the first changes of level may build a kernel
INFO = {"No info, a fixed level": {}, "With info": {"info": True}}
CURRICULA = {
    "A new level at every batch, which steps read": {"level": "step"},
    "A new level at every batch, which resets read": {"level": "reset"},
}


def side(scenario, num_envs, steps, *, info=False, level=None):
    kwargs = {"level": level} if level else {}
    task = load_task("vmas/custom", scenario=str(scenario), kwargs=kwargs, info=info)
    env = build_env(task, compile=True, num_envs=num_envs, seed=0, device="cpu", actions="auto")
    roster = Roster.from_env(env)
    policy = TeamPolicy([Policy(Actor(g, "gaussian"), GaussianHead(g)) for g in roster.values()])
    collector = TeamCollector(env, policy, steps=steps, progress=0.0)
    batches, returns = iter(collector), EpisodeReturns(roster, num_envs, torch.device("cpu"))

    def collect(progress):
        collector.set_progress(progress if level else 0.0)
        batch = next(batches)
        returns.add(batch)
        figures = returns.info.add(batch.get("next"))
        means([totals(figures)])
        assert bool(figures) == info

    return collect


def measure(scenario, num_envs, steps, repeats):
    cases = INFO | CURRICULA if scenario == ROVERS else INFO
    sides = {name: side(scenario, num_envs, steps, **traits) for name, traits in cases.items()}
    gc.freeze()  # As the command does; a full collection would fall on whichever side is running.
    seconds = {name: [] for name in sides}
    for batch in range(WARM_UP + repeats):
        for name, collect in sides.items():
            start = time.process_time()
            collect((batch + 1) / 1000)
            seconds[name].append(time.process_time() - start)
    # Sums, not medians: a pool of start states is refilled in only some of the batches.
    spent = {name: statistics.fmean(times[WARM_UP:]) for name, times in seconds.items()}
    plain = next(iter(spent.values()))
    return [[name, f"{num_envs * steps / x:,.0f}", f"{x / plain:.2f}"] for name, x in spent.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenario", type=Path, default=ROVERS)
    parser.add_argument("--num-envs", type=int, default=128)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=60)
    parser.add_argument("--publish", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    rows = measure(arguments.scenario, arguments.num_envs, arguments.steps, arguments.repeats)
    note = (
        f"`{arguments.scenario.name}`, {arguments.num_envs} envs, {arguments.steps} steps a batch. "
        f"CPU time of {arguments.repeats} alternating batches; one thread on {hardware()}."
    )
    text = f"{markdown_table(['Collection', 'Frames/s', 'Time ratio'], rows)}\n\n{note}"
    if arguments.publish:
        publish("evaluation.md", "task-metrics", text)
    else:
        print(text)


if __name__ == "__main__":
    main()
