"""Our LSTM, Deep Sets, GNN and CNN beside BenchMARL's, at equal sizes.

    python benchmarks/models_speed.py --benchmarl PYTHON [--only MODEL ...]

PYTHON is BenchMARL's environment (see docs/performance.md), with torch_geometric too. Both sides
train IPPO on simple_spread, since their central critics differ, and take turns.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path

from benchmarl_models import EPOCHS, MINIBATCHES, NUM_ENVS, STEPS, VIEWS
from launch import train
from tables import hardware, markdown_table, publish

from trl_marl import build
from trl_marl.config import load_config

HERE = Path(__file__).parent
SIZES = {
    "lstm": f"model.encoder=[] algo.chunk_length={STEPS}",
    "deepsets": "model.deepsets.pooling=sum",
    "gnn": "model.gnn.pooling=sum",
    "cnn": "model.cnn.channels=[32,32,32] model.hidden=[32]",
}
ITERATIONS = 6


def settings(model):
    task = ["task=vmas/simple_spread"]
    if view := VIEWS[model]:
        task = ["task=vmas/custom", f"task.scenario={HERE / 'spread_views.py'}:{view}"]
    common = f"""algo=ippo preset=none model={model} {SIZES[model]} model.activation=tanh
        model.normalise_observations=false task.kwargs.n_agents=3 task.max_steps={STEPS}
        num_envs={NUM_ENVS} algo.steps={STEPS} algo.epochs={EPOCHS} algo.minibatches={MINIBATCHES}
        algo.lr=5e-5 algo.critic_lr=5e-5 eval.enabled=false compile=true device=cpu
        frames={ITERATIONS * NUM_ENVS * STEPS}"""
    return [*task, *common.split()]


def critic_weights(model):
    config = load_config([*settings(model), "task.compile=false", "task.resets=vmas"])
    _, roster = build.task(config)
    [critic] = build.value_critics(config, roster, build.policy(config, roster))
    return sum(weight.numel() for weight in critic.parameters())


def benchmarl(python, model):
    command = [python, HERE / "benchmarl_models.py", model]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return json.loads(output.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--benchmarl", metavar="PYTHON", required=True)
    parser.add_argument("--only", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--publish", action="store_true", help="write docs/models.md")
    args, rows = parser.parse_args(), []
    for model in args.only:
        pairs = [
            (train(*settings(model)), benchmarl(args.benchmarl, model)) for _ in range(args.repeats)
        ]
        ours = statistics.median(run.frames_per_second for run, _ in pairs)
        theirs = statistics.median(peer["frames_per_second"] for _, peer in pairs)
        weights = f"{critic_weights(model):,} / {pairs[0][1]['critic_weights']:,}"
        rows.append(
            [f"`{model}`", f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.1f}x", weights]
        )
        print(*rows[-1], flush=True)
    header = ["Model", "Frames/s", "BenchMARL", "Ratio", "A critic's weights (ours / theirs)"]
    table = f"{markdown_table(header, rows)}\n\nMeasured on: {hardware()}."
    publish("models.md", "speed", table) if args.publish else print(table)


if __name__ == "__main__":
    main()
