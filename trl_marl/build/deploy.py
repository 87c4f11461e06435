"""Take a run's policy out of the trainer: as a NumPy function, as exported files, as a video."""

import contextlib
from pathlib import Path

import torch

from trl_marl.build.env import announce_code, env_from_config
from trl_marl.build.saved import load_policy
from trl_marl.config import Config
from trl_marl.envs.external.codec import Codec
from trl_marl.errors import UsageError
from trl_marl.run import folder
from trl_marl.run.export import Format, export_policy
from trl_marl.run.numpy_policy import NumpyPolicy
from trl_marl.run.render import play_frames, write_video


def load_numpy_policy(
    run: str | Path, device: str | torch.device = "cpu", *, best: bool = False
) -> NumpyPolicy:
    """A run's deterministic policy for a plain loop; the arguments are ``load_policy``'s.

    Call ``policy.reset()`` before each episode, then ``policy(observations, infos, agents)`` with
    dicts by agent, as PettingZoo gives them, for a dict of actions.
    """
    return NumpyPolicy(load_policy(run, device, best=best), _codecs(run))


def export(run: str, out: str | None, format: Format, best: bool = False) -> list[Path]:
    """Export the run's actors into the folder ``out``, by default ``RUN/export``."""
    target = Path(out or Path(run, "export")).expanduser()
    return export_policy(load_policy(run, best=best), target, format, _codecs(run))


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


def _codecs(run: str | Path) -> dict[str, Codec]:
    spaces = folder.read_record(Path(run).expanduser()).get("spaces") or {}
    return {name: Codec.from_description(description) for name, description in spaces.items()}
