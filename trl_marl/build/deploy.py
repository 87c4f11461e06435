"""Take a run's policy out of the trainer: as a NumPy function, or as exported files."""

from pathlib import Path

import torch

from trl_marl.envs.external.codec import Codec
from trl_marl.run import folder
from trl_marl.run.export import Format, export_policy
from trl_marl.run.numpy_policy import NumpyPolicy
from trl_marl.run.saved import load_policy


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


def _codecs(run: str | Path) -> dict[str, Codec]:
    spaces = folder.read_record(Path(run).expanduser()).get("spaces") or {}
    return {name: Codec.from_description(description) for name, description in spaces.items()}
