"""Fill a dataclass from plain data. Pydantic checks types and ranges; the messages are ours."""

import dataclasses
import types
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache
from pathlib import PurePath
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from annotated_types import Interval
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator, to_jsonable_python

from trl_marl.config.spelling import expand_brackets, reading_text
from trl_marl.config.types import Provisional
from trl_marl.errors import UsageError, suggest

NOT_A_SETTING = {"setting": False}  # Metadata of a field that users neither set nor see.

_WORDING = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    str: "text",
    types.NoneType: "null",
    list: "a list, as in [a, b]",
    dict: "a mapping, as in {name: value}",
}


def settings_of(section: Any) -> dict[str, Any]:
    """The type of each setting of a dataclass, by name."""
    hints = get_type_hints(section, include_extras=True)
    fields = dataclasses.fields(section)
    return {field.name: hints[field.name] for field in fields if field.metadata != NOT_A_SETTING}


def to_data(section: Any) -> dict[str, Any]:
    """A config, or one of its sections, as nested dicts."""
    data = {name: _plain(getattr(section, name)) for name in settings_of(type(section))}
    is_sparse = getattr(type(section), "is_sparse", False)
    return {name: value for name, value in data.items() if value or not is_sparse}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return to_data(value)
    if isinstance(value, Provisional):
        return "auto"
    if isinstance(value, dict):  # Storing an option is not reading it.
        return {key: _plain(item) for key, item in dict.items(value)}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return to_jsonable_python(value) if isinstance(value, PurePath | Enum) else value


def from_data(section: Any, data: Mapping[str, Any], prefix: str = "", **hints: Any) -> Any:
    """An instance of the dataclass ``section``; ``hints`` replace the declared types."""
    settings = settings_of(section) | hints
    for name in data:
        if name not in settings:
            raise UsageError(_unknown(name, prefix, settings))
    for field in dataclasses.fields(section):
        if field.name not in data and field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(
                f"{prefix}{field.name} has no default. Set {prefix}{field.name}=VALUE."
            )
    return section(**{name: convert(data[name], settings[name], prefix + name) for name in data})


def _unknown(name: str, prefix: str, settings: Mapping[str, Any]) -> str:
    paths = list(_paths(settings))
    misplaced = [prefix + path for path in paths if path.endswith(f".{name}")]
    if misplaced:
        return f"Unknown setting '{prefix}{name}'. Did you mean '{misplaced[0]}'?"
    advice = suggest(name, paths)
    if advice.startswith("Did you mean"):
        advice = advice.replace("'", f"'{prefix}", 1)
    else:
        advice = f"Choose from: {', '.join(prefix + setting for setting in settings)}."
    return f"Unknown setting '{prefix}{name}'. {advice}"


def _paths(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, hint in settings.items():
        yield name
        if dataclasses.is_dataclass(hint):
            yield from (f"{name}.{path}" for path in _paths(settings_of(hint)))


def convert(value: Any, hint: Any, key: str) -> Any:
    """``value`` as the type ``hint``; ``key`` names the setting in an error."""
    if dataclasses.is_dataclass(hint):
        value = {} if value is None else expand_brackets(value, key)
        if not isinstance(value, Mapping):
            wanted = f"a section with the settings {', '.join(settings_of(hint))}"
            raise UsageError(f"{key} must be {wanted}, but it is {_show(value)}.")
        return from_data(hint, value, f"{key}.")
    try:
        return _validator(hint).validate_python(value, extra="forbid")
    except PydanticUserError:
        raise UsageError(f"{key} has the type {hint}, which a config file cannot hold.") from None
    except ValidationError as error:
        raise UsageError(_explain(error.errors()[0], value, hint, key)) from None


@cache
def _validator(hint: Any) -> SchemaValidator:
    return SchemaValidator(reading_text(TypeAdapter(hint).core_schema))


def _explain(problem: Mapping[str, Any], value: Any, hint: Any, key: str) -> str:
    if isinstance(cause := problem.get("ctx", {}).get("error"), UsageError):
        return f"{key} cannot be read: {cause}"
    # A mistake inside a list is one of an item. Pydantic would describe one limit, not the range.
    for _ in filter(lambda place: isinstance(place, int), problem["loc"]):
        lists = [each for each in (hint, *get_args(hint)) if get_origin(each) is list]
        hint, value = get_args(lists[0])[0] if lists else None, problem["input"]
    if not (wanted := _describe(hint)):
        return f"{key} cannot be {_show(value)}. {problem['msg']}."
    advice = ""
    if get_origin(hint) is Literal and isinstance(value, str):
        advice = suggest(value, map(str, get_args(hint)))
    advice = advice if advice.startswith("Did you mean") else ""
    return f"{key} must be {wanted}, but it is {_show(value)}. {advice}".rstrip()


def _show(value: Any) -> str:
    return "null" if value is None else repr(value)[:80]


def _describe(hint: Any) -> str:
    """What completes "must be", for the types that our settings have; else nothing."""
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        parts = [_describe(arguments[0]), *map(_describe_range, arguments[1:])]
        return ", ".join(parts) if all(parts) else ""
    if origin in (Union, types.UnionType):
        parts = list(map(_describe, arguments))
        return ", or ".join(parts) if all(parts) else ""
    if origin is Literal:
        return ("one of " if len(arguments) > 1 else "") + ", ".join(map(str, arguments))
    return _WORDING.get(origin or hint, "") if origin is not dict or Any in arguments else ""


def _describe_range(limits: Any) -> str:
    match limits:
        case Interval(gt=None, ge=low, lt=None, le=None):
            return f"at least {low}"
        case Interval(gt=low, ge=None, lt=None, le=None):
            return f"above {low}"
        case Interval(gt=None, ge=int(low), lt=None, le=high):
            return f"between {low} and {high}"
    return ""
