"""From overrides and files to a validated ``Config``.

Layers, weakest first: dataclass defaults, model, algo, task, preset, config file, overrides.
"""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from trl_marl.config import groups
from trl_marl.config.algo import BEFORE_THEY_EXISTED
from trl_marl.config.code import make_paths_absolute
from trl_marl.config.convert import convert, from_data, to_data
from trl_marl.config.families import find_family
from trl_marl.config.gpu_batch import default_batch
from trl_marl.config.schema import UNREAD, Config
from trl_marl.config.spelling import expand_brackets
from trl_marl.config.task import TaskConfig, absolute
from trl_marl.config.text import MAX_DEPTH, Plain, flatten, is_under, parse_override, read_yaml
from trl_marl.config.types import Count
from trl_marl.errors import UsageError
from trl_marl.run.device_names import check_device_name
from trl_marl.user_code import Reference

logger = logging.getLogger(__name__)

_NAMED_SECTIONS = ("algo", "task", "model")
UNTYPED = ("task.kwargs", "eval.kwargs", "model.kwargs", "model.critic_kwargs", "options")
_SECTIONS = (*_NAMED_SECTIONS, *UNTYPED, "eval", "checkpoint")
_OWN_METHOD = {"recipe", "options"}
_EXAMPLE = "as in: algo=mappo task=vmas/navigation. `trl-marl list` shows the choices."


def compose_config(overrides: Sequence[str], file: str | Path | None = None) -> Config:
    """Like ``load_config``, without the checks between an algorithm's settings."""
    given = nest(map(parse_override, overrides))
    stored = {} if file is None else _read(file, given)
    inherited = flatten(stored).keys() - flatten(given).keys() if _is_of_a_run(stored) else set()
    folders = config_dirs((stored | given).get("config_dir", []))
    if file is not None:
        given = merge(_without_replaced(stored, given, file, folders), given)
    preset = convert(given.pop("preset", "auto"), str | None, "preset") or "none"
    choices = {"model": "mlp"}
    if is_named := preset.lower() not in ("auto", "none"):
        preset = groups.find("preset", preset, folders)
        chosen = groups.compose(folders=folders, preset=preset).get("choose", {})
        choices |= _choices(nest(chosen.items()), folders)
    choices |= _choices(given, folders)
    for section in ("algo", "task"):
        if section not in choices:
            raise UsageError(f"No {section} is chosen. Name an algorithm and a task, {_EXAMPLE}")
    if not is_named:
        tuned = f"{choices['task']}/{choices['algo']}"
        exists = tuned in groups.names("preset", folders)
        preset = tuned if preset.lower() == "auto" and exists else "none"
    data = groups.compose(folders=folders, **choices, preset=None if preset == "none" else preset)
    data.pop("choose", None)
    data = nest(data.items())
    choices["task"] = data.get("task", {}).get("name", choices["task"])
    names = {section: {"name": name} for section, name in choices.items()}
    settled = {**names, "preset": preset, "config_dir": folders}
    config = _validate(merge(merge(data, given), settled))
    config.inherited = inherited
    if not is_named:
        frames = convert(data.get("frames", Config.frames), Count, "frames")
        config.default_batch = default_batch(config, [given, data] if folders else [given], frames)
    return config


def read_config(file: str | Path, overrides: Sequence[str] = ()) -> Config:
    """A run's stored config. It is complete, so later changes to ``conf/`` do not reach it."""
    given = nest(map(parse_override, overrides))
    return _validate(merge(_read(file, given), given))


def _read(file: str | Path, given: Mapping[str, Any]) -> dict[str, Any]:
    data = read_yaml(file)
    if "compile" in given:  # It is then no longer what `auto` chose.
        data.pop("compile_fallback", None)
    # What a run's recipe did not read is given to it all the same, in case it does so later.
    unread = data.pop(UNREAD) if isinstance(data.get(UNREAD), dict) else {}
    data = nest([*unread.items(), *data.items()])
    if _is_of_a_run(data):
        algo = data["algo"]
        family = find_family(given.get("algo", {}).get("recipe", algo["recipe"])).config
        known = {field.name for field in fields(family)}
        data["algo"] = {k: x for k, x in BEFORE_THEY_EXISTED.items() if k in known} | algo
    return data


def _is_of_a_run(data: Mapping[str, Any]) -> bool:
    return isinstance(data.get("algo", {}).get("recipe"), str) and {"model", "eval"} <= data.keys()


