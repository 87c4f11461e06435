"""Keep extra simulators from changing what the user's imported modules hold.

Python imports a module once, so every simulator of a process sees the same one. It belongs to the
simulator that trains. Any other is a guest: it sees the module as it is now, plus its own changes,
which are taken back whenever it is not running.
"""

from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas import objects
from trl_marl.envs.vmas.objects import FROZEN, PLAIN

_GONE = object()  # stands for an entry that is not there
_ALL = "__all of it"  # the one entry of a thing that is saved and changed as a whole

#: By a thing's id: the thing, and entries of it.
Changes = dict[int, tuple[Any, dict[Any, Any]]]


class SharedState:
    """All that can be reached from ``modules``, and whose changes it holds at present."""

    def __init__(self, modules: Sequence[ModuleType]) -> None:
        self._modules = modules
        self._guest: Changes | None = None
        self._real: Changes = {}
        self._hidden: str | None = None

    def hidden(self) -> str | None:
        """The name of something there whose changes cannot be taken back, or None."""
        self._read()
        return self._hidden

    def admit(self, guest: Changes | None) -> None:
        """Put a guest's changes in place of the last one's; None leaves the real state."""
        if guest is self._guest or not self._modules:
            return
        if self._guest is not None:
            self._guest.clear()
            for number, (thing, real) in self._real.items():
                now = _entries(thing)
                if keys := [k for k in real | now if not _same(real.get(k, _GONE), now, k)]:
                    self._guest[number] = thing, {key: now.get(key, _GONE) for key in keys}
                    _write(thing, {key: real.get(key, _GONE) for key in keys})
        self._guest, self._real = guest, {} if guest is None else self._read()
        for number, (thing, entries) in (guest or {}).items():
            if number in self._real:
                _write(thing, entries)

    def lends(self, thing: Any) -> bool:
        """Whether a guest is running, and ``thing`` is not its own."""
        return id(thing) in self._real

    def _read(self) -> Changes:
        found: Changes = {}
        seen: dict[int, Any] = {}
        stack: list[tuple[str, Any]] = [(module.__name__, module) for module in self._modules]
        while stack:
            name, thing = stack.pop()
            if type(thing) in PLAIN or id(thing) in seen or id(thing) in objects.SIMULATIONS:
                continue
            seen[id(thing)] = thing
            if isinstance(thing, Tensor | np.ndarray):
                found[id(thing)] = thing, _entries(thing)
            elif (held := objects.contents(thing)) is not None:
                stack += [(f"{name}.{key}", value) for key, value in held.items()]
                if not isinstance(thing, FROZEN):
                    found[id(thing)] = thing, _entries(thing)
            elif isinstance(thing, Iterator):
                self._hidden = name
        return found


def _entries(thing: Any) -> dict[Any, Any]:
    if isinstance(thing, Tensor):
        return {_ALL: thing.detach().clone()}
    if isinstance(thing, np.ndarray):
        return {_ALL: thing.copy()}
    if isinstance(thing, dict):
        return dict(thing)
    held = dict(objects.contents(thing) or {})
    if isinstance(thing, objects.SEQUENCES):
        return {_ALL: held}
    # A package gains an entry when a part of it is imported, which is nobody's change.
    return {key: value for key, value in held.items() if not isinstance(value, ModuleType)}


def _same(real: Any, now: Mapping[Any, Any], key: Any) -> bool:
    value = now.get(key, _GONE)
    if key is not _ALL:
        return value is real
    if isinstance(real, dict):
        return len(real) == len(value) and all(value[i] is x for i, x in real.items())
    return real.shape == value.shape and bool((real == value).all())


def _write(thing: Any, entries: Mapping[Any, Any]) -> None:
    for key, value in entries.items():
        if isinstance(thing, Tensor | np.ndarray):
            with torch.no_grad():
                thing[...] = value
        elif key is _ALL:
            objects.refill(thing, value)
        elif isinstance(thing, dict):
            thing.pop(key, None) if value is _GONE else thing.update({key: value})
        elif value is _GONE:
            objects.remove(thing, key)
        else:
            objects.put(thing, key, value)
