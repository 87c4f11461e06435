"""From overrides and files to a validated ``Config``.

Layers, weakest first: dataclass defaults, model, algo, task, preset, config file, overrides.
"""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from trl_marl.config import groups
from trl_marl.config.algo import BEFORE_THEY_EXISTED
from trl_marl.config.by_group import about, is_script
from trl_marl.config.code import make_paths_absolute
from trl_marl.config.convert import convert, from_data, to_data
from trl_marl.config.families import find_family
from trl_marl.config.gpu_batch import default_batch
from trl_marl.config.model import ModelConfig
from trl_marl.config.schema import UNREAD, Config, GroupConfig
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
_SECTIONS = (*_NAMED_SECTIONS, *UNTYPED, "eval", "checkpoint", "groups")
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
    if "name" not in given.get("algo", {}) and not _has_named_preset(given):
        # Where groups name all the algorithms, the first stands at the top.
        named = (own.get("algo", {}).get("name") for own in given.get("groups", {}).values())
        given = (
            merge({"algo": {"name": name}}, given)
            if (name := next(filter(None, named), ""))
            else given
        )
    layers = _layers(given, folders)
    data = layers.merged
    for name, own in data.get("groups", {}).items():
        with about(name):
            data["groups"][name] = _with_sections(own, given, layers, folders)
    config = _validate(data)
    config.inherited = inherited
    if not (_has_named_preset(given) or any(own.algo for own in config.groups.values())):
        frames = convert(layers.shipped.get("frames", Config.frames), Count, "frames")
        set_by_user = [given, layers.shipped] if folders else [given]
        config.default_batch = default_batch(config, set_by_user, frames)
    return config


class _Layers(NamedTuple):
    task: str  # as it was chosen, which may be by the name of a user's file
    shipped: dict[str, Any]  # by the files of the choices
    merged: dict[str, Any]  # with what is given on top


def _preset_of(given: Mapping[str, Any]) -> str:
    return convert(given.get("preset", "auto"), str | None, "preset") or "none"


def _has_named_preset(given: Mapping[str, Any]) -> bool:
    return _preset_of(given).lower() not in ("auto", "none")


def _layers(given: Mapping[str, Any], folders: Sequence[str]) -> _Layers:
    preset, choices = _preset_of(given), {"model": "mlp"}
    if is_named := _has_named_preset(given):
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
    data, task = nest(data.items()), choices["task"]
    choices["task"] = data.get("task", {}).get("name", task)
    if not is_named and preset != "none" and not _is_null(start := given.get("init_from")):
        data = merge(data, {"model": _kept_from(str(start), preset, folders)})
    names = {section: {"name": name} for section, name in choices.items()}
    settled = {**names, "preset": preset, "config_dir": folders}
    return _Layers(task, data, merge(merge(data, given), settled))


def _kept_from(start: str, preset: str, folders: Sequence[str]) -> dict[str, Any]:
    """A tuned preset may be newer than the run to start from, whose actor must still fit."""
    from trl_marl.config.starting import actor_shape_of  # It imports torch.

    tuned = nest(groups.compose(folders=folders, preset=preset).items()).get("model", {})
    return {key: value for key, value in actor_shape_of(start).items() if key in tuned}


def _with_sections(
    own: dict[str, Any], given: Mapping[str, Any], top: _Layers, folders: Sequence[str]
) -> dict[str, Any]:
    """A group's settings over those of the run, or over the defaults of another choice."""
    own = {key: value for key, value in own.items() if value != {} and not _is_null(value)}
    has_method = bool(own.keys() & {"algo", "preset", *_OWN_METHOD})
    if not (has_method or "model" in own):
        return own
    names = {section: top.merged[section]["name"] for section in ("algo", "model")}
    chosen = names | _choices(own, folders)
    base: dict[str, Any] = {"task": {"name": top.task}, "preset": top.merged["preset"]}
    base |= {section: {"name": name} for section, name in chosen.items()}
    kept = [section for section in names if chosen[section] == names[section]]
    if "algo" in kept:
        kept += _OWN_METHOD
    else:
        base["preset"] = "auto" if _preset_of(given).lower() == "auto" else "none"
    base = merge({key: given[key] for key in kept if key in given}, base)
    data = _layers(merge(base, own), folders).merged
    taken = ["model", *(["algo", "preset", *_OWN_METHOD] if has_method else [])]
    return own | {key: data[key] for key in taken if key in data}


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Plain) and value.guess() is None)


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
        if "groups" in value:
            value = {"groups": _nested_by_group(value["groups"])}
        data = merge(data, value)
    return data


