"""The tables of ``docs/settings.md``, from the config dataclasses and the files of ``conf/``."""

import inspect
import re
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml
from markdown.extensions.toc import slugify

from trl_marl.config import AlgoConfig, Config
from trl_marl.config.convert import NOT_A_SETTING
from trl_marl.config.families import FAMILIES
from trl_marl.config.model import ModelConfig
from trl_marl.config.schema import GroupConfig
from trl_marl.config.text import flatten

ROOT = Path(__file__).parents[2]
# The pages whose tables explain settings; the first that has one is linked.
PAGES = ["models", "competition", "configuration", "evaluation", "algorithms"]
WORDS = {int: "whole number", float: "number", str: "text", bool: "`true`, `false`"}
WORDS |= {NoneType: "`null`", Any: "a section"}


def tables():
    """Markdown with a section for each dataclass."""
    shared = {field.name for field in fields(AlgoConfig)}
    parts = [
        *sections(Config, "", PAGES),
        *sections(GroupConfig, "groups.GROUP.", PAGES, leave_out=["model"]),
        "## algo",
        table(AlgoConfig, "algo.", PAGES),
    ]
    for name, family in FAMILIES.items():
        beside = "on-policy" if name in ("on_policy", "mat") else "replay"
        pages = [name.replace("_", "-"), beside, *PAGES]
        parts += [f"### The family {name}", table(family.config, "algo.", pages, shared)]
    parts += ["## What each algorithm sets", files("algo", "")]
    parts += ["## What each model sets", files("model", "model.")]
    return "\n" + "\n\n".join(parts) + "\n"


def sections(kind, prefix, pages, leave_out=()):
    level = "###" if prefix.startswith("model.") and kind is not ModelConfig else "##"
    yield f"{level} {prefix.rstrip('.') or 'The run'}"
    yield table(kind, prefix, pages)
    for field in settings(kind):
        if is_dataclass(field.type) and field.name not in leave_out:
            yield from sections(field.type, f"{prefix}{field.name}.", pages)
        elif get_origin(field.type) is list and is_dataclass(entry := get_args(field.type)[0]):
            yield from sections(entry, f"{prefix}{field.name}[].", pages)


def settings(kind):
    return [field for field in fields(kind) if field.metadata != NOT_A_SETTING]


def table(kind, prefix, pages, inherited=()):
    """A row for each setting. One that is ``inherited`` has a row only if it is declared anew."""
    rows = ["| Setting | Default | Takes | Comment | Explained in |", "|---|---|---|---|---|"]
    for field in settings(kind):
        owner = next(x for x in kind.__mro__ if field.name in inspect.get_annotations(x))
        if is_dataclass(field.type) or (field.name in inherited and owner is AlgoConfig):
            continue
        key = prefix + field.name
        default = field.default if field.default_factory is MISSING else field.default_factory()
        shown = "" if default is MISSING else f"`{spell(default)}`"
        comment, explained = comments(owner).get(field.name, ""), link(key, pages)
        if not (comment or explained):
            comment = comment_above(owner, field.name)
        rows.append(f"| `{key}` | {shown} | {takes(field.type)} | {comment} | {explained} |")
    return "\n".join(rows)


def spell(value):
    """As on the command line."""
    text = yaml.safe_dump([value], default_flow_style=True, width=1000).strip()[1:-1]
    return text.replace(", ", ",")


def takes(kind):
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        signs = {"ge": "≥", "gt": ">", "le": "≤"}
        bounds = {sign: getattr(arguments[1], name) for name, sign in signs.items()}
        limits = " and ".join(f"{sign}&nbsp;{x}" for sign, x in bounds.items() if x is not None)
        return f"{takes(arguments[0])} {limits}"
    if origin is Literal:
        return ", ".join(f"`{word}`" for word in arguments)
    if origin in (Union, UnionType):
        return ", ".join(map(takes, arguments))
    if origin is list:
        return f"list ({takes(arguments[0])})"
    if origin is dict:
        return "mapping"
    return "a section" if is_dataclass(kind) else WORDS[kind]


@cache
def comments(kind):
    """By field: its line under ``Args:``, or the comment beside it."""
    found = dict(re.findall(r"^    (\w+): (.+?)\.?$", inspect.getdoc(kind) or "", re.M))
    declaration = r"^    (\w+): .*(?:\n {5,}.*)*?(?:\n    \))?  # (.+)$"
    found |= dict(re.findall(declaration, inspect.getsource(kind), re.M))
    escaped = {name: text.replace("``", "`").replace("*", r"\*") for name, text in found.items()}
    return {name: re.sub(r"\bNone\b", "`null`", text) for name, text in escaped.items()}


def comment_above(kind, name):
    """A last resort, since such a comment may head several fields."""
    found = re.search(rf"^    # (.+)\n    {name}: ", inspect.getsource(kind), re.M)
    return found[1] if found else ""


@cache
def explanations(page):
    """By setting, a link to the first section of a page that has it in a table's first column."""
    found, section = {}, ""
    text = re.sub(r"(?ms)^```.*?^```", "", (ROOT / "docs" / f"{page}.md").read_text())
    for line in text.splitlines():
        if line.startswith("#"):
            title = line.lstrip("# ")
            section = f"[{title}]({page}.md#{slugify(title, '-')})"
        elif line.startswith("|"):
            for key in re.findall(r"`([\w.]+)", line.split("|")[1]):
                found.setdefault(re.sub(r"\.(KEY|NAME|GROUP)?\.?$", "", key), section)
    return found


def link(key, pages):
    """To where a setting is explained, or else the nearest section that holds it."""
    for page in pages:
        if found := explanations(page).get(key):
            return found
    if key.startswith("groups.GROUP."):
        return explanations("competition")["groups.GROUP.algo"]
    return link(key.partition("[]")[0], pages) if "[]" in key else ""


def files(group, prefix):
    rows = [f"| `{group}=` | Starts from | Sets |", "|---|---|---|"]
    for path in sorted((ROOT / "conf" / group).glob("[!_]*.yaml")):
        data = yaml.safe_load(path.read_text()) or {}
        bases = [f"`{name}`" for name in data.pop("defaults", []) if name != "_self_"]
        values = [f"`{prefix}{key}={spell(value)}`" for key, value in flatten(data).items()]
        rows.append(f"| `{path.stem}` | {', '.join(bases)} | {' '.join(values)} |")
    return "\n".join(rows)
