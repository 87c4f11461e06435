"""Policies that a run does not train: scripts and stored runs, as partners or opponents."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from trl_marl import user_code
from trl_marl.build.stored import stored_policy
from trl_marl.config import Config
from trl_marl.config.by_group import HEURISTIC, about, fixed_player, is_script, own_settings
from trl_marl.descriptions import RANDOM
from trl_marl.errors import UsageError, blamed, suggest
from trl_marl.modules import Policy, TeamPolicy
from trl_marl.modules.heads import GivenHead
from trl_marl.modules.scripts import Script
from trl_marl.modules.transfer import fit_policy
from trl_marl.run import folder
from trl_marl.run.assessment import Versus
from trl_marl.run.files import atomic_write, explain_write_errors
from trl_marl.run.policies import locate, read_policy
from trl_marl.run.seeds import Generators
from trl_marl.team import Group, Roster


def players(
    config: Config,
    player: str,
    groups: Sequence[Group],
    *,
    best: bool = False,
    keeps_epsilon: bool = False,
    network: str | None = None,
    setting: str = "model.network",
) -> list[Policy]:
    """A frozen policy for each of ``groups``, on the run's device.

    Args:
        player: ``random``, ``heuristic``, ``FILE.py:NAME``, ``module:NAME``, a run folder, or a
            policy file in one.
        keeps_epsilon: whether a stored policy explores as much as it last did.
        network: where the user's network of a stored policy is, if it has moved.
        setting: the one that gives ``network``.
    """
    if config.resuming and (copy := _copy_of(config, player)).exists():
        player = str(copy)
    if is_script(player):
        source = _heuristic(config) if player == HEURISTIC else player
        members = [Policy(Script(group, source), GivenHead(group)) for group in groups]
    elif not Path(player).expanduser().exists():
        raise UsageError(
            f"{player} is no run folder, policy file or script. A script is FILE.py:NAME, or "
            f"one of ours. {suggest(Path(player).name, [RANDOM, HEURISTIC])}"
        )
    else:
        names = [group.name for group in groups]
        stored = stored_policy(
            player, best=best, trust=True, groups=names, spare=(setting, network)
        )
        try:
            members = list(fit_policy(stored, Roster(groups)).policies.values())
        except UsageError as error:
            raise UsageError(f"{player} does not fit this task. {error}") from None
    return list(held_still(members, keeps_epsilon).to(config.device).policies.values())


def held_still(members: Sequence[Policy], keeps_epsilon: bool = False) -> TeamPolicy:
    team = TeamPolicy(members).requires_grad_(False)
    if not keeps_epsilon:
        team.set_epsilon(0.0)
    for member in members:
        member.frozen = True
    return team


def _copy_of(config: Config, player: str) -> Path:
    name = f"{label(player)}-{hashlib.sha256(player.encode()).hexdigest()[:8]}.pt"
    return Path(str(config.out), folder.PLAYERS, name)


def keep_copies(config: Config) -> None:
    """Of the stored policies that a run plays, since theirs may go on training, or be removed."""
    opponents = [] if config.eval.opponents == "auto" else config.eval.opponents
    for player in filter(None, [*opponents, *(fixed_player(config, x) for x in config.groups)]):
        if is_script(player) or (copy := _copy_of(config, player)).exists():
            continue
        if read_policy(player)["description"]:  # A recipe's own actor is built only from its run.
            with explain_write_errors(copy):
                copy.parent.mkdir(exist_ok=True)
            with atomic_write(copy) as file:
                file.write(locate(player)[1].read_bytes())


def _heuristic(config: Config) -> str:
    from trl_marl.envs.vmas.scenarios import source_of

    if config.task.kind == "vmas":
        source = source_of(config.task.scenario or config.task.short_name)
        reference = user_code.Reference(source, "HeuristicPolicy")
        if hasattr(user_code.import_source(reference, "task.scenario"), reference.name):
            return reference.absolute()
    raise UsageError(
        f"`heuristic` is the class HeuristicPolicy beside a VMAS scenario, and {config.task.name} "
        "has none. Name another, or a function, as FILE.py:NAME."
    )


@torch.no_grad()
def try_scripts(members: Sequence[Policy], step: TensorDictBase) -> None:
    """So that a mistake in one shows before training does."""
    with Generators(step.device or torch.device("cpu")).preserved():
        for member in (member for member in members if member.is_scripted):
            source, group = str(member.actor.source), member.group
            with blamed(f"{source} fails for '{group.name}'", _file_of(source)):
                chosen = member.outputs(step)[member.head.reads[0]]
            limits = torch.tensor(group.action.choices, device=chosen.device)
            if not group.action.continuous and ((chosen < 0) | (chosen >= limits)).any():
                raise UsageError(
                    f"{source} gives '{group.name}' an action that it does not have. Its choices "
                    f"are from 0 to below {list(group.action.choices)}."
                )


def _file_of(source: str) -> str:
    return str(user_code.Reference.parse(source).file or "")


def label(player: str) -> str:
    """A short name, for a column."""
    reference = user_code.Reference.parse(player)
    name = (reference.name if is_script(player) else "") or Path(reference.source).name
    return re.sub(r"[^\w.=-]+", "-", name.removesuffix(".py").removesuffix(".pt"))


def learning_teams(roster: Roster, policy: Any) -> dict[str, tuple[str, ...]]:
    """By name, if there are several teams."""
    trained = set(getattr(policy, "trained", roster))
    teams = roster.team_names.items() if len(roster.teams) > 1 else ()
    return {name: team for name, team in teams if trained & set(team)}


def _meets_only_fixed(config: Config, roster: Roster, team: Sequence[str]) -> bool:
    others = (name for name in roster if name not in team)
    return all(name in config.frozen or fixed_player(config, name) for name in others)


def versus(config: Config, roster: Roster, policy: Any, step: TensorDictBase) -> list[Versus]:
    """The games of ``eval.opponents``. ``step`` is one of the task, on which scripts are tried."""
    is_auto, teams = config.eval.opponents == "auto", learning_teams(roster, policy)
    opponents = [RANDOM] if is_auto else list(config.eval.opponents)
    if not (config.eval.enabled and opponents and teams and hasattr(policy, "policies")):
        if opponents and not is_auto:
            raise UsageError(
                "eval.opponents needs a task of several teams, and a policy that is a "
                "modules.TeamPolicy. Leave it out."
            )
        return []
    if len(set(map(label, opponents))) < len(opponents):
        raise UsageError(f"Two of eval.opponents have one name, as in {opponents}. Rename one.")
    games = []
    for name, team in teams.items():
        for opponent in [] if is_auto and _meets_only_fixed(config, roster, team) else opponents:
            others = [group for group in roster.values() if group.name not in team]
            with Generators(torch.device(config.device)).preserved(), about("eval.opponents"):
                try_scripts(fixed := players(config, opponent, others), step)
            members = policy.policies | {member.group.name: member for member in fixed}
            games.append(Versus(name, label(opponent), TeamPolicy(members)))
    return games


def progress(
    config: Config, roster: Roster, policy: Any, games: Sequence[Versus]
) -> dict[str, dict[str, str]]:
    """By team: the ``column`` of its return ``against`` a fixed opponent, and its ``source``."""
    found = {}
    for name, team in learning_teams(roster, policy).items():
        if own := [game for game in games if game.team == name]:
            found[name] = {"column": own[0].column(), "against": own[0].opponent}
            found[name]["source"] = (
                RANDOM if config.eval.opponents == "auto" else config.eval.opponents[0]
            )
        elif _meets_only_fixed(config, roster, team):
            others = (own_settings(config, x) for x in roster if x not in team)
            sources = dict.fromkeys(
                str(x.policy or x.init_from or config.init_from) for x in others
            )
            against, source = "+".join(map(label, sources)), "+".join(sources)
            found[name] = {"column": f"eval/return/{name}", "against": against, "source": source}
    return found
