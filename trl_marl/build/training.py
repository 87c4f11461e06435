"""The parts of a recipe that every family shares: the task, the collector and the run."""

import logging
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torchrl.envs import EnvBase

from trl_marl.build import players, playing
from trl_marl.build.env import env_from_config
from trl_marl.config import Config, usage
from trl_marl.config.code import announce_code, named_code
from trl_marl.config.compiling import worth_compiling
from trl_marl.config.footprint import require_rollout_memory, require_weight_memory
from trl_marl.config.settling import (
    settle_evaluation,
    settle_folder,
    settle_gpu_batch,
    settle_machine,
)
from trl_marl.config.starting import has_checkpoint, is_from_config, start_policy
from trl_marl.config.support import all_algos, check_method, check_task, learns_own_returns
from trl_marl.config.task import EXTERNAL_KINDS
from trl_marl.config.text import dump_yaml
from trl_marl.cuda import graphs
from trl_marl.data.collector import TeamCollector
from trl_marl.errors import UsageError
from trl_marl.launch import Built
from trl_marl.learners.steps import Compilers, allow_fallback
from trl_marl.modules import prepare_env
from trl_marl.run import loggers, ranks
from trl_marl.run.context import Run, Schedule
from trl_marl.run.plain_state import check_parts
from trl_marl.run.reporter import Reporter
from trl_marl.run.returns import missing_score
from trl_marl.run.seeds import Stream, derive_seed, seed_globally
from trl_marl.run.sources import Sources
from trl_marl.team import Roster

logger = logging.getLogger(__name__)

# Up to here the envs themselves are small enough to build before their memory is estimated.
_ENVS_BUILT_ON_TRUST = 1024


def task(config: Config) -> tuple[EnvBase, Roster]:
    """The training env and its groups. Settles every ``auto`` in ``config``, in place.

    A recipe calls it first. It sets the process's threads, and seeds the global generators,
    equally on all ranks, for the weights that are built next.

    Returns:
        The env, with batch size ``[num_envs]``, and its ``Roster``.
    """
    if config.seat:
        env, roster = config.seat.env, config.seat.roster
    else:
        env, roster = whole_task(config)
        check_task(config, roster)
        settle_learner([config], config)
    allow_fallback(roster.values() if config.compile_fallback else ())
    usage.watch(config)
    return env, roster


def whole_task(config: Config) -> tuple[EnvBase, Roster]:
    """``task``, but for what depends on the recipes that train it."""
    settle_machine(config)
    loggers.check_installed(config.loggers)
    settle_folder(config)
    announce_code(config.task)
    may_grow = config.default_batch and graphs.are_for(torch.device(config.device))
    if may_grow or config.num_envs > _ENVS_BUILT_ON_TRUST:
        sample = env_from_config(config, num_envs=2, seed=0)
        if may_grow and not config.rehearsing:
            settle_gpu_batch(config, sample)
        require_rollout_memory(config, sample)
        sample.close(raise_if_closed=False)

    seed = derive_seed(config.seed, Stream.ENV, ranks.rank())
    env = env_from_config(config, num_envs=config.num_envs, seed=seed, compile=config.task.compile)
    roster = Roster.from_env(env, config.task.teams, config.task.team_reward)
    if len(kinds := {group.action.kind for group in roster.values()}) == 1:
        config.actions = kinds.pop()
    config.task.compile = getattr(env, "compiled", False)
    _check_score(config, env, roster)
    settle_evaluation(config, env)
    seed_globally(derive_seed(config.seed, Stream.WEIGHTS))
    return env, roster


def _check_score(config: Config, env: EnvBase, roster: Roster) -> None:
    """An external env may give a key later, so that is checked when a game ends."""
    score, known = config.task.score, getattr(env, "info_keys", None)
    if score and known and len(roster.teams) > 1 and config.task.kind not in EXTERNAL_KINDS:
        for name in (x for x in roster if known.shapes.get((x, tuple(score.split(".")))) != (1,)):
            raise missing_score(score, name)


def settle_learner(learners: Sequence[Config], config: Config) -> None:
    """Settle ``compile`` for a run and for the configs of its recipes."""
    for each in learners:
        require_weight_memory(each)
    if config.compile == "auto":
        config.compile = ranks.on_first(lambda: any(map(worth_compiling, learners)))
        config.compile_fallback = config.compile is True
    for each in learners:
        each.compile, each.compile_fallback = config.compile, config.compile_fallback


def collector(config: Config, env: EnvBase, policy: Any) -> TeamCollector:
    """Collects ``[num_envs, algo.steps]`` batches, from the env prepared for ``policy``.

    A batch holds ``(group, "observation")``, ``[B, T, n, F]``, all that the policy writes, such as
    ``(group, "action")``, and under ``"next"`` the reward, ``[B, T, n, 1]``, and the done flags.

    Args:
        config: as ``build.task`` left it.
        env: from ``build.task``.
        policy: a TensorDict module. It is shared, so an update takes effect at once.
    """
    if config.seat:
        return config.seat.collector(env, policy)
    return new_collector(config, env, policy, config.algo.steps, config.algo.bootstrap_time_limits)