def config_dirs(value: Any) -> list[str]:
    folders = [absolute(folder) for folder in convert(value, list[str], "config_dir")]
    for folder in folders:
        if not any(Path(folder, group).is_dir() for group in groups.GROUPS):
            problem = "has none of the folders algo, task, model and preset"
            raise UsageError(
                f"The config folder {folder} {problem if os.path.isdir(folder) else 'is not there'}"
                ". Give the folder of your own config files with --config-dir DIR."
            )
    return folders


def load_task(name: str, **settings: Any) -> TaskConfig:
    """A task's defaults from ``conf/task``, under the ``settings`` that are not None."""
    name = groups.find("task", convert(name, str, "task"))
    given = {key: value for key, value in settings.items() if value is not None}
    data = merge(groups.compose(task=name).get("task", {}), {**given, "name": name})
    task = from_data(TaskConfig, data, "task.")
    task.check()
    return task


def nest(settings: Iterable[tuple[str, Any]]) -> dict[str, Any]:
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
        data = merge(data, value)
    return data


def merge(weak: Mapping[str, Any], strong: Mapping[str, Any]) -> dict[str, Any]:
    """``weak`` with the entries of ``strong``, which reach into nested mappings."""
    merged = dict(weak)
    for key, value in strong.items():
        both_nested = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_nested else value
    return merged


def _choices(data: Mapping[str, Any], folders: Sequence[str]) -> dict[str, str]:
    return {
        section: groups.find(section, convert(data[section]["name"], str, section), folders)
        for section in _NAMED_SECTIONS
        if "name" in data.get(section, {})
    }


def _without_replaced(
    stored: dict[str, Any], given: Mapping[str, Any], file: str | Path, folders: Sequence[str]
) -> dict[str, Any]:
    """Drop a file's algorithm, task or model section when the overrides choose another one."""
    old = _choices(stored, folders)
    for section, name in _choices(given, folders).items():
        if old.get(section, name) == name:
            continue
        logger.info("%s=%s replaces the whole '%s' section of %s.", section, name, section, file)
        if section == "algo" and "recipe" in stored["algo"]:
            # In a run's config, these were the old algorithm's choices.
            for key in ("share_params", "agent_ids"):
                stored.get("model", {}).pop(key, None)
            if stored.get("actions") == "continuous":
                del stored["actions"]
            for key in groups.compose(folders=folders, algo=old["algo"]).keys() & _OWN_METHOD:
                stored.pop(key, None)
        del stored[section]
        if section != "model" and stored.get("preset") == f"{old.get('task')}/{old.get('algo')}":
            stored["preset"] = Plain("auto")
    return stored


def _validate(data: Mapping[str, Any]) -> Config:
    if "algo" not in data or "task" not in data:
        raise UsageError(f"The config needs an algorithm and a task, {_EXAMPLE}")
    if data["algo"].get("recipe") is None:
        raise UsageError(
            f"algo={data['algo'].get('name')} names no family. In its file, start from another "
            "algorithm, as in `defaults: [mappo, _self_]`, or set algo.recipe."
        )
    family = find_family(convert(data["algo"]["recipe"], str, "algo.recipe"))
    config: Config = from_data(Config, data, algo=family.config)
    if config.recipe is not None and not Reference.parse(config.recipe).is_whole:
        raise UsageError(
            f"recipe must be FILE.py, FILE.py:NAME or module:NAME, but it is '{config.recipe}'."
        )
    config.config_dir = [absolute(folder) for folder in config.config_dir]
    config.device = check_device_name(config.device)
    config.task.check()
    for key, value in flatten(to_data(config)).items():
        if is_under(key, UNTYPED):
            _warn_if_quoted(key, value)
    make_paths_absolute(config)
    if config.init_from:
        config.init_from = absolute(config.init_from)
    if getattr(config.algo, "buffer_folder", None):
        config.algo.buffer_folder = absolute(config.algo.buffer_folder)
    if config.out:
        config.out = str(Path(os.path.expanduser(config.out)))
    return config


def _warn_if_quoted(key: str, value: Any) -> None:
    """The user's code declares no types, and would take the text "false" as true."""
    if isinstance(value, str) and Plain(value).guess() != value:
        logger.warning("%s is the text '%s'. If you mean its value, drop the quotes.", key, value)
