"""Find the attributes that a reset changes, but that a step does not read.

A scenario often notes things for its drawing alone, or empties a cache. They need not tell one
kernel from another.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from trl_marl.envs.vmas import state
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.envs.vmas.state import Link, Path, State
from trl_marl.envs.vmas.survey import Survey


class _Trap:
    """Stands on a class, in front of an attribute of its instances."""

    def __init__(self, name: str, on_read: Callable[[Path], None]) -> None:
        self._name, self._on_read = name, on_read
        self.unwritten: dict[int, Path] = {}

    def __get__(self, owner: Any, kind: Any = None) -> Any:
        if id(owner) in self.unwritten:
            self._on_read(self.unwritten[id(owner)])
        if owner is None or self._name not in vars(owner):
            raise AttributeError(self._name)
        return vars(owner)[self._name]

    def __set__(self, owner: Any, value: Any) -> None:
        self.unwritten.pop(id(owner), None)
        vars(owner)[self._name] = value


@contextmanager
def watching_reads(
    simulator: Simulator, paths: Iterable[Path], on_read: Callable[[Path], None]
) -> Iterator[None]:
    """Report each of some attributes that is read before it is set."""
    traps: dict[tuple[type, str], _Trap] = {}
    for path in paths:
        owner, name = state.read(simulator, path[:-1]), str(path[-1])
        traps.setdefault((type(owner), name), _Trap(name, on_read)).unwritten[id(owner)] = path
    try:
        for (kind, name), trap in traps.items():
            setattr(kind, name, trap)
        yield
    finally:
        for kind, name in traps:
            delattr(kind, name)


def find_scratch(survey: Survey) -> set[Path]:
    """Candidates, from one step. Each trace watches them, and so proves that they are scratch."""
    found = attributes_around(State(survey.small), survey.reset_changes)
    if found:
        with watching_reads(survey.small, set(found), found.discard):
            survey.warm(survey.small)
            survey.small.observe()
    return found


def attributes_around(walk: State, paths: Iterable[Path]) -> set[Path]:
    """The attributes that can be watched, and that some paths end in or lie within."""
    found = {attribute for path in paths if (attribute := _attribute(walk, path))}
    kinds = {(type(walk.containers[path[:-1]]), path[-1]) for path in found}
    found |= {  # The survey need not have seen it change in every object of a class.
        (*path, name)
        for path, owner in walk.containers.items()
        for kind, name in kinds
        if type(owner) is kind and name in vars(owner)
    }
    for path, value in walk.leaves():  # What has another name can be read by that.
        if isinstance(value, Link):
            found -= {x for x in found if value.path[: len(x)] == x != path[: len(x)]}
    return found


def _attribute(walk: State, path: Path) -> Path | None:
    """The plain attribute of an instance that a path ends in, or lies within."""
    for size in range(len(path), 1, -1):
        owner, name = walk.containers.get(path[: size - 1]), path[size - 1]
        if owner is not None and not isinstance(owner, dict | list | tuple | set):
            is_plain = name in getattr(owner, "__dict__", ()) and not callable(owner)
            return path[:size] if is_plain and not hasattr(type(owner), str(name)) else None
    return None
