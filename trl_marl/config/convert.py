"""Fill a dataclass from plain data, and refuse unknown keys, wrong types and bad ranges."""

import dataclasses
import types
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from trl_marl.config.text import Plain, parse_yaml
from trl_marl.errors import UsageError, suggest

NOT_A_SETTING = {"setting": False}  # Metadata of a field that users neither set nor see.

_LARGEST_FLOAT32 = 3.4e38
_WORDING = {
    int: "a whole number",
    float: "a finite number",
    bool: "true or false",
    str: "text",
    types.NoneType: "null",
}


class _MismatchError(Exception):
    """A value is not of the type that was tried."""


def settings_of(section: Any) -> dict[str, Any]:
    """The type of each setting of a dataclass, by name."""
    hints = get_type_hints(section, include_extras=True)
    fields = dataclasses.fields(section)
    return {field.name: hints[field.name] for field in fields if field.metadata != NOT_A_SETTING}


def to_data(section: Any) -> dict[str, Any]:
    """A config, or one of its sections, as nested dicts."""
    return {name: _plain(getattr(section, name)) for name in settings_of(type(section))}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return to_data(value)
    if isinstance(value, dict):  # Storing an option is not reading it.
        return {key: _plain(item) for key, item in dict.items(value)}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def from_data(section: Any, data: Mapping[str, Any], prefix: str = "", **hints: Any) -> Any:
    """An instance of the dataclass ``section``; ``hints`` replace the declared types."""
    settings = settings_of(section) | hints
    for name in data:
        if name not in settings:
            raise UsageError(_unknown(name, prefix, settings))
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
    try:
        return _convert(value, hint, key)
    except _MismatchError:
        shown = "null" if value is None else repr(value)[:80]
        message = f"{key} must be {_describe(hint)}, but it is {shown}."
        if get_origin(hint) is Literal and isinstance(value, str):
            advice = suggest(value, map(str, get_args(hint)))
            message += f" {advice}" if advice.startswith("Did you mean") else ""
        raise UsageError(message) from None


def _convert(value: Any, hint: Any, key: str) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        number = _convert(value, arguments[0], key)
        if any(number not in limits for limits in arguments[1:]):
            raise _MismatchError
        return number
    if origin in (Union, types.UnionType):
        return _first_fit(value, arguments, key)
    if origin is Literal:
        for choice in arguments:
            if str(value).strip().lower() == str(choice).lower():
                return choice
        raise _MismatchError
    if origin is list:
        return [convert(item, arguments[0], key) for item in _items(value, key)]
    if origin is dict or dataclasses.is_dataclass(hint):
        mapping = {} if value is None else expand_brackets(value, key)
        if not isinstance(mapping, Mapping):
            raise _MismatchError
        if origin is not dict:
            return from_data(hint, mapping, f"{key}.")
        return {str(k): convert(v, arguments[1], f"{key}.{k}") for k, v in mapping.items()}
    if hint is Any:
        return _untyped(expand_brackets(value, key))
    return _scalar(value, hint)


def _first_fit(value: Any, options: Sequence[Any], key: str) -> Any:
    # Named choices and null go first: as text or as a list of one, anything would fit.
    def order(option: Any) -> tuple[bool, bool]:
        return get_origin(option) is not Literal, option is not types.NoneType

    for option in sorted(options, key=order):
        try:
            return _convert(value, option, key)
        except _MismatchError:
            continue
    raise _MismatchError


def expand_brackets(value: Any, key: str) -> Any:
    """The list or mapping that an override such as ``[64, 64]`` spells; others are unchanged."""
    if isinstance(value, Plain) and value.lstrip().startswith(("[", "{")):
        return parse_yaml(value, key)
    return value


def _items(value: Any, key: str) -> Sequence[Any]:
    value = expand_brackets(value, key)
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Plain) and value.guess() is not None:
        return [Plain(item.strip()) for item in value.split(",")]
    raise _MismatchError


def _untyped(value: Any) -> Any:
    if isinstance(value, Plain):
        return value.guess()
    if isinstance(value, dict):
        return {_untyped(name): _untyped(item) for name, item in value.items()}
    return [_untyped(item) for item in value] if isinstance(value, list) else value


def _scalar(value: Any, hint: Any) -> Any:
    if hint is types.NoneType:
        if value is None or (isinstance(value, Plain) and (value == "none" or _is_null(value))):
            return None
    elif hint is str:
        if isinstance(value, str):
            return str(value)
    elif hint is bool:
        flag = Plain(value.strip()).guess() if isinstance(value, str) else value
        if isinstance(flag, bool):
            return flag
    elif hint in (int, float):
        return _number(value, hint)
    else:
        raise TypeError(f"A setting cannot have the type {hint}.")
    raise _MismatchError


def _is_null(value: Plain) -> bool:
    return value.guess() is None


def _number(value: Any, hint: type) -> int | float:
    try:
        number = Decimal(str(value))  # Exact for 1e6, 1_000_000 and 64-bit seeds alike.
    except InvalidOperation:
        raise _MismatchError from None
    if not number.is_finite() or abs(float(number)) > _LARGEST_FLOAT32:
        raise _MismatchError
    if hint is float:
        return float(number)
    if abs(number) >= 2**63 or number != int(number):
        raise _MismatchError
    return int(number)


def _describe(hint: Any) -> str:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return f"{_describe(arguments[0])}, {arguments[1].wording}"
    if origin in (Union, types.UnionType):
        return ", or ".join(map(_describe, arguments))
    if origin is Literal:
        return ("one of " if len(arguments) > 1 else "") + ", ".join(map(str, arguments))
    if origin is list:
        return "a list, as in [a, b]"
    if dataclasses.is_dataclass(hint):
        return f"a section with the settings {', '.join(settings_of(hint))}"
    return _WORDING.get(hint, "a mapping, as in {name: value}")
