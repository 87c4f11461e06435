"""The results of docs/competition.md: mixed teams, self-play and cross-play.

    python benchmarks/competition.py [--only PART ...] [--out runs/competition] [--publish]

Finished runs in --out are not repeated. Its seeds were not used for tuning.
"""

import argparse
import contextlib
import csv
import io
import json
import statistics
import time
from pathlib import Path

import torch
from launch import read_rows
from tables import DOCS, hardware, markdown_table, publish

import trl_marl
from trl_marl import cli, launch
from trl_marl.config import load_config
from trl_marl.run import folder

SEEDS = (101, 102, 103)
BEATS = torch.tensor([[0.0, -1, 1], [1, 0, -1], [-1, 1, 0]])


def scissors(observation):
    return torch.full(observation.shape[:-1], 2)


def trained(args, name, settings):
    if folder.status(run := args.out / name) != "finished":
        trl_marl.train([*settings.split(), "threads=1", f"out={run}"])
    return run


def printed(*argv):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        if cli.main(list(map(str, argv))):
            raise SystemExit(f"{argv} failed.")
    return text.getvalue()


def crossplay(args, *words, plot=None):
    plot = DOCS / "images" / plot if plot and args.publish else args.out / "crossplay.png"
    return json.loads(printed("crossplay", *words, "--json", "--plot", plot))


def rps(args):
    game = "algo=pqn task=game/rps algo.final_lr=1 algo.epsilon_end=1 eval.enabled=false"
    step, interval, rows = trl_marl.make_env("game/rps").reset(), 4 * 128 * 16, []
    for seed in SEEDS:
        against = f"groups.second.policy={__file__}:scissors"
        rock = trained(args, f"rps/rock{seed}", f"{game} seed={seed} frames=2e4 {against}")
        common = f"{game} seed={seed} init_from={rock} frames={99 * interval} self_play.share=1"
        common += f" self_play.enabled=true self_play.interval={interval} self_play.at_once=128"
        choices = []
        for name, setting in (("pool", "sampling=uniform"), ("latest", "size=1")):
            run = trained(args, f"rps/{name}{seed}", f"{common} self_play.{setting}")
            policies = map(trl_marl.load_policy, sorted(run.glob("snapshots/*.pt")))
            choices.append(torch.cat([x(step.clone())["first", "action"][0] for x in policies]))
        counts = choices[0].bincount(minlength=3)
        turns = choices[1].diff() % 3
        rows.append(
            [
                seed,
                ", ".join(map(str, counts.tolist())),
                f"**{(BEATS @ counts.float()).max() / counts.sum():.2f}**",
                "".join("RPS"[choice] for choice in choices[1][:12]) + "...",
                f"{int((turns == 1).sum())} of {int(turns.count_nonzero())}",
            ]
        )
    header = ["Seed", "Rock, paper and scissors in the pool", "Best return against it"]
    header += ["With `size=1`", "Its changes that beat the last choice"]
    return markdown_table(header, rows)


def tag(args):
    mix = "task=vmas/simple_tag algo=masac groups.agent.algo=mappo groups.agent.model=gru"
    rows = []
    for seed in (107, 108, 109):  # Other settings were tried on 101 to 106.
        run = trained(args, f"tag/{seed}", f"{mix} seed={seed} algo.updates=96")
        untrained = trained(args, f"tag/untrained{seed}", f"{mix} seed={seed} frames=1")
        games = crossplay(args, run, untrained, "random", "--episodes", 1000)
        returns, errors = ([row[0] for row in games[key]] for key in ("returns", "standard_errors"))
        cells = [f"{x:.1f} ± {error:.1f}" for x, error in zip(returns, errors, strict=True)]
        rows.append([seed, *cells, f"**{returns[0] / max(returns[1:]):.1f}x**"])
    return markdown_table(["Seed", "Trained", "Untrained", "Random", "Over the better one"], rows)


