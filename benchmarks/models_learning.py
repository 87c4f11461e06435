"""What each network learns with its shipped defaults. It takes about two hours on one core.

    python benchmarks/models_learning.py [--only PART ...] [--seeds 1 2] [--out DIR] [--publish]

Finished runs in DIR are not trained again. Seed 0 is the one that the defaults were tried on.
"""

import argparse
import math
import re
import shutil
import tempfile
from pathlib import Path

import torch
from tables import markdown_table, publish

import trl_marl
from trl_marl.commands.evaluate import evaluate
from trl_marl.run import folder

GAMES = {
    "memory": ["lstm"],
    "picture": ["cnn"],
    "crowd": ["deepsets", "attention"],
    "message": ["attention", "gnn", "commnet", "tarmac"],
}
VECTOR_MODELS = ["lstm", "deepsets", "attention", "gnn", "commnet", "tarmac"]
SPREAD_LISTS = "[{start: 4, size: 2, count: agents}, {size: 2, count: others}]"
PURSUIT = "pettingzoo.sisl.pursuit_v6:parallel_env"
ONE_SEED, THREE_SEEDS = (1,), (1, 2, 3)


def trained(args, seed, *overrides):
    """The run's folder. It is not evaluated as it trains, so no figure picks a lucky policy."""
    run = args.out / re.sub(r"[^\w.=]+", "-", " ".join([*overrides, f"seed={seed}"]))[:200]
    if not (run / "run.json").exists() or folder.status(run) != "finished":
        shutil.rmtree(run, ignore_errors=True)
        trl_marl.train([*overrides, f"seed={seed}", f"out={run}", "eval.enabled=false"])
    return run


def played(run, episodes, **kwargs):
    """The deterministic policy's mean return, and its standard error."""
    values = {f"task.kwargs.{key}": [str(value)] for key, value in kwargs.items()}
    [(_, result)] = evaluate(run, values, episodes=episodes, seed=1000)
    print(run.name, kwargs, result.mean_return, flush=True)
    return result.mean_return, result.std / math.sqrt(result.episodes)


def random_play(task, episodes, **options):
    env, returns = trl_marl.make_env(task, num_envs=episodes, seed=1000, **options), 0
    torch.manual_seed(1000)
    step, playing = env.reset(), torch.ones(episodes, dtype=torch.bool)
    while playing.any():
        done, step = env.step_and_maybe_reset(env.rand_action(step))
        rewards = torch.cat([done["next", name, "reward"] for name in env.group_map], 1)
        returns = returns + playing * rewards.mean((1, 2))
        playing &= ~done["next", "done"][:, 0]
    return returns.mean().item(), returns.std().item() / math.sqrt(episodes)


def by_seed(args, episodes, *overrides, seeds=ONE_SEED):
    runs = (trained(args, seed, *overrides) for seed in args.seeds or seeds)
    returns = (played(run, episodes)[0] for run in runs)
    return ", ".join(f"{value:.2f}" for value in returns)


def games(args):
    rows = []
    for game, models in GAMES.items():
        settings = ["algo=mappo", f"task=game/{game}", "actions=discrete"]
        settings += [] if game == "picture" else ["frames=100000"]  # Its preset has a length.
        plain = by_seed(args, 1000, *settings, "model=mlp")
        for model in models:
            returns = by_seed(args, 1000, *settings, f"model={model}")
            rows.append([f"`game/{game}`", f"`{model}`", returns, plain])
    return markdown_table(["Task", "Model", "Return, by seed", "The MLP's"], rows)


def navigation(args):
    rows = []
    for model in VECTOR_MODELS:
        settings = ["task=vmas/navigation", f"model={model}"]
        cells = [by_seed(args, 500, "algo=mappo", *settings, "frames=400000", seeds=THREE_SEEDS)]
        cells.append(by_seed(args, 500, "algo=qmix", *settings, seeds=THREE_SEEDS))
        rows.append([f"`{model}`", *cells])
    return markdown_table(["Model", "MAPPO in 0.4M frames", "QMIX in 1M"], rows)


def transfer(args):
    """Gains are shares of random play's cost, since simple_spread's rewards grow with the team."""
    settings = ["algo=mappo", "task=vmas/simple_spread", "model=deepsets", "frames=1000000"]
    settings += ["model.share_params=true", "task.kwargs.n_agents=4"]
    settings += [f"model.observation.entities={SPREAD_LISTS}", "model.deepsets.pooling=max"]
    rows = []
    for seed in args.seeds or ONE_SEED:
        run, cells, gains = trained(args, seed, *settings), [], []
        for size in (4, 8):
            chance, _ = random_play("vmas/simple_spread", 500, kwargs={"n_agents": size})
            ours, _ = played(run, 500, n_agents=size)
            gains.append((ours - chance) / abs(chance))
            cells.append(f"{ours:.0f} against {chance:.0f}: {gains[-1]:.0%} better")
        rows.append([seed, *cells, f"{gains[1] / gains[0]:.0%}"])
    return markdown_table(["Seed", "With 4, against random play", "With 8", "Gain kept"], rows)


def pursuit(args):
    settings = ["algo=mappo", "task=pettingzoo/custom", f"task.factory={PURSUIT}", "model=cnn"]
    chance, chance_error = random_play("pettingzoo/custom", 20, factory=PURSUIT)
    rows = [["random play", f"{chance:.1f} ± {chance_error:.1f}", ""]]
    for seed in args.seeds or ONE_SEED:
        mean, error = played(trained(args, seed, *settings, "num_envs=32", "frames=192000"), 20)
        margin = (mean - chance) / math.hypot(error, chance_error)
        rows.append([f"`cnn`, seed {seed}", f"{mean:.1f} ± {error:.1f}", f"{margin:.1f}"])
    return markdown_table(["Policy", "Return ± standard error", "Lead, in standard errors"], rows)


PARTS = {"games": games, "navigation": navigation, "transfer": transfer, "pursuit": pursuit}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", nargs="+", type=int, help="in place of each table's")
    parser.add_argument("--out", type=Path, help="keeps the runs; by default they are dropped")
    parser.add_argument("--publish", action="store_true", help="write docs/models.md")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.out = args.out or Path(scratch)
        for name in args.only:
            table = PARTS[name](args)
            publish("models.md", name, table) if args.publish else print(table, flush=True)


if __name__ == "__main__":
    main()
