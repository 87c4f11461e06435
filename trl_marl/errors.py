"""The errors that the command line shows as one message, without a traceback."""

import difflib
import importlib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

__all__ = ["RunError", "UsageError"]


class UsageError(ValueError):
    """A mistake of the user's; the message names the cause and the fix. Exit status 2."""


class RunError(RuntimeError):
    """A run cannot go on: a non-finite number, a dead worker, a full disk. Exit status 1."""


def suggest(name: str, known: Iterable[str], most: int = 1) -> str:
    """A sentence that points to the closest known names, or lists them all."""
    names = sorted(known)
    if close := difflib.get_close_matches(name, names, n=most):
        others = f" Also near: {', '.join(close[1:])}." if close[1:] else ""
        return f"Did you mean '{close[0]}'?{others}"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."


@contextmanager
def blamed(what: str, file: str | None = None) -> Iterator[None]:
    """Turn an exception into a ``UsageError`` with its last line in ``file``, or in any file."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        file = file or (isinstance(error, SyntaxError) and error.filename) or frames[-1].filename
        own = [frame for frame in frames if frame.filename == file]
        line = own[-1].lineno if own else getattr(error, "lineno", None)
        place = f"{file}, line {line}" if line else file
        detail = str(error) or (own[-1].line if own else "")
        raise UsageError(f"{what} ({place}): {type(error).__name__}: {detail}") from error


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"This needs the package '{error.name}'. Install it with: "
            f"pip install 'trl-marl[{extra}]' (in a clone: pip install '.[{extra}]')"
        ) from None
