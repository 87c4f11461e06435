"""Share a task's groups and envs out among the recipes that train them, and the pools."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from trl_marl.config.by_group import about, fixed_player, method_of, of_group, own_settings
from trl_marl.config.groups import CUSTOM_MODEL
from trl_marl.config.schema import Config, GroupConfig
from trl_marl.config.support import check_method, check_task
from trl_marl.errors import UsageError, suggest
from trl_marl.team import Group, Roster


@dataclass
class Share:
    """What one recipe trains. To it, all other groups are part of the env.

    Attributes:
        config: for that recipe, with its own ``num_envs`` and ``frames``.
        roster: its groups.
        envs: those in which they play with their present weights.
        is_frozen: whether the recipe only builds them.
    """

    config: Config
    roster: Roster
    envs: slice
    is_frozen: bool


@dataclass
class Lineup:
    """Who plays each group of a run.

    Attributes:
        shares: of the recipes.
        fixed: by group, the script or the run that plays it.
        mirrored: by group, the one of the other team that its policy plays too.
        pools: by team, the envs in which its snapshots play.
    """

    shares: list[Share]
    fixed: dict[str, str]
    mirrored: dict[str, Group]
    pools: dict[tuple[str, ...], slice]


def plan(config: Config, roster: Roster) -> Lineup:
    """Refuses all that does not fit the task."""
    for setting, names in (("groups", config.groups), ("frozen", config.frozen)):
        for name in (name for name in names if name not in roster):
            raise UsageError(f"{setting} names no group '{name}'. {suggest(name, roster)}")
    fixed = {name: player for name in roster if (player := fixed_player(config, name))}
    mirrored = _mirrored(config, roster)
    copies = {group.name for group in mirrored.values()}
    built = [name for name in roster if name not in fixed and name not in copies]
    if set(built) <= set(config.frozen):
        raise UsageError("Every group is frozen or has a fixed policy, so nothing is to train.")
    pools = _pools(config, roster, [name for name in built if name not in config.frozen])
    parties: list[list[str]] = []
    for team in roster.teams:
        names = _learning_together(config, [name for name in built if name in team])
        alike = [
            x for x in parties if names and method_of(config, x[0]) == method_of(config, names[0])
        ]
        if alike and not config.self_play.enabled:
            alike[0] += names
        elif names:
            parties.append(names)
    if all(of_group(config, names[0]).algo.name != config.algo.name for names in parties):
        raise UsageError(
            f"algo={config.algo.name} trains no group, since each has an algorithm or a policy of "
            "its own. Leave it out."
        )
    if config.model.name not in (
        "mlp",
        CUSTOM_MODEL,
        *(of_group(config, name).model.name for name in built),
    ):
        raise UsageError(f"model={config.model.name} is that of no group. Leave it out.")
    if config.init_from and all(own_settings(config, name).init_from for name in built):
        raise UsageError("init_from has no effect, since each group has its own. Leave it out.")
    shares = [_share(config, roster, names, pools) for names in parties]
    return Lineup(shares, fixed, mirrored, pools)


def _learning_together(config: Config, names: list[str]) -> list[str]:
    for name in (x for x in names if method_of(config, x) != method_of(config, names[0])):
        first, other = (of_group(config, x).algo.name for x in (names[0], name))
        clash = f"{first} and {other}" if first != other else f"other settings of {first}"
        raise UsageError(
            f"'{names[0]}' and '{name}' are one team, which learns by one algorithm, but they have "
            f"{clash}. Give both the same groups.GROUP.algo, or part them with task.teams."
        )
    return names


def _share(
    config: Config, roster: Roster, names: Sequence[str], pools: dict[tuple[str, ...], slice]
) -> Share:
    names = [name for name in roster if name in names]
    envs = present_envs(pools.get(roster.team_of(names[0])), config.num_envs)
    teams = [kept for team in roster.teams if (kept := [name for name in team if name in names])]
    own = Roster([roster[name] for name in names], roster.state_size, teams, roster.team_reward)
    view = of_group(config, names[0])
    view.groups = {
        name: GroupConfig(
            model=of_group(config, name).model, init_from=own_settings(config, name).init_from
        )
        for name in names
    }
    view.outside = tuple(name for name in roster if name not in names)
    view.num_envs = envs.stop - envs.start
    view.frames = -(-config.frames * view.num_envs // config.num_envs)
    is_frozen = set(names) <= set(config.frozen)
    view.frozen = [] if is_frozen else [name for name in config.frozen if name in names]
    with about(*names):
        check_method(view)
        check_task(view, own)
    return Share(view, own, envs, is_frozen)


def present_envs(pool: slice | None, num_envs: int) -> slice:
    """The envs that a pool leaves to its team's present weights."""
    if pool is None:
        return slice(0, num_envs)
    return slice(pool.stop, num_envs) if pool.start == 0 else slice(0, pool.start)


def _mirrored(config: Config, roster: Roster) -> dict[str, Group]:
    if not config.self_play.enabled:
        return {}
    if len(roster.teams) != 2:
        raise UsageError(
            f"Self-play needs two teams, and {config.task.name} has {len(roster.teams)}, of the "
            f"groups {list(roster)}. Name them, as in task.teams=[[a],[b]]."
        )
    if not config.task.symmetric:
        return {}
    first, second = ([group for name, group in roster.items() if name in x] for x in roster.teams)
    shapes = [
        [replace(x, name="", agents=("",) * x.size) for x in team] for team in (first, second)
    ]
    if shapes[0] != shapes[1]:
        raise UsageError(
            "One policy cannot play both teams, since they differ in their sizes, observations or "
            "actions. Set task.symmetric=false, and each gets a policy and a pool of its own."
        )
    for name in (x.name for x in second if x.name in [*config.groups, *config.frozen]):
        raise UsageError(
            f"'{name}' is played by the other team's policy, so it takes no settings of its own. "
            "Leave them out, or set task.symmetric=false."
        )
    return {ours.name: theirs for ours, theirs in zip(first, second, strict=True)}


def _pools(config: Config, roster: Roster, learning: list[str]) -> dict[tuple[str, ...], slice]:
    """The second team's snapshots have the first envs, and the first team's have the last."""
    if not config.self_play.enabled:
        return {}
    (first, second), share, count = roster.teams, config.self_play.share, config.num_envs
    for team in roster.teams[: 1 if config.task.symmetric else 2]:
        if not set(team) & set(learning):
            raise UsageError(
                f"Self-play needs both teams to learn, and {list(team)} does not. Leave out "
                "self_play.enabled."
            )
    if config.task.symmetric:
        size = round(share * count)
    else:  # A team's own pool takes as many envs away from it.
        size = min(round(share * count / (1 + share)), count // 2)
    if share and not size:
        raise UsageError(
            f"self_play.share={share} of num_envs={count} leaves the pool no env. Raise either."
        )
    pools = {second: slice(0, size), first: slice(count - size, count)}
    return {x: pools[x] for x in roster.teams[config.task.symmetric :] if size}
