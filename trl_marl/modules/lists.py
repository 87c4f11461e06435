"""A ``ModuleList`` that tells a type checker what it holds."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Generic, TypeVar

from torch import nn

Member = TypeVar("Member", bound=nn.Module)


class ModuleList(nn.ModuleList, Generic[Member]):
    if TYPE_CHECKING:

        def __init__(self, modules: Iterable[Member] = ()) -> None: ...

        def __iter__(self) -> Iterator[Member]: ...

        def __getitem__(self, index: int) -> Member: ...  # type: ignore[override]
