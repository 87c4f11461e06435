"""Refuse a config whose networks, rollouts or replay cannot fit before they are built."""

import shutil
import tempfile
from itertools import pairwise
from pathlib import Path

from torchrl.envs import EnvBase

from trl_marl.config.schema import Config
from trl_marl.errors import UsageError
from trl_marl.modules.reading import image_keys
from trl_marl.run import machine
from trl_marl.team import Roster

# A batch exists as single steps, then stacked, then as the learner's minibatches; meanwhile the
# recipe still holds the batch before.
_COPIES_OF_A_BATCH = 4
# Critics and normalisers read a whole batch at once: as floats, masked, scaled and standardised.
_FLOAT_COPIES_OF_AN_IMAGE = 4


def require_weight_memory(config: Config) -> None:
    """A floor: one actor and one critic, each with its gradient and Adam's two moments."""
    model = config.model
    body = [*model.encoder, model.memory, 3 * model.memory] if model.memory else model.encoder
    networks = ([1, *body, *hidden] for hidden in (model.hidden, model.critic_hidden or []))
    weights = sum(a * b for widths in networks for a, b in pairwise(widths))
    machine.require_memory(16 * weights, config.device, "The networks", "the widths in `model`")


def rollout_bytes(config: Config, env: EnvBase) -> float:
    """For each env of the run, given an env of any size."""
    step = env.fake_tensordict()
    images = [key for group in Roster.from_env(env).values() for key in image_keys(group)]
    pixels = sum(step.get(key).numel() for key in images)
    frame_bytes = _COPIES_OF_A_BATCH * step.bytes() + _FLOAT_COPIES_OF_AN_IMAGE * 4 * pixels
    return frame_bytes / env.batch_size.numel() * config.algo.steps


def require_rollout_memory(config: Config, env: EnvBase) -> None:
    machine.require_memory(
        rollout_bytes(config, env) * config.num_envs,
        config.device,
        f"A rollout of {config.num_envs:,} envs x {config.algo.steps:,} steps",
        "num_envs or algo.steps",
    )


def require_replay_room(config: Config, size: float) -> None:
    algo = config.algo
    what = f"A replay buffer of {algo.buffer_size:,} frames"
    if algo.buffer_storage != "disk":
        device = config.device if algo.buffer_storage == "device" else "cpu"
        machine.require_memory(
            size, device, what, "algo.buffer_size (or set algo.buffer_storage=disk)"
        )
        return
    folder = Path(algo.buffer_folder or tempfile.gettempdir())
    if not folder.is_dir():
        raise UsageError(f"algo.buffer_folder={folder} is not a folder. Create it first.")
    if size > (free := shutil.disk_usage(folder).free):
        raise UsageError(
            f"{what} needs {size / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free. "
            "Lower algo.buffer_size, or choose another algo.buffer_folder."
        )
