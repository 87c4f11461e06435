"""Build a JaxMARL env by its name, with the facts that JaxMARL's interface leaves out."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxmarl import environments
from jaxmarl.environments.smax import map_name_to_scenario

from trl_marl.envs.external import factories
from trl_marl.envs.external.factories import Factory
from trl_marl.envs.jaxmarl import pictures
from trl_marl.envs.jaxmarl.names import MPE_CLASSES, NAMES
from trl_marl.errors import UsageError, suggest

ByAgent = Mapping[str, Array]


class Task:
    """A ``MultiAgentEnv``. The methods are about one copy of it, and all but ``draw`` are traced.

    JaxMARL has one flag for both kinds of end. Here an end is a time limit if the episode has
    lasted the env's ``max_steps``.
    """

    def __init__(self, env: Any) -> None:
        self.env = env

    def is_timed_out(self, state: Any, steps: Array) -> Array:
        """Of an episode that the env has ended after so many ``steps``."""
        limit = getattr(self.env, "max_steps", None)
        return jnp.asarray(limit is not None and steps >= limit)

    def alive(self, state: Any, dones: ByAgent, before: ByAgent, timed_out: Array) -> ByAgent:
        """A time limit leaves its agents alive, since their values are bootstrapped."""
        return {agent: jnp.where(timed_out, was, ~dones[agent]) for agent, was in before.items()}

    def info(self, state: Any, given: Mapping[str, Any]) -> Mapping[str, Any]:
        return given

    def rewards(self, given: ByAgent, info: Mapping[str, Any], progress: Array) -> ByAgent:
        return given

    def draw(self, state: Any) -> np.ndarray:
        raise UsageError("This task has no picture, so it cannot be filmed.")


class Smax(Task):
    """A battle is won if all enemies are dead and an ally is not; only then does SMAX pay."""

    def _survivors(self, state: Any) -> tuple[Array, Array]:
        alive, allies = state.state.unit_alive, self.env.num_allies
        return alive[:allies].any(), alive[allies:].any()

    def is_timed_out(self, state: Any, steps: Array) -> Array:
        return jnp.logical_and(*self._survivors(state))

    def alive(self, state: Any, dones: ByAgent, before: ByAgent, timed_out: Array) -> ByAgent:
        return {agent: ~dones[agent] for agent in before}

    def info(self, state: Any, given: Mapping[str, Any]) -> Mapping[str, Any]:
        allies, enemies = self._survivors(state)
        return {**given, "won": allies & ~enemies}

    def draw(self, state: Any) -> np.ndarray:
        return pictures.battle(self.env, state.state)


class Particles(Task):
    def draw(self, state: Any) -> np.ndarray:
        return pictures.particles(self.env, state)


class Kitchen(Task):
    """Overcooked. Its shaped reward is paid too at first, and fades out by ``shaping`` of a run."""

    def __init__(self, env: Any, shaping: float) -> None:
        super().__init__(env)
        self.shaping = shaping

    def rewards(self, given: ByAgent, info: Mapping[str, Any], progress: Array) -> ByAgent:
        if not self.shaping:
            return given
        weight = jnp.maximum(1 - progress / self.shaping, 0)
        return {agent: x + weight * info["shaped_reward"][agent] for agent, x in given.items()}

    def draw(self, state: Any) -> np.ndarray:
        if isinstance(self.env, environments.OvercookedV2):
            return pictures.kitchen(self.env, state)
        return super().draw(state)


def build_task(
    name: str,
    factory: str | Factory | None,
    kwargs: dict[str, Any],
    actions: str,
    preferred: str,
    max_steps: int | None,
) -> Task:
    """``actions`` is what the user asked for; under ``auto``, MPE takes the ``preferred`` kind."""
    if factory is not None:
        return Task(_own_env(factories.load_factory(factory), kwargs))
    if name not in NAMES:
        raise UsageError(
            f"There is no task 'jaxmarl/{name}'. {suggest(name, NAMES)} For your own env, use "
            "task=jaxmarl/custom task.factory=FILE.py:NAME."
        )
    if max_steps is not None and kwargs.setdefault("max_steps", max_steps) != max_steps:
        raise UsageError("task.max_steps and task.kwargs.max_steps differ. Set only one of them.")
    family, _, rest = name.partition("_")
    if family == "smax":
        return _smax(rest, kwargs, actions)
    if family == "mpe":
        return _particles(rest, kwargs, preferred if actions == "auto" else actions)
    return _kitchen(rest == "v2", kwargs)


def _own_env(factory: Factory, kwargs: Mapping[str, Any]) -> Any:
    env = factories.call(factory, kwargs)
    needed = ("agents", "reset", "step_env", "action_space")
    if missing := [name for name in needed if not hasattr(env, name)]:
        raise UsageError(
            f"The factory returned a {type(env).__name__}, which has no '{missing[0]}'. It must "
            "return a jaxmarl MultiAgentEnv."
        )
    return env


def _smax(map_name: str, kwargs: dict[str, Any], actions: str) -> Task:
    if fixed := sorted(kwargs.keys() & {"scenario", "num_allies", "num_enemies"}):
        raise UsageError(f"The map smax_{map_name} fixes task.kwargs.{fixed[0]}. Leave it out.")
    kwargs.setdefault("action_type", "continuous" if actions == "continuous" else "discrete")
    scenario = map_name_to_scenario(map_name)
    return Smax(factories.call(environments.HeuristicEnemySMAX, {"scenario": scenario, **kwargs}))


def _particles(name: str, kwargs: dict[str, Any], actions: str) -> Task:
    scenario = getattr(environments, MPE_CLASSES[name])
    if "action_type" in factories.parameters(scenario):
        kwargs.setdefault("action_type", "Continuous" if actions == "continuous" else "Discrete")
    limit = kwargs.pop("max_steps", None)  # Only some of them take it.
    env = factories.call(scenario, kwargs)
    env.max_steps = limit or env.max_steps
    return Particles(env)


def _kitchen(second_version: bool, kwargs: dict[str, Any]) -> Task:
    shaping, layout = kwargs.pop("shaping", 0), kwargs.pop("layout", "cramped_room")
    if isinstance(shaping, bool) or not isinstance(shaping, int | float) or not 0 <= shaping <= 1:
        raise UsageError(
            f"task.kwargs.shaping is the share of the run in which the shaped reward fades out, "
            f"from 0 to 1, not {shaping!r}."
        )
    kitchen: Factory
    layouts: Mapping[str, Any]
    kitchen, layouts = environments.Overcooked, environments.overcooked_layouts
    if second_version:
        kitchen, layouts = environments.OvercookedV2, environments.overcooked_v2_layouts
    if not isinstance(layout, str) or layout not in layouts:
        raise UsageError(f"Overcooked has no layout '{layout}'. {suggest(str(layout), layouts)}")
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return Kitchen(factories.call(kitchen, {**kwargs, "layout": layouts[layout]}), shaping)