def new_collector(
    config: Config, env: EnvBase, policy: Any, steps: int, bootstrap_time_limits: bool = True
) -> TeamCollector:
    env = prepare_env(env, policy)
    require_rollout_memory(config, env)
    # A run that has a checkpoint takes its curriculum up from there.
    progress = None if has_checkpoint(config) else 0.0
    return TeamCollector(
        env,
        policy,
        steps=steps,
        compile=config.compile is True,
        progress=progress,
        bootstrap_time_limits=bootstrap_time_limits,
    )


def run(config: Config, *, policy: Any, collector: TeamCollector, **parts: Any) -> Run:
    """The context to train in. Nothing is written until it is entered.

    Args:
        config: as ``build.task`` left it.
        policy: what is evaluated and saved as the run's policy.
        collector: from ``build.collector``.
        parts: whatever else a checkpoint must hold, such as ``learner`` and ``replay``. Each has
            ``state_dict`` and ``load_state_dict``, with tensors and plain data only.

    Returns:
        A context manager whose iteration yields batches. ``run.log(metrics)`` adds scalars to the
        row of this batch; ``run.frames`` and ``run.progress``, from 0 to 1, say how far it is.
    """
    if config.out is None or config.eval.interval == "auto" or config.eval.episodes == "auto":
        raise UsageError("Call build.task(config) before build.run.")
    check_parts(parts)
    own_actor = not is_from_config(policy)
    settings = usage.applied_settings(config, own_actor)
    start_policy(config, policy, parts.values())
    # Only now have the user's networks said.
    if any(model.has_memory for model in config.models) and not config.resuming:
        check_method(config)
    usage.check_options(config)
    if config.seat:
        return config.seat.take(policy, parts, settings)
    return open_run(config, settings, policy, collector, parts, learns_own_returns(config))


def open_run(
    config: Config,
    settings: dict[str, Any],
    policy: Any,
    collector: TeamCollector,
    parts: dict[str, Any],
    own_returns: bool,
    counted: slice | None = None,
    period: int = 1,
) -> Run:
    """The run of parts that have been checked. ``settings`` are what it stores as its config.

    Args:
        counted: as ``Run``'s.
        period: the run's length is rounded up to a multiple of so many steps.
    """
    env, path = collector.base_env, Path(str(config.out))
    roster = Roster.from_env(env, config.task.teams, config.task.team_reward)
    if config.rehearsing and config.resuming:  # That only rebuilds a stored policy.
        raise Built(policy, collector, parts)
    versus = players.versus(config, roster, policy, collector.current_step)
    if config.rehearsing:
        raise Built(policy, collector, parts)
    if config.on_built:
        config.on_built(Built(policy, collector, parts))
    algos = dict.fromkeys(algo.name for algo in all_algos(config))
    title = f"{' and '.join(algos)} on {config.task.name}"
    details = f"{config.device}, {config.threads} thread(s), {ranks.count()} rank(s)"
    logger.info("Training %s (preset %s; %s) in %s", title, config.preset, details, path)
    members = getattr(policy, "policies", {}).values()
    mixing = [each.group.name for each in members if each.mixes_agents]
    if members:
        logger.info(_execution(mixing))
    # So that the policy can later read and write an external env's own formats.
    spaces = {name: codec.describe() for name, codec in getattr(env, "codecs", {}).items()}
    progress = players.progress(config, roster, policy, versus)
    facts: dict[str, Any] = {"ranks": ranks.count(), "script": config.script, "spaces": spaces}
    facts |= {"teams": roster.teams, "progress": progress}
    facts |= {"typed": config.typed} if config.typed else {}
    shown = {f"{team} against {x['against']}": x["column"] for team, x in progress.items()}
    interval, whole = config.checkpoint.interval, period * config.num_envs * ranks.count()
    return Run(
        path,
        config=dump_yaml(settings),
        facts=facts | ({"mixes_agents": mixing} if members else {}),
        sources=Sources(named_code(config)),
        resume=config.resuming,
        seed=config.seed,
        schedule=Schedule(
            frames=math.ceil(config.frames / whole) * whole,
            checkpoint_interval=None if interval == "auto" else interval,
            checkpoints_kept=config.checkpoint.keep,
        ),
        roster=roster,
        policy=policy,
        collector=collector,
        parts={**parts, "run.compilers": Compilers(parts | {"collector": collector})},
        on_row=config.callback,
        on_open=partial(players.keep_copies, config),
        assessment=playing.assessment(config, policy, env, versus),
        counted=counted,
        own_returns=own_returns,
        reporter=Reporter(
            path, title=title, loggers=config.loggers, settings=settings, shown=shown
        ),
    )


def _execution(mixing: list[str]) -> str:
    if not mixing:
        return "Each agent acts on its own observations, so the policy can run one agent at a time."
    return (
        f"In {', '.join(map(repr, mixing))}, each agent needs the observations of its whole group, "
        "so the policy cannot run one agent at a time."
    )
