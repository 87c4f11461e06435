"""Which settings a user's recipe reads: an unread option is refused, and the rest not claimed."""

import ast
import logging
import traceback
from collections.abc import Iterator
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

from trl_marl import user_code
from trl_marl.config.algo import BEFORE_THEY_EXISTED
from trl_marl.config.code import named_code
from trl_marl.config.convert import to_data
from trl_marl.config.families import family_of
from trl_marl.config.groups import CUSTOM_MODEL
from trl_marl.config.reads import Options, Watched
from trl_marl.config.schema import UNREAD, Config
from trl_marl.errors import UsageError, suggest

logger = logging.getLogger(__name__)

_SECTIONS = ("algo", "model")
_ALWAYS_STORED = ("name", "recipe")


class _Mention(NamedTuple):
    """A place in the user's code that may read a setting: ``x["name"]``, or ``x.name``."""

    name: str
    is_key: bool
    file: str
    function: str
    line: int


def watch(config: Config) -> None:
    """From here on, a read of a setting is the recipe's, not that of a check."""
    for section in _watched(config).values():
        section.reads.clear()


def check_options(config: Config) -> None:
    """Refuse, as training starts, an option that is not read and that no code could read later."""
    unread = list(_options(config).unread())
    stack = [(frame.filename, frame.name, frame.lineno or 0) for frame in traceback.extract_stack()]
    to_come = {
        mention.name
        for mention in (_mentions(config) if unread else ())
        if mention.is_key
        and not any(mention[2:4] == frame[:2] and mention.line < frame[2] for frame in stack)
    }
    for name, key in unread:
        if key in to_come:
            continue
        if config.resuming:  # It cannot be taken back.
            logger.warning("The recipe no longer reads %s.", name)
            continue
        if not _recipes(config) and not _options(config).absent():
            raise UsageError(
                f"Nothing reads {name}: options are for a recipe of your own, and algo="
                f"{config.algo.name} has ours. Add recipe=FILE.py, or leave the option out."
            )
        known = {*_options(config).absent(), *(f"options.{key}" for key in to_come)}
        advice = suggest(name, known) if known else ""
        advice = advice if advice.startswith("Did you mean") else "Leave it out, or read it."
        raise UsageError(f"Nothing reads {name} before training starts. {advice}")


def check_options_after_run(config: Config) -> None:
    """Refuse an option that the recipe's loop might have read, and never did."""
    for name, _ in [] if config.resuming else _options(config).unread():
        raise UsageError(
            f"The recipe never read {name}, so it had no effect. The run is kept in {config.out}."
        )


def all_settings(config: Config, own_actor: bool) -> dict[str, Any]:
    """As ``applied_settings``, but with what the recipe does not read."""
    data = to_data(config)
    del data["out"]
    if own_actor or config.model.network:
        data["model"]["name"] = CUSTOM_MODEL
    for name in config.model.inapplicable(family_of(config.algo).has_critic):
        del data["model"][name]
    return data


def applied_settings(config: Config, own_actor: bool) -> dict[str, Any]:
    """What a run stores as its config, once its recipe has built everything.

    Of ``algo`` and ``model``, that is what a user's recipe reads, and what a user's network does
    not replace. Unread values that are not the defaults go under ``unread``, so that the file
    still gives the same config. ``own_actor`` says that the recipe built an actor by hand.
    """
    reads = {name: set(section.reads) for name, section in _watched(config).items()}
    data = all_settings(config, own_actor)
    if config.model.memory and (config.model.network or config.model.critic_network):
        ours, yours = ("critics", "actors") if config.model.network else ("actors", "critics")
        logger.warning("Only the %s get our GRU: your network replaces it in the %s.", ours, yours)
    if not _recipes(config):
        return data
    later = {mention.name for mention in _mentions(config) if not mention.is_key}
    changed = []
    for section, read in reads.items():
        defaults = _defaults(getattr(config, section))
        applied = defaults if "__dict__" in read else {*read, *later, *_ALWAYS_STORED}
        for name in [name for name in data[section] if name not in applied]:
            key, value = f"{section}.{name}", data[section].pop(name)
            changed += [f"{key}={value}"] * (value != defaults[name])
            if value != BEFORE_THEY_EXISTED.get(name, defaults[name]):  # What its absence means.
                data.setdefault(UNREAD, {})[key] = value
    if changed and not config.resuming:  # Also an algorithm's own, such as HAPPO's order.
        logger.warning("The recipe does not read %s.", ", ".join(changed))
    return data


def _watched(config: Config) -> dict[str, Watched]:
    sections = {name: getattr(config, name) for name in _SECTIONS}
    return {name: section for name, section in sections.items() if isinstance(section, Watched)}


def _defaults(section: Any) -> dict[str, Any]:
    settings = to_data(section)
    defaults = {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(section)
        if field.name in settings
    }
    return {name: to_data(x) if is_dataclass(x) else x for name, x in defaults.items()}


def _options(config: Config) -> Options:
    """A dict that the caller put in their place is the caller's to check."""
    return config.options if isinstance(config.options, Options) else Options()


def _recipes(config: Config) -> list[str]:
    return [text for key, text in named_code(config).items() if key in ("recipe", "algo.recipe")]


def _mentions(config: Config) -> Iterator[_Mention]:
    references = map(user_code.Reference.parse, _recipes(config))
    for file in {file for each in references for file in user_code.source_files(each).values()}:
        try:
            tree = ast.parse(user_code.read(file))
        except SyntaxError:  # It has not been imported, and cannot be.
            continue
        yield from _mentions_in(tree, file, "")


def _mentions_in(node: ast.AST, file: Path, function: str) -> Iterator[_Mention]:
    match node:
        case (
            ast.Subscript(slice=ast.Constant(str(name)))
            | ast.Call(
                func=ast.Attribute(attr="get" | "setdefault"), args=[ast.Constant(str(name)), *_]
            )
        ):
            yield _Mention(name, True, str(file), function, node.lineno)
        case ast.Attribute(value=ast.Name("self")):
            pass  # A network has an `encoder` or a `memory` of its own.
        case ast.Attribute(attr=name):
            yield _Mention(name, False, str(file), function, node.lineno)
        case ast.FunctionDef(name=name):
            function = name
        case ast.Lambda() | ast.GeneratorExp():
            function = ""
    for child in ast.iter_child_nodes(node):
        yield from _mentions_in(child, file, function)
