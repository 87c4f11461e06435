"""Where a policy plays outside training: evaluations and videos, each on envs of their own."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torchrl.envs import EnvBase

from trl_marl.build.env import env_from_config
from trl_marl.config import Config
from trl_marl.config.compose import merge
from trl_marl.config.settling import evaluation_batch
from trl_marl.config.types import Provisional
from trl_marl.errors import UsageError
from trl_marl.run import ranks
from trl_marl.run.assessment import Assessment, Versus
from trl_marl.run.budget import EvaluationBudget
from trl_marl.run.evaluation import Evaluator, Stage
from trl_marl.run.seeds import Stream, derive_seed
from trl_marl.run.videos import Videos


def as_evaluated(config: Config) -> Config:
    task = replace(config.task, kwargs=merge(config.task.kwargs, config.eval.kwargs))
    return replace(config, task=task)


class EvaluationEnvs:
    """Builds the env that plays a number of episodes, once for each size, with ``eval.kwargs``.

    Args:
        like: the training env. Without one, the first env that is built shows what the task needs.
    """

    def __init__(self, config: Config, like: EnvBase | None = None, compile: bool = False) -> None:
        self._config, self._like = as_evaluated(config), like
        self._compile = compile
        self._built: dict[int, EnvBase] = {}

    def __call__(self, episodes: int) -> EnvBase:
        if self._like is None:
            # A task that works with one env only was trained with one.
            size = evaluation_batch(self._config, episodes, None)
            self._like = self._env(1 if self._config.num_envs == 1 else size)
        return self._env(evaluation_batch(self._config, episodes, self._like))

    def _env(self, size: int) -> EnvBase:
        if size not in self._built:
            envs_logger = logging.getLogger("trl_marl.envs")
            level = envs_logger.level
            envs_logger.setLevel(logging.WARNING)  # It would repeat what the training env said.
            try:
                env = self._built[size] = env_from_config(
                    self._config, num_envs=size, seed=0, compile=self._compile, training=False
                )
            finally:
                envs_logger.setLevel(level)
            if hasattr(env, "info_keys") and hasattr(self._like, "info_keys"):
                env.info_keys.said = self._like.info_keys.said  # type: ignore[union-attr]
        return self._built[size]


def step_limit(config: Config) -> int:
    return config.task.max_steps or config.eval.max_steps


def evaluator(
    config: Config,
    policy: Any,
    seed: int,
    like: EnvBase | None = None,
    sample: bool = False,
    reseeds: bool = False,
) -> Evaluator:
    return Evaluator(
        EvaluationEnvs(config, like, compile=like is not None and config.task.compile is True),
        policy,
        seed=derive_seed(seed, Stream.EVALUATION),
        max_steps=step_limit(config),
        must_restart=config.task.kind != "vmas",
        sample=sample,
        compile=like is not None and config.compile is True,
        transfer=like is None or bool(config.eval.kwargs),
        score=config.task.score,
        reseeds=reseeds,
    )


def budget(config: Config, like: EnvBase) -> EvaluationBudget:
    """A run that names its interval is evaluated just as it says, whatever that costs."""
    settings = config.eval
    may_skip = isinstance(settings.interval, Provisional)
    return EvaluationBudget(
        frames_per_step=config.num_envs * ranks.count(),
        step_limit=step_limit(config),
        batch=partial(evaluation_batch, config, like=like),
        episodes=int(settings.episodes),
        final_episodes=int(settings.final_episodes),
        may_skip=may_skip,
        may_shorten=may_skip and isinstance(settings.final_episodes, Provisional),
    )


def videos(config: Config, policy: Any, like: EnvBase) -> Videos | None:
    settings = config.video
    if settings.interval is None:
        return None
    seed = derive_seed(config.seed, Stream.EVALUATION)
    return Videos(
        Stage(EvaluationEnvs(config, like), policy, seed, transfer=bool(config.eval.kwargs)),
        interval=settings.interval,
        episodes=settings.episodes,
        fps=settings.fps,
        max_steps=step_limit(config),
    )


def assessment(config: Config, policy: Any, env: EnvBase, versus: Sequence[Versus]) -> Assessment:
    """The run's evaluations and videos. What may not work is tried now."""
    judge = evaluator(config, policy, config.seed, env) if config.eval.enabled else None
    camera = videos(config, policy, env)
    try:
        if judge and config.eval.kwargs:
            judge.check(int(config.eval.episodes))
    except UsageError as error:
        raise UsageError(f"With eval.kwargs={config.eval.kwargs}: {error}") from None
    try:
        if camera:
            camera.check()
    except UsageError as error:
        raise UsageError(f"video.interval is set, but no video can be made. {error}") from None
    return Assessment(judge, int(config.eval.interval), budget(config, env), versus, camera)
