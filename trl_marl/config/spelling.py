"""How people write a value of each type, as steps that run before pydantic's checks.

What unquoted text means depends on the setting that gets it: ``1e6`` is a whole number for
``frames``, and a folder for ``out``.
"""

from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from functools import partial
from typing import Any

from pydantic_core import core_schema

from trl_marl.config.text import Plain, parse_yaml

_LARGEST_FLOAT32 = 3.4e38
_INNER = ("schema", "items_schema", "values_schema", "choices", "fields", "definitions")


def reading_text(schema: Any) -> Any:
    """A pydantic core schema in which each type also takes its spellings."""
    if isinstance(schema, list | tuple):
        return type(schema)(map(reading_text, schema))
    if not isinstance(schema, dict):
        return schema
    schema = schema | {key: reading_text(schema[key]) for key in _INNER if key in schema}
    kind = schema.get("type", "")
    if kind == "union":  # Text would fit `str` best, whatever else it could be.
        schema["mode"] = "left_to_right"
    read = partial(_choice, schema["expected"]) if kind == "literal" else _READERS.get(kind)
    return core_schema.no_info_before_validator_function(read, schema) if read else schema


def expand_brackets(value: Any, key: str = "its value") -> Any:
    """The list or mapping that an override such as ``[64, 64]`` spells; others are unchanged."""
    if isinstance(value, Plain) and value.lstrip().startswith(("[", "{")):
        return parse_yaml(value, key)
    return value


def _number(value: Any) -> Decimal:
    try:
        number = Decimal(str(value))  # Exact for 1e6, 1_000_000 and 64-bit seeds alike.
    except InvalidOperation:
        raise ValueError("it is not a number") from None
    if not abs(float(number)) <= _LARGEST_FLOAT32:
        raise ValueError("it is beyond the range of float32")
    return number


def _whole_number(value: Any) -> int:
    number = _number(value)
    if abs(number) >= 2**63 or number != int(number):
        raise ValueError("it is not a whole number of 64 bits")
    return int(number)


def _choice(choices: list[Any], value: Any) -> Any:
    return {str(choice).lower(): choice for choice in choices}.get(
        str(value).strip().lower(), value
    )


def _optional(value: Any) -> Any:
    return (
        None if isinstance(value, Plain) and (value == "none" or value.guess() is None) else value
    )


def _items(value: Any) -> Any:
    value = expand_brackets(value)
    if isinstance(value, Plain) and value.guess() is not None:
        return [Plain(item.strip()) for item in value.split(",")]
    return value


def _mapping(value: Any) -> Any:
    value = {} if value is None else expand_brackets(value)
    return {str(key): item for key, item in value.items()} if hasattr(value, "items") else value


def _untyped(value: Any) -> Any:
    if isinstance(value, Plain):
        return value.guess()
    if isinstance(value, dict):
        return {_untyped(name): _untyped(item) for name, item in value.items()}
    return [_untyped(item) for item in value] if isinstance(value, list) else value


_READERS: dict[str, Callable[[Any], Any]] = {
    "int": _whole_number,
    "float": lambda value: float(_number(value)),
    "bool": lambda value: value.strip() if isinstance(value, str) else value,
    "nullable": _optional,
    "list": _items,
    "tuple": _items,
    "dataclass": expand_brackets,
    "dict": _mapping,
    "any": lambda value: _untyped(expand_brackets(value)),
}
