"""A simulator's state: everything that can be reached from it, named by path."""

import hashlib
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas import objects
from trl_marl.envs.vmas.objects import FROZEN, PLAIN, Key
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.errors import UsageError

Path = tuple[Key, ...]

_ALWAYS_KNOWN = (list, tuple, dict, set, frozenset, torch.Size, np.float32, np.float64,
                 np.int64, np.bool_)  # fmt: skip


def spell(path: Path) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")


def _roots(simulator: Simulator) -> dict[Key, Any]:
    """Entities come first, so that one has the same path whoever else refers to it."""
    simulator.enter()
    world, env = simulator.world, simulator.env
    return {"agents": world.agents, "landmarks": world.landmarks, "world": world,
            "scenario": env.scenario, "env": env}  # fmt: skip


def read(simulator: Simulator, path: Path) -> Any:
    """What lies at ``path``, or None."""
    thing: Any = _roots(simulator)
    for key in path:
        thing = (objects.contents(thing) or {}).get(key)
        if thing is None:
            break
    return thing


def write(simulator: Simulator, path: Path, value: Any) -> None:
    owner = read(simulator, path[:-1])
    changed = objects.put(owner, path[-1], value)
    if changed is not owner:
        write(simulator, path[:-1], changed)


class UnknownObject(UsageError):
    """A snapshot holds something that the simulator has no example of."""

    def __init__(self, name: str, path: Path) -> None:
        super().__init__(
            f"The saved env holds a {name} at {spell(path)}, which this scenario does not have. "
            "Use the scenario file and arguments that it was saved with."
        )
        self.path = path

    def __reduce__(self) -> Any:
        return UsageError, self.args


@dataclass(frozen=True)
class Link:
    """Stands for the container that was first met at ``path``."""

    path: Path


