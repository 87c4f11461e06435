"""Search for good settings, write them as a preset, and score it on seeds of its own."""

import json
import logging
import re
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trl_marl.config import Config, load_config
from trl_marl.config.code import has_own_method
from trl_marl.config.compose import compose_config, nest
from trl_marl.config.convert import convert
from trl_marl.config.text import Plain, dump_yaml
from trl_marl.config.types import Natural
from trl_marl.errors import RunError, UsageError, import_extra
from trl_marl.experiments import grid, plan
from trl_marl.experiments.pools import stoppable_pool
from trl_marl.experiments.records import LOGS
from trl_marl.experiments.resources import Workers
from trl_marl.experiments.results import RETURN, load_runs, suggest_column
from trl_marl.experiments.search import Search
from trl_marl.experiments.settings import differing, is_operational
from trl_marl.experiments.space import Space, parse_space, point_of, probes
from trl_marl.experiments.study import RUNS, STUDY, Study, Trial
from trl_marl.experiments.sweep import sweep
from trl_marl.experiments.worker import Command
from trl_marl.run import console, folder, loggers
from trl_marl.run.files import write_text

logger = logging.getLogger(__name__)
RESULT = "result.json"
RUNS_ON_A_CLUSTER = 8
_EVALUATED = (RETURN, "eval/episode_length", "eval/info/NAME", "eval/info_sum/NAME")


def tune(
    overrides: Sequence[str],
    *,
    command: Command,
    file: str | Path | None = None,
    trials: int = 20,
    test_seeds: int = 3,
    metric: str = RETURN,
    minimise: bool = False,
    prune: bool = True,
    name: str = "tuned",
    workers: Workers = Workers(),  # noqa: B008 (frozen)
) -> dict[str, Any]:
    """Start or continue the study in ``out``. Returns what it writes to ``result.json``."""
    import_extra("optuna", "tune")
    _check_options(trials, test_seeds, name)
    out, axes = grid.parse_axes(overrides, "A study")
    seeds = [convert(Plain(text), Natural, "seed") for text in axes.pop("seed", ["0", "1"])]
    if len(set(seeds)) < len(seeds):
        raise UsageError(f"The seeds {seeds} have one twice. Give each once.")
    fixed, space = parse_space(axes)

    def words(point: Mapping[str, Any]) -> list[str]:
        return [f"{key}={value}" for key, value in {**fixed, **point}.items()]

    samples = _check_space(space, lambda point: load_config(words(point), file), metric)
    _check_metric(metric, samples)
    terms = {k: v for k, v in plan.settings_of(samples[0]).items() if not is_operational(k)}
    terms |= {key: ",".join(values) for key, values in axes.items() if key.lstrip("+") in space}
    terms |= {"seed": seeds, "--metric": metric, "--minimise": minimise}
    share = workers.allot(samples)
    start = None
    with suppress(UsageError):  # The search may be what chooses the algorithm.
        start = point_of(space, plan.settings_of(compose_config(words({}), file)))

    def configure(point: Mapping[str, Any], seed: int) -> Config:
        config = load_config([*words(point), f"seed={seed}"], file)
        config.threads, config.device = samples[0].threads, samples[0].device
        return config

    with _claimed(out):
        study = Study(out, space, terms, minimise)
        if [trial.state for trial in study.trials] == ["failed"] * max(trials, len(study.trials)):
            study.reopen()  # The cause was common to all, and may have been mended.
        study.save()
        complete = [trial for trial in study.trials if trial.state == "complete"]
        plan.warn_of_edits({study.run_of(x, seeds[0]): configure(x.point, 0) for x in complete})
        ended = sum(trial.state != "running" for trial in study.trials)
        logger.info("Tuning in %s: %d of %d trials have ended.", out, ended, trials)
        at_once = (workers.count or RUNS_ON_A_CLUSTER) if workers.ray_address else len(share.slots)
        search = Search(
            study,
            configure,
            start=start,
            seeds=seeds,
            trials=trials,
            metric=metric,
            prune=prune,
            workers=at_once,
            retries=workers.retries,
        )
        if ended < max(trials, len(study.trials)):
            with stoppable_pool(workers, share) as (pool, stop):
                search.run(pool, stop)
        if (best := study.best()) is None:
            raise RunError(
                f"No trial has completed. The first failed with: {study.trials[0].error}\n"
                f"The logs are in {out / RUNS / LOGS}."
            )
        config = configure(best.point, seeds[0])
        folders = [str(out), *config.config_dir]
        preset = _write_preset(out / "preset" / f"{name}.yaml", config, best)
        unseen = [max(seeds) + 1 + i for i in range(test_seeds)]
        tests = out / "test" / f"trial{best.number:03}"
        settings = plan.operational(config) | {"preset": name, "seed": ",".join(map(str, unseen))}
        del settings["config_dir"]
        typed = [f"{key}={value}" for key, value in settings.items()]
        logger.info("Testing trial %d's settings on the seeds %s.", best.number, settings["seed"])
        sweep(
            [*typed, console.config_dir_override(folders), f"out={tests}"],
            command=command,
            workers=replace(workers, count=None) if workers.ray_address else workers,
        )
        scores = _test_scores(tests, name, unseen, metric)
        use = [word for each in folders for word in ("--config-dir", each)]
        result = {
            "trials": dict(Counter(trial.state for trial in study.trials)),
            "trial": best.number,
            "settings": best.point,
            "metric": metric,
            "tuning": {"seeds": seeds, "mean": best.score},
            "test": {"seeds": unseen, "mean": float(np.mean(scores)), "scores": scores},
            "preset": str(preset),
            "command": shlex.join(["trl-marl", "train", *use, f"preset={name}"]),
        }
        write_text(out / RESULT, json.dumps(result, indent=2) + "\n")
    return result


