"""Describe the public names and settings of the installed version, for ``test_released_api.py``.

At a release, write ``python tests/released_api.py > tests/releases/VERSION.json``.
"""

import importlib
import inspect
import json

from trl_marl.config import load_config, to_data

PACKAGES = "errors team modules losses learners data config build experiments cli".split()  # noqa: SIM905


def parameters(function):
    """In order, as ``name``, ``name=default`` or, if only a keyword, ``.name=default``."""
    described = []
    for name, each in inspect.signature(function).parameters.items():
        plain = isinstance(each.default, int | float | str | tuple | None)
        default = "" if each.default is each.empty else f"={each.default!r}" if plain else "=..."
        stars = {each.KEYWORD_ONLY: ".", each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}
        described.append(f"{stars.get(each.kind, '')}{name}{default}")
    return described


def calls():
    """The parameters of each public function, class and method."""
    found = {}
    for package in ("trl_marl", *(f"trl_marl.{name}" for name in PACKAGES)):
        module = importlib.import_module(package)
        for name in module.__all__:
            thing = getattr(module, name)
            is_error = inspect.isclass(thing) and issubclass(thing, Exception)
            found[f"{package}.{name}"] = [] if is_error else parameters(thing)
            for member, value in inspect.getmembers(thing, inspect.isfunction):
                if member[0] != "_" and value.__module__.startswith("trl_marl"):
                    found[f"{package}.{name}.{member}"] = parameters(value)
    return found


def settings():
    """The keys of one algorithm of each family."""

    def names(data, prefix=""):
        for key, value in data.items():
            nested = isinstance(value, dict) and value
            yield from names(value, f"{prefix}{key}.") if nested else [prefix + key]

    configs = {x: load_config([f"algo={x}", "task=game/match"]) for x in ("mappo", "masac", "qmix")}
    return {algo: list(names(to_data(config))) for algo, config in configs.items()}


if __name__ == "__main__":
    entries = {**calls(), **settings()}.items()
    print("{\n" + ",\n".join(f' "{key}": {json.dumps(value)}' for key, value in entries) + "\n}")