def football(args):
    run, episodes = trained(args, "football", "preset=self_play/football seed=103"), 500
    snapshots, last = sorted(run.glob("snapshots/*.pt")), read_rows(run)[-1]
    opponents = {"random play": "random"}
    opponents |= {f"its snapshot at {int(x.stem) / 1e6:.0f}M frames": x for x in snapshots[:3]}
    opponents |= {f"its snapshot at {int(snapshots[10].stem) / 1e6:.0f}M frames": snapshots[10]}
    counts = {}
    for name, opponent in opponents.items():
        games = crossplay(args, run, opponent, "--episodes", episodes)
        counts[name] = [round(episodes * games[key][0][1]) for key in ("win_rates", "loss_rates")]
    table = args.out / "football.csv"
    printed(
        "evaluate", run, "task.kwargs.ai_red_agents=true", "--episodes", episodes, "--csv", table
    )
    with table.open() as file:
        goals = [float(row["info/sparse_reward"]) for row in csv.DictReader(file)]
    counts["the built-in AI"] = [sum(x > 0 for x in goals), sum(x < 0 for x in goals)]
    if args.publish:
        printed("render", run, "--episodes", 2, "--fps", 50, "--out", DOCS / "images/football.gif")
    rows = [
        [name, won, lost, episodes - won - lost, f"**{won / max(won + lost, 1):.0%}**"]
        for name, (won, lost) in counts.items()
    ]
    text = markdown_table(["Against", "Won", "Lost", "Drawn", "Won, of those decided"], rows)
    return f"{text}\n\nThe run took {last['seconds'] / 60:.0f} minutes on one thread."


def conventions(args):
    game = "algo=mappo task=game/conventions frames=2e5"
    runs = [trained(args, f"conventions/seed{x}", f"{game} seed={x}") for x in range(101, 111)]
    returns = crossplay(args, *runs, plot="conventions.png")["returns"]
    blocks = {tuple(x.name for x, paid in zip(runs, row, strict=True) if paid) for row in returns}
    return "These play well together: " + "; ".join(map(", ".join, sorted(blocks))) + "."


def collector_after_training(args, name, settings):
    """With a full pool, and the weights that training left."""
    built = []

    def keep(run):
        run.collector.shutdown = lambda **_: None  # It is timed after the run.
        built.append(run)

    config = load_config([*settings.split(), "frames=256000", "compile=true", "threads=1"])
    config.out, config.eval.enabled = f"{args.out}/speed/{name}-{time.time_ns()}", False
    config.device, config.on_built = args.device, keep
    launch.start(config)
    return built[0].collector, [x for key, x in built[0].parts.items() if key.startswith("pool.")]


def speed(args):
    kwargs = ("n_blue_agents=2", "n_red_agents=2", "ai_red_agents=false")
    football = " ".join(f"task.kwargs.{x}" for x in kwargs)
    pool, rows = "self_play.enabled=true self_play.interval=12800 self_play.size=20", []
    for task, model in [("simple_tag", "mlp"), ("simple_tag", "gru"), ("football", "mlp")]:
        settings = f"algo=mappo task=vmas/{task} model={model} {football * (task == 'football')}"
        sides = [collector_after_training(args, task, f"{settings} {x}") for x in ("", pool)]
        seconds = [[], []]
        for _ in range(40):
            for (collector, pools), times in zip(sides, seconds, strict=True):
                start = time.perf_counter()
                batch = collector.rollout()
                for each in pools:
                    each.count_games(batch)
                    each.draw(collector.current_step["is_init"])
                float(batch["next", "done"].sum())  # A GPU must have finished.
                times.append(time.perf_counter() - start)
        plain, pooled = (batch.numel() / statistics.median(times) for times in seconds)
        rows.append(
            [f"`{task}`", model, f"{plain:,.0f}", f"{pooled:,.0f}", f"**{pooled / plain:.0%}**"]
        )
    return markdown_table(
        ["Task", "Model", "Frames/s collected", "With a pool of 20", "Kept"], rows
    )


PARTS = {part.__name__: part for part in (rps, tag, football, conventions, speed)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--out", type=Path, default=Path("runs/competition"))
    parser.add_argument("--device", default="cpu", help="of the part `speed`")
    parser.add_argument("--publish", action="store_true", help="write docs/competition.md")
    args = parser.parse_args()
    for name in args.only:
        text = PARTS[name](args)
        text += f"\n\nMeasured on: {hardware(args.device)}." * (name in ("football", "speed"))
        publish("competition.md", name, text) if args.publish else print(text, flush=True)


if __name__ == "__main__":
    main()
