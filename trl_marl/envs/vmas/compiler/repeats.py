"""Answer a call that a long trace has made before, on the same tensors, with the same result.

A swarm's code often works out one distance again for each agent. The two results are then one
tensor, which is right for as long as nobody writes to it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_CONSTANTS = (int, float, bool, str, type(None), torch.dtype)


def key_of(func: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, ...]:
    if args and type(args[0]) is list:
        args = (*args[0], list, *args[1:])
    return (
        (func, *map(id, args), *kwargs, *map(id, kwargs.values()))
        if kwargs
        else (func, *map(id, args))
    )


class Repeats:
    """The calls that made new tensors from tensors and constants alone.

    Attributes:
        known: by ``key_of``: the result (None once outdated), whether it was given again, and the
            arguments, whose ids would otherwise be used anew.
    """

    def __init__(self) -> None:
        self.known: dict[tuple[Any, ...], list[Any]] = {}
        self._read: dict[int, list[list[Any]]] = {}
        self._made: dict[int, list[Any]] = {}

    def remember(self, func: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        first = args[0] if args and type(args[0]) is list else args[:1]
        given = [*first, *args[1:], *kwargs.values()]
        results = result if isinstance(result, tuple) else (result,)
        if all(isinstance(x, Tensor) or type(x) in _CONSTANTS for x in given) and all(
            isinstance(x, Tensor) for x in results
        ):
            read, made = (
                {_storage(x) for x in xs if isinstance(x, Tensor)} for xs in (given, results)
            )
            if read and read.isdisjoint(made):
                self.known[key_of(func, args, kwargs)] = entry = [result, False, given]
                for storage in read:
                    self._read.setdefault(storage, []).append(entry)
                self._made |= dict.fromkeys(made, entry)

    def allows_write(self, tensor: Tensor) -> bool:
        """Note that a tensor's values or shape will change; False if it stands for two."""
        storage = _storage(tensor)
        if (entry := self._made.pop(storage, None)) and entry[1]:
            return False
        for outdated in self._read.pop(storage, []) + ([entry] if entry else []):
            outdated[0] = None
        return True

    def forget(self) -> None:
        self.known.clear()
        self._read.clear()


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata
