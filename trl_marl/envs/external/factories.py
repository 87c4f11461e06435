"""Find the function that builds an env: the user's own, or that of a task we know by name."""

import importlib
import inspect
import re
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from trl_marl import user_code
from trl_marl.errors import UsageError, blamed, import_extra, suggest

Factory = Callable[..., Any]
CANNOT_BUILD = "The env cannot be built; check it and task.kwargs"
# PettingZoo's own parallel envs that we know by name, and the sub-package of each.
_PETTINGZOO_FAMILIES = {
    "cooperative_pong": "butterfly",
    "knights_archers_zombies": "butterfly",
    "multiwalker": "sisl",
    "pistonball": "butterfly",
    "pursuit": "sisl",
    "rps": "classic",
}
MAGENT_TASKS = (
    *("adversarial_pursuit", "battle", "battlefield"),
    *("combined_arms", "gather", "tiger_deer"),
)
GRID_TASKS = ("pursuit", *MAGENT_TASKS)


def load_factory(factory: str | Factory) -> Factory:
    """Resolve ``FILE.py:NAME`` or ``module:NAME``."""
    return factory if callable(factory) else user_code.load(str(factory), "task.factory")


def parameters(factory: Factory) -> Mapping[str, inspect.Parameter]:
    # TorchRL's metaclass hides the signature of an env class.
    if inspect.isclass(factory):
        return dict(list(inspect.signature(factory.__init__).parameters.items())[1:])
    return inspect.signature(factory).parameters


def check_arguments(factory: Factory, kwargs: Mapping[str, Any]) -> None:
    known = parameters(factory)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in known.values())
    for key in kwargs:
        if key not in known and not takes_any:
            raise UsageError(f"The env has no argument '{key}'. {suggest(key, known)}")
    for key, each in known.items():
        variadic = each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
        if each.default is each.empty and not variadic and key not in kwargs:
            raise UsageError(f"The env needs the argument '{key}'. Set task.kwargs.{key}.")


def call(factory: Factory, kwargs: Mapping[str, Any]) -> Any:
    check_arguments(factory, kwargs)
    with blamed(CANNOT_BUILD):
        try:
            return factory(**kwargs)
        except TypeError as error:  # the factory took any keyword, and passed it on
            unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if unknown and unknown[1] in kwargs:
                raise UsageError(
                    f"The env has no argument '{unknown[1]}'. Correct task.kwargs.{unknown[1]}."
                ) from None
            raise


def is_mpe(name: str) -> bool:
    return name not in _PETTINGZOO_FAMILIES and name not in MAGENT_TASKS


def pettingzoo_module(name: str) -> ModuleType:
    """The module of a task of mpe2, MAgent2 or PettingZoo itself, named without its version."""
    if name in MAGENT_TASKS:
        return import_extra(f"magent2.environments.{name}", "magent")
    if family := _PETTINGZOO_FAMILIES.get(name):
        extra = "pettingzoo" if family == "classic" else family
        return import_extra(f"pettingzoo.{family}.{name}.{name}", extra)
    import_extra("mpe2", "pettingzoo")
    registry = importlib.import_module("mpe2.all_modules").mpe_environments
    modules = {re.sub(r"^mpe/|_v\d+$", "", key): module for key, module in registry.items()}
    if name not in modules:
        known = [*modules, *_PETTINGZOO_FAMILIES, *MAGENT_TASKS]
        raise UsageError(
            f"There is no task 'pettingzoo/{name}'. {suggest(name, known, 3)} For any other env, "
            "use task=pettingzoo/custom task.factory=module:NAME."
        )
    return modules[name]


def make_registered(name: str, kwargs: Mapping[str, Any]) -> Any:
    """The Gymnasium env with the id ``name``; lbforaging's and rware's are among them."""
    gymnasium = import_extra("gymnasium", "gymnasium")
    for package in ("lbforaging", "rware"):
        if name not in gymnasium.registry:
            import_extra(package, "gymnasium")  # importing registers its envs
    if name not in gymnasium.registry:
        raise UsageError(
            f"There is no task 'gymnasium/{name}'. {suggest(name, gymnasium.registry)} For your "
            "own env, use task=gymnasium/custom task.factory=FILE.py:NAME."
        )
    spec = gymnasium.spec(name)
    try:
        creator = spec.entry_point
        if not callable(creator):
            creator = gymnasium.envs.registration.load_env_creator(creator)
        own = {key: value for key, value in kwargs.items() if key != "max_episode_steps"}
        check_arguments(creator, {**spec.kwargs, **own})
        # Gymnasium's checker expects a single agent, and warns about a list of rewards.
        return gymnasium.make(name, disable_env_checker=True, **kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"gymnasium/{name} cannot be built: {error}") from None
