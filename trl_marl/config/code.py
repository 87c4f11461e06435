"""The settings that name the user's own code."""

import logging
from collections.abc import Iterator
from typing import Any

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
    """Whether what trains holds code or options of the user's, which only building it can test."""
    return bool(config.options) or any(not key.startswith("task.") for key in named_code(config))


def make_paths_absolute(config: Config) -> None:
    """So that a run finds its files from any working folder."""
    for _, section, name in _places(config):
        setattr(section, name, Reference.parse(getattr(section, name)).absolute())


def _places(config: Config) -> Iterator[tuple[str, Any, str]]:
    for key in CODE_SETTINGS:
        parent, _, name = key.rpartition(".")
        section = getattr(config, parent) if parent else config
        if Reference.parse(getattr(section, name, None) or "").is_whole:
            yield key, section, name


def announce_code(task: TaskConfig) -> None:
    """Say which code a config is about to run: the config may be a stranger's."""
    if source := task.scenario or task.factory:
        logger.warning("Importing %s, which this run names as its task.", source)
