"""Film a stored run's policy."""

import contextlib
from pathlib import Path

from trl_marl.build.playing import EvaluationEnvs, step_limit
from trl_marl.commands.evaluate import player
from trl_marl.config import Config
from trl_marl.config.code import announce_code
from trl_marl.errors import UsageError
from trl_marl.run.evaluation import Stage
from trl_marl.run.render import play_frames, write_video


def render(
    config: Config,
    out: str | None,
    *,
    episodes: int,
    seed: int,
    fps: int,
    best: bool = False,
    sample: bool = False,
) -> Path:
    """Film the run that ``open_run`` gave ``config`` for, by default as ``RUN/policy.gif``."""
    config.device, config.task.workers = "cpu", 0
    policy = player(config, best, sample)
    target = Path(out or Path(str(config.out), "policy.gif")).expanduser()
    announce_code(config.task)
    stage = Stage(EvaluationEnvs(config), policy, seed, sample, transfer=True)
    with contextlib.closing(stage), stage.open(1, 1.0) as (base, env, policy):
        if not hasattr(base, "draw"):
            raise UsageError(f"{config.task.name} has no picture. Use `trl-marl evaluate`.")
        write_video(play_frames(env, policy, episodes, step_limit(config)), target, fps)
    return target