def summary(result: Mapping[str, Any]) -> str:
    tuning, test = result["tuning"], result["test"]
    metric, each = result["metric"], ", ".join(f"{score:.4g}" for score in test["scores"])
    return "\n".join(
        [
            "Trials: " + ", ".join(f"{count} {state}" for state, count in result["trials"].items()),
            f"Best: trial {result['trial']}, with "
            + " ".join(f"{key}={value}" for key, value in result["settings"].items()),
            f"{metric} on the seeds that chose it, {tuning['seeds']}: {tuning['mean']:.4g}",
            f"{metric} on new seeds, {test['seeds']}: {test['mean']:.4g} ({each})",
            f"The preset is {result['preset']}. Train with it:\n  {result['command']}",
        ]
    )


def _check_options(trials: int, test_seeds: int, name: str) -> None:
    for option, count in (("--trials", trials), ("--test-seeds", test_seeds)):
        if count < 1:
            raise UsageError(f"{option} must be at least 1, but it is {count}.")
    if not re.fullmatch(r"[A-Za-z][\w-]*", name, re.ASCII) or name.lower() in ("auto", "none"):
        raise UsageError(
            f"--name must start with a letter, go on with letters, digits, - or _, and be neither "
            f"auto nor none, but it is '{name}'."
        )


def _check_space(
    space: Space, load: Callable[[Mapping[str, Any]], Config], metric: str
) -> list[Config]:
    """Every choice and every end of a range must be usable. Gives configs that have them."""
    usable: list[tuple[dict[str, Any], Config]] = []
    for points in probes(space):
        if any(point in points for point, _ in usable):
            continue
        refusals = []
        for point in points:
            try:
                config = load(point)
                loggers.check_installed(config.loggers)
                teams = list(plan.check_builds(config).team_names)
            except UsageError as error:
                refusals.append(error)
            else:
                if metric in (RETURN, "train/return") and len(teams) > 1:
                    raise UsageError(
                        f"The teams {teams} are opposed, so their mean return ranks no trial. Use "
                        f"--metric eval/versus_random/return/{teams[0]}, or against a fixed "
                        f"opponent {RETURN}/{teams[0]}."
                    )
                usable.append((point, config))
                break
        else:
            # The fault may lie with another setting, so all that are searched are shown.
            shown = " ".join(f"{key}={value}" for key, value in points[0].items())
            refusal = plan.refusal(shown, refusals[0])
            if "whole number" in str(refusal):
                refusal = UsageError(f"{refusal} A range of those is int(LOW,HIGH).")
            raise refusal
    return [config for _, config in usable]


def _check_metric(metric: str, configs: Sequence[Config]) -> None:
    """As far as can be told now: only a run shows what the env and a user's recipe log."""
    if metric.startswith("eval/") and not configs[0].eval.enabled:
        raise UsageError(f"Trials are scored by {metric}, so eval.enabled must be true.")
    if any(map(has_own_method, configs)) or metric in (*_EVALUATED, "frames", "seconds"):
        return
    section, slash, _ = metric.partition("/")
    kinds = ("return/", "info/", "info_sum/", "win_rate/", "loss_rate/", "versus_")
    named = metric.removeprefix("eval/").startswith(kinds)
    if not slash or (section == "eval" and not named):
        raise UsageError(f"No run has the column '{metric}'. {suggest_column(metric, _EVALUATED)}")


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
    taken = [name for name in (RUNS, "test", RESULT, folder.RECORD) if (out / name).exists()]
    if taken and not (out / STUDY).exists():
        raise UsageError(f"{out} holds {taken[0]}, which is not of a study. Choose another out=.")
    try:
        (out / "preset").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot make {out}: {error.strerror}. Change out=.") from None
    lock = folder.acquire(out)
    try:
        yield
    finally:
        lock.release()


def _write_preset(path: Path, config: Config, best: Trial) -> Path:
    """All that differs from the defaults, so that it needs no other preset, file or override."""
    tuned = plan.settings_of(config)
    chosen = {section: tuned[f"{section}.name"] for section in ("algo", "task", "model")}
    plain = [f"{section}={name}" for section, name in chosen.items()]
    defaults = compose_config(
        [*plain, "preset=none", console.config_dir_override(config.config_dir)]
    )
    changes = {
        key: tuned[key]
        for key in differing([tuned, plan.settings_of(defaults)])
        if key in tuned and key not in ("seed", "preset") and not is_operational(key)
    }
    heading = f"# @package _global_\n# Trial {best.number} of `trl-marl tune`.\n"
    text = dump_yaml({"choose": chosen, **nest(changes.items())})
    write_text(path, heading + text.replace("${", "\\${"))  # Hydra would interpolate it.
    return path


def _test_scores(tests: Path, name: str, seeds: Sequence[int], metric: str) -> list[float]:
    runs = {
        run.settings["seed"]: run.by(metric)
        for run in load_runs(tests)
        if run.settings.get("preset") == name
    }
    for run in (runs[seed] for seed in seeds if runs[seed].problem):
        raise RunError(f"The preset cannot be scored on {run.path}. {run.problem}")
    return [float(runs[seed].returns[-1]) for seed in seeds]
