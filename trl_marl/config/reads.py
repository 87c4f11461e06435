"""Settings that notice being read, so that a run can tell which of them its recipe uses."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

from trl_marl.errors import UsageError


class Watched:
    """A base of config sections. ``reads`` holds the names of the attributes that were read."""

    __slots__ = ("reads",)
    reads: set[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        section = super().__new__(cls)
        section.reads = set()
        return section

    if not TYPE_CHECKING:  # A type checker would then allow any attribute.

        def __getattribute__(self, name: str) -> Any:
            object.__getattribute__(self, "reads").add(name)
            return object.__getattribute__(self, name)


class MissingOptionError(UsageError, KeyError):
    """A recipe reads an option that was not given."""

    def __str__(self) -> str:
        return str(self.args[0])


class Options(dict[str, Any]):
    """``config.options``: a dict that notes the keys that are read, at any depth."""

    def __init__(self, values: Any = (), prefix: str = "options") -> None:
        super().__init__(values)
        self._prefix = prefix
        self._reads: set[str] = set()
        for key, value in super().items():
            if isinstance(value, Mapping):
                self[key] = Options(value, f"{prefix}.{key}")

    def unread(self) -> Iterator[tuple[str, str]]:
        """The full name and the key of each option that nothing has read."""
        for key, value in super().items():
            if key not in self._reads:
                yield f"{self._prefix}.{key}", key
            elif isinstance(value, Options):
                yield from value.unread()

    def absent(self) -> list[str]:
        """The full names of the options that were asked for, and not given."""
        inner = [
            x for value in super().values() if isinstance(value, Options) for x in value.absent()
        ]
        return [f"{self._prefix}.{key}" for key in self._reads - super().keys()] + inner

    def __getitem__(self, key: str) -> Any:
        self._reads.add(key)
        return super().__getitem__(key)

    def __missing__(self, key: str) -> Any:
        name, given = f"{self._prefix}.{key}", ", ".join(map(str, self)) or "none"
        raise MissingOptionError(f"The recipe needs {name}. Set {name}=VALUE. Given: {given}.")

    def __contains__(self, key: Any) -> bool:
        self._reads.add(key)
        return super().__contains__(key)

    def __iter__(self) -> Iterator[str]:  # With this, `**options` goes through `__getitem__`.
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return Options, (dict(self), self._prefix)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Any:
        self._reads.add(key)
        return super().setdefault(key, default)

    def items(self) -> Any:
        self._reads.update(self)
        return super().items()

    def values(self) -> Any:
        self._reads.update(self)
        return super().values()
