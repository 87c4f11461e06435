"""Run torch code, and follow what each element of each tensor is made of."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trl_marl.envs.vmas.compiler import outside
from trl_marl.envs.vmas.compiler.cells import Cells
from trl_marl.envs.vmas.compiler.indexing import MOVES
from trl_marl.envs.vmas.compiler.operators import ARITHMETIC, Lowering
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.randomness import RandomStream
from trl_marl.envs.vmas.standins import Standin, call_with_tensors, holds_standin
from trl_marl.envs.vmas.survey import EagerMode

LOWERINGS = ARITHMETIC | MOVES
BRANCHES = "it branches on the state"
SHAPE_VARIES = "it has a shape that depends on the state"
_READS = "it reads the state into Python"
_MAY_OVERFLOW = {"add", "sub", "rsub", "mul", "pow", "neg", "sum", "prod", "cumsum", "_to_copy",
                 "copy", "floor_divide", "remainder", "div", "fmod", "mm", "bmm", "mv"}  # fmt: skip
_SHAPE_ONLY = {f"{name}_like" for name in ("zeros", "ones", "empty", "full")} | {
    f"new_{name}" for name in ("zeros", "ones", "empty", "full")
}
_VALUE_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.item, Tensor.__float__,
                  Tensor.__int__, Tensor.__index__, Tensor.__dlpack__}  # fmt: skip
_SIZE_READERS = {Tensor.__len__, Tensor.size, Tensor.numel, Tensor.__iter__, torch.numel}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class Follower(ABC):
    """Gives the ATen calls made inside ``tracing`` to ``cells``, which records their results.

    ``x[mask]`` has a shape that depends on the state. It is traced as all of ``x``, marked as
    *selected* by that mask, and may only end up in an assignment ``y[mask] = ...``.
    """

    #: Whether the traced code may hold stand-ins; looking for them takes time.
    has_standins = False

    def __init__(self, cells: Cells, lowerings: Mapping[str, Lowering]) -> None:
        self.cells, self._lowerings = cells, lowerings
        self._selected: dict[int, tuple[bytes, Any]] = {}
        self._random_state: Tensor | None = None  # as the last draw left it

    @abstractmethod
    def _draw(self, result: Tensor, name: str, named: dict[str, Any]) -> None:
        """Record the result of a random operator, whose arguments are ``named``."""

    @abstractmethod
    def _assertion(self, test: Tensor, caller: FrameType) -> bool:
        """Answer a truth test of the state, or raise ``Untraceable`` if it is a branch."""

    @abstractmethod
    def _number(self, standin: Standin) -> np.ndarray:
        """The cell of a stand-in."""

    @abstractmethod
    def _pin(self, tensor: Tensor, complaint: str) -> None:
        """Python reads a tensor that depends on no env, but is no constant either."""

    @contextmanager
    def tracing(self, stream: RandomStream | None = None) -> Iterator[None]:
        """``stream`` is the one that the traced code draws from, and must not seed."""
        self._random_state = stream.cpu_state() if stream else None
        with _PythonWatch(self), _Dispatch(self), outside.watching():
            yield
        if stream:
            self._require_not_seeded(stream.cpu_state())

    def _require_not_seeded(self, state: Tensor) -> None:
        if self._random_state is not None and not state.equal(self._random_state):
            raise Untraceable("it seeds torch's random generator")

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType) -> Any:
        """Make one of Python's calls to torch."""
        if (answer := self.inspect(func, args, caller)) is not None:
            return answer
        if self.has_standins and holds_standin(args, kwargs):
            return call_with_tensors(func, args, kwargs, self._tensor_of)
        return func(*args, **kwargs)

    def _tensor_of(self, standin: Standin) -> Tensor:
        is_whole = isinstance(standin.value, int | np.integer)
        tensor = torch.tensor(standin.value, dtype=torch.int64 if is_whole else torch.float32)
        self.cells.write(tensor, self._number(standin))
        return tensor

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, in_place, is_view, is_random = describe_operator(func)
        if is_view:
            return func(*args, **kwargs)
        tensors = list(_tensors([*args, *kwargs.values()]))
        if not is_random and not any(map(self.cells.holds, tensors)):
            return func(*args, **kwargs)
        bound = _bind(func, args, kwargs)
        masks = {mask for x in tensors if (mask := self._mask_of(x)) is not None}
        if len(masks) > 1 or (masks and is_random):
            raise Untraceable(SHAPE_VARIES)
        if name in ("index", "index_put") and self._is_mask(bound[1]):
            return self._masked(name, bound, masks)
        if name == "_local_scalar_dense":
            return self._constant(args[0], _READS).item()
        if is_random:
            if in_place:
                self.cells.adopt(args[0])
            named = dict(zip((name for name, _ in _defaults(func)), bound, strict=True))
            if named.get("generator") is not None:
                raise Untraceable("it draws from a generator of its own")
            self._require_not_seeded(torch.get_rng_state())
            self._draw(result := func(*args, **kwargs), name, named)
            if self._random_state is not None:
                self._random_state = torch.get_rng_state()
            return result
        if name in _SHAPE_ONLY:
            cells = None
        elif name not in self._lowerings or "out" in func._overloadname:
            varying = torch.Tag.dynamic_output_shape in func.tags
            raise Untraceable(SHAPE_VARIES if varying else f"it calls torch.{name}")
        else:
            try:
                cells = self._lowerings[name](self.cells, *bound)
            except TypeError as error:  # An overload with arguments that the lowering lacks.
                raise Untraceable(f"it calls a form of torch.{name}") from error
        if in_place:
            if masks and self._mask_of(args[0]) is None:
                raise Untraceable(SHAPE_VARIES)
            self.cells.adopt(args[0])
        result = func(*args, **kwargs)
        for tensor, part in zip(_tuple(result), _tuple(cells), strict=True):
            self.cells.write(tensor, self.cells.of(tensor) if part is None else part)
            if name in _MAY_OVERFLOW:
                self.cells.check_integers(tensor)
            for mask in masks:
                self._select(tensor, mask)
        return result

    def inspect(self, func: Callable[..., Any], args: Any, caller: FrameType) -> bool | None:
        """Refuse Python's looks at the state; the answer to give, if the look is an assertion."""
        subject: Any = args[0] if args else None
        if func is Tensor.__bool__ and self.cells.holds(subject):
            if self._mask_of(subject) is None and self.cells.of_an_env(subject):
                return self._assertion(subject, caller)
            self._constant(subject, BRANCHES)
        elif func in _VALUE_READERS:
            self._constant(subject, _READS)
        elif func in _CONSTRUCTORS:
            for part in _tensors([x for x in args if isinstance(x, list | tuple)]):
                self._constant(part, _READS)
        elif self._selected and isinstance(subject, Tensor) and self._mask_of(subject) is not None:
            attribute = getattr(getattr(func, "__self__", None), "__name__", "")
            if func in _SIZE_READERS or attribute == "shape":
                raise Untraceable(SHAPE_VARIES)
        return None

    def _constant(self, tensor: Tensor, complaint: str) -> Tensor:
        if self._mask_of(tensor) is not None or self.cells.of_an_env(tensor):
            raise Untraceable(complaint)
        if self.cells.varies(tensor):
            self._pin(tensor, complaint)
        return tensor

    def _is_mask(self, indices: list[Tensor | None]) -> bool:
        only = indices[0] if len(indices) == 1 else None
        return only is not None and only.dtype is torch.bool and self.cells.varies(only)

    def _masked(self, name: str, bound: list[Any], masks: set[bytes]) -> Tensor:
        x, (mask,) = bound[:2]
        identity, rest = self.cells.of(mask).tobytes(), x.shape[mask.ndim :]
        if masks - {identity} or any(self._mask_of(y) is not None for y in (x, mask)):
            raise Untraceable(SHAPE_VARIES)
        if name == "index":
            result = x.reshape(-1, *rest).clone()
            self.cells.write(result, self.cells.of(x))
            self._select(result, identity)
            return result
        _, _, values, accumulate = bound
        if accumulate or (not masks and values.ndim > len(rest) and len(values) != 1):
            raise Untraceable(SHAPE_VARIES)
        cells = np.broadcast_to(self.cells.of(values), (mask.numel(), *rest)).reshape(x.shape)
        mask = mask.view(*mask.shape, *[1] * len(rest))
        self.cells.adopt(x)
        self.cells.write(x, self.cells.where(mask, cells, x))
        values = values.to(x.device).expand(mask.numel(), *rest).reshape(x.shape)
        return x.copy_(torch.where(mask, values, x))

    def _select(self, tensor: Tensor, mask: bytes) -> None:
        storage = tensor.untyped_storage()
        self._selected[storage._cdata] = mask, storage

    def _mask_of(self, tensor: Tensor) -> bytes | None:
        entry = self._selected.get(tensor.untyped_storage()._cdata) if self._selected else None
        return entry and entry[0]


