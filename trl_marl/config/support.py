"""What each algorithm supports. Start-up checks and the table of features both come from here."""

import os
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any

from trl_marl.config import groups, rules
from trl_marl.config.compose import compose_config
from trl_marl.config.families import FAMILIES, family_of
from trl_marl.config.family import ALL_KINDS as KINDS
from trl_marl.config.schema import Config
from trl_marl.errors import UsageError
from trl_marl.run.console import config_dir_override

if TYPE_CHECKING:
    from trl_marl.team import ActionKind, Roster


def action_kinds(algo: Any) -> "tuple[ActionKind, ...]":
    """The kinds of action that an algorithm takes, best first."""
    return tuple(family_of(algo).action_kinds(algo))


def reads_state(config: Config) -> bool:
    """False if the algorithm's settings say that no critic or mixer reads the env's state."""
    return family_of(config.algo).reads_state(config.algo)


def learns_own_returns(config: Config) -> bool:
    """Whether each agent learns from its own rewards, not from its team's."""
    return family_of(config.algo).own_returns(config.algo)


def check_settings(config: Config) -> None:
    """Refuse settings that contradict each other, before anything is built."""
    family = family_of(config.algo)
    for problem in chain(rules.general(config, family.has_critic), family.rules(config)):
        raise UsageError(problem)
    if config.actions not in ("auto", *action_kinds(config.algo)):
        fit = [name for name, algo in algorithms().items() if config.actions in action_kinds(algo)]
        raise UsageError(
            f"{config.algo.name} takes no {config.actions} actions. Use "
            f"actions={action_kinds(config.algo)[0]}, or one of: {', '.join(fit)}."
        )


def _misfits(algo: Any, roster: "Roster") -> rules.Problems:
    family = family_of(algo)
    for group in roster.values():
        if group.action.kind not in action_kinds(algo):
            yield f"it takes no {group.action.kind} actions, and group '{group.name}' has those"
        if family.needs_bounds and not group.action.bounded:
            yield f"it needs finite action bounds, and those of group '{group.name}' are infinite"
    yield from family.misfits(algo, roster)


def check_task(config: Config, roster: "Roster") -> None:
    """Refuse an algorithm or a setting that does not fit the task."""
    algo = config.algo
    for misfit in _misfits(algo, roster):
        raise UsageError(
            f"{algo.name} cannot train {config.task.name}: {misfit}. These algorithms fit: "
            f"{', '.join(algorithms_that_fit(roster))}."
        )
    for problem in chain(
        family_of(algo).task_rules(config, roster), rules.networks(config, roster)
    ):
        raise UsageError(problem)


def _defaults(name: str, folders: Sequence[str]) -> Config:
    task = ["task=torchrl/custom", "task.factory=none:none"]
    return compose_config([f"algo={name}", *task, config_dir_override(folders)])


@cache
def _our_defaults(name: str) -> Config:
    return _defaults(name, ())


def _all_defaults(folders: Sequence[str]) -> dict[str, Config]:
    names = groups.names("algo", folders)
    found = {name: _defaults(name, folders) if folders else _our_defaults(name) for name in names}
    order = list(dict.fromkeys([*FAMILIES, *(config.algo.recipe for config in found.values())]))
    return dict(sorted(found.items(), key=lambda item: order.index(item[1].algo.recipe)))


def algorithms(folders: Sequence[str] = ()) -> dict[str, Any]:
    """Every algorithm's default settings, family by family; ``folders`` add the user's."""
    return {name: config.algo for name, config in _all_defaults(folders).items()}


def algorithms_that_fit(roster: "Roster", folders: Sequence[str] = ()) -> list[str]:
    return [name for name, algo in algorithms(folders).items() if not any(_misfits(algo, roster))]


def feature_table(folders: Sequence[str] = ()) -> str:
    """All algorithms against the features that set them apart, as Markdown."""
    header = [
        "algo",
        "family",
        "critic",
        "update",
        *KINDS,
        "unbounded",
        "memory",
        "mixing actors",
        "shared",
        "separate",
    ]
    rows = [header]
    for name, config in _all_defaults(folders).items():
        algo, family = config.algo, family_of(config.algo)
        sequential = getattr(algo, "order", "simultaneous") != "simultaneous"
        takes = [kind in action_kinds(algo) for kind in KINDS]
        shared = config.model.share_params
        rows.append(
            [
                name,
                algo.recipe.rpartition(os.sep)[2],
                family.critic(algo),
                "sequential" if sequential else "simultaneous",
                *("yes" if yes else "no" for yes in (*takes, not family.needs_bounds, True)),
                "no" if sequential else "yes",
                "warns" if sequential else "default" if shared else "yes",
                "yes" if shared else "default",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
