"""What each algorithm supports. Start-up checks and the table of features both come from here."""

import logging
from functools import cache
from typing import Any

from trl_marl.config import groups, rules
from trl_marl.config.algo import ALGO_CONFIGS, OffPolicyConfig, OnPolicyConfig, ReplayConfig
from trl_marl.config.schema import Config
from trl_marl.errors import UsageError
from trl_marl.modules.q_critics import LARGEST_TABLE, table_size
from trl_marl.team import ActionKind, Roster

logger = logging.getLogger(__name__)

KINDS: tuple[ActionKind, ...] = ("continuous", "discrete", "multidiscrete")


def action_kinds(algo: Any) -> tuple[ActionKind, ...]:
    """The kinds of action that an algorithm takes, best first."""
    has_gradient = isinstance(algo, OffPolicyConfig) and algo.actor != "regression"
    return KINDS if isinstance(algo, OnPolicyConfig) or has_gradient else KINDS[1:]


def needs_bounds(algo: Any) -> bool:
    return isinstance(algo, ReplayConfig)


def check_settings(config: Config) -> None:
    """Refuse settings that contradict each other, before anything is built."""
    for problem in rules.problems(config):
        raise UsageError(problem)
    if config.actions not in ("auto", *action_kinds(config.algo)):
        fit = [name for name, algo in algorithms().items() if config.actions in action_kinds(algo)]
        raise UsageError(
            f"{config.algo.name} takes no {config.actions} actions. Use actions=discrete, or one "
            f"of: {', '.join(fit)}."
        )


def _misfits(algo: Any, roster: Roster) -> rules.Problems:
    for group in roster.values():
        if group.action.kind not in action_kinds(algo):
            yield f"it takes no {group.action.kind} actions, and group '{group.name}' has those"
        if needs_bounds(algo) and not group.action.bounded:
            yield f"it needs finite action bounds, and those of group '{group.name}' are infinite"
    if getattr(algo, "critic", None) == "table":
        for team in roster.teams:
            if (size := table_size(roster, team)) > LARGEST_TABLE:
                yield f"its critic would list {size:,} joint actions, over {LARGEST_TABLE:,}"


def check_task(config: Config, roster: Roster) -> None:
    """Refuse an algorithm or a setting that does not fit the task."""
    algo = config.algo
    for misfit in _misfits(algo, roster):
        raise UsageError(
            f"{algo.name} cannot train {config.task.name}: {misfit}. These algorithms fit: "
            f"{', '.join(algorithms_that_fit(roster))}."
        )
    continuous = [group.action.continuous for group in roster.values()]
    names = ""
    if isinstance(algo, OffPolicyConfig) and all(continuous):
        names = "estimator estimator_temperature gst_gap logit_regulariser target_action"
        names += " discrete_entropy"
    elif isinstance(algo, OffPolicyConfig) and not any(continuous):
        names = "noise smoothing smoothing_clip action_regulariser continuous_entropy"
    elif isinstance(algo, OnPolicyConfig) and not any(continuous):
        names = "log_std"
    reason = f"on {'continuous' if all(continuous) else 'discrete'} actions; see `actions`"
    for problem in rules.unused(config, names, reason):
        raise UsageError(problem)
    if isinstance(algo, ReplayConfig) and algo.warm_up > config.frames:
        logger.warning(
            "frames=%d ends within algo.warm_up=%d, so this run may take no update.",
            config.frames,
            algo.warm_up,
        )


@cache
def _defaults(name: str) -> Config:
    from trl_marl.config.load import compose_config

    return compose_config([f"algo={name}", "task=torchrl/custom", "task.factory=none:none"])


def algorithms() -> dict[str, Any]:
    """Every algorithm's default settings, family by family."""
    found = {name: _defaults(name).algo for name in groups.names("algo")}
    return dict(sorted(found.items(), key=lambda item: list(ALGO_CONFIGS).index(item[1].recipe)))


def algorithms_that_fit(roster: Roster) -> list[str]:
    return [name for name, algo in algorithms().items() if not any(_misfits(algo, roster))]


def _critic(algo: Any) -> str:
    if not hasattr(algo, "critic_input"):
        return "none" if algo.mixer == "none" else f"{algo.mixer} mixer"
    kind = getattr(algo, "critic", "network")
    if kind != "network":
        return f"team {kind}" + f", up to {LARGEST_TABLE:,} joint actions" * (kind == "table")
    return f"{'local' if algo.critic_input == 'local' else 'central'}, per {algo.critic_output}"


def feature_table() -> str:
    """All algorithms against the features that set them apart, as Markdown."""
    header = [
        "algo",
        "family",
        "critic",
        "update",
        *KINDS,
        "unbounded",
        "GRU",
        "shared",
        "separate",
    ]
    rows = [header]
    for name, algo in algorithms().items():
        sequential = getattr(algo, "order", "simultaneous") != "simultaneous"
        takes = [kind in action_kinds(algo) for kind in KINDS]
        shared = _defaults(name).model.share_params
        rows.append(
            [
                name,
                algo.recipe,
                _critic(algo),
                "sequential" if sequential else "simultaneous",
                *("yes" if yes else "no" for yes in (*takes, not needs_bounds(algo), True)),
                "warns" if sequential else "default" if shared else "yes",
                "yes" if shared else "default",
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
