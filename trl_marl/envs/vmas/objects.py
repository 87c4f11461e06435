"""Look inside any Python object that can hold a scenario's state, and change what it holds."""

import dis
import functools
import importlib
import importlib.util
import logging
import pickle
import random
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from trl_marl import user_code

Key = str | int
PLAIN = (type(None), bool, int, float, str)
#: Containers that are made anew when their contents change.
FROZEN = (tuple, frozenset, MethodType, functools.partial, np.ndarray, np.generic)
#: Containers that are changed as a whole, since their entries have no names.
SEQUENCES = (list, deque, set)

SCENARIO_MODULE = "_vmas_scenario_"  # how the name of a scenario file's module starts
#: Packages that hold a scenario, and so are the user's even if they are installed.
OWN_PACKAGES: set[str] = set()
#: The scenario and world of every simulator, by id: one's state is no part of another's.
SIMULATIONS: WeakValueDictionary[int, Any] = WeakValueDictionary()

_GENERATORS: dict[type, tuple[Any, Any]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    torch.Generator: (lambda g: g.get_state(), lambda g, state: g.set_state(state.cpu())),
    np.random.RandomState: (lambda g: g.get_state(), lambda g, state: g.set_state(state)),
    np.random.Generator: (
        lambda g: g.bit_generator.state,
        lambda g, state: setattr(g.bit_generator, "state", state),
    ),
}


def contents(thing: Any) -> Mapping[Any, Any] | None:
    """What ``thing`` holds, or None for a constant such as an enum or a library's function.

    A function holds its closure, its defaults and the globals that it names, and an instance
    of the user's class holds that class: a counter can hide in any of them.
    """
    if isinstance(thing, dict):
        if all(type(key) in (str, int) for key in thing):
            return thing
        pairs = enumerate(thing.items())
        return {f"{side} #{i}": x for i, p in pairs for side, x in zip(_SIDES, p, strict=True)}
    if isinstance(thing, list | tuple | deque):
        return dict(enumerate(thing))
    if isinstance(thing, set | frozenset):
        return dict(enumerate(sorted(thing, key=lambda x: str(getattr(x, "name", x)))))
    if isinstance(thing, np.ndarray | np.generic):
        array = {"dtype": thing.dtype.str, "shape": thing.shape, "bytes": thing.tobytes().hex()}
        return None if thing.dtype.hasobject else array
    if type(thing) in _GENERATORS:
        return {"state": _GENERATORS[type(thing)][0](thing)}
    if isinstance(thing, FunctionType):
        return _function_contents(thing)
    if isinstance(thing, MethodType):
        return {"function": thing.__func__, "self": thing.__self__}
    if isinstance(thing, functools.partial):
        return {"function": thing.func, "args": thing.args, "keywords": thing.keywords}
    if isinstance(thing, Enum | logging.Logger):
        return None
    if isinstance(thing, type | ModuleType):
        if not _is_users(thing) or (isinstance(thing, type) and issubclass(thing, Enum)):
            return None
        held = {k: v for k, v in vars(thing).items() if not k.startswith(("__", "_abc_"))}
        return held | {"__bases__": getattr(thing, "__bases__", ())}
    if isinstance(thing, property):
        return {"__get__": thing.fget}
    if isinstance(thing, staticmethod | classmethod):
        return {"__func__": thing.__func__}
    slots = _slot_names(thing.__class__)
    if not (slots or hasattr(thing, "__dict__")):
        return None
    held = getattr(thing, "__dict__", {})
    if slots:
        held = held | {name: getattr(thing, name) for name in slots if hasattr(thing, name)}
    return held | {"__class__": type(thing)} if _is_users(type(thing)) else held


