"""From overrides and files to a validated ``Config``.

Layers, weakest first: dataclass defaults, model, algo, task, preset, config file, overrides.
"""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_marl.config import groups
from trl_marl.config.algo import ALGO_CONFIGS
from trl_marl.config.code import make_paths_absolute
from trl_marl.config.convert import convert, expand_brackets, from_data
from trl_marl.config.schema import Config
from trl_marl.config.task import TaskConfig, absolute, warn_of_quoted_arguments
from trl_marl.config.text import MAX_DEPTH, Plain, parse_override, read_yaml
from trl_marl.errors import UsageError, suggest
from trl_marl.run.device_names import check_device_name

logger = logging.getLogger(__name__)

_NAMED_SECTIONS = ("algo", "task", "model")
_SECTIONS = (*_NAMED_SECTIONS, "task.kwargs", "eval", "eval.kwargs", "checkpoint")
_EXAMPLE = "as in: algo=mappo task=vmas/navigation. `trl-marl list` shows the choices."


def load_config(overrides: Sequence[str] = (), file: str | Path | None = None) -> Config:
    """The config that ``trl-marl train [--config FILE] OVERRIDES`` trains with.

    Raises:
        UsageError: for every mistake that shows without building the task.
    """
    from trl_marl.config.support import check_settings

    config = compose_config(overrides, file)
    check_settings(config)
    return config


def compose_config(overrides: Sequence[str], file: str | Path | None = None) -> Config:
    """Like ``load_config``, without the checks between an algorithm's settings."""
    given = _nest(map(parse_override, overrides))
    if file is not None:
        given = _merge(_without_replaced(_nest(read_yaml(file).items()), given, file), given)
    preset = convert(given.pop("preset", "auto"), str | None, "preset") or "none"
    choices = {"model": "mlp"}
    if preset.lower() not in ("auto", "none"):
        preset = groups.find("preset", preset)
        choices |= groups.compose(preset=preset).get("choose", {})
    choices |= _choices(given)
    for section in ("algo", "task"):
        if section not in choices:
            raise UsageError(f"No {section} is chosen. Name an algorithm and a task, {_EXAMPLE}")
    if preset.lower() in ("auto", "none"):
        tuned = f"{choices['task']}/{choices['algo']}"
        preset = tuned if preset.lower() == "auto" and tuned in groups.names("preset") else "none"
    data = groups.compose(**choices, preset=None if preset == "none" else preset)
    data.pop("choose", None)
    names = {section: {"name": name} for section, name in choices.items()}
    return _validate(_merge(_merge(data, given), {**names, "preset": preset}))


def read_config(file: str | Path, overrides: Sequence[str] = ()) -> Config:
    """A run's stored config. It is complete, so later changes to ``conf/`` do not reach it."""
    return _validate(_merge(_nest(read_yaml(file).items()), _nest(map(parse_override, overrides))))


def load_task(name: str, **settings: Any) -> TaskConfig:
    """A task's defaults from ``conf/task``, under the ``settings`` that are not None."""
    name = groups.find("task", convert(name, str, "task"))
    given = {key: value for key, value in settings.items() if value is not None}
    data = _merge(groups.compose(task=name).get("task", {}), {**given, "name": name})
    task = from_data(TaskConfig, data, "task.")
    task.check()
    return task


def _nest(settings: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Nested data from dotted keys; ``algo=happo`` is short for ``algo.name=happo``."""
    data: dict[str, Any] = {}
    for key, value in settings:
        if key in _SECTIONS:
            value = expand_brackets(value, key)
        if key in _NAMED_SECTIONS and not isinstance(value, dict):
            value = {"name": value}
        if key.count(".") >= MAX_DEPTH:
            raise UsageError(f"The key '{key[:40]}...' has over {MAX_DEPTH} levels.")
        for part in reversed(key.split(".")):
            value = {part: value}
        data = _merge(data, value)
    return data


def _merge(weak: Mapping[str, Any], strong: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(weak)
    for key, value in strong.items():
        both_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = _merge(merged[key], value) if both_nested else value
    return merged


def _choices(data: Mapping[str, Any]) -> dict[str, str]:
    return {
        section: groups.find(section, convert(data[section]["name"], str, section))
        for section in _NAMED_SECTIONS
        if "name" in data.get(section, {})
    }


def _without_replaced(
    stored: dict[str, Any], given: Mapping[str, Any], file: str | Path
) -> dict[str, Any]:
    """Drop a file's algorithm, task or model section when the overrides choose another one."""
    old = _choices(stored)
    for section, name in _choices(given).items():
        if old.get(section, name) == name:
            continue
        logger.info("%s=%s replaces the whole '%s' section of %s.", section, name, section, file)
        if section == "algo" and "recipe" in stored["algo"]:
            # In a run's config, these were the old algorithm's choices.
            for key in ("share_params", "agent_ids"):
                stored.get("model", {}).pop(key, None)
            if stored.get("actions") == "continuous":
                del stored["actions"]
        del stored[section]
        if section != "model" and stored.get("preset") == f"{old.get('task')}/{old.get('algo')}":
            stored["preset"] = Plain("auto")
    return stored


def _validate(data: Mapping[str, Any]) -> Config:
    if "algo" not in data or "task" not in data:
        raise UsageError(f"The config needs an algorithm and a task, {_EXAMPLE}")
    recipe = convert(data["algo"].get("recipe"), str, "algo.recipe")
    if recipe not in ALGO_CONFIGS:
        raise UsageError(f"Unknown algo.recipe '{recipe}'. {suggest(recipe, ALGO_CONFIGS)}")
    config: Config = from_data(Config, data, algo=ALGO_CONFIGS[recipe])
    config.device = check_device_name(config.device)
    config.task.check()
    warn_of_quoted_arguments(config.task.kwargs, "task.kwargs")
    warn_of_quoted_arguments(config.eval.kwargs, "eval.kwargs")
    make_paths_absolute(config)
    if config.init_from:
        config.init_from = absolute(config.init_from)
    if getattr(config.algo, "buffer_folder", None):
        config.algo.buffer_folder = absolute(config.algo.buffer_folder)
    if config.out:
        config.out = str(Path(os.path.expanduser(config.out)))
    return config
