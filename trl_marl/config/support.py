"""What each algorithm supports. Start-up checks and the table of features both come from here."""

import os
from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Any

from trl_marl.config import groups, rules
from trl_marl.config.by_group import of_group
from trl_marl.config.compose import compose_config
from trl_marl.config.families import FAMILIES, family_of
from trl_marl.config.family import ALL_KINDS as KINDS
from trl_marl.config.schema import Config
from trl_marl.config.task import EXTERNAL_KINDS
from trl_marl.errors import UsageError
from trl_marl.run.console import config_dir_override

if TYPE_CHECKING:
    from trl_marl.team import ActionKind, Roster


def action_kinds(algo: Any) -> "tuple[ActionKind, ...]":
    """The kinds of action that an algorithm takes, best first."""
    return tuple(family_of(algo).action_kinds(algo))


def all_algos(config: Config) -> list[Any]:
    return [config.algo, *(own.algo for own in config.groups.values() if own.algo)]


def common_kinds(config: Config) -> "tuple[ActionKind, ...]":
    """The kinds of action to ask the env for: those that all the run's algorithms take."""
    each = list(map(action_kinds, all_algos(config)))
    if common := tuple(kind for kind in each[0] if all(kind in kinds for kinds in each)):
        return common
    if config.task.kind in EXTERNAL_KINDS:  # Its groups may differ, and each is checked later.
        return tuple(dict.fromkeys(chain(*each)))
    takes = (f"{x.name} takes {' or '.join(action_kinds(x))}" for x in all_algos(config))
    raise UsageError(
        f"The groups of {config.task.name} share one kind of action, and their algorithms have "
        f"none in common: {'; '.join(dict.fromkeys(takes))}. Choose another algorithm for one."
    )


def reads_state(config: Config) -> bool:
    """False if the algorithms' settings say that no critic or mixer reads the env's state."""
    return any(family_of(algo).reads_state(algo) for algo in all_algos(config))


def learns_own_returns(config: Config) -> bool:
    """Whether each agent learns from its own rewards, not from its team's."""
    return family_of(config.algo).own_returns(config.algo)


def check_settings(config: Config) -> None:
    """Refuse settings that contradict each other, before anything is built."""
    for problem in rules.general(config):
        raise UsageError(problem)
    common_kinds(config)
    if not config.groups:  # Else only the task says which settings meet in one recipe.
        check_method(config)


def check_method(config: Config) -> None:
    """Refuse those of the algorithm and the models of one recipe."""
    family = family_of(config.algo)
    for own in [of_group(config, name) for name in config.groups] or [config]:
        for problem in chain(rules.models(own, family.has_critic), family.rules(own)):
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


_USUAL_GAPS = {
    "unbounded": "Its actors squash into finite bounds, or take no continuous actions.",
    "mixing actors": "One agent's turn would move the others' policies.",
    "prioritised": "It has no replay.",
    "popart": "It has no value normaliser.",
}


def _features(config: Config) -> dict[str, str]:
    algo, family, shared = config.algo, family_of(config.algo), config.model.share_params
    sequential = getattr(algo, "order", "simultaneous") != "simultaneous"
    has: dict[str, bool] = {kind: kind in action_kinds(algo) for kind in KINDS}
    has["unbounded"] = has["continuous"] and not family.needs_bounds
    has |= {"memory": "memory" not in family.gaps(algo), "mixing actors": not sequential}
    optional = {name: hasattr(algo, name) for name in ("prioritised", "popart")}
    separate = "no" if "separate" in family.gaps(algo) else "yes" if shared else "default"
    return {
        "family": algo.recipe.rpartition(os.sep)[2],
        "critic": family.critic(algo),
        "update": "sequential" if sequential else "simultaneous",
        **{name: "yes" if yes else "no" for name, yes in has.items()},
        "shared": "warns" if sequential else "default" if shared else "yes",
        "separate": separate,
        **{name: "yes" if yes else "no" for name, yes in optional.items()},
    }


def feature_table(folders: Sequence[str] = ()) -> str:
    """All algorithms against the features that set them apart, as Markdown."""
    found = {name: _features(config) for name, config in _all_defaults(folders).items()}
    rows = [["algo", *found["mappo"]], *([name, *x.values()] for name, x in found.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def gap_reasons(folders: Sequence[str] = ()) -> str:
    """Why that table says "no" where it does, as a Markdown list."""
    lacking: dict[tuple[str, str], list[str]] = {}
    for name, config in _all_defaults(folders).items():
        reasons = _USUAL_GAPS | dict(family_of(config.algo).gaps(config.algo))
        for column, cell in _features(config).items():
            if cell == "no" and column in reasons:
                lacking.setdefault((column, reasons[column]), []).append(name)
    return "\n".join(
        f"- No `{column}`{'' if column in _USUAL_GAPS else ' for ' + ', '.join(names)}: {reason}"
        for (column, reason), names in sorted(lacking.items())
    )