class _Dispatch(EagerMode):
    def __init__(self, follower: Follower) -> None:
        super().__init__()
        self._follower = follower

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._follower.dispatch(func, args, kwargs or {})


class _PythonWatch(TorchFunctionMode):
    def __init__(self, follower: Follower) -> None:
        super().__init__()
        self._follower = follower

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        watch = sys.getprofile()
        sys.setprofile(None)  # It would slow all that follows, none of which is the user's.
        try:
            return self._follower.call(func, args, kwargs or {}, sys._getframe(1))
        finally:
            sys.setprofile(watch)


def distribution(name: str, named: Mapping[str, Any]) -> tuple[str, tuple[Any, ...]] | None:
    """The in-place method that draws what a random operator does, and its arguments."""
    if name in ("rand", "rand_like", "uniform"):
        return "uniform_", (named.get("from", 0.0), named.get("to", 1.0))
    if name in ("randn", "randn_like", "normal"):
        return "normal_", (named.get("mean", 0.0), named.get("std", 1.0))
    if name in ("randint", "randint_like"):
        return "random_", (named.get("low", 0), named["high"])
    return None


@functools.cache
def describe_operator(func: Any) -> tuple[str, bool, bool, bool]:
    """An operator's name, and whether it writes in place, makes a view and draws at random."""
    name = func._schema.name.split("::")[1]
    reshapes = name in ("_unsafe_view", "unsqueeze_", "squeeze_", "t_", "transpose_", "detach_")
    is_view = reshapes or (func.is_view and func is not torch.ops.aten.view.dtype)
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    return name.removesuffix("_"), name.endswith("_"), is_view, is_random


@functools.cache
def _defaults(func: Any) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in func._schema.arguments]


def _bind(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [*args, *(kwargs.get(name, default) for name, default in _defaults(func)[len(args) :])]


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
