"""What is compared before every replay. It lies in columns, so that the loops run in C."""

from itertools import chain
from operator import attrgetter, getitem, is_
from typing import Any

from torch import Tensor

from trl_marl.learners.capture.cells import Reading

_requires_grad, _hooks = attrgetter("requires_grad"), attrgetter("_backward_hooks")


class Guards:
    """Each method notes how something is now, and ``hold`` tells whether all of it is still so."""

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self._owners: list[Any] = []
        self._keys: list[Any] = []
        self._found: list[Any] = []
        self._empty: list[Any] = []
        self._sized: list[Any] = []
        self._sizes: list[int] = []
        self._ordered: list[dict[Any, Any]] = []
        self._order: list[Any] = []
        self._objects: list[Any] = []
        self._classes: list[type] = []
        self._tensors: list[Tensor] = []
        self._addresses: list[int] = []
        self._strides: list[tuple[int, ...]] = []
        self._trained: list[bool] = []
        self._unhooked: list[Tensor] = []

    def entry(self, owner: Any, key: Any) -> Any:
        """Gives the entry's value."""
        self._owners.append(owner)
        self._keys.append(key)
        self._found.append(value := owner[key])
        return value

    def size(self, container: Any) -> None:
        if size := len(container):
            self._sized.append(container)
            self._sizes.append(size)
        else:
            self._empty.append(container)

    def order(self, x: dict[Any, Any]) -> None:
        self._ordered.append(x)
        self._order += x

    def class_of(self, x: Any) -> None:
        self._objects.append(x)
        self._classes.append(type(x))

    def tensor(self, x: Tensor) -> None:
        self._tensors.append(x)
        self._addresses.append(x.data_ptr())
        self._strides.append(x.stride())
        self._trained.append(x.requires_grad)
        if x.requires_grad and x.is_leaf and x._backward_hooks is None:
            self._unhooked.append(x)

    def hold(self) -> bool:
        """True if nothing has changed. False may also mean that equal values were assigned."""
        try:
            return (
                all(map(is_, map(getitem, self._owners, self._keys), self._found))
                and not any(self._empty)
                and list(map(len, self._sized)) == self._sizes
                and all(map(is_, chain.from_iterable(self._ordered), self._order))
                and list(map(type, self._objects)) == self._classes
                and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
                and list(map(Tensor.stride, self._tensors)) == self._strides
                and list(map(_requires_grad, self._tensors)) == self._trained
                and not any(map(_hooks, self._unhooked))
                and all(map(Reading.holds, self.readings))
            )
        except LookupError:
            return False
