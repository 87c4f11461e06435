"""The parts of a recipe that every family shares: the task, the collector and the run."""

import logging
import math
import re
import secrets
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torchrl.envs import EnvBase

from trl_marl.build import playing
from trl_marl.build.compile import require_compiler, worth_compiling
from trl_marl.build.env import announce_code, env_from_config, learns_own_returns
from trl_marl.build.policies import start_policy
from trl_marl.config import Config, usage
from trl_marl.config.code import named_code
from trl_marl.config.support import check_task
from trl_marl.config.task import EXTERNAL_KINDS
from trl_marl.config.text import dump_yaml
from trl_marl.data.collector import TeamCollector
from trl_marl.errors import UsageError
from trl_marl.launch import Built
from trl_marl.learners.steps import Compilers, allow_fallback
from trl_marl.modules import prepare_env
from trl_marl.run import folder, loggers, machine, ranks
from trl_marl.run.checkpoints import Checkpoints
from trl_marl.run.context import Run, Schedule
from trl_marl.run.reporter import Reporter
from trl_marl.run.seeds import Stream, derive_seed, seed_globally
from trl_marl.run.sources import Sources
from trl_marl.team import Roster

logger = logging.getLogger(__name__)

# A batch exists as single steps, then stacked, then as the learner's minibatches; meanwhile the
# recipe still holds the batch before.
_COPIES_OF_A_BATCH = 4
# Up to here the envs themselves are small enough to build before their memory is estimated.
_ENVS_BUILT_ON_TRUST = 1024


def task(config: Config) -> tuple[EnvBase, Roster]:
    """The training env and its groups. Settles every ``auto`` in ``config``, in place.

    It also seeds the global generators, equally on all ranks, for the weights that are built next.
    """
    _settle_machine(config)
    loggers.check_installed(config.loggers)
    config.out = ranks.on_first(lambda: _choose_folder(config))
    goes_on = config.resuming and not config.rehearsing
    if goes_on and (before := folder.read_record(config.out)["ranks"]) != ranks.count():
        raise UsageError(
            f"{config.out} ran on {before} rank(s), not {ranks.count()}. Resume it with as many"
            + (f", as in: torchrun --nproc-per-node {before} -m trl_marl resume" * (before > 1))
            + "."
        )
    announce_code(config.task)
    if config.num_envs > _ENVS_BUILT_ON_TRUST:
        sample = env_from_config(config, num_envs=2, seed=0)
        _require_rollout_memory(config, sample)
        sample.close(raise_if_closed=False)

    seed = derive_seed(config.seed, Stream.ENV, ranks.rank())
    env = env_from_config(config, num_envs=config.num_envs, seed=seed, compile=config.task.compile)
    roster = Roster.from_env(env, config.task.teams, config.task.team_reward)
    if len(kinds := {group.action.kind for group in roster.values()}) == 1:
        config.actions = kinds.pop()
    config.task.compile = getattr(env, "compiled", False)
    check_task(config, roster)
    _require_weight_memory(config)
    if config.compile == "auto":
        config.compile = ranks.on_first(lambda: worth_compiling(config))
        config.compile_fallback = config.compile is True
    require_compiler(config)
    allow_fallback(roster.values() if config.compile_fallback else ())
    _settle_evaluation(config, env)
    seed_globally(derive_seed(config.seed, Stream.WEIGHTS))
    usage.watch(config)
    return env, roster


def _settle_machine(config: Config) -> None:
    config.device = machine.choose_device(config.device)
    if config.tf32 and config.device == "cpu" and not config.resuming:
        raise UsageError("tf32=true needs a CUDA device, but this run is on the CPU.")
    config.threads = machine.choose_threads(config.threads)
    machine.set_up(
        torch.device(config.device),
        threads=config.threads,
        tf32=config.tf32,
        rank_timeout=config.rank_timeout,
    )


def _choose_folder(config: Config) -> str:
    name = re.sub(r"[^\w-]+", "-", f"{config.algo.name}-{config.task.short_name}")
    out = config.out or f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    if config.rehearsing:
        return out
    if config.resuming:
        folder.check_unlocked(Path(out))
    else:
        folder.check_unused(out)
    return out


