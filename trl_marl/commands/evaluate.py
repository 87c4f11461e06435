"""How well a stored run's policy does, on its own task or with other arguments."""

import contextlib
import csv
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_marl.build import playing
from trl_marl.commands import output
from trl_marl.commands.load import policy_for
from trl_marl.config import Config
from trl_marl.config.code import announce_code
from trl_marl.config.convert import to_data
from trl_marl.config.stored import TASK_SETTINGS, open_run
from trl_marl.config.text import flatten, is_under, parse_override
from trl_marl.errors import UsageError
from trl_marl.modules import TeamPolicy
from trl_marl.run.evaluation import Evaluation
from trl_marl.run.machine import choose_device
from trl_marl.run.plot import plot_transfer

ARGUMENTS = ("task.kwargs", "eval.kwargs")
_CHANGEABLE = (*TASK_SETTINGS, *ARGUMENTS, "task.info")

Result = tuple[dict[str, Any], Evaluation]  # with the values of the settings that vary


def open_for_playing(run: str | Path, overrides: Sequence[str]) -> Config:
    """A run's config, in which a ``task.kwargs`` override also beats the run's ``eval.kwargs``."""
    as_evaluated = [re.sub(r"^task\.kwargs\b", "eval.kwargs", text) for text in overrides]
    return open_run(run, as_evaluated, _CHANGEABLE)


def listed_values(
    overrides: Sequence[str], split: Callable[[str], list[str]]
) -> dict[str, list[str]]:
    """The texts that each override gives; an argument of the task may list several, as A,B,C."""
    values = {}
    for override in overrides:
        key, _ = parse_override(override)
        text = override.partition("=")[2]
        values[key] = split(text) if is_under(key, [*ARGUMENTS, "task.max_steps"]) else [text]
        if len(values[key]) > 1 and "" in values[key]:
            raise UsageError(f"{override} has an empty value. Put no space after a comma.")
    return values


def refuse_lists(overrides: Sequence[str], split: Callable[[str], list[str]]) -> None:
    """For a command that plays one task; the env would get a list of values as text."""
    for key, texts in listed_values(overrides, split).items():
        if len(texts) > 1:
            raise UsageError(
                f"{key} lists {len(texts)} values, but a video shows one task. Give one value, or "
                "write a value that is itself a list in brackets."
            )


def player(config: Config, best: bool, sample: bool) -> Any:
    """The run's policy on ``config.device``: deterministic, or acting as it did in training."""
    policy = policy_for(config, best)
    return TeamPolicy(policy.policies) if sample and hasattr(policy, "policies") else policy


def evaluate(
    run: str | Path,
    values: Mapping[str, Sequence[str]],
    *,
    episodes: int,
    seed: int | None = None,
    device: str = "cpu",
    best: bool = False,
    sample: bool = False,
) -> list[Result]:
    """Play a run's policy under each combination of the ``values`` of some settings."""
    varied = [key for key, texts in values.items() if len(texts) > 1]
    points = [
        dict(zip(values, texts, strict=True)) for texts in itertools.product(*values.values())
    ]
    configs = [open_for_playing(run, [f"{k}={x}" for k, x in point.items()]) for point in points]
    for config in configs:
        config.device = choose_device(device)
    policy = player(configs[0], best, sample)
    announce_code(configs[0].task)
    results = []
    for point, config in zip(points, configs, strict=True):
        own_seed = config.seed if seed is None else seed
        try:
            with contextlib.closing(
                playing.evaluator(config, policy, own_seed, None, sample)
            ) as play:
                result = play(episodes)
        except UsageError as error:
            setting = " ".join(f"{key}={point[key]}" for key in varied)
            raise UsageError(f"With {setting}: {error}" if varied else str(error)) from None
        settings = flatten(to_data(config))
        read = {k: settings.get(k.replace(*ARGUMENTS, 1), point[k]) for k in varied}
        results.append((read, result))
    return results


def as_json(results: Sequence[Result]) -> str:
    """One object: a result, or under ``"results"`` one for each combination of values."""
    if len(results) == 1:
        return json.dumps(_described(results[0][1]))
    return json.dumps({"results": [{"settings": at, **_described(x)} for at, x in results]})


def _described(result: Evaluation) -> dict[str, Any]:
    described: dict[str, Any] = {"return": result.mean_return}
    described |= {k: getattr(result, k) for k in ("std", "groups", "episodes", "episode_length")}
    described |= {"info": {}, "info_sum": {}} | ({"teams": result.teams} if result.teams else {})
    for (kind, name, group), value in result.info.items():
        holder = described
        if group:
            holder = described.setdefault("group_info", {}).setdefault(group, {})
        holder.setdefault(kind, {})[name] = value
    return described


def as_text(results: Sequence[Result]) -> str:
    if len(results) > 1:
        return _as_table(results)
    result = results[0][1]
    lines = [
        f"return {result.mean_return:.5g} (standard deviation {result.std:.3g}) over "
        f"{result.episodes} episodes of {result.episode_length:.4g} steps on average"
    ]
    if len(result.groups) > 1:
        lines += [f"  {name}: {value:.5g}" for name, value in result.groups.items()]
    lines += [
        f"team {name} wins {x['win_rate']:.0%} of the games, and loses {x['loss_rate']:.0%}"
        for name, x in result.teams.items()
    ]
    lines += [f"{figure} {value:.5g}" for figure, value in result.info.items()]
    return "\n".join(lines)


def _as_table(results: Sequence[Result]) -> str:
    rows = []
    for point, result in results:
        row = {key.rpartition("kwargs.")[2]: str(value) for key, value in point.items()}
        numbers = {"return": result.mean_return, "std": result.std, **result.columns()}
        if len(result.groups) == 1:
            del numbers[f"return/{next(iter(result.groups))}"]
        rows.append(row | {name: f"{value:.4g}" for name, value in numbers.items()})
    names = list(dict.fromkeys(name for row in rows for name in row))
    return output.aligned([names, *([row.get(name, "") for name in names] for row in rows)])


def write_episodes(results: Sequence[Result], out: Path) -> None:
    """A CSV with one row for each episode played."""
    rows = []
    for point, result in results:
        for i in range(result.episodes):
            figures = {name: x[i] for name, x in result.by_episode.items() if not math.isnan(x[i])}
            rows.append({**point, "episode": i, **figures})
    text = io.StringIO()
    names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text, names, lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    with output.writing(out):
        out.write_text(text.getvalue(), encoding="utf-8")


def write_plot(results: Sequence[Result], run: str | Path, out: Path | None) -> Path:
    """Return against the first setting that varies, with a line for each value of the others."""
    key, *others = results[0][0]
    name = key.rpartition("kwargs.")[2]
    out = out or Path(run).expanduser() / "transfer" / (re.sub(r"[^\w.-]", "-", name) + ".png")
    lines: dict[str, list[tuple[Any, float, float]]] = {}
    for point, result in results:
        label = ", ".join(f"{other.rpartition('kwargs.')[2]}={point[other]}" for other in others)
        error = result.std / math.sqrt(max(result.episodes - 1, 1))
        lines.setdefault(label, []).append((point[key], result.mean_return, error))
    with output.writing(out):
        plot_transfer(lines, name, out)
    return out


def check_outputs(
    values: Mapping[str, Sequence[str]], table: Path | None, plot: Path | None
) -> None:
    """Refuse, before any episode is played, what could not be written afterwards."""
    if plot and all(len(texts) == 1 for texts in values.values()):
        raise UsageError("--plot needs a list of values, as in task.kwargs.n_agents=2,4,8.")
    output.check_outputs(table, plot)
