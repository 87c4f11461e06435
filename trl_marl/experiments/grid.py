"""Expand a sweep's overrides into the overrides and the folder name of each run."""

import hashlib
import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from trl_marl.errors import UsageError
from trl_marl.experiments.settings import is_operational

_BRACKETS = {"[": "]", "{": "}", "(": ")"}
_LONGEST_NAME = 120


def split_values(text: str) -> list[str]:
    """Split at the commas that are not in brackets, in quotes or after a backslash."""
    values = [""]
    closers: list[str] = []
    escaped = False
    for character in text:
        quoted = bool(closers) and closers[-1] in "'\""
        if escaped and character == "," and not closers:
            values[-1], escaped = values[-1][:-1], False
        elif escaped or character == "\\":
            escaped = not escaped
        elif closers and character == closers[-1]:
            closers.pop()
        elif quoted:
            pass
        elif character in _BRACKETS:
            closers.append(_BRACKETS[character])
        elif character in "'\"" and values[-1].rstrip()[-1:] in "[{(,:":
            closers.append(character)  # Anywhere else it is an apostrophe.
        elif character == "," and not closers:
            values.append("")
            continue
        values[-1] += character
    if closers:
        raise UsageError(f"The value {text} lacks a closing {closers[-1]}")
    return [value.strip() for value in values]


def parse_axes(
    overrides: Sequence[str], what: str = "A sweep"
) -> tuple[Path, dict[str, list[str]]]:
    """The sweep's `out`, and the values of every other override."""
    typed: dict[str, str] = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (key and equals):
            raise UsageError(f"'{override}' is not an override. Write KEY=VALUE or KEY=A,B,C.")
        if key in typed:
            raise UsageError(f"'{key}' is given twice. Give it once, as {key}={typed[key]},{text}")
        typed[key] = text
    out = typed.pop("out", "")
    if len(out) > 1 and out[0] == out[-1] and out[0] in "'\"":
        out = out[1:-1]
    if not out:
        raise UsageError(f"{what} needs out=DIR, the folder that will hold its runs.")
    axes = {key: split_values(text) for key, text in typed.items()}
    for key, values in axes.items():
        if "" in values:
            raise UsageError(f"{key}={typed[key]} has an empty value. Put no space after a comma.")
    return Path(out).expanduser().absolute(), axes


def expand(axes: Mapping[str, list[str]]) -> list[dict[str, str]]:
    """Every combination. Seeds change slowest, so a sweep that is cut short still compares."""
    keys = sorted(axes, key=lambda key: key != "seed")
    return [
        dict(zip(keys, values, strict=True))
        for values in itertools.product(*(axes[key] for key in keys))
    ]


def run_name(point: Mapping[str, str], axes: Mapping[str, list[str]], seed: int) -> str:
    """A folder name that stays the same when overrides are reordered or an axis gains values."""
    others = [
        f"{key}={value}"
        for key, value in sorted(point.items())
        if key not in ("task", "algo", "seed") and (len(axes[key]) > 1 or not is_operational(key))
    ]
    pair = [point[key].replace("/", "-") for key in ("task", "algo") if key in point]
    exact = "_".join([*pair, *others]) or "run"
    name = re.sub(r"[^A-Za-z0-9_.=-]+", "-", exact)[:_LONGEST_NAME].lstrip(".-")
    # Some file systems ignore case.
    if name != exact.lower():
        name += "_" + hashlib.sha256(exact.encode(errors="replace")).hexdigest()[:8]
    return f"{name}_seed{seed}"
