"""The learning results of docs/results.md, through `trl-marl sweep` and `trl-marl report`.

    python benchmarks/learning.py [--only PART ...] [--out runs/results] [--publish]

Finished runs in --out are not repeated. Its seeds were not used for tuning.
"""

import argparse
import shutil
import statistics
from pathlib import Path

import torch
from tables import DOCS, hardware, markdown_table, publish

import trl_marl
from trl_marl import cli
from trl_marl.config.support import algorithms
from trl_marl.experiments import load_runs

MAIN = ["mappo", "happo", "maddpg", "matd3", "masac", "qmix"]
TUNED = ["navigation", "balance", "simple_spread", "simple_speaker_listener"]
UNTUNED = ["dropout", "reverse_transport", "flocking"]
DETERMINISTIC = ["maddpg", "matd3", "iddpg", "haddpg", "hatd3", "facmac"]
BASELINES = "mat mat_dec pqn pqn_vdn coma maa2c ia2c ow_qmix cw_qmix qtran".split()  # noqa: SIM905
SEEDS, ONE_SEED, FIVE_SEEDS = "seed=101,102,103", "seed=101", "seed=201,202,203,204,205"
EPISODES = 200


def in_full(task):
    return task if "/" in task else f"vmas/{task}"


def sweep(args, part, algos, tasks, *overrides):
    """The finished runs of one sweep, which has a folder of its own."""
    out = args.out / part
    axes = [f"algo={','.join(algos)}", f"task={','.join(map(in_full, tasks))}"]
    common = [f"eval.final_episodes={EPISODES}", f"device={args.device}", f"out={out}"]
    if cli.main(["sweep", *axes, *overrides, *common]):
        raise SystemExit(f"A run in {out} failed.")
    return load_runs(out)


def select(runs, algo, task):
    wanted = (algo, in_full(task))
    return [run for run in runs if (run.settings["algo.name"], run.settings["task.name"]) == wanted]


