"""Build one copy of an unbatched env. These functions also run in workers."""

import sys
from collections.abc import Collection, Mapping
from typing import Any

from trl_marl.envs.external import factories
from trl_marl.envs.external.factories import Factory
from trl_marl.envs.external.mamujoco import make_robot
from trl_marl.errors import UsageError, blamed, import_extra


def build_copy(
    kind: str,
    name: str,
    factory: str | Factory | None,
    kwargs: Mapping[str, Any],
    max_steps: int | None,
    state: bool,
    in_teams: Collection[str],
    seed: int,
) -> Any:
    """Build the task ``kind/name``, from ``factory`` if there is one."""
    if factory is not None:
        if kind != "torchrl":
            import_extra(kind, kind)
        env = factories.call(factories.load_factory(factory), kwargs)
    elif kind == "mamujoco":
        env = make_robot(name, kwargs, max_steps)
    elif kind == "pettingzoo":
        module = factories.pettingzoo_module(name)
        factories.check_arguments(module.raw_env, kwargs)
        env = factories.call(module.parallel_env, kwargs)
    else:
        with blamed(factories.CANNOT_BUILD):
            env = factories.make_registered(name, kwargs)
    check_library("pettingzoo" if kind == "mamujoco" else kind, env)
    if kind == "torchrl":
        from trl_marl.envs.external.torchrl import TorchRLCopy

        return TorchRLCopy(env, seed, state)

    from trl_marl.envs.external.parallel import ParallelCopy
    from trl_marl.envs.external.tuples import TupleEnv

    if kind == "gymnasium":
        return ParallelCopy(TupleEnv(env, max_steps), seed, state, in_teams=in_teams)
    is_named = kind == "pettingzoo" and factory is None
    is_mpe, is_grid = is_named and factories.is_mpe(name), name in factories.GRID_TASKS
    return ParallelCopy(env, seed, state, is_mpe, in_teams, is_named and is_grid)


def check_library(kind: str, env: Any) -> None:
    """Refuse what a factory returned, unless it is a simultaneous env of the library ``kind``."""
    # TorchRL's PettingZooWrapper has `parallel = False` around a turn-based env.
    wraps_turns = _is_a(env, "torchrl.envs", "PettingZooWrapper") and not env.parallel
    if wraps_turns or _is_a(env, "pettingzoo", "AECEnv"):
        raise UsageError(
            "The factory returned a turn-based (AEC) env, which is not supported. If its agents "
            "can act at once, return its parallel_env, or convert it with aec_to_parallel."
        )
    if _is_a(env, "torchrl.envs", "EnvBase"):
        found = "torchrl"
    elif _is_a(env, "gymnasium", "Env") or _is_a(env, "gym", "Env"):
        found = "gymnasium"
    elif all(callable(getattr(env, name, None)) for name in ("step", "reset")):
        found = "pettingzoo"
    else:
        raise UsageError(
            f"The factory returned a {type(env).__name__}. It must return one PettingZoo "
            "ParallelEnv, gymnasium.Env or TorchRL EnvBase."
        )
    # Some envs derive from both, or from a library's base of their own that is a gymnasium.Env.
    both = (found, kind) == ("gymnasium", "pettingzoo") and hasattr(env, "possible_agents")
    if found != kind and not both:
        raise UsageError(f"The factory returned a {found} env. Use task={found}/custom.")


def _is_a(env: Any, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(env, getattr(sys.modules[module], name))
