"""What the learner's compiler costs: its guards, its first step, and memory on long episodes.

    python benchmarks/compiling.py [--only costs|memory] [--publish]

Times are CPU times of one thread.
"""

import argparse
import tempfile
import time
from collections import Counter
from unittest import mock

from launch import train
from speed import WORKLOADS
from tables import hardware, markdown_table, publish

LONG_EPISODES = (
    "algo=qmix model=gru task=vmas/simple_spread task.max_steps=1000 algo.sequence_length=null "
    "num_envs=4 algo.steps=1000 algo.warm_up=4000 algo.updates=1 frames=12000 threads=1 "
    "eval.enabled=false"
)


def timed(owner, name, seconds):
    method = getattr(owner, name)

    def wrapper(*args, **kwargs):
        start = time.thread_time()
        try:
            return method(*args, **kwargs)
        finally:
            seconds[name] += time.thread_time() - start

    return mock.patch.object(owner, name, wrapper)


def costs():
    import trl_marl
    from trl_marl.learners import OnPolicyLearner
    from trl_marl.learners.base import ReplayLearner
    from trl_marl.learners.proof import Proved
    from trl_marl.learners.steps import Compiler, Step

    rows = []
    for name, frames in WORKLOADS.items():
        seconds = Counter()
        with (
            tempfile.TemporaryDirectory() as out,
            timed(OnPolicyLearner, "update", seconds),
            timed(ReplayLearner, "update", seconds),
            timed(Step, "_compile", seconds),
            timed(Compiler, "still_holds", seconds),
            timed(Proved, "catch_up", seconds),
        ):
            settings = {"preset": f"bench/{name}", "frames": 6 * frames, "compile": True}
            trl_marl.train(settings | {"threads": 1, "device": "cpu", "out": out})
        guards = seconds["still_holds"] + seconds["catch_up"]
        share = guards / (seconds["update"] - seconds["_compile"])
        rows.append([f"`{name}`", f"{seconds['_compile']:.2f}", f"{share:.1%}"])
    return markdown_table(["Workload", "Recording and proof, s", "Guards, of the update"], rows)


def memory():
    eager, compiled = (
        train(*LONG_EPISODES.split(), "device=cpu", f"compile={compile}").peak_memory_mb
        for compile in ("false", "true")
    )
    row = [f"{eager:,.0f}", f"{compiled:,.0f}", f"{compiled / eager:.2f}"]
    return markdown_table(["Eager peak, MB", "Compiled peak, MB", "Ratio"], [row])


# Memory comes first: a child's peak includes what its parent held.
PARTS = {"memory": memory, "costs": costs}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--publish", action="store_true", help="write docs/compiling.md")
    args = parser.parse_args()
    for name in [args.only] if args.only else PARTS:
        text = f"{PARTS[name]()}\n\nMeasured on: {hardware()}."
        publish("compiling.md", name, text) if args.publish else print(text)


if __name__ == "__main__":
    main()
