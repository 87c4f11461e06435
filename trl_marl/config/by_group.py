"""What a config says about each group: its algorithm, its networks, or who plays it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from trl_marl.config.schema import Config, GroupConfig, SelfPlayConfig
from trl_marl.descriptions import RANDOM
from trl_marl.errors import UsageError
from trl_marl.user_code import Reference

HEURISTIC = "heuristic"


def has_lineup(config: Config) -> bool:
    """Whether the run is more than one recipe's training of all groups alike."""
    return bool(config.groups) or config.self_play.enabled


def own_settings(config: Config, group: str | None) -> GroupConfig:
    return config.groups.get(group or "", GroupConfig())


def method_of(config: Config, group: str | None) -> tuple[Any, str | None, dict[str, Any]]:
    """All that groups must have in common to learn together."""
    own = own_settings(config, group)
    if own.algo is None:
        return config.algo, config.recipe, config.options
    is_namesake = own.algo.name == config.algo.name
    return own.algo, own.recipe or (config.recipe if is_namesake else None), own.options


def of_group(config: Config, group: str | None) -> Config:
    """The config with a group's own sections in place; with None, for a group that has none.

    The sections are shared, not copied. ``groups`` keeps those that learn by the same method.
    """
    if not has_lineup(config):
        return config
    own, method = own_settings(config, group), method_of(config, group)
    alike = {name: x for name, x in config.groups.items() if method_of(config, name) == method}
    view = replace(config, model=own.model or config.model, groups=alike)
    view.self_play = SelfPlayConfig()
    if method != method_of(config, None):
        view.algo, view.recipe, view.options = method
        view.preset = own.preset or "none"
        view.script = config.script if own.algo.name == config.algo.name else None
    return view


def fixed_player(config: Config, group: str) -> str | None:
    """Who plays a group that no recipe builds: a script, or a stored run."""
    own = own_settings(config, group)
    return own.policy or (own.init_from if group in config.frozen and not own.model else None)


def is_script(player: str) -> bool:
    """Anything else is a run folder, or a policy file in one."""
    return player in (RANDOM, HEURISTIC) or Reference.parse(player).is_whole


@contextmanager
def about(*groups: str) -> Iterator[None]:
    """Say whose settings a mistake is in."""
    try:
        yield
    except UsageError as error:
        raise type(error)(f"For {', '.join(map(repr, groups))}: {error}") from None