@torch.no_grad()
def play(task, act, rounds=25, actions="continuous"):
    """Mean return by group and overall, with its standard error, over many whole resets."""
    env = trl_marl.make_env(in_full(task), num_envs=EPISODES // 5, seed=99, actions=actions)
    torch.manual_seed(0)
    rounds = [
        env.rollout(100, lambda tensordict: act(env, tensordict), break_when_any_done=False)
        for _ in range(rounds)
    ]
    outcome = torch.cat(rounds)["next"]
    first_episode = (outcome["done"].cumsum(1) == outcome["done"]).unsqueeze(-1)
    returns = {
        name: (outcome[name, "reward"] * first_episode).sum((1, 3)) for name in env.group_map
    }
    returns["all"] = torch.cat(list(returns.values()), 1)
    return {
        name: (x.mean().item(), x.mean(1).std().item() / len(x) ** 0.5)
        for name, x in returns.items()
    }


def at_random(env, step):
    return env.rand_action(step)


def number(x):
    return f"{x:.0f}" if abs(x) >= 100 else f"{x:.1f}" if abs(x) >= 10 else f"{x:.2f}"


def with_error(estimate):
    return f"{number(estimate[0])} ± {number(estimate[1])}"


def summary(runs):
    finals = sorted(run.returns[-1] for run in runs)
    seconds = statistics.median(run.seconds[-1] for run in runs)
    return [
        f"**{number(statistics.median(finals))}**",
        ", ".join(map(number, finals)) if len(runs) > 1 else "one seed",
        f"{runs[0].frames[-1] / 1e6:.1f}M",
        f"{seconds:.0f}",
    ]


SUMMARY = ["Return", "Seeds", "Frames", "Seconds"]


def results(args):
    runs = sweep(args, "tuned", MAIN, args.tasks, SEEDS)
    others = [name for name in algorithms() if name not in MAIN + DETERMINISTIC + BASELINES]
    runs += sweep(args, "others", others, TUNED[:1], SEEDS)
    rows = []
    for task in args.tasks:
        rows.append(
            [f"`{task}`", "random play", number(play(task, at_random)["all"][0]), "", "", ""]
        )
        cells = {algo: select(runs, algo, task) for algo in [*MAIN, *others]}
        rows += [["", f"`{algo}`", *summary(cell)] for algo, cell in cells.items() if cell]
    if cli.main(["report", str(args.out / "tuned")]):
        raise SystemExit("The report failed.")
    if args.publish:
        shutil.copy(args.out / "tuned/report/curves-frames.png", DOCS / "images/results.png")
    return markdown_table(["Task", "Algorithm", *SUMMARY], rows)


def on_navigation(args, cases, seeds):
    rows = []
    for case in cases:
        algo, *overrides = case.split()
        part = f"variants/{'-'.join(word.rpartition('=')[2] for word in case.split())}"
        runs = sweep(args, part, [algo], TUNED[:1], seeds, *overrides)
        rows.append([f"`algo={case}`", *summary(runs)])
    return markdown_table(["On `navigation`", *SUMMARY], rows)


def variants(args):
    return on_navigation(args, ["qmix model=gru", "qmix actions=multidiscrete"], SEEDS)


def seeds(args):
    estimators = ("stgs", "tags", "grmck", "gst")
    discrete = [f"maddpg actions=discrete algo.estimator={name}" for name in estimators]
    return on_navigation(args, [*DETERMINISTIC, *discrete], FIVE_SEEDS)


def baselines(args):
    talk = "jaxmarl/mpe_simple_speaker_listener"
    alike = sweep(args, "baselines", BASELINES, TUNED[:1], SEEDS)
    unlike = sweep(args, "baselines-unlike", BASELINES, [talk], ONE_SEED)
    chance = [number(play(x, at_random, actions="auto")["all"][0]) for x in (TUNED[0], talk)]
    rows = [["random play", chance[0], "", "", "", chance[1]]]
    for algo in BASELINES:
        talking = number(select(unlike, algo, talk)[0].returns[-1])
        rows.append([f"`{algo}`", *summary(select(alike, algo, TUNED[0])), talking])
    return markdown_table(["Algorithm", "`navigation`", *SUMMARY[1:], f"`{talk}`"], rows)


def non_monotonic(args):
    algos, out = ["ow_qmix", "cw_qmix", "qtran", "qplex", "qmix"], args.out / "non-monotonic"
    axes = [f"algo={','.join(algos)}", f"seed={','.join(map(str, range(101, 121)))}"]
    settings = ["task=game/non_monotonic", "algo.epsilon_end=1", "frames=200000", f"out={out}"]
    if cli.main(["sweep", *axes, *settings, "eval.interval=200000", f"device={args.device}"]):
        raise SystemExit(f"A run in {out} failed.")
    solved = [run.settings["algo.name"] for run in load_runs(out) if run.returns[-1] == 8]
    return markdown_table([f"`{algo}`" for algo in algos], [[solved.count(x) for x in algos]])


def rewards(args):
    scenario = Path(__file__).with_name("changed_rewards.py")
    task = [f"task.scenario={scenario}:Sampling", "task.max_steps=100", "preset=none", ONE_SEED]
    changes = {"scale=1": "", "scale=0.01": "scale=1", "scale=100": "scale=1"}
    changes |= {"offset=10": "offset=0", "spread=10": "spread=1"}
    algos, returns = ["mappo", "masac", "matd3", "qmix"], []
    for change, undone in changes.items():
        kwargs = [f"task.kwargs.{change}", *([f"eval.kwargs.{undone}"] if undone else [])]
        once = [*kwargs, "eval.interval=1000000000"]
        runs = sweep(args, f"rewards/{change}", algos, ["custom"], *task, *once)
        returns.append([select(runs, algo, "custom")[0].returns[-1] for algo in algos])
    chance = play("sampling", at_random, rounds=5)["all"][0]
    rows = [
        [f"`{algo}`", number(plain), *(f"{(x - chance) / (plain - chance):.0%}" for x in changed)]
        for algo, (plain, *changed) in zip(algos, zip(*returns, strict=True), strict=True)
    ]
    header = ["Algorithm", "Return", "Times 0.01", "Times 100", "Plus 10", "Over ten steps"]
    return markdown_table(header, rows)


def defaults(args):
    algos = ["mappo", "happo", "masac", "qmix"]
    runs = sweep(args, "defaults", algos, UNTUNED, ONE_SEED, "preset=none")
    rows = [
        [
            f"`{task}`",
            with_error(play(task, at_random, rounds=5)["all"]),
            *(number(select(runs, algo, task)[0].returns[-1]) for algo in algos),
        ]
        for task in UNTUNED
    ]
    return markdown_table(["Task", "Random play", *(f"`{algo}`" for algo in algos)], rows)


def behaviour(args):
    talk = "simple_speaker_listener"
    run = select(sweep(args, "tuned", ["maddpg"], [talk], SEEDS), "maddpg", talk)[0]
    talking = trl_marl.load_policy(run.path)
    (run,) = sweep(args, "tag", ["maddpg"], ["simple_tag"], ONE_SEED)
    tagging = trl_marl.load_policy(run.path)

    def head_for_the_middle(env, step):
        """With no message to go by, the middle of the landmarks is about the best place."""
        seen = step["listener", "observation"]
        velocity, landmarks = seen[..., :2], seen[..., 2:8].unflatten(-1, (3, 2))
        action = (4 * landmarks.mean(-2) - velocity).clamp(-1, 1)
        return talking(step).set(("listener", "action"), action)

    def random_predators(env, step):
        chance = env.full_action_spec["adversary", "action"].rand()
        return tagging(step).set(("adversary", "action"), chance)

    cases = [
        (talk, "all", "trained", lambda env, step: talking(step)),
        (talk, "all", "a scripted listener that ignores the message", head_for_the_middle),
        ("simple_tag", "adversary", "trained predators", lambda env, step: tagging(step)),
        ("simple_tag", "adversary", "random predators, same prey", random_predators),
    ]
    rows = [
        [f"`{task}`", who, with_error(play(task, act)[group])] for task, group, who, act in cases
    ]
    return markdown_table(["Task", "MADDPG's players", "Their return"], rows)


PARTS = {
    part.__name__.replace("_", "-"): part
    for part in (results, variants, seeds, baselines, non_monotonic, defaults, rewards, behaviour)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tasks", nargs="+", choices=TUNED, default=TUNED, help="of the results")
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--publish", action="store_true", help="write docs/results.md")
    args = parser.parse_args()
    for name in args.only:
        text = f"{PARTS[name](args)}\n\nMeasured on: {hardware(args.device)}."
        publish("results.md", name, text) if args.publish else print(text)


if __name__ == "__main__":
    main()
