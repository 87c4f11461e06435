"""Every run's team against every other's, or every run's agents with every other's."""

import contextlib
import json
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from trl_marl.build import players, playing
from trl_marl.build.env import roster_of
from trl_marl.commands.evaluate import open_for_playing
from trl_marl.commands.output import aligned, writing
from trl_marl.config import Config
from trl_marl.config.by_group import is_script
from trl_marl.config.code import announce_code
from trl_marl.config.text import parse_override, read_yaml
from trl_marl.errors import UsageError
from trl_marl.functional import competition
from trl_marl.modules import Policy, TeamPolicy
from trl_marl.modules.sharing import Halves
from trl_marl.run import folder
from trl_marl.run.evaluation import Evaluation
from trl_marl.run.machine import choose_device
from trl_marl.run.plot import plot_matrix
from trl_marl.run.policies import locate
from trl_marl.team import Roster

Matrix = list[list[float]]


@dataclass
class Crossplay:
    """In ``[i][j]``, the agents ``first`` are run i's, and the agents ``rest`` are run j's.

    With several teams ``returns`` are the first team's, and the fields from ``win_rates`` on are
    set. With one they are the mean over all agents.
    """

    runs: list[str]
    first: list[str]
    rest: list[str]
    episodes: int
    returns: Matrix
    standard_errors: Matrix
    win_rates: Matrix | None = None
    loss_rates: Matrix | None = None
    ratings: list[float] | None = None
    first_advantage: float | None = None


def crossplay(
    runs: Sequence[str],
    overrides: Sequence[str] = (),
    *,
    episodes: int,
    seed: int = 0,
    device: str = "cpu",
    best: bool = False,
    sample: bool = False,
) -> Crossplay:
    """Play every ordered pair on the first run's task, from the same start states.

    Args:
        runs: run folders, policy files in them, or scripts as in ``groups.GROUP.policy``.
    """
    moved = dict(map(parse_override, overrides)).get("model.network")  # of any run
    config = _task_of(runs, [text for text in overrides if not text.startswith("model.network=")])
    config.device = choose_device(device)
    announce_code(config.task)
    roster = roster_of(playing.as_evaluated(config))
    first = _first_agents(roster)
    sides = [
        players.players(
            config, run, list(roster.values()), best=best, keeps_epsilon=True, network=moved
        )
        for run in runs
    ]
    evaluator = playing.evaluator(config, TeamPolicy(sides[0]), seed, None, sample, reseeds=True)
    with contextlib.closing(evaluator):
        players.try_scripts([x for side in sides for x in side], evaluator.first_step(episodes))
        games = [
            [evaluator(episodes, other=_paired(ours, theirs, first, sample)) for theirs in sides]
            for ours in sides
        ]
    rest = [agent for group in roster.values() for agent in group.agents if agent not in first]
    team = next(iter(roster.team_names)) if len(roster.teams) > 1 else None
    returns = _table(games, lambda x: x.by_episode[f"return/{team}" if team else "return"])
    errors = returns.std(-1, correction=0) / math.sqrt(max(episodes - 1, 1))
    result = Crossplay(
        list(runs), first, rest, episodes, returns.mean(-1).tolist(), errors.tolist()
    )
    if team:
        wins, losses = (
            _table(games, lambda x, k=k: x.teams[team][k]) for k in ("win_rate", "loss_rate")
        )
        ratings, result.first_advantage = competition.ratings((1 + wins - losses) / 2, episodes)
        result.win_rates, result.loss_rates = wins.tolist(), losses.tolist()
        result.ratings = ratings.tolist()
    return result


def _table(games: Sequence[Sequence[Evaluation]], figure: Any) -> torch.Tensor:
    return torch.tensor([list(map(figure, row)) for row in games], dtype=torch.float64)


def _task_of(runs: Sequence[str], overrides: Sequence[str]) -> Config:
    stored = [locate(run)[0] for run in runs if not is_script(run)]
    if len(runs) < 2 or not stored:
        raise UsageError(
            "Cross-play needs two players or more, and a run among them, whose task is played. To "
            "play a run with itself, use: trl-marl evaluate RUN"
        )
    config = open_for_playing(stored[0], overrides)
    for run in stored[1:]:
        folder.read_record(run)
        if (task := read_yaml(run / folder.CONFIG)["task"]["name"]) != config.task.name:
            raise UsageError(
                f"{run} was trained on {task}, and {stored[0]} on {config.task.name}. Give runs of "
                "one task."
            )
    return config


def _first_agents(roster: Roster) -> list[str]:
    """The first team; within one team, its first group; within one group, its first half."""
    if len(roster) > 1:
        names = roster.teams[0] if len(roster.teams) > 1 else list(roster)[:1]
        return [agent for name in names for agent in roster[name].agents]
    (group,) = roster.values()
    if group.size == 1:
        raise UsageError("This task has one agent, so there is nobody to play with or against.")
    return list(group.agents[: group.size // 2])


def _paired(
    ours: Sequence[Policy], theirs: Sequence[Policy], first: list[str], sample: bool
) -> Any:
    if len(ours) == 1:
        return Halves(ours[0], theirs[0], len(first), sample)
    pairs = zip(ours, theirs, strict=True)
    return TeamPolicy((x if x.group.agents[0] in first else y for x, y in pairs), sample)


def short_names(runs: Sequence[str]) -> list[str]:
    """Without the folder that all the paths have in common."""
    paths = [Path(run).expanduser().absolute() for run in runs if not is_script(run)]
    common = os.path.commonpath([path.parent for path in paths])
    return [run if is_script(run) else os.path.relpath(paths.pop(0), common) for run in runs]


def as_json(result: Crossplay) -> str:
    return json.dumps({key: value for key, value in asdict(result).items() if value is not None})


def as_text(result: Crossplay) -> str:
    names = [f"{i} {name}" for i, name in enumerate(short_names(result.runs), start=1)]
    names = [name.ljust(max(map(len, names))) for name in names]

    def table(title: str, left: Matrix, right: Matrix, form: str) -> str:
        cells = (map(form.format, *pair) for pair in zip(left, right, strict=True))
        rows = [[name, *row] for name, row in zip(names, cells, strict=True)]
        return f"{title}\n{aligned([['', *map(str, range(1, len(names) + 1))], *rows])}"

    whose = "Return of the row's team" if result.ratings else "Return"
    parts = [
        f"Rows play {', '.join(result.first)}, and columns play {', '.join(result.rest)}.",
        table(
            f"{whose}, with the standard error of {result.episodes} episodes",
            *(result.returns, result.standard_errors, "{:.4g} ± {:.2g}"),
        ),
    ]
    if result.ratings and result.win_rates and result.loss_rates:
        title = "Games that the row won / lost"
        parts.append(table(title, result.win_rates, result.loss_rates, "{:.0%} / {:.0%}"))
        rows = [[name, f"{x:+.0f}"] for name, x in zip(names, result.ratings, strict=True)]
        side = f"the row's side is worth {result.first_advantage:+.0f}"
        parts.append(f"Elo rating; {side}\n{aligned(rows)}")
    return "\n\n".join(parts)


def write_heat_map(result: Crossplay, out: Path) -> None:
    sides = ("first team", "opponents") if result.ratings else ("first agents", "partners")
    with writing(out):
        plot_matrix(result.returns, short_names(result.runs), [*sides, "return"], out)