def put(thing: Any, key: Key, value: Any) -> Any:
    """Change one entry; returns the changed container, which is a new one if it is frozen."""
    if isinstance(thing, FROZEN):
        return build(type(thing), {**(contents(thing) or {}), key: value})
    if isinstance(thing, dict):
        thing[key_in(thing, key)] = value
    elif isinstance(thing, list | deque):
        thing[int(key)] = value
    elif type(thing) in _GENERATORS:
        _GENERATORS[type(thing)][1](thing, value)
    elif str(key).startswith("__"):
        pass  # Classes, bases and defaults are only looked through.
    elif isinstance(thing, FunctionType):
        cells = dict(zip(thing.__code__.co_freevars, thing.__closure__ or (), strict=True))
        if key in cells:
            cells[str(key)].cell_contents = value
        else:
            (vars(thing) if key in vars(thing) else thing.__globals__)[str(key)] = value
    elif isinstance(thing, type) or key in _slot_names(thing.__class__):
        if getattr(thing, str(key), None) is not value:
            setattr(thing, str(key), value)
    else:
        vars(thing)[key] = value
    return thing


def key_in(thing: Any, key: Key) -> Any:
    """The container's own key for an entry, which differs in a dict whose keys are objects."""
    return key if _position(key) is None else list(thing)[_position(key) or 0]


def remove(thing: Any, key: str) -> None:
    """Delete an attribute, or a global that a function names, if it is there."""
    if isinstance(thing, FunctionType) and key not in vars(thing):
        thing.__globals__.pop(key, None)
    else:
        with suppress(AttributeError):
            delattr(thing, key)


def refill(thing: Any, held: Mapping[Key, Any]) -> None:
    """Make a container that is not frozen hold exactly ``held``."""
    if isinstance(thing, dict):
        values = list(held.values())
        paired = any(_position(key) is not None for key in held)
        thing.clear()
        thing.update(zip(values[::2], values[1::2], strict=True) if paired else held)
    elif isinstance(thing, list | deque | set):
        thing.clear()
        (thing.update if isinstance(thing, set) else thing.extend)(held.values())
    else:
        if hasattr(thing, "__dict__") and not isinstance(thing, type | ModuleType | FunctionType):
            for key in [k for k in vars(thing) if k not in held and not k.startswith("__")]:
                del vars(thing)[key]
        for key, value in held.items():
            put(thing, key, value)


def keeps_all_in_dict(thing: Any) -> bool:
    return hasattr(thing, "__dict__") and not (
        type(thing) in _GENERATORS or _slot_names(thing.__class__) or isinstance(thing, _WRAPPERS)
    )


def generator_digest(thing: Any) -> bytes | None:
    """A comparable form of a random generator's state; None for anything else."""
    if type(thing) not in _GENERATORS:
        return None
    state = _GENERATORS[type(thing)][0](thing)
    return bytes(state.numpy()) if isinstance(state, torch.Tensor) else pickle.dumps(state)


def closure_of(function: FunctionType) -> dict[Key, Any]:
    held: dict[Key, Any] = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            held[name] = cell.cell_contents
    return held


def build(kind: Any, held: Mapping[Key, Any]) -> Any:
    """A frozen container of the class ``kind``."""
    if issubclass(kind, np.ndarray | np.generic):
        array = np.frombuffer(bytes.fromhex(held["bytes"]), held["dtype"]).reshape(held["shape"])
        return array.copy() if kind is np.ndarray else array[()]
    if kind is MethodType:
        return MethodType(held["function"], held["self"])
    if kind is functools.partial:
        return functools.partial(held["function"], *held["args"], **held["keywords"])
    return getattr(kind, "_make", kind)(held.values())


def describe(thing: Any) -> str:
    """A name for a constant, or for a container's kind, that is the same in every process."""
    if isinstance(thing, type | FunctionType):
        return f"{type(thing).__name__} {thing.__qualname__}"
    if isinstance(thing, ModuleType):
        return f"module {thing.__name__}"
    if isinstance(thing, Enum | torch.dtype | slice | range | bytes | complex | Path):
        return repr(thing)
    if isinstance(thing, deque):
        return f"deque {thing.maxlen}"
    name = getattr(thing, "__name__", "") if callable(thing) else ""
    return f"{type(thing).__qualname__} {name}".strip()


