"""The ``trl-marl`` command. Each sub-command imports what it needs only when it runs."""

import argparse
import contextlib
import gc
import importlib
import sys
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import trl_marl
from trl_marl.run import console

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, as in ``main(["train", "algo=mappo", "task=vmas/navigation"])``.

    Args:
        argv: the words after ``trl-marl``; by default the process's arguments.

    Returns:
        The exit status: 0, 1 if a run fails, 2 for a mistake in the input, 128 + N on signal N.
    """

    def command() -> int | None:
        arguments = build_parser().parse_args(argv)
        return arguments.handler(arguments)

    return console.run_command(command)


def build_parser() -> argparse.ArgumentParser:
    parser = console.Parser(prog="trl-marl", description=trl_marl.__doc__)
    parser.add_argument("--version", action="version", version=f"trl-marl {trl_marl.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, handler: Callable[[Any], int | None]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=handler.__doc__, description=handler.__doc__)
        command.set_defaults(handler=handler)
        return command

    console.add_train_arguments(add("train", _train))

    resume = add("resume", _resume)
    resume.add_argument("run", metavar="RUN", help="the run folder")
    console.add_config_dir(resume)
    console.add_overrides(resume, "frames=2e6 device=cpu")

    evaluate = add("evaluate", _evaluate)
    evaluate.add_argument("run", metavar="RUN", help="the run folder")
    evaluate.add_argument("--episodes", metavar="N", default="200", help="default: 200")
    evaluate.add_argument("--seed", metavar="S", help="of the episodes; default: the run's")
    evaluate.add_argument("--device", metavar="D", default="cpu", help="default: cpu")
    evaluate.add_argument("--best", action="store_true", help="the best policy, not the latest")
    evaluate.add_argument("--json", action="store_true", help="print one JSON object")
    evaluate.add_argument("--sample", action="store_true", help="draw actions as in training")
    evaluate.add_argument("--csv", metavar="FILE", help="write each episode's figures")
    evaluate.add_argument("--plot", metavar="FILE", help="of a list; default: RUN/transfer/KEY.png")
    console.add_overrides(evaluate, "task.kwargs.n_agents=2,4,8 task.max_steps=200")

    crossplay = add("crossplay", _crossplay)
    entrants = "a run, a policy file in one, random, heuristic or FILE.py:NAME; or task.KEY=VALUE"
    crossplay.add_argument("overrides", metavar="RUN", nargs="+", help=entrants)
    crossplay.add_argument("--episodes", metavar="N", default="200", help="of a pair; default: 200")
    crossplay.add_argument("--seed", metavar="S", default="0", help="of the episodes; default: 0")
    crossplay.add_argument("--device", metavar="D", default="cpu", help="default: cpu")
    crossplay.add_argument("--best", action="store_true", help="the best policies, not the latest")
    crossplay.add_argument("--json", action="store_true", help="print one JSON object")
    crossplay.add_argument("--sample", action="store_true", help="draw actions as in training")
    heat_map = "the heat map; default: crossplay.png"
    crossplay.add_argument("--plot", metavar="FILE", default="crossplay.png", help=heat_map)

    render = add("render", _render)
    render.add_argument("run", metavar="RUN", help="the run folder")
    render.add_argument("--out", metavar="FILE", help=".gif or .mp4; default: RUN/policy.gif")
    render.add_argument("--episodes", metavar="N", default="1", help="default: 1")
    render.add_argument("--seed", metavar="S", default="0", help="of the episodes; default: 0")
    render.add_argument("--fps", metavar="N", default="20", help="frames a second; default: 20")
    render.add_argument("--best", action="store_true", help="the best policy, not the latest")
    render.add_argument("--sample", action="store_true", help="draw actions as in training")
    console.add_overrides(render, "task.kwargs.n_agents=8 task.scenario=MOVED.py")

    export = add("export", _export)
    export.add_argument("run", metavar="RUN", help="the run folder")
    export.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="files that have moved")
    export.add_argument("--format", choices=["pt2", "onnx"], default="pt2", help="default: pt2")
    export.add_argument("--out", metavar="DIR", help="default: RUN/export")
    export.add_argument("--best", action="store_true", help="the best policy, not the latest")
    export.add_argument("--team", metavar="GROUP", help="only the team that this group is in")

    check = add("check", _check)
    console.add_config_dir(check)
    console.add_overrides(check, "task=vmas/custom task.scenario=my_scenario.py")

    console.add_config_dir(add("list", _list))

    sweep = add("sweep", _sweep)
    _add_worker_arguments(sweep)
    console.add_overrides(sweep, "algo=mappo,happo task=vmas/balance seed=0,1,2 out=runs/sweep")

    tune = add("tune", _tune)
    tune.add_argument("--trials", metavar="N", type=int, default=20, help="in all; default: 20")
    tune.add_argument("--test-seeds", metavar="N", type=int, default=3, help="new ones; default: 3")
    tune.add_argument("--no-prune", action="store_true", help="train every trial to its end")
    tune.add_argument("--name", default="tuned", help="of the preset; default: tuned")
    _add_metric_arguments(tune)
    _add_worker_arguments(tune)
    example = "algo=mappo task=vmas/balance 'algo.lr=log(1e-5,1e-2)' algo.epochs=2,8 out=runs/tune"
    console.add_overrides(tune, example)

    report = add("report", _report)
    report.add_argument("directory", metavar="DIR", help="a folder of runs, at any depth")
    report.add_argument("--out", metavar="FOLDER", help="default: DIR/report")
    _add_metric_arguments(report)
    report.add_argument(
        "--plot",
        metavar="COLUMN",
        action="append",
        help="also show it; default: the eval/info ones",
    )
    return parser


def _add_worker_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="YAML settings under the overrides")
    parser.add_argument("--workers", metavar="N", type=int, help="default: as many runs as fit")
    parser.add_argument("--cpus-per-run", metavar="N", type=int, help="default: threads, or 1")
    parser.add_argument("--gpus-per-run", metavar="X", type=float, help="0 to 1; 0.5 shares a GPU")
    parser.add_argument("--retries", metavar="N", type=int, default=2, help="of a killed run")
    parser.add_argument("--ray", action="store_true", help="run on a private Ray on this machine")
    parser.add_argument("--ray-address", metavar="ADDRESS", help="run on this Ray cluster")
    console.add_config_dir(parser)


def _workers(arguments: argparse.Namespace) -> Any:
    from trl_marl.experiments.resources import Workers

    return Workers(
        count=arguments.workers,
        cpus=arguments.cpus_per_run,
        gpus=arguments.gpus_per_run,
        retries=arguments.retries,
        ray=arguments.ray,
        ray_address=arguments.ray_address,
    )


def _add_metric_arguments(parser: argparse.ArgumentParser) -> None:
    column = "the column of metrics.csv to rank by; default: eval/return"
    parser.add_argument("--metric", metavar="COLUMN", default="eval/return", help=column)
    parser.add_argument("--minimise", "--minimize", action="store_true", help="lower is better")


def _import_stack() -> None:
    """Import torch and TorchRL with the cycle collector off, and hide their objects from it.

    It would scan those million objects many times during the import, and again at exit.
    """
    if "torch" not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            importlib.import_module("trl_marl.build")
            gc.freeze()
        finally:
            gc.enable()


def _train(arguments: argparse.Namespace) -> None:
    """Train an algorithm on a task."""
    _import_stack()
    from trl_marl import launch

    launch.train(arguments.overrides, arguments.config, may_continue=arguments.may_continue)


def _resume(arguments: argparse.Namespace) -> None:
    """Continue a run from its last checkpoint."""
    _import_stack()
    from trl_marl import launch

    launch.resume(arguments.run, arguments.overrides)


def _evaluate(arguments: argparse.Namespace) -> None:
    """Play episodes with a run's policy, on its task or with other arguments."""
    _import_stack()
    from trl_marl.commands import evaluate
    from trl_marl.config.convert import convert
    from trl_marl.config.types import Count, Natural
    from trl_marl.experiments.grid import split_values

    episodes = convert(arguments.episodes, Count, "--episodes")
    seed = convert(arguments.seed, Natural | None, "--seed")
    values = evaluate.listed_values(arguments.overrides, split_values)
    table, plot = (name and Path(name).expanduser() for name in (arguments.csv, arguments.plot))
    evaluate.check_outputs(values, table, plot)
    options = {name: getattr(arguments, name) for name in ("device", "best", "sample")}
    with contextlib.redirect_stdout(sys.stderr):  # A scenario's prints would break the JSON.
        results = evaluate.evaluate(arguments.run, values, episodes=episodes, seed=seed, **options)
    print(evaluate.as_json(results) if arguments.json else evaluate.as_text(results))
    if table:
        evaluate.write_episodes(results, table)
    if len(results) > 1:
        print("The plot is", evaluate.write_plot(results, arguments.run, plot), file=sys.stderr)


