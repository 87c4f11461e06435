"""The settings that name the user's own code."""

import logging
from collections.abc import Iterator
from itertools import product
from typing import Any

from trl_marl.config.by_group import has_lineup
from trl_marl.config.schema import Config
from trl_marl.config.task import TaskConfig
from trl_marl.user_code import Reference

logger = logging.getLogger(__name__)

CODE_SETTINGS = (
    "task.scenario",
    "task.factory",
    "model.network",
    "model.critic_network",
    "recipe",
    "algo.recipe",
)


def named_code(config: Config) -> dict[str, str]:
    """The ``FILE.py[:NAME]`` or ``module:NAME`` of each setting that has one."""
    named = {key: getattr(section, name) for key, section, name in _places(config)}
    return {"recipe": config.script} | named if config.script else named


def has_own_method(config: Config) -> bool:
    """Whether it holds the user's code, options or players, which only building it can test."""
    own_code = any(not key.startswith("task.") for key in named_code(config))
    return bool(config.options) or own_code or has_lineup(config) or config.eval.opponents != "auto"


def run_wide(key: str) -> str:
    """For a group's setting, the like setting of the whole run."""
    if not key.startswith("groups."):
        return key
    own = key.split(".", 2)[-1]
    return "model.network" if own in ("policy", "policy_network") else own


def make_paths_absolute(config: Config) -> None:
    """So that a run finds its files from any working folder."""
    for _, section, name in _places(config):
        setattr(section, name, Reference.parse(getattr(section, name)).absolute())


def _places(config: Config) -> Iterator[tuple[str, Any, str]]:
    holders = {"": config} | {f"groups.{name}.": own for name, own in config.groups.items()}
    for (prefix, holder), key in product(holders.items(), (*CODE_SETTINGS, "policy")):
        parent, _, name = key.rpartition(".")
        section = getattr(holder, parent, None) if parent else holder
        if Reference.parse(getattr(section, name, None) or "").is_whole:
            yield prefix + key, section, name


def announce_code(task: TaskConfig) -> None:
    """Say which code a config is about to run: the config may be a stranger's."""
    if source := task.scenario or task.factory:
        logger.warning("Importing %s, which this run names as its task.", source)
