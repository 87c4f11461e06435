"""Rebuild the policy that a run folder holds."""

from pathlib import Path

import torch
from tensordict.nn import TensorDictModuleBase

from trl_marl.errors import UsageError
from trl_marl.modules import TeamPolicy
from trl_marl.run import folder
from trl_marl.run.machine import choose_device
from trl_marl.run.policies import read_policy


def load_policy(
    run: str | Path, device: str | torch.device = "cpu", *, best: bool = False
) -> TensorDictModuleBase:
    """A run's deterministic policy, with its normalisers inside. It runs no code of the run's.

    A recurrent policy needs the env that ``prepare_env(env, policy)`` returns.

    Args:
        run: the run folder.
        device: ``cpu``, ``cuda[:N]`` or ``auto``.
        best: take the policy that evaluated best, in place of the latest.
    """
    saved = read_policy(Path(run).expanduser(), best)
    if saved["description"] is None:
        raise UsageError(
            f"The policy of {run} holds a module of your own, which cannot be rebuilt from data. "
            f"Build it as its recipe does, and load the 'weights' entry of {folder.POLICY}."
        )
    try:
        policy = TeamPolicy.from_description(saved["description"])
        policy.load_state_dict(saved["weights"])
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"The policy of {run} does not match its description: {error}") from None
    return policy.to(choose_device(device)).requires_grad_(False).deterministic()