class State:
    """One walk over a simulator.

    Args:
        others: further roots. What the simulator or an earlier one reaches keeps that path.

    Attributes:
        containers: every object that holds others, by the first path to it.
        entries: what each of them holds, with ``Link``s in place of containers.
        tensors: every tensor, by path.
        hidden: paths of things, such as generators, whose state cannot be looked into.
    """

    def __init__(self, simulator: Simulator, others: Mapping[str, Any] | None = None) -> None:
        self.simulator = simulator
        self.containers: dict[Path, Any] = {}
        self.entries: dict[Path, dict[Key, Any]] = {}
        self.tensors: dict[Path, Tensor] = {}
        self.hidden: list[Path] = []
        self._links: dict[int, Link] = {}
        self._queue: deque[tuple[Path, Mapping[Key, Any]]] = deque()
        for name, root in _roots(simulator).items():
            self._visit((name,), root)
        self._drain()
        for name, root in (others or {}).items():
            self._visit((name,), root)
            self._drain()

    def _drain(self) -> None:
        while self._queue:
            path, held = self._queue.popleft()
            self.entries[path] = {
                key: value if type(value) in PLAIN else self._visit((*path, key), value)
                for key, value in held.items()
            }

    def _visit(self, path: Path, thing: Any) -> Any:
        if isinstance(thing, Tensor):
            self.tensors[path] = thing
            return thing
        if id(thing) in self._links:
            return self._links[id(thing)]
        is_anothers = len(path) > 1 and id(thing) in objects.SIMULATIONS
        held = None if is_anothers else objects.contents(thing)
        if held is None:
            if isinstance(thing, Iterator | np.ndarray):
                self.hidden.append(path)
            return thing
        self.containers[path] = thing
        self._queue.append((path, held))
        if not isinstance(thing, tuple | np.generic):  # Python shares equal ones as it likes.
            self._links[id(thing)] = Link(path)
        return Link(path)

    def drop(self, unwanted: Callable[[Path], bool]) -> None:
        """Forget some containers and tensors."""
        self.containers = {path: x for path, x in self.containers.items() if not unwanted(path)}
        self.tensors = {path: x for path, x in self.tensors.items() if not unwanted(path)}

    def leaves(self) -> Iterator[tuple[Path, Any]]:
        for path, held in self.entries.items():
            for key, value in held.items():
                yield (*path, key), value

    def aliases(self) -> list[set[Path]]:
        """The sets of paths whose tensors share memory."""
        sharing: dict[int, set[Path]] = {}
        for path, tensor in self.tensors.items():
            sharing.setdefault(tensor.untyped_storage()._cdata, set()).add(path)
        return [paths for paths in sharing.values() if len(paths) > 1]

    def python_side(self, per_env: Collection[Path]) -> dict[Path, Any]:
        """Comparable values of all that is not ``per_env``; of those, only that they are there."""
        values: dict[Path, Any] = {}
        for path, value in self.leaves():
            if path in per_env:
                values[path] = getattr(value, "dtype", type(value))
            elif type(value) in PLAIN:
                values[path] = repr(value)
            elif isinstance(value, Link):
                thing = self.containers[value.path]
                code = thing.__code__ if isinstance(thing, FunctionType) else None
                values[path] = (value.path, objects.describe(thing), code)
            elif isinstance(value, Tensor):
                data = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
                values[path] = (value.shape, value.dtype, hashlib.sha256(data.data).digest())
            else:
                values[path] = objects.describe(value)
        return values

    def bookmark(self) -> Callable[[], None]:
        """A function that puts back the very objects that are there now, and tensors' values."""
        mutable = [x for x in self.containers.values() if not isinstance(x, FROZEN)]
        held = [(thing, dict(objects.contents(thing) or {})) for thing in reversed(mutable)]
        tensors = [x for x in self.tensors.values() if not x.is_inference()]
        values = [(x, x._version, x.detach().clone()) for x in tensors]

        def go_back() -> None:
            self.simulator.enter()
            for thing, contents in held:
                objects.refill(thing, contents)
            for tensor, version, value in values:
                if tensor._version != version and 0 not in tensor.stride():
                    tensor.detach().copy_(value)

        return go_back

    def snapshot(self) -> dict[str, Any]:
        """A copy as tensors and plain data. Tensors that share memory will share it again."""
        self.simulator.enter()
        memory: dict[tuple[int, torch.dtype], tuple[int, Tensor]] = {}

        def encode(value: Any) -> Any:
            if isinstance(value, Link):
                return ["link", list(value.path)]
            if not isinstance(value, Tensor):
                return value if type(value) in PLAIN else ["constant", objects.describe(value)]
            storage = value.untyped_storage()
            if (key := (storage._cdata, value.dtype)) not in memory:
                whole = value.detach().as_strided([storage.nbytes() // value.itemsize], [1], 0)
                memory[key] = len(memory), whole.clone()
            view = [list(value.shape), list(value.stride()), value.storage_offset()]
            return ["tensor", memory[key][0], *view]

        containers = [
            [list(path), objects.describe(self.containers[path]), list(held), values]
            for path, held in self.entries.items()
            for values in [[encode(value) for value in held.values()]]
        ]
        return {"containers": containers, "memory": [whole for _, whole in memory.values()]}

    def restore(
        self,
        snapshot: Mapping[str, Any],
        like_this: "State | None" = None,
        adapt: Callable[[Path, Any], Any] | None = None,
        spare: Callable[[Any], bool] | None = None,
    ) -> None:
        """Give the simulator a snapshot's state; ``adapt`` may swap each value on its way in.

        Objects are reused where they stand, and new ones are made only of classes that the
        simulator, or one ``like_this``, already refers to: a snapshot cannot name code to run.
        Objects for which ``spare`` is true are left as they are.
        """
        self.simulator.enter()
        device = self.simulator.blueprint.device
        memory = [whole.to(device, copy=True) for whole in snapshot["memory"]]
        saved = {tuple(path): rest for path, *rest in snapshot["containers"]}
        known = self._known(like_this.containers.values() if like_this else ())
        for _, x in like_this.leaves() if like_this else ():  # A library's functions hold nothing.
            if isinstance(x, FunctionType):
                known.setdefault(objects.describe(x), x)
        made: dict[Path, Any] = {}

        def find(name: str, path: Path) -> Any:
            if name not in known:
                raise UnknownObject(name, path)
            return known[name]

        def decode(path: Path, value: Any) -> Any:
            match value:
                case ["link", target]:
                    return container(tuple(target))
                case ["constant", name]:
                    value = device if name == "device" else find(name, path)
                case ["tensor", index, *view]:
                    value = memory[index].as_strided(*view)
            return adapt(path, value) if adapt else value

        def held(path: Path) -> dict[Key, Any]:
            _, names, values = saved[path]
            return {key: decode((*path, key), x) for key, x in zip(names, values, strict=True)}

        def container(path: Path) -> Any:
            if path not in made:
                name, present = saved[path][0], self.containers.get(path)
                if name.startswith("deque "):
                    made[path] = deque(maxlen=int(name[6:]) if name[6:].isdigit() else None)
                    return made[path]
                like: Any = present if objects.describe(present) == name else find(name, path)
                if isinstance(like, FROZEN):
                    made[path] = objects.build(type(like), held(path))
                elif like is present or isinstance(like, type | FunctionType | ModuleType):
                    made[path] = like
                else:
                    made[path] = like.__class__.__new__(like.__class__)
            return made[path]

        for path in reversed(saved):  # Innermost first: a generator copies the state it is given.
            if not isinstance(thing := container(path), FROZEN) and not (spare and spare(thing)):
                objects.refill(thing, held(path))

    def _known(self, examples: Iterable[Any]) -> dict[str, Any]:
        """Constants, and an example of each kind of container, by description."""
        from vmas.simulator.utils import Color

        things: list[Any] = [np.zeros(()), *(kind() for kind in _ALWAYS_KNOWN)]
        # Only their classes are used, so nothing is shared with the other simulator.
        things += [x for x in examples if not isinstance(x, type | FunctionType | ModuleType)]
        things += [*Color, *self.containers.values()]
        things += [x for _, x in self.leaves() if not isinstance(x, (*PLAIN, Tensor, Link))]
        classes: list[Any] = [thing for thing in things if isinstance(thing, type)]
        for kind in classes:
            if hasattr(kind, "__members__"):
                things.extend(kind.__members__.values())
            elif hasattr(kind, "_fields"):
                things.append(kind._make(kind._fields))
            elif kind.__new__ is object.__new__ and not getattr(kind, "__abstractmethods__", ()):
                things.append(object.__new__(kind))
        return {objects.describe(thing): thing for thing in things}
