"""JaxMARL's envs as TorchRL envs with our keys. JAX is imported only to build one."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from unittest import mock

from trl_marl.cache import cache_folder
from trl_marl.errors import import_extra

if TYPE_CHECKING:
    import torch

    from trl_marl.envs.external.factories import Factory
    from trl_marl.envs.jaxmarl.env import JaxEnv
    from trl_marl.team import ActionKind

_MOST_CACHED_BYTES = 2**28


def make_jaxmarl_env(
    name: str,
    *,
    factory: str | Factory | None = None,
    num_envs: int = 1,
    seed: int = 0,
    device: torch.device | str = "cpu",
    actions: str = "auto",
    prefer: Sequence[ActionKind] = ("continuous", "discrete", "multidiscrete"),
    max_steps: int | None = None,
    kwargs: Mapping[str, Any] | None = None,
    info: bool = True,
    state: bool = True,
    teams: Sequence[Sequence[str]] | None = None,
) -> JaxEnv:
    """Build a batch of the task ``jaxmarl/name``, or of the env that ``factory`` returns.

    ``info`` and ``state`` are false to leave those out. An agent that ``teams`` names by its id
    becomes a group of its own.
    """
    import_jaxmarl()
    from trl_marl.envs.external import require_kind
    from trl_marl.envs.jaxmarl.env import JaxEnv
    from trl_marl.envs.jaxmarl.simulator import Simulator, jax_device
    from trl_marl.envs.jaxmarl.tasks import build_task

    place = jax_device(device)
    task = build_task(name, factory, dict(kwargs or {}), actions, prefer[0], max_steps)
    in_teams = [member for team in teams or () for member in team]
    simulator = Simulator(task, max_steps, info=info, state=state, in_teams=in_teams)
    env = JaxEnv(simulator, place, num_envs=num_envs, seed=seed, device=device)
    require_kind(env, actions, f"jaxmarl/{name}")
    return env


def import_jaxmarl() -> None:
    # JAX would take three quarters of a GPU's memory at once, and leave the learner too little.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # Its import puts the first streams back in place, and then prints, which would spoil JSON.
    quiet = io.StringIO()
    with mock.patch.multiple(sys, stdout=quiet, __stdout__=quiet, stderr=sys.stderr):
        import_extra("jaxmarl", "jaxmarl")
    settings = import_extra("jax", "jaxmarl").config
    if settings.jax_compilation_cache_dir is None:  # A SMAX map takes 15 seconds to compile.
        settings.update("jax_compilation_cache_dir", str(cache_folder().with_name("jax")))
        settings.update("jax_compilation_cache_max_size", _MOST_CACHED_BYTES)
