"""Tell, in microseconds, whether anything that a simulator can reach has been changed."""

from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from operator import attrgetter
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas import objects
from trl_marl.envs.vmas.objects import FROZEN
from trl_marl.envs.vmas.state import Path, State

_VERSION = attrgetter("_version")
_OF_FUNCTION = attrgetter("__code__", "__defaults__")


class Guard:
    """Holds a shallow copy of every container of a walk.

    Python compares two lists of dicts in C, and looks no further at entries that are one object.

    Args:
        per_env: the paths of the slots. Other tensors are watched by their bytes too, since a
            write through ``.data`` or NumPy leaves a tensor's version as it was.
        parameters: the paths that ``only_parameters_changed`` lets pass.
    """

    def __init__(
        self, walk: State, per_env: Collection[Path], parameters: Collection[Path]
    ) -> None:
        stores: dict[int, Any] = {}
        self._functions: list[FunctionType] = []
        self._others: list[Any] = []
        self._buffers: list[memoryview] = []
        for thing in walk.containers.values():
            if isinstance(thing, FunctionType):
                self._functions.append(thing)
                stores[id(vars(thing))] = vars(thing)
            if isinstance(thing, np.ndarray) and thing.flags.c_contiguous and thing.size:
                self._buffers.append(thing.reshape(-1).view(np.uint8).data)
            elif not isinstance(thing, FROZEN) or isinstance(thing, np.ndarray):
                store = store_of(thing)
                if store is not None:
                    stores[id(thing if isinstance(thing, type) else store)] = store
                if store is None or getattr(thing, "__closure__", None):
                    self._others.append(thing)
        self._stores = list(stores.values())
        self._copies = [_copy(store) for store in self._stores]
        self._numbers = {number: index for index, number in enumerate(stores)}
        self._loose = self.places(walk, parameters)
        self._has_tied = len(self._loose) < len(parameters)  # to a closure, say
        # Tensors made in inference mode have no version, and cannot be changed outside it.
        tensors = {path: x for path, x in walk.tensors.items() if not x.is_inference()}
        self._paths = [path for path in tensors if path not in parameters]
        self._tensors = [tensors[path] for path in self._paths]
        self._parameters = [x for path, x in tensors.items() if path in parameters]
        self._shared = [
            x for path, x in walk.tensors.items() if path not in per_env and path not in parameters
        ]
        self._buffers += [_bytes(x) for x in self._shared if x.is_cpu and x.numel()]
        self._rest = self._read_rest()
        self._bytes = [bytes(buffer) for buffer in self._buffers]
        self._parameter_values = self._read_parameters()
        self.accept_writes()

    def accept_writes(self) -> None:
        """Take the writes to tensors so far for our own."""
        self._versions = list(map(_VERSION, self._tensors))

    def was_written(self, path: Path) -> bool:
        index = self._paths.index(path)
        return self._tensors[index]._version != self._versions[index]

    def intact(self) -> bool:
        return self._all_else_is_intact() and self._read_parameters() == self._parameter_values

    @contextmanager
    def changing_numbers(self) -> Iterator[None]:
        """Around our own writes to parameters that are Python numbers."""
        rest_is_intact = self._has_tied and self._read_rest() == self._rest
        before = [self._stores[index][key] for index, key in self._loose]
        yield
        for (index, key), old in zip(self._loose, before, strict=True):
            if self._copies[index][key] is old:
                self._copies[index][key] = self._stores[index][key]
        if rest_is_intact:
            self._rest = self._read_rest()

    def only_parameters_changed(self) -> bool:
        """If so, their new values are accepted."""
        try:
            for index, key in self._loose:
                old, new = self._copies[index][key], self._stores[index][key]
                self._copies[index][key] = new
                self._parameters = [new if x is old else x for x in self._parameters]
            self._parameter_values = self._read_parameters()
        except (LookupError, AttributeError):
            return False
        return self._all_else_is_intact()

    def intact_but_for(self, places: list[tuple[int, Any]]) -> bool:
        """Whether nothing has changed but the entries at ``places``."""
        try:
            for index, key in places:
                self._copies[index][key] = self._stores[index][key]
        except LookupError:
            return False
        return self._all_else_is_intact()

    def places(self, walk: State, paths: Collection[Path]) -> list[tuple[int, Any]]:
        """Where the guard has the entries at ``paths``, if it has them in a dict or list."""
        found = []
        for path in paths:
            owner = walk.containers.get(path[:-1])
            index = self._numbers.get(id(owner if isinstance(owner, type) else store_of(owner)))
            if index is not None and isinstance(copy := self._copies[index], dict | list):
                key = objects.key_in(owner, path[-1])
                found += [(index, key)] * (isinstance(copy, list) or key in copy)
        return found

    def _all_else_is_intact(self) -> bool:
        try:
            return (
                self._stores == self._copies
                and list(map(_VERSION, self._tensors)) == self._versions
                and list(map(bytes, self._buffers)) == self._bytes
                and self._read_rest() == self._rest
            )
        except (RuntimeError, ValueError):  # A new tensor or array was compared with the old one.
            return False

    def _read_parameters(self) -> list[Any]:
        return [tensor.tolist() for tensor in self._parameters]

    def _read_rest(self) -> list[Any]:
        return [
            list(map(_OF_FUNCTION, self._functions)),
            list(map(Tensor.data_ptr, self._shared)),
            [_comparable(thing) for thing in self._others],
        ]


def store_of(thing: Any) -> Any:
    """The container that holds the entries of ``thing`` and changes with them, if there is one."""
    if isinstance(thing, dict | list | set | deque):
        return thing
    if isinstance(thing, FunctionType):
        return thing.__globals__
    return vars(thing) if objects.keeps_all_in_dict(thing) else None


def _copy(store: Any) -> Any:
    kinds = (kind for kind in (list, set, deque) if isinstance(store, kind))
    return next(kinds, dict)(store)


def _comparable(thing: Any) -> Any:
    if isinstance(thing, FunctionType):
        return objects.closure_of(thing)
    return objects.generator_digest(thing) or dict(objects.contents(thing) or {})


def _bytes(tensor: Tensor) -> memoryview:
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy().data