def _settle_evaluation(config: Config, env: EnvBase) -> None:
    """Twenty evaluations a run, or fewer if they would take over a fifth of the env's steps."""
    settings, shared = config.eval, getattr(env, "shares_episode_state", False)
    fixed = getattr(env, "fixed_num_envs", None)
    if settings.episodes == "auto":
        # In one batch many episodes cost about as much as few, and one env serves the whole run.
        batched = config.task.kind not in EXTERNAL_KINDS and not (shared or fixed)
        settings.episodes = settings.final_episodes if batched else min(settings.final_episodes, 32)
    if settings.interval == "auto":
        rounds = math.ceil(
            settings.episodes / playing.evaluation_batch(config, settings.episodes, env)
        )
        steps = rounds * (config.task.max_steps or 100)
        settings.interval = max(config.frames // 20, 5 * steps * config.num_envs * ranks.count())


def _require_weight_memory(config: Config) -> None:
    """A floor: one actor and one critic, each with its gradient and Adam's two moments."""
    model = config.model
    body = [*model.encoder, model.memory, 3 * model.memory] if model.memory else model.encoder
    networks = ([1, *body, *hidden] for hidden in (model.hidden, model.critic_hidden or []))
    weights = sum(a * b for widths in networks for a, b in pairwise(widths))
    machine.require_memory(16 * weights, config.device, "The networks", "the widths in `model`")


def _require_rollout_memory(config: Config, env: EnvBase) -> None:
    frame_bytes = env.fake_tensordict().bytes() / env.batch_size.numel()
    machine.require_memory(
        _COPIES_OF_A_BATCH * frame_bytes * config.num_envs * config.algo.steps,
        config.device,
        f"A rollout of {config.num_envs:,} envs x {config.algo.steps:,} steps",
        "num_envs or algo.steps",
    )


def collector(config: Config, env: EnvBase, policy: Any) -> TeamCollector:
    """Collects ``[num_envs, algo.steps]`` batches, from the env prepared for ``policy``."""
    env = prepare_env(env, policy)
    _require_rollout_memory(config, env)
    cudagraph = config.compile is True and config.device != "cpu"
    # A run that has a checkpoint takes its curriculum up from there.
    goes_on = config.resuming and Checkpoints(Path(str(config.out))).newest_first()
    progress = None if goes_on else 0.0
    steps = config.algo.steps
    return TeamCollector(env, policy, steps=steps, cudagraph=cudagraph, progress=progress)


def _players(config: Config, policy: Any, env: EnvBase) -> tuple[Any, Any]:
    """The run's evaluator and camera, if it has them. What may not work is tried now."""
    evaluator = playing.evaluator(config, policy, config.seed, env) if config.eval.enabled else None
    videos = playing.videos(config, policy, env)
    if config.eval.kwargs and not (evaluator or videos or config.resuming):
        raise UsageError("eval.kwargs has no effect with eval.enabled=false.")
    try:
        if evaluator and config.eval.kwargs:
            evaluator.check(int(config.eval.episodes))
    except UsageError as error:
        raise UsageError(f"With eval.kwargs={config.eval.kwargs}: {error}") from None
    try:
        if videos:
            videos.check()
    except UsageError as error:
        raise UsageError(f"video.interval is set, but no video can be made. {error}") from None
    return evaluator, videos


def run(config: Config, *, policy: Any, collector: TeamCollector, **parts: Any) -> Run:
    """The context to train in. Nothing is written until it is entered.

    Args:
        config: as ``build.task`` left it.
        policy: what is evaluated and saved as the run's policy.
        collector: from ``build.collector``.
        parts: whatever else a checkpoint must hold, such as ``learner`` and ``replay``. Each has
            ``state_dict`` and ``load_state_dict``, with tensors and plain data only.
    """
    if config.out is None or config.eval.interval == "auto" or config.eval.episodes == "auto":
        raise UsageError("Call build.task(config) before build.run.")
    for name, part in parts.items():
        if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise UsageError(f"The part '{name}' needs state_dict and load_state_dict methods.")
    start_policy(config, policy, parts.values())
    settings = usage.applied_settings(config)
    usage.check_options(config)
    if config.rehearsing:
        raise Built(policy, collector, parts)
    env, path = collector.base_env, Path(config.out)
    title = f"{config.algo.name} on {config.task.name}"
    details = f"{config.device}, {config.threads} thread(s), {ranks.count()} rank(s)"
    logger.info("Training %s (preset %s; %s) in %s", title, config.preset, details, path)
    # So that the policy can later read and write an external env's own formats.
    spaces = {name: codec.describe() for name, codec in getattr(env, "codecs", {}).items()}
    interval = config.checkpoint.interval
    evaluator, videos = _players(config, policy, env)
    return Run(
        path,
        config=dump_yaml(settings),
        facts={"ranks": ranks.count(), "script": config.script, "spaces": spaces},
        sources=Sources(named_code(config)),
        resume=config.resuming,
        seed=config.seed,
        schedule=Schedule(
            frames=config.frames,
            eval_interval=config.eval.interval,
            eval_episodes=config.eval.episodes,
            final_episodes=config.eval.final_episodes,
            checkpoint_interval=None if interval == "auto" else interval,
            checkpoints_kept=config.checkpoint.keep,
        ),
        roster=Roster.from_env(env, config.task.teams, config.task.team_reward),
        policy=policy,
        collector=collector,
        parts={**parts, "run.compilers": Compilers(parts)},
        evaluator=evaluator,
        videos=videos,
        own_returns=learns_own_returns(config),
        reporter=Reporter(path, title=title, loggers=config.loggers, settings=settings),
    )
