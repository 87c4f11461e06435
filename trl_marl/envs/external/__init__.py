"""PettingZoo, MaMuJoCo, Gymnasium and TorchRL envs as TorchRL envs with our keys.

Workers import this package, so it imports torch only inside ``make_external_env``.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from trl_marl.envs.external import factories
from trl_marl.envs.external.copies import Batch, Copies, seed_global_generators
from trl_marl.envs.external.factories import Factory
from trl_marl.envs.external.sources import build_copy, check_library
from trl_marl.envs.external.workers import Workers
from trl_marl.errors import UsageError

if TYPE_CHECKING:
    import torch

    from trl_marl.envs.base import TeamEnv
    from trl_marl.envs.external.env import ExternalEnv
    from trl_marl.team import ActionKind

CUSTOM = "custom"
_ACTION_SWITCHES = {"pistonball": "continuous"}


def make_external_env(
    kind: str,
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
    workers: int = 0,
    info: bool = True,
    state: bool = True,
    needs_state: bool = True,
    shared_reward: bool = False,
    teams: Sequence[Sequence[str]] | None = None,
) -> ExternalEnv:
    """Build ``num_envs`` copies of the task ``kind/name``, in ``workers`` processes or this one.

    ``info`` and ``state`` are false to leave those out. ``ExternalEnv`` explains the next two.
    A PettingZoo or Gymnasium agent that ``teams`` names by its id becomes a group of its own.
    """
    from trl_marl.envs.external.env import ExternalEnv

    kwargs = dict(kwargs or {})
    if factory is None and (kind == "torchrl" or (name == CUSTOM and kind != "mamujoco")):
        raise UsageError(f"Name the env with task={kind}/{CUSTOM} task.factory=FILE.py:NAME.")
    if factory is not None and name != CUSTOM:
        raise UsageError(f"task.factory goes with task={kind}/{CUSTOM}, not with {kind}/{name}.")
    if factory is None and kind == "pettingzoo":
        wanted = prefer[0] if actions == "auto" else actions
        kwargs = _pettingzoo_arguments(name, kwargs, wanted, max_steps)
    if factory is None and kind == "gymnasium" and max_steps is not None:
        kwargs.setdefault("max_episode_steps", max_steps)  # or the registered limit cuts first

    in_teams = [member for team in teams or () for member in team]
    build = partial(build_copy, kind, name, factory, kwargs, max_steps, state, in_teams)
    batched = kind == "torchrl" and "num_envs" in factories.parameters(
        factories.load_factory(factory or "")
    )
    if batched and workers:
        raise UsageError("The factory takes `num_envs`, so it batches itself. Use task.workers=0.")

    def start(seeds: Sequence[int]) -> Batch:
        if batched:
            from trl_marl.envs.external.torchrl import TorchRLBatch

            env = _batched(factories.load_factory(factory or ""), kwargs, seeds, device)
            return TorchRLBatch(env, seeds, state, info)
        if workers:
            return Workers(build, seeds, min(workers, num_envs), info)  # type: ignore[return-value]
        return Copies(build, seeds, info)

    env = ExternalEnv(
        start,
        num_envs=num_envs,
        seed=seed,
        device=device,
        max_steps=max_steps,
        on_host=not batched,
        info=info,
        needs_state=needs_state,
        shared_reward=shared_reward,
    )
    require_kind(env, actions, f"{kind}/{name}")
    return env


def require_kind(env: TeamEnv, actions: str, task: str) -> None:
    """Close and refuse an env whose actions are not of the kind that was asked for."""
    for group in env.groups.values():
        if actions not in ("auto", group.action.kind):
            env.close(raise_if_closed=False)
            raise UsageError(
                f"actions={actions} does not fit {task}: its group '{group.name}' has "
                f"{group.action.kind} actions. Use actions=auto."
            )


def _pettingzoo_arguments(
    name: str, kwargs: dict[str, Any], kind: str, max_steps: int | None
) -> dict[str, Any]:
    """With the task's own time limit, and its switch between kinds of action if it has one."""
    is_mpe = factories.is_mpe(name)
    if max_steps and kwargs.setdefault("max_cycles", max_steps) != max_steps and is_mpe:
        raise UsageError("task.max_steps and task.kwargs.max_cycles differ. Set only one of them.")
    switch = "continuous_actions" if is_mpe else _ACTION_SWITCHES.get(name)
    return {switch: kind == "continuous", **kwargs} if switch else kwargs


def _batched(
    factory: Factory, kwargs: Mapping[str, Any], seeds: Sequence[int], device: torch.device | str
) -> Any:
    offered = {"num_envs": len(seeds), "seed": seeds[0], "device": device}
    given = {key: offered[key] for key in offered.keys() & factories.parameters(factory).keys()}
    if clash := sorted(given.keys() & kwargs.keys()):
        raise UsageError(f"Set {clash[0]}=..., which the factory gets, not task.kwargs.{clash[0]}.")
    seed_global_generators(seeds[0])
    env = factories.call(factory, {**kwargs, **given})
    check_library("torchrl", env)
    return env
