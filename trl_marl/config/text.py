"""Read and write settings as text: YAML files and ``key=value`` overrides.

Unquoted values stay text (``Plain``) until their setting's type is known, so ``out=007`` is a
folder and ``seed: 010`` is ten. Nothing in a file is ever evaluated or interpolated.
"""

import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from trl_marl.errors import UsageError

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000
MAX_DEPTH = 16

_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NULLS = ("null", "Null", "NULL", "None", "~")
_INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*")


class Plain(str):
    """A value written without quotes, whose meaning depends on the setting that gets it."""

    def guess(self) -> Any:
        """The value for a setting with no declared type, such as a scenario's argument."""
        if self in _NULLS:
            return None
        if self.lower() in _WORDS:
            return _WORDS[self.lower()]
        try:
            number = re.sub(r"\.(inf|nan)$", r"\1", self)
            return int(self) if _INTEGER.fullmatch(self) else float(number)
        except ValueError:
            return str(self)


def parse_override(override: str) -> tuple[str, Any]:
    """Split ``key=value`` at the first ``=``. Hydra's leading ``+`` is allowed, never needed."""
    key, equals, value = override.partition("=")
    key = key.strip().lstrip("+")
    if not equals or not key:
        raise UsageError(f"'{override}' is not a setting. Write key=value, as in frames=1e6.")
    if not value:
        raise UsageError(f"'{override}' has no value. For no value at all, write {key}=null.")
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return key, value[1:-1]
    return key, Plain(value)


def read_yaml(path: str | Path) -> dict[str, Any]:
    """A file's mapping. It may be UTF-8, UTF-16 or UTF-32, with any line ends."""
    try:
        with open(Path(path).expanduser(), "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read the config file {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise UsageError(f"{path} is too large for a config file: over {MAX_BYTES // 1024} KiB.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: not UTF-8 or UTF-16. Save it as UTF-8.") from None
    data = parse_yaml(text, str(path))
    if data is not None and not isinstance(data, dict):
        raise UsageError(f"{path} must hold lines of 'key: value', as in 'algo: mappo'.")
    return data or {}


def parse_yaml(text: str, source: str) -> Any:
    """Dicts, lists and text from YAML, within the limits on size and depth."""
    try:
        # The event stream is lazy and flat: it finds a huge nest before anything recurses into it.
        depth = 0
        for count, event in enumerate(yaml.parse(text, yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            _check_limits(source, depth=depth, values=count // 2)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        odd_spaces = re.search("\u00a0|^ *\t", text, re.MULTILINE)
        advice = " Use plain spaces, not tabs or non-breaking ones." if odd_spaces else ""
        raise UsageError(f"{source}{line}: not valid YAML: {problem}.{advice}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None
    return None if root is None else _Expander(source).expand(root, depth=0)


def _check_limits(source: str, *, depth: int, values: int, characters: int = 0) -> None:
    if depth > MAX_DEPTH:
        raise UsageError(f"{source} is nested too deeply: over {MAX_DEPTH} levels.")
    if values > MAX_VALUES or characters > MAX_BYTES:
        raise UsageError(
            f"{source} is too large: over {MAX_VALUES:,} values or {MAX_BYTES // 1024} KiB "
            "with its aliases expanded."
        )


class _Expander:
    """Turns YAML nodes into data, and counts an alias each time that it is used."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.values = self.characters = 0

    def expand(self, node: yaml.Node, depth: int) -> Any:
        self.values += 1
        self.characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        _check_limits(self.source, depth=depth, values=self.values, characters=self.characters)
        if not re.fullmatch(r"tag:yaml\.org,2002:[a-z]+", node.tag):
            raise self._error(node, f"the tag {node.tag} is not allowed; use plain values")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.expand(item, depth + 1) for item in node.value]
        if getattr(node, "style", None):
            return node.value
        return Plain(node.value) if node.value else None

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, value = self.expand(key_node, depth), self.expand(value_node, depth)
            if not isinstance(key, str):
                raise self._error(key_node, "a key must be a name")
            if node.flow_style and value is None and isinstance(key, Plain) and ":" in key:
                # Hydra's {a:1}, which to YAML is one key with no value.
                key, _, text = key.partition(":")
                value = parse_yaml(text, self.source)
            if key in own:
                raise self._error(key_node, f"'{key}' is set twice")
            if key != "<<" or not isinstance(key, Plain):
                own[key] = value
                continue
            for parent in value if isinstance(value, list) else [value]:
                if not isinstance(parent, dict):
                    raise self._error(key_node, "only a mapping can be merged")
                inherited = parent | inherited
        return inherited | own

    def _error(self, node: yaml.Node, problem: str) -> UsageError:
        return UsageError(f"{self.source}, line {node.start_mark.line + 1}: {problem}.")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.Node:
        """Quote the text that would read back as something else, such as 1e3."""
        stays_text = Plain(text).guess() == text
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if stays_text else "'")


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_yaml(data: Mapping[str, Any]) -> str:
    return yaml.dump(dict(data), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Whether a dotted key is one of ``sections``, or lies in one."""
    return any(key == section or key.startswith(section + ".") for section in sections)
