"""What a recording consists of."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

aten = torch.ops.aten
# These take only the shape and type of the tensor that they are given.
SHAPED_LIKE = {
    aten.ones_like,
    aten.zeros_like,
    aten.full_like,
    aten.new_ones,
    aten.new_zeros,
    aten.new_full,
}


class View(NamedTuple):
    """A tensor of a recording, without its values: a place in the buffer of this number."""

    buffer: int
    offset: int  # in bytes
    like: Tensor  # on the meta device: the shape, strides and type


class Call(NamedTuple):
    """One operation. It makes ``results`` afresh, and changes ``changed`` in place."""

    op: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    results: tuple[View | None, ...]  # None for each that is not a new tensor
    changed: tuple[View, ...]

    @property
    def arguments(self) -> list[Any]:
        return all_arguments(self.op, self.args, dict(self.kwargs))

    @property
    def reads(self) -> list[View]:
        if self.op.overloadpacket in SHAPED_LIKE:
            return []
        return list(_views_in((*self.args, *(value for _, value in self.kwargs))))

    @property
    def writes(self) -> list[View]:
        return [x for x in (*self.results, *self.changed) if x is not None]

    @property
    def draws(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags

    @property
    def has_effect(self) -> bool:
        """Whether it must run even if nothing reads its results."""
        return _may_have_effect(self.op) or not self.writes


@cache
def _may_have_effect(op: Any) -> bool:
    # A draw is kept even if unused, so that the random stream stays that of an eager run.
    return torch.Tag.nondeterministic_seeded in op.tags or op.namespace != "aten"


@cache
def _defaults(op: Any) -> list[tuple[str, Any]]:
    return [(each.name, each.default_value) for each in op._schema.arguments]


def all_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """All arguments in the order of the operator's schema, with defaults filled in."""
    return [*args, *(kwargs.get(name, default) for name, default in _defaults(op)[len(args) :])]


def _views_in(values: Sequence[Any]) -> Iterator[View]:
    for value in values:
        if isinstance(value, View):
            yield value
        elif isinstance(value, tuple):
            yield from _views_in(value)
