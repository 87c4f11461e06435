"""Why a step cannot be compiled, and whose line is the cause."""

import sys
import traceback
from collections.abc import Mapping
from typing import Any

from trl_marl.user_code import is_users

# These keep no setting of a user's in their globals.
_LIBRARIES = {"torch", "torchrl", "tensordict", "numpy", *sys.stdlib_module_names}


class Uncompilable(Exception):
    """The message completes "The update cannot be compiled, because"."""

    def __init__(self, reason: str, place: str | None = None) -> None:
        super().__init__(reason)
        self.place = place


class Mismatch(Uncompilable):
    """The recording differs from the eager step. Rounding can cause that once, at a near tie."""


def is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def is_foreign(module: str) -> bool:
    """Whether this module is the user's, or a package that we know nothing about."""
    return not is_library(module) and module.partition(".")[0] != "trl_marl"


def module_of(namespace: Mapping[str, Any]) -> str:
    """The module that these globals belong to."""
    return str(namespace.get("__name__", "__main__"))


def place_in_library(error: BaseException) -> str | None:
    """For a step that was put together from a library's layers, with no line of their own."""
    places = [
        f"{frame.f_code.co_filename}, line {line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if module_of(frame.f_globals).startswith(("torchrl.", "tensordict.", "torch.nn."))
    ]
    return places[-1] if places else None


def place_of(error: BaseException) -> str | None:
    """The innermost line of the user's in the traceback, or else that of a foreign package."""
    places: list[tuple[bool, int, str]] = []
    for frame, line in traceback.walk_tb(error.__traceback__):
        module, file = module_of(frame.f_globals), frame.f_code.co_filename
        if is_foreign(module):
            places.append((is_users(module, file), len(places), f"{file}, line {line}"))
    return max(places)[-1] if places else None
