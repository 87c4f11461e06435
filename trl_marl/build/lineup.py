"""Train a run whose groups differ: by several recipes, beside fixed players, or in self-play."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase

from trl_marl import keys
from trl_marl.build import players, training
from trl_marl.build.seat import Seat
from trl_marl.config import Config, usage
from trl_marl.config.by_group import about, fixed_player, is_script
from trl_marl.config.lineup import Lineup, plan
from trl_marl.config.starting import is_from_config
from trl_marl.config.support import common_kinds, learns_own_returns
from trl_marl.data.collector import TeamCollector
from trl_marl.modules import Policy, TeamPolicy
from trl_marl.modules.rivals import Rivals, WithRivals
from trl_marl.modules.sharing import Mirrored
from trl_marl.run import folder, ranks
from trl_marl.run.context import Run
from trl_marl.run.files import atomic_write, explain_write_errors
from trl_marl.run.policies import locate, read_policy, save_snapshot
from trl_marl.run.pool import Pool
from trl_marl.run.seeds import Generators
from trl_marl.team import Roster

_SNAPSHOTS_IN_A_RUN = 20


def train(config: Config, call_recipe: Callable[[Config], None]) -> None:
    """The whole run. ``call_recipe`` trains a config that is for some of its groups."""
    _suit_stored_players(config)
    env, roster = training.whole_task(config)
    lineup = plan(config, roster)
    learners = [share.config for share in lineup.shares if not share.is_frozen]
    training.settle_learner(learners, config)
    with ExitStack() as exits:
        members, seats = _fixed_members(config, lineup, roster), list[Seat]()
        for share in lineup.shares:
            seat = Seat(share, env, roster, call_recipe, is_alone=len(learners) == 1)
            exits.callback(seat.abandon)
            with about(*share.roster):
                seat.build()
            members |= seat.policy.policies
            if share.is_frozen:
                players.held_still(list(seat.policy.policies.values()))
            else:
                seats.append(seat)
        members |= {
            x.name: Mirrored(members[k], lineup.mirrored) for k, x in lineup.mirrored.items()
        }
        policy = TeamPolicy(members[name] for name in roster)
        pools = _pools(config, lineup, roster, policy)
        acting = WithRivals(policy, [pool.rivals for pool in pools]) if pools else policy
        steps = math.gcd(*(seat.steps for seat in seats))
        collector = training.new_collector(config, env, acting, steps)
        _try_acting(policy, pools, collector.current_step)

        parts: dict[str, Any] = {f"pool.{pool.opponent}": pool for pool in pools}
        for seat in seats:
            parts |= {f"{seat.name}.{k}": x for k, x in (seat.parts | {"steps": seat}).items()}
        own_actor = any(
            x.config.model is config.model and not is_from_config(x.policy) for x in seats
        )
        settings = usage.applied_settings(config, own_actor)
        own_returns = any(map(learns_own_returns, learners))
        counted = _envs_without_snapshots(lineup, config.num_envs)
        with training.open_run(
            config, settings, policy, collector, parts, own_returns, counted
        ) as run:
            ranks.on_first(lambda: _keep_players(config, run, policy))
            _play(config, run, collector, policy, seats, pools)
        for seat in seats:
            seat.finish()
            usage.check_options_after_run(seat.config)


def _play(
    config: Config,
    run: Run,
    collector: TeamCollector,
    policy: TeamPolicy,
    seats: list[Seat],
    pools: list[Pool],
) -> None:
    given = config.self_play.interval
    interval = max(config.frames // _SNAPSHOTS_IN_A_RUN, 1) if given == "auto" else given
    for seat in seats:
        seat.enter(run)
    for batch in run:
        for seat in seats:
            seat.give(batch)
        for pool in pools:
            pool.count_games(batch)
        del batch
        if config.self_play.enabled and run.has_passed(interval):
            ranks.on_first(lambda: save_snapshot(run.path, policy, run.frames))
            for pool in pools:
                pool.add(run.frames)
        for pool in pools:
            pool.draw(collector.current_step.get(keys.IS_INIT))
            run.log({f"self_play/win_rate/{pool.opponent}": float(pool.win_rates.mean())})
            run.log({"self_play/snapshots": len(pool.snapshots)})
        if any(seat.has_left for seat in seats):
            break
    for seat in seats:
        seat.end_loop()


def _stored_players(config: Config) -> dict[str, str]:
    """By group. A run that goes on reads its own copy, since the other run may be gone."""
    found = {x: y for x in config.groups if (y := fixed_player(config, x)) and not is_script(y)}
    copies = {name: _copy_of(config, name) for name in found if config.resuming}
    return found | {name: str(copy) for name, copy in copies.items() if copy.exists()}


def _copy_of(config: Config, group: str) -> Path:
    return Path(str(config.out), folder.PLAYERS, f"{group}.pt")


def _keep_players(config: Config, run: Run, policy: TeamPolicy) -> None:
    for name, player in _stored_players(config).items():
        # A recipe's own actor can be built only from its run.
        if not (copy := _copy_of(config, name)).exists() and read_policy(player)["description"]:
            with explain_write_errors(copy):
                copy.parent.mkdir(exist_ok=True)
            with atomic_write(copy) as file:
                file.write(locate(player)[1].read_bytes())
    if config.self_play.enabled and not run.frames:
        save_snapshot(run.path, policy, 0)


def _suit_stored_players(config: Config) -> None:
    """Let ``actions=auto`` be the kind that they were trained with."""
    places = [x for x in _stored_players(config).values() if Path(x).exists()]
    saved = [read_policy(place) for place in places if config.actions == "auto"]
    entries = (entry for each in saved for entry in each["description"] or each["groups"])
    kinds = {entry["group"]["action"]["kind"] for entry in entries}
    if len(kinds) == 1 and kinds <= set(common_kinds(config)):
        config.actions = kinds.pop()


def _fixed_members(config: Config, lineup: Lineup, roster: Roster) -> dict[str, Policy]:
    members = {}
    for name, player in (lineup.fixed | _stored_players(config)).items():
        with about(name):
            (members[name],) = players.players(config, player, [roster[name]])
    return members


def _pools(config: Config, lineup: Lineup, roster: Roster, policy: TeamPolicy) -> list[Pool]:
    settings, pools = config.self_play, []
    for team, envs in lineup.pools.items():
        members = [x for name, x in policy.policies.items() if name in team and not x.is_scripted]
        rivals = Rivals(members, envs, settings.at_once)
        pools.append(
            Pool(
                rivals,
                roster,
                sampling=settings.sampling,
                size=settings.size,
                score=config.task.score,
            )
        )
    return pools


def _try_acting(policy: TeamPolicy, pools: list[Pool], step: TensorDictBase) -> None:
    players.try_scripts(list(policy.policies.values()), step)
    with Generators(step.device or torch.device("cpu")).preserved():
        for pool in pools:
            pool.rivals.try_batching(step.copy())


def _envs_without_snapshots(lineup: Lineup, num_envs: int) -> slice | None:
    sizes = [envs.stop - envs.start for envs in lineup.pools.values()]
    return slice(sizes[0], num_envs - sum(sizes[1:])) if sizes else None
