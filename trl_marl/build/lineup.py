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
from trl_marl.config.schema import UNREAD
from trl_marl.config.support import common_kinds, learns_own_returns
from trl_marl.data.collector import TeamCollector
from trl_marl.modules import Policy, TeamPolicy
from trl_marl.modules.rivals import Rivals, WithRivals
from trl_marl.modules.sharing import Mirrored
from trl_marl.run import ranks
from trl_marl.run.context import Run
from trl_marl.run.policies import read_policy, save_snapshot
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
        settings = _settings(config, seats)
        own_returns = any(map(learns_own_returns, learners))
        period = math.lcm(*(seat.steps for seat in seats))
        counted = _envs_without_snapshots(lineup, config.num_envs)
        with training.open_run(
            config, settings, policy, collector, parts, own_returns, counted, period
        ) as run:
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
    if config.self_play.enabled and not run.frames:
        ranks.on_first(lambda: save_snapshot(run.path, policy, 0))
    for seat in seats:
        seat.enter(run, collector)
    for batch in run:
        for pool in pools:  # First, since a recipe may change the rewards in place.
            pool.count_games(batch)
        for seat in seats:
            seat.give(batch)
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


def _settings(config: Config, seats: list[Seat]) -> dict[str, Any]:
    """The run's own sections are stored as the recipe that uses them has read them."""
    settings = usage.all_settings(config, own_actor=False)
    for seat in (
        x for x in seats if x.config.algo is config.algo and x.config.model is config.model
    ):
        settings |= {key: x for key, x in seat.settings.items() if key in ("algo", "model", UNREAD)}
    return settings


def _suit_stored_players(config: Config) -> None:
    """Let ``actions=auto`` be the kind that they were trained with."""
    fixed = (fixed_player(config, name) for name in config.groups if config.actions == "auto")
    saved = (read_policy(x) for x in fixed if x and not is_script(x) and Path(x).exists())
    kinds = {entry["group"]["action"]["kind"] for each in saved for entry in each["groups"]}
    if len(kinds) == 1 and kinds <= set(common_kinds(config)):
        config.actions = kinds.pop()


def _fixed_members(config: Config, lineup: Lineup, roster: Roster) -> dict[str, Policy]:
    members = {}
    for name, player in lineup.fixed.items():
        with about(name):
            (members[name],) = players.players(
                config,
                player,
                [roster[name]],
                network=config.groups[name].policy_network,
                setting=f"groups.{name}.policy_network",
            )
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