def _crossplay(arguments: argparse.Namespace) -> None:
    """Play each run's team against every other's, or each run's agents with every other's."""
    _import_stack()
    from trl_marl.commands import crossplay, output
    from trl_marl.config.convert import convert
    from trl_marl.config.types import Count, Natural

    # A sweep's folders have "=" in their names too.
    overrides = [x for x in arguments.overrides if "=" in x and not Path(x).expanduser().exists()]
    runs, plot = (
        [x for x in arguments.overrides if x not in overrides],
        Path(arguments.plot).expanduser(),
    )
    options = {name: getattr(arguments, name) for name in ("device", "best", "sample")}
    options["episodes"] = convert(arguments.episodes, Count, "--episodes")
    options["seed"] = convert(arguments.seed, Natural, "--seed")
    output.check_outputs(None, plot)
    with contextlib.redirect_stdout(sys.stderr):  # A scenario's prints would break the JSON.
        result = crossplay.crossplay(runs, overrides, **options)
    print(crossplay.as_json(result) if arguments.json else crossplay.as_text(result))
    crossplay.write_heat_map(result, plot)
    print("The heat map is", plot, file=sys.stderr)


def _render(arguments: argparse.Namespace) -> None:
    """Film a run's deterministic policy, as a GIF or an MP4."""
    _import_stack()
    from trl_marl.commands.evaluate import open_for_playing, refuse_lists
    from trl_marl.commands.render import render
    from trl_marl.config.convert import convert
    from trl_marl.config.types import Count, Natural
    from trl_marl.experiments.grid import split_values

    refuse_lists(arguments.overrides, split_values)
    types = {"episodes": Count, "seed": Natural, "fps": Count}
    numbers = {key: convert(getattr(arguments, key), types[key], f"--{key}") for key in types}
    config = open_for_playing(arguments.run, arguments.overrides)
    print(render(config, arguments.out, best=arguments.best, sample=arguments.sample, **numbers))