_SIDES = ("key", "value")
_WRAPPERS = (property, staticmethod, classmethod, np.ndarray)


def _position(key: Key) -> int | None:
    """Where an entry stands in a dict whose keys are objects."""
    return int(key[7:]) if isinstance(key, str) and key.startswith("value #") else None


@functools.lru_cache(maxsize=256)
def _slot_names(kind: Any) -> tuple[str, ...]:
    declared = [vars(base).get("__slots__", ()) for base in kind.__mro__]
    names = [name for slots in declared for name in ([slots] if isinstance(slots, str) else slots)]
    return tuple(name for name in names if not name.startswith("__"))


def imported_modules(code: CodeType, package: str | None, load: bool = False) -> list[ModuleType]:
    """The user's modules that import statements in ``code`` name; ``load`` imports them now."""
    modules = []
    for relative, level in _imports(code):
        with suppress(Exception):  # The statement itself will raise, if it is ever run.
            name = importlib.util.resolve_name("." * level + relative, package)
            top = name.partition(".")[0]
            if load and name not in sys.modules:
                spec = None if top in sys.modules else importlib.util.find_spec(top)
                folders = spec.submodule_search_locations if spec else None
                place = (spec.origin or next(iter(folders or ()), None)) if spec else None
                if _is_users(sys.modules[top]) if top in sys.modules else _is_own(top, place):
                    importlib.import_module(name)
            modules += [sys.modules[x] for x in (top, name) if x in sys.modules]
    return [module for module in dict.fromkeys(modules) if _is_users(module)]


@functools.lru_cache(maxsize=1024)
def _imports(code: CodeType) -> tuple[tuple[str, int], ...]:
    """The name and the number of leading dots of each module that ``code`` imports."""
    inner = [x for held in code.co_consts if isinstance(held, CodeType) for x in _imports(held)]
    if dis.opmap["IMPORT_NAME"] not in code.co_code[::2]:
        return tuple(inner)
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    own = [
        (x.argval, steps[i - 2].argval) for i, x in enumerate(steps) if x.opname == "IMPORT_NAME"
    ]
    return (*own, *inner)


def is_users_frame(frame: FrameType) -> bool:
    return _is_own(frame.f_globals.get("__name__", ""), frame.f_code.co_filename)


def _is_users(thing: Any) -> bool:
    """Whether a class, function or module is the scenario's or the user's, not a library's."""
    name = thing.__name__ if isinstance(thing, ModuleType) else thing.__module__ or ""
    held = getattr(sys.modules.get(name), "__dict__", {})
    # A folder without an __init__.py has a path but no file.
    return _is_own(name, held.get("__file__") or next(iter(held.get("__path__", ())), None))


def _is_own(name: str, file: str | None) -> bool:
    top = name.partition(".")[0]
    if name.startswith(SCENARIO_MODULE) or (top in OWN_PACKAGES and top != "vmas"):
        return True
    return file not in ("built-in", "frozen") and user_code.is_users(name, file)


@functools.lru_cache(maxsize=1024)
def _names_used(code: CodeType) -> tuple[str, ...]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return code.co_names + tuple(name for constant in inner for name in _names_used(constant))


def _function_contents(function: FunctionType) -> dict[Key, Any] | None:
    if not _is_users(function):
        return None
    space = function.__globals__
    held: dict[Key, Any] = {n: space[n] for n in _names_used(function.__code__) if n in space}
    held |= closure_of(function)
    for module in imported_modules(function.__code__, space.get("__package__")):
        held[f"__import {module.__name__}"] = module
    if function.__kwdefaults__:
        held["__kwdefaults__"] = function.__kwdefaults__
    return held | vars(function) | {"__defaults__": function.__defaults__}
