"""Film a stored run's policy."""

import contextlib
from pathlib import Path

from trl_marl.build.env import announce_code, env_from_config
from trl_marl.config import Config
from trl_marl.errors import UsageError
from trl_marl.run.render import play_frames, write_video
from trl_marl.run.saved import load_policy


def render(
    config: Config, out: str | None, *, episodes: int, seed: int, fps: int, best: bool = False
) -> Path:
    """Film the run that ``open_run`` gave ``config`` for, by default as ``RUN/policy.gif``."""
    config.device, config.task.workers = "cpu", 0
    policy = load_policy(str(config.out), best=best)
    target = Path(out or Path(str(config.out), "policy.gif")).expanduser()
    announce_code(config.task)
    with contextlib.closing(env_from_config(config, num_envs=1, seed=seed)) as env:
        if not hasattr(env, "draw"):
            raise UsageError(f"{config.task.name} has no picture. Use `trl-marl evaluate`.")
        limit = config.task.max_steps or config.eval.max_steps
        write_video(play_frames(env, policy, episodes, limit), target, fps)
    return target
