"""Pieces of Python state as they were at one moment. Each can tell a change, and undo it."""

import contextlib
import enum
import gc
import numbers
import weakref
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from pathlib import PurePath
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl.learners.capture.blame import is_foreign

ABSENT = object()
_CACHED = type(cache(print))
_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
ATOMS = (
    *(numbers.Number, np.generic, str, bytes, type(None), enum.Enum, range, slice, PurePath),
    *(torch.dtype, torch.device, torch.Size),
)


def same(a: Any, b: Any) -> bool:
    """Whether ``a`` can stand for ``b``."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, ATOMS) and repr(a) == repr(b)


@dataclass
class Entries:
    """A dict, or the attributes of an object, class or module.

    Args:
        is_read: tells the keys that count.
        owner: the class whose attributes these are, since its own mapping cannot be written.
    """

    path: str
    live: Any
    is_read: Callable[[Any], bool]
    owner: type | None = None
    before: dict[Any, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.before = dict(self.live)

    def _changed_keys(self) -> list[Any]:
        return [
            key
            for key in {**self.before, **self.live}
            if not same(self.before.get(key, ABSENT), self.live.get(key, ABSENT))
            and self.is_read(key)
        ]

    def changes(self) -> Iterable[str]:
        return [join(self.path, key) for key in self._changed_keys()]

    def restore(self) -> None:
        for key in self._changed_keys():
            if self.owner is not None and key in self.before:
                setattr(self.owner, key, self.before[key])
            elif self.owner is not None:
                delattr(self.owner, key)
            elif key in self.before:
                self.live[key] = self.before[key]
            else:
                del self.live[key]


def join(path: str, key: Any) -> str:
    return f"{path}.{key}" if isinstance(key, str) else f"{path}[{key!r}]"


@dataclass
class Reading:
    """Any other state, through functions that get and set it."""

    path: str
    get: Callable[[], Any]
    set: Callable[[Any], object]
    equal: Callable[[Any, Any], bool] = same
    before: Any = field(init=False)

    def __post_init__(self) -> None:
        self.before = self.get()

    def holds(self) -> bool:
        return self.equal(self.get(), self.before)

    def changes(self) -> Iterable[str]:
        return [] if self.holds() else [self.path]

    def restore(self) -> None:
        if not self.holds():
            self.set(self.before)


def items_of(path: str, items: list[Any] | set[Any] | deque[Any]) -> Reading:
    def refill(before: list[Any]) -> None:
        items.clear()
        (items.update if isinstance(items, set) else items.extend)(before)

    return Reading(path, lambda: list(items), refill)


def attribute_of(path: str, owner: Any, name: str) -> Reading:
    """An attribute that is in no ``__dict__``: a slot, or the contents of a closure's cell."""

    def get() -> Any:
        with contextlib.suppress(AttributeError, ValueError):
            return getattr(owner, name)
        return ABSENT

    return Reading(
        path, get, lambda x: delattr(owner, name) if x is ABSENT else setattr(owner, name, x)
    )


def bytes_of(path: str, x: np.ndarray) -> Reading:
    def refill(before: bytes) -> None:
        x[...] = np.frombuffer(before, x.dtype).reshape(x.shape)

    return Reading(path, x.tobytes, refill, bytes.__eq__)


def buffer_of(path: str, x: Any) -> Reading | None:
    """The bytes of an ``array``, a ``bytearray``, shared memory or the like; None if it is none."""
    try:
        memoryview(x).release()  # A view that is kept would stop it from growing.
    except (TypeError, ValueError):
        return None

    def refill(before: bytes) -> None:
        if isinstance(x, array | bytearray):
            del x[:]
            x.frombytes(before) if isinstance(x, array) else x.extend(before)
        else:
            memoryview(x).cast("B")[:] = before

    return Reading(path, lambda: memoryview(x).tobytes(), refill, bytes.__eq__)


def behind(path: str, x: Any) -> Reading | None:
    """What a weak reference, a dict's view or a user's cached function gives access to."""
    kind = type(x)
    if kind in weakref.ProxyTypes:
        return Reading(path, lambda: _object_of(x), id)
    if issubclass(kind, weakref.ref):
        return Reading(path, lambda: weakref.ref.__call__(x), id)
    if kind in _VIEWS:
        return Reading(path, lambda: gc.get_referents(x), id)
    if kind is _CACHED and is_foreign(getattr(x, "__module__", None) or "functools"):
        # Sorted, since a use moves an entry to the front.
        return Reading(path, lambda: sorted(gc.get_referents(x), key=id), id)
    return None


def _object_of(proxy: Any) -> Any:
    with contextlib.suppress(ReferenceError):
        return proxy.__sizeof__.__self__
    return None


def memory_of(path: str, x: Tensor) -> Reading:
    """Where a tensor's values lie, which an assignment to ``.data`` changes."""
    return Reading(path, x.detach, lambda before: setattr(x, "data", before), _same_memory)


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return (a.data_ptr(), a.shape, a.stride()) == (b.data_ptr(), b.shape, b.stride())


def stream_of(path: str, generator: Any) -> Reading:
    """The state of a random generator of NumPy's or Python's."""
    if isinstance(generator, np.random.Generator):
        generator = generator.bit_generator
    if isinstance(generator, np.random.BitGenerator):
        get, put = lambda: generator.state, lambda state: setattr(generator, "state", state)
    elif hasattr(generator, "get_state"):
        get, put = lambda: generator.get_state(legacy=False), generator.set_state
    else:
        get, put = generator.getstate, generator.setstate
    return Reading(path, get, put, _same_state)


def _same_state(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return all(_same_state(a[key], b[key]) for key in a)
    return np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b