def _export(arguments: argparse.Namespace) -> None:
    """Write each group's actor as a torch.export or ONNX file, checked against the policy."""
    _import_stack()
    from trl_marl.commands.export import export

    chosen = (arguments.out, arguments.format, arguments.best, arguments.overrides, arguments.team)
    print(*export(arguments.run, *chosen), sep="\n")


def _check(arguments: argparse.Namespace) -> None:
    """Test a task's environment, and show its groups and the algorithms that fit it."""
    _import_stack()
    from trl_marl.commands.check import check

    _print_names("Algorithms that fit these actions", check(arguments.overrides))


def _list(arguments: argparse.Namespace) -> None:
    """Show the algorithms, tasks, models and presets."""
    _import_stack()
    from trl_marl.config import groups, support
    from trl_marl.config.compose import config_dirs
    from trl_marl.config.task import KINDS

    folders = config_dirs(arguments.config_dir)
    print(f"Algorithms (algo=)\n\n{support.feature_table(folders)}")
    print(f"\n{support.gap_reasons(folders)}")
    for kind in KINDS:
        _print_names(f"Tasks of {kind} (task=)", groups.task_names(kind, folders))
    if own := [x for x in groups.names("task", folders) if x.partition("/")[0] not in KINDS]:
        _print_names("Your other tasks (task=)", own)
    _print_names("Models (model=)", groups.names("model", folders))
    _print_names("Presets (preset=)", groups.names("preset", folders))


def _sweep(arguments: argparse.Namespace) -> None:
    """Train every combination of the overrides; the same command again finishes the rest."""
    _import_stack()
    from trl_marl.experiments.sweep import sweep

    sweep(arguments.overrides, command=main, file=arguments.config, workers=_workers(arguments))


def _tune(arguments: argparse.Namespace) -> None:
    """Search ranges and choices of settings, and write the best as a preset."""
    _import_stack()
    from trl_marl.experiments.tune import summary, tune

    result = tune(
        arguments.overrides,
        command=main,
        file=arguments.config,
        trials=arguments.trials,
        test_seeds=arguments.test_seeds,
        metric=arguments.metric,
        minimise=arguments.minimise,
        prune=not arguments.no_prune,
        name=arguments.name,
        workers=_workers(arguments),
    )
    print(summary(result))


def _report(arguments: argparse.Namespace) -> None:
    """Compare the runs in a folder: one HTML page, with its figures and tables as files."""
    from trl_marl.experiments.report import write_report

    ranking = {"metric": arguments.metric, "minimise": arguments.minimise}
    print(write_report(arguments.directory, arguments.out, plot=arguments.plot, **ranking))


def _print_names(heading: str, names: Sequence[str]) -> None:
    lines = textwrap.wrap(", ".join(names) or "none", 96, break_on_hyphens=False)
    print(f"\n{heading}", *lines, sep="\n  ")
