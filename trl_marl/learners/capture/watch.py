"""Find all the Python state that a step can read, so that a change to it is noticed.

The walk starts at the step's function and at the globals of the foreign code that it ran. It enters
every container, but only those attributes that some of that code names.
"""

import builtins
import hashlib
import logging
import os
import random
import sys
import weakref
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from types import (
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn.probabilistic import interaction_type
from torch import Tensor, nn

from trl_marl.learners.capture import cells
from trl_marl.learners.capture.blame import Uncompilable, is_foreign, is_library, module_of
from trl_marl.learners.capture.cells import ATOMS, Entries, Reading, join
from trl_marl.learners.capture.guards import Guards
from trl_marl.learners.capture.readers import ANY_NAME, ANY_OBJECT, Readers, names_in
from trl_marl.learners.capture.rehearsal import is_wrapped

STREAMS = (np.random.RandomState, np.random.Generator, np.random.BitGenerator, random.Random)
SETTINGS = (bool, int, float, str, tuple, list, dict, SimpleNamespace, Namespace)
HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MEMBERS = ("_parameters", "_buffers", "_modules")
# A hook's options change only when the hook is added or removed.
HOOK_OPTIONS = (
    "_forward_hooks_with_kwargs",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
HANDLED = {*HOOKS, *HOOK_OPTIONS, *MEMBERS}


def _torch_settings() -> tuple[Any, ...]:
    autocast = (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda"))
    return (*autocast, torch.get_default_dtype(), interaction_type())


class Unwatched:
    """The compiler's own bookkeeping. A learner holds it, and no step reads it."""


class Watch:
    """A snapshot of that state. While ``readers`` listens, ``extend`` adds what new code names."""

    def __init__(self, root: Callable[..., Any], readers: Readers) -> None:
        self.readers = readers
        self.description: dict[str, Any] = {}  # by path: all that a recording may depend on
        self.values: list[str] = []  # the part of it that is the same in another process
        self.tensors: dict[str, tuple[Tensor, Tensor]] = {}  # each with a view of its memory
        self.streams: set[str] = set()
        self._cells: list[Entries | Reading] = []
        self._seen: dict[int, tuple[str, Any]] = {}
        self._globals: dict[tuple[int, str], Any] = {}
        self._waiting: dict[Hashable, list[Callable[[], None]]] = defaultdict(list)
        self._queue: deque[tuple[str, Any]] = deque()
        self.guards = Guards()

        self._stream("numpy.random", np.random)
        self._stream("random", random)
        self._read(Reading("torch's settings", _torch_settings, id))
        self._when([(ANY_OBJECT, "environ"), (ANY_OBJECT, "getenv")], self._environment)
        for name in HOOKS:
            self._queue.append((f"nn.Module.{name}", getattr(nn.modules.module, f"_global{name}")))
        self._queue.append(("step", root))
        self._walk()
        # Sorted, since the order in which code first runs depends on what is cached.
        for code, _ in sorted(readers.codes.values(), key=lambda pair: pair[0].co_qualname):
            self.extend(code, ())

    def extend(self, code: CodeType | None, cues: Iterable[Hashable]) -> None:
        for cue in cues:
            for action in self._waiting.pop(cue, ()):
                action()
        if code is not None and is_foreign(module_of(namespace := self.readers.codes[id(code)][1])):
            self._add_globals(code, namespace)
        self._walk()

    def changes(self) -> list[str]:
        """The paths of what has changed, the states of random generators included."""
        return [path for cell in self._cells for path in cell.changes()]

    def restore(self) -> None:
        for cell in reversed(self._cells):
            cell.restore()

    def fingerprint(self) -> str:
        return hashlib.sha256("\0".join(sorted(self.values)).encode()).hexdigest()[:16]

    def _when(self, cues: Iterable[Hashable], action: Callable[[], None]) -> None:
        """Act once, as soon as one of the cues is known."""
        if not self.readers.cues.isdisjoint(cues):
            return action()
        actions = [action]
        for cue in cues:
            self._waiting[cue].append(lambda: actions.pop()() if actions else None)
        return None

    def _walk(self) -> None:
        while self._queue:
            path, x = self._queue.popleft()
            if issubclass(type(x), ATOMS):  # Not `isinstance`, which asks a proxy's object.
                self._describe(path, repr(x))
            elif id(x) in self._seen and not isinstance(x, tuple):
                self.description[path] = ("the same as", self._seen[id(x)][0])
            else:
                self._seen[id(x)] = path, x
                self.description[path] = type(x)
                if not issubclass(type(x), Unwatched):
                    self._visit(path, x)

    def _describe(self, path: str, value: str) -> None:
        self.description[path] = value
        self.values.append(value)

    def _visit(self, path: str, x: Any) -> None:
        if (behind := cells.behind(path, x)) is not None:
            self._follow(behind, join(path, "__contents"))
            if type(x) in weakref.ProxyTypes:  # It passes for its object in all else.
                return
        if isinstance(x, torch.jit.ScriptModule):
            raise Uncompilable(f"the state of the TorchScript module {short(path)} is out of sight")
        if isinstance(x, Tensor):
            self._tensor(path, x)
        elif isinstance(x, np.ndarray):
            self._array(path, x)
        elif (memory := cells.buffer_of(join(path, "__bytes"), x)) is not None:
            self._read(memory)
            self.values.append(hashlib.sha256(memory.before).hexdigest())
        elif isinstance(x, dict):
            self._dict(path, x)
        elif isinstance(x, list | tuple | deque | set | frozenset):
            self._items(path, x)
        elif isinstance(x, STREAMS):
            self._stream(path, x)
        elif isinstance(x, Iterator):
            raise Uncompilable(f"it uses the iterator {short(path)}")
        elif isinstance(x, ContextVar):
            self._follow(Reading(path, partial(x.get, None), x.set))
        elif isinstance(x, type | ModuleType):
            self.description[path] = id(x)
            self._namespace(x)
            return
        elif callable(x):
            self._callable(path, x)
        if not isinstance(x, logging.Logger | Tensor | np.ndarray):
            self._object(path, x)

    def _callable(self, path: str, x: Any) -> None:
        if isinstance(x, FunctionType):
            self.description[path] = id(x.__code__)
            self._when([id(x.__code__)], partial(self._closure, path, x))
        elif isinstance(x, MethodType):
            self._queue += [(join(path, "__func__"), x.__func__), (join(path, "self"), x.__self__)]
        elif isinstance(x, partial):
            self._queue.append((join(path, "func"), x.func))
            given = [(join(path, "args"), x.args), (join(path, "keywords"), x.keywords)]
            code = getattr(x.func, "__code__", None)
            if code is None:
                self._queue += given
            else:
                self._when([id(code)], partial(self._queue.extend, given))
        elif not isinstance(owner := getattr(x, "__self__", None), ModuleType | None):
            self.readers.methods[id(x)] = x
            follow = partial(self._queue.append, (join(path, "self"), owner))
            follow() if isinstance(owner, STREAMS) else self._when([id(x)], follow)

    def _closure(self, path: str, function: FunctionType) -> None:
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name != "__class__":
                self._follow(cells.attribute_of(join(path, name), cell, "cell_contents"))
        if is_foreign(function.__module__ or ""):
            self._queue.append((join(path, "defaults"), function.__defaults__))
            self._queue.append((join(path, "keyword defaults"), function.__kwdefaults__))

    def _object(self, path: str, x: Any) -> None:
        kind = type(x)
        self._namespace(kind)
        slots = [
            name
            for base in kind.__mro__
            if "__slots__" in vars(base)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        ]
        cues_of = _cues_of(kind)
        for name in slots:
            reading = partial(cells.attribute_of, join(path, name), x, name)
            self._when(cues_of(name), lambda reading=reading: self._follow(reading()))  # type: ignore[misc]
        attributes = None if isinstance(x, MethodType) else getattr(x, "__dict__", None)
        if not isinstance(attributes, dict):
            known = isinstance(x, dict | list | tuple | deque | set | frozenset | MethodType)
            if not (slots or known):
                self.description[path] = id(x)  # Its state, if it has any, is out of sight.
        elif isinstance(x, TensorDictBase):
            # The rest is bookkeeping, which changes with each use.
            self._attributes(path, attributes, lambda name: [], {"_tensordict", "_param_td"})
        elif isinstance(x, nn.Module):
            self.guards.class_of(x)
            self._attributes(path, attributes, cues_of, {"training"}, skip=HANDLED)
            for name in MEMBERS:
                self._dict(path, attributes[name])
            for name in HOOKS:
                self._dict(join(path, name), attributes[name])
        else:
            self._attributes(path, attributes, cues_of)

    def _namespace(self, x: type | ModuleType) -> None:
        """The attributes of a foreign module, or of a class and its foreign bases."""
        for part in x.__mro__ if isinstance(x, type) else [x]:
            module = part.__module__ if isinstance(part, type) else part.__name__
            if is_foreign(module) and (id(part), "") not in self._globals:
                self._globals[id(part), ""] = part
                owner = part if isinstance(part, type) else None
                path = f"{module}:{part.__qualname__}" if owner else f"{module}:"
                self._attributes(path, vars(part), _cues_of(owner or ModuleType), owner=owner)

    def _attributes(
        self,
        path: str,
        live: Any,
        cues_of: Callable[[str], list[Hashable]],
        always: Iterable[str] = (),
        skip: Iterable[str] = (),
        owner: type | None = None,
    ) -> None:
        def is_read(name: str) -> bool:
            return name in always or not self.readers.cues.isdisjoint(cues_of(name))

        self._cells.append(Entries(path, live, is_read, owner))
        self.guards.size(live)  # A new attribute may hide one of the class.
        for name, value in list(live.items()):
            follow = partial(self._entry, join(path, name), live, name)
            if name in always:
                follow()
            elif name not in skip:
                cues = cues_of(name)
                if owner is not None:  # A method runs without being named, as `forward` does.
                    inner = getattr(value, "fget", None) or getattr(value, "__func__", value)
                    if isinstance(inner, FunctionType):
                        found = (join(join(path, name), "__func__"), inner)
                        self._when([id(inner.__code__)], partial(self._queue.append, found))
                        cues = [*cues, id(inner.__code__)]
                self._when(cues, follow)

    def _add_globals(self, code: CodeType, namespace: dict[str, Any]) -> None:
        module = module_of(namespace)
        for name in names_in(code):
            if (id(namespace), name) in self._globals or name.startswith("__"):
                continue
            self._globals[id(namespace), name] = namespace
            if name in namespace:
                path = join(f"{module}:", name)
                get, put = partial(namespace.get, name), partial(namespace.__setitem__, name)
                self._cells.append(Reading(path, get, put))
                self._entry(path, namespace, name)
            elif name in sys.modules:  # It may be imported inside the function.
                self._namespace(sys.modules[name])
        # People also keep settings in `builtins`, or hang them on a library's module.
        used = [namespace.get(name) for name in code.co_names]
        for library in (builtins, *(x for x in used if type(x) is ModuleType)):
            for name in code.co_names:
                value = vars(library).get(name)
                if type(value) in SETTINGS and not name.startswith("__"):
                    self._entry(join(f"{library.__name__}:", name), vars(library), name)

    def _entry(self, path: str, owner: Any, key: Any) -> None:
        if isinstance(owner, list | deque) or key in owner:
            self._queue.append((path, self.guards.entry(owner, key)))

    def _dict(self, path: str, x: dict[Any, Any]) -> None:
        self._cells.append(Entries(path, x, lambda key: True))
        self.guards.size(x)
        if type(x).__getitem__ is not dict.__getitem__:
            # A subclass may count its reads, or wrap what it returns.
            self._follow(Reading(path, lambda: list(dict.items(x)), id), join(path, "items"))
            return
        if len(x) > 1:
            self.guards.order(x)
            self.description[join(path, "__order")] = [join("", key) for key in x]
        for key in list(x):
            self._entry(join(path, key), x, key)

    def _items(self, path: str, x: Any) -> None:
        if isinstance(x, list | deque | set):
            self._cells.append(reading := cells.items_of(path, x))
            self.guards.size(x)
        if isinstance(x, set | frozenset):
            self.guards.readings += [reading] if isinstance(x, set) else []
            x = tuple(sorted(x, key=lambda item: repr(item) if isinstance(item, ATOMS) else ""))
        if isinstance(x, tuple):
            self._queue += ((join(path, i), item) for i, item in enumerate(x))
        else:
            for i in range(len(x)):
                self._entry(join(path, i), x, i)

    def _read(self, reading: Reading) -> None:
        self._cells.append(reading)
        self.guards.readings.append(reading)
        self.description[reading.path] = reading.before

    def _follow(self, reading: Reading, path: str | None = None) -> None:
        self._cells.append(reading)
        self.guards.readings.append(reading)
        self._queue.append((path or reading.path, reading.before))

    def _environment(self) -> None:
        variables = vars(os.environ)["_data"]
        self._read(Reading("os.environ", variables.copy, id, dict.__eq__))

    def _stream(self, path: str, generator: Any) -> None:
        # Not among the readings: a step that draws nothing does not depend on the state.
        self._cells.append(cells.stream_of(path, generator))
        self.streams.add(path)

    def _array(self, path: str, x: np.ndarray) -> None:
        if x.dtype == object:
            self._follow(Reading(path, lambda: list(x.flat), id), join(path, "flat"))
        else:
            self._read(cells.bytes_of(path, x))
            # With its address, since a tensor may have been made on its memory.
            self.description[join(path, "memory")] = (x.ctypes.data, x.shape, x.strides)
            self.values.append(hashlib.sha256(x.tobytes()).hexdigest())

    def _tensor(self, path: str, x: Tensor) -> None:
        if x.layout != torch.strided or nn.parameter.is_lazy(x):
            return  # A step that uses it is refused.
        if is_wrapped(x):
            return  # It is there only while `vmap` or `grad` runs.
        self.description[path] = (x.shape, x.stride(), x.dtype, x.device, x.requires_grad)
        self._cells.append(memory := cells.memory_of(path, x))
        self.tensors[path] = x, memory.before
        self.guards.tensor(x)
        self._attributes(path, vars(x), _cues_of(type(x)))
        if x.requires_grad and x.is_leaf:
            self._cells.append(cells.attribute_of(join(path, "grad"), x, "grad"))
            if x.grad is not None and (ANY_OBJECT, "backward") in self.readers.cues:
                self._follow(cells.attribute_of(join(path, "grad"), x, "grad"))
            if x._backward_hooks is not None:
                self._queue.append((join(path, "hooks"), x._backward_hooks))


def _cues_of(kind: type) -> Callable[[str], list[Hashable]]:
    """For a class: the cues that make an attribute of one of its objects count as read."""
    modules = dict.fromkeys(base.__module__ for base in kind.__mro__)
    scopes = [ANY_OBJECT, *(module for module in modules if is_library(module))]
    ours = kind.__module__.startswith("trl_marl.")

    def cues_of(name: str) -> list[Hashable]:
        if str(name).startswith("__"):
            return []
        return [(scope, name) for scope in scopes] + ([] if ours else [ANY_NAME])

    return cues_of


def short(path: str) -> str:
    """The end of a path, which is the part that a user knows."""
    names = [name for name in path.rpartition(":")[2].split(".") if name and name[:2] != "__"]
    return "`" + ".".join(names[-1:] if path.startswith("step") else names[-2:]) + "`"