def _nested_by_group(given: Any) -> dict[str, Any]:
    """Each group's settings are written as the run's are."""
    if not isinstance(given, Mapping):
        raise UsageError(f"groups is a section, and not '{given}'. Write groups.GROUP.algo=NAME.")
    nested: dict[str, Any] = {}
    for key, own in given.items():
        name, dot, setting = str(key).partition(".")
        own = {setting: own} if dot else expand_brackets(own, f"groups.{name}")
        if not isinstance(own, Mapping):
            raise UsageError(
                f"groups.{name} is a section, and not '{own}'. Write groups.{name}.algo=NAME, or "
                "likewise model, init_from or policy."
            )
        entries = ((k, {} if k in _NAMED_SECTIONS and _is_null(x) else x) for k, x in own.items())
        nested = merge(nested, {name: nest(entries)})
    return nested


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
    if given.get("groups") == {}:
        stored.pop("groups", None)
    for name, own in stored.get("groups", {}).items():
        new = given.get("groups", {}).get(name, {})
        now = _choices(new, folders) | {x: "null" for x in _NAMED_SECTIONS if new.get(x) == {}}
        before = {x: "" for x in now if own.get(x) and now[x] == "null"} | _choices(own, folders)
        for section in (x for x in now if before.get(x, now[x]) != now[x]):
            logger.info("groups.%s.%s=%s replaces that of %s.", name, section, now[section], file)
            for key in ["model", *(["algo", "preset", *_OWN_METHOD] if section == "algo" else [])]:
                own.pop(key, None)
    return stored


def _validate(data: Mapping[str, Any]) -> Config:
    if "algo" not in data or "task" not in data:
        raise UsageError(f"The config needs an algorithm and a task, {_EXAMPLE}")
    config: Config = from_data(
        Config, {**data, "groups": {}}, algo=_family_config(data["algo"]), groups=dict[str, Any]
    )
    config.groups = {name: _group(name, own) for name, own in data.get("groups", {}).items()}
    config.groups = {name: own for name, own in config.groups.items() if own != GroupConfig()}
    config.config_dir = [absolute(folder) for folder in config.config_dir]
    config.device = check_device_name(config.device)
    config.task.check()
    for key, value in flatten(to_data(config)).items():
        if is_under(key, UNTYPED):
            _warn_if_quoted(key, value)
    make_paths_absolute(config)
    for each in list[Any]([config, *config.groups.values()]):
        if each.recipe is not None and not Reference.parse(each.recipe).is_whole:
            raise UsageError(
                f"recipe must be FILE.py, FILE.py:NAME or module:NAME, but it is '{each.recipe}'."
            )
        each.init_from = each.init_from and absolute(each.init_from)
        if getattr(each.algo, "buffer_folder", None):
            each.algo.buffer_folder = absolute(each.algo.buffer_folder)
    for own in config.groups.values():
        own.policy = own.policy and _from_anywhere(own.policy)
        own.policy_network = own.policy_network and Reference.parse(own.policy_network).absolute()
    if config.eval.opponents != "auto":
        config.eval.opponents = list(map(_from_anywhere, config.eval.opponents))
    if config.out:
        config.out = str(Path(os.path.expanduser(config.out)))
    return config


def _family_config(algo: Mapping[str, Any]) -> type:
    if algo.get("recipe") is None:
        raise UsageError(
            f"algo={algo.get('name')} names no family. In its file, start from another "
            "algorithm, as in `defaults: [mappo, _self_]`, or set algo.recipe."
        )
    return find_family(convert(algo["recipe"], str, "algo.recipe")).config


def _group(name: str, own: Mapping[str, Any]) -> GroupConfig:
    own = {key: value for key, value in own.items() if value != {}}
    algo = _family_config(own["algo"]) if "algo" in own else Any
    group = from_data(GroupConfig, own, f"groups.{name}.", algo=algo, model=ModelConfig)
    group.preset = None if group.preset == "none" else group.preset
    return group


def _from_anywhere(player: str) -> str:
    return Reference.parse(player).absolute() if is_script(player) else absolute(player)


def _warn_if_quoted(key: str, value: Any) -> None:
    """The user's code declares no types, and would take the text "false" as true."""
    if isinstance(value, str) and Plain(value).guess() != value:
        logger.warning("%s is the text '%s'. If you mean its value, drop the quotes.", key, value)
