"""Run torch code, and follow what each element of each tensor is made of."""

import functools
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trl_marl.envs.vmas.compiler import outside
from trl_marl.envs.vmas.compiler.cells import Cells
from trl_marl.envs.vmas.compiler.indexing import MOVES, aten, write_where
from trl_marl.envs.vmas.compiler.matrices import MATRICES
from trl_marl.envs.vmas.compiler.operators import ARITHMETIC, Lowering
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.compiler.repeats import Repeats, key_of
from trl_marl.envs.vmas.compiler.selections import SHAPE_VARIES, Selection, Selections, is_count
from trl_marl.envs.vmas.compiler.special import SPECIAL
from trl_marl.envs.vmas.randomness import RandomStream
from trl_marl.envs.vmas.standins import Standin, call_with_tensors, holds_standin
from trl_marl.envs.vmas.survey import EagerMode

LOWERINGS = ARITHMETIC | SPECIAL | MATRICES | MOVES
BRANCHES = "it branches on the state"
READS = "it reads the state into Python"
_MAY_OVERFLOW = {"add", "sub", "rsub", "mul", "pow", "neg", "sum", "prod", "cumsum", "_to_copy",
                 "copy", "floor_divide", "remainder", "div", "fmod", "mm", "bmm", "mv",
                 "dot", "cumprod", "scatter_add"}  # fmt: skip
_SUMS = {"add", "sub", "rsub", "remainder", "fmod"}
_ANYWHERE = nullcontext()
_SHAPE_ONLY = {f"{name}_like" for name in ("zeros", "ones", "empty", "full")} | {
    f"new_{name}" for name in ("zeros", "ones", "empty", "full")
}
_VALUE_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.item, Tensor.__float__,
                  Tensor.__int__, Tensor.__index__, Tensor.__dlpack__}  # fmt: skip
_SHAPE = Tensor.shape.__get__  # type: ignore[attr-defined]
_SIZE_READERS = {_SHAPE, Tensor.__len__, Tensor.size, Tensor.numel, Tensor.__iter__, torch.numel}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class Follower(ABC):
    """Gives the ATen calls made inside ``tracing`` to ``cells``, which records their results."""

    #: Whether the traced code may hold stand-ins; looking for them takes time.
    has_standins = False

    def __init__(self, cells: Cells, lowerings: Mapping[str, Lowering]) -> None:
        self.cells, self._lowerings = cells, lowerings
        self.selections = Selections(cells, self._has_rows)
        self.repeats, self.calls = Repeats(), 0
        self._decomposing: list[Any] = []
        self._random_state: Tensor | None = None  # as the last draw left it

    @abstractmethod
    def _draw(self, result: Tensor, name: str, named: dict[str, Any]) -> None:
        """Record the result of a random operator, whose arguments are ``named``."""

    @abstractmethod
    def _answer(self, test: Tensor, caller: FrameType) -> bool:
        """Answer a truth test of the state, or raise ``Untraceable``."""

    def _has_rows(self, selection: Selection, if_so: bool) -> bool:
        """Answer a test that gives ``if_so`` if and only if a selection has any row."""
        raise Untraceable(SHAPE_VARIES)

    @abstractmethod
    def _number(self, standin: Standin) -> np.ndarray:
        """The cell of a stand-in."""

    @abstractmethod
    def _pin(self, tensor: Tensor, complaint: str) -> None:
        """Python reads a tensor that depends on no env, but is no constant either."""

    @contextmanager
    def tracing(self, stream: RandomStream | None = None, excused: Any = ()) -> Iterator[None]:
        """``stream`` is the one that the traced code draws from, and must not seed."""
        self._random_state = stream.cpu_state() if stream else None
        with _PythonWatch(self), _Dispatch(self), outside.watching(excused):
            yield
        self.selections.require_only_sizes(None, ())
        if stream:
            self._require_not_seeded(stream.cpu_state())

    def _require_not_seeded(self, state: Tensor) -> None:
        if self._random_state is not None and not state.equal(self._random_state):
            raise Untraceable("it seeds torch's random generator")

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType) -> Any:
        """Make one of Python's calls to torch."""
        self.selections.require_only_sizes(caller, (args, kwargs))
        if (answer := self.inspect(func, args, caller)) is not None:
            return answer
        if self.has_standins and holds_standin(args, kwargs):
            if any(map(is_count, tree_leaves((args, kwargs)))):
                return self.selections.call_with_counts(func, args, kwargs)
            return call_with_tensors(func, args, kwargs, self._tensor_of)
        return func(*args, **kwargs)

    def _tensor_of(self, standin: Standin) -> Tensor:
        is_whole = isinstance(standin.value, int | np.integer)
        tensor = torch.tensor(standin.value, dtype=torch.int64 if is_whole else torch.float32)
        self.cells.write(tensor, self._number(standin))
        return tensor

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, in_place, is_view, is_random = describe_operator(func)
        if _is_composite(func):  # Only the trace's own calls arrive whole.
            with self.following():
                return func.decompose(*args, **kwargs)
        if is_view:
            return func(*args, **kwargs)
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if not is_random and not any(map(self.cells.holds, tensors)):
            return func(*args, **kwargs)
        if func.namespace == "prims":
            return self._in_parts(func, func.impl_aten, args, kwargs)
        bound = bind(func, args, kwargs)
        if name == "nonzero" and self.cells.varies(args[0]):
            return self.selections.nonzero(args[0])
        if name in ("index", "index_put"):
            bound[1] = self.selections.as_numbers(bound[1])
            if selection := self.selections.narrowing(*bound[:2]):
                return self._masked(selection, in_place, *bound)
        selection = self.selections.common(tensors)
        if name == "_local_scalar_dense":
            return self._constant(args[0], READS).item()
        if in_place and selection and self.selections.of(args[0]) is None:
            raise Untraceable(SHAPE_VARIES)
        if is_random:
            return self._random(func, args, kwargs, selection)
        if (name not in self._lowerings and name not in _SHAPE_ONLY) or _has_out(func):
            return self._in_parts(func, decomposition_table.get(func), args, kwargs)
        with self._within(selection):
            return self._lowered(func, args, kwargs, bound, selection)

    def _lowered(
        self, func: Any, args: Any, kwargs: Any, bound: list[Any], selection: Selection | None
    ) -> Any:
        name, in_place, *_ = describe_operator(func)
        try:
            cells = None if name in _SHAPE_ONLY else self._lowerings[name](self.cells, *bound)
        except TypeError as error:  # An overload with arguments that the lowering lacks.
            raise Untraceable(f"it calls a form of torch.{name}") from error
        if in_place:
            self.cells.adopt(args[0])
        if name == "_linalg_check_errors":  # The rows that a mask would drop may fail it.
            return None
        term = self.cells.of(args[0]).copy() if name in _SUMS and _is_double(bound) else None
        result = func(*args, **kwargs)
        for tensor, part in zip(_tuple(result), _tuple(cells), strict=True):
            self.cells.write(tensor, self.cells.of(tensor) if part is None else part)
            if name in _MAY_OVERFLOW:
                self.cells.check_integers(tensor)
            if selection:
                self.selections.mark(tensor, selection)
        if term is not None:
            self.cells.check_cancellation(term, result)
        return result

    def _in_parts(self, func: Any, parts: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
        """Follow an operator that has no lowering through torch's own decomposition of it."""
        if parts is None or func in self._decomposing or _has_out(func):
            outermost = [*self._decomposing, func][0]
            varying = torch.Tag.dynamic_output_shape in outermost.tags
            name = describe_operator(outermost)[0]
            raise Untraceable(SHAPE_VARIES if varying else f"it calls torch.{name}")
        self._decomposing.append(func)
        try:
            with self.following():
                return parts(*args, **kwargs)
        finally:
            self._decomposing.pop()

    def following(self) -> AbstractContextManager[Any]:
        """Follow the operators that the trace's own code calls."""
        return _Dispatch(self)

    def _random(self, func: Any, args: Any, kwargs: Any, selection: Selection | None) -> Tensor:
        name, in_place, *_ = describe_operator(func)
        if in_place:
            self.cells.adopt(args[0])
        named = named_arguments(func, args, kwargs)
        if named.get("generator") is not None:
            raise Untraceable("it draws from a generator of its own")
        self._require_not_seeded(torch.get_rng_state())
        self._draw(result := func(*args, **kwargs), name, named)
        if self._random_state is not None:
            self._random_state = torch.get_rng_state()
        if selection:
            self.selections.mark(result, selection)
        return result

    def inspect(self, func: Callable[..., Any], args: Any, caller: FrameType) -> Any:
        """Refuse Python's looks at the state; the answer to give, if a look can have one."""
        subject: Any = args[0] if args else None
        if func is Tensor.__bool__ and self.cells.holds(subject):
            if self.selections.of(subject) is None and self.cells.of_an_env(subject):
                return self._answer(subject, caller)
            self._constant(subject, BRANCHES)
        elif func in _VALUE_READERS:
            self._constant(subject, READS)
        elif func in _CONSTRUCTORS:
            for part in tensors_in([x for x in args if isinstance(x, list | tuple)]):
                self._constant(part, READS)
        elif self.selections.of(subject) and func in _SIZE_READERS:
            if func in (Tensor.__len__, Tensor.__iter__):
                raise Untraceable(SHAPE_VARIES)
            with torch._C.DisableTorchFunction():
                sizes, self.has_standins = self.selections.sizes(subject), True
            if func in (Tensor.numel, torch.numel):
                return math.prod(sizes)
            return sizes[args[1]] if len(args) > 1 else sizes
        return None

    def _constant(self, tensor: Tensor, complaint: str) -> Tensor:
        if self.selections.of(tensor) or self.cells.of_an_env(tensor):
            raise Untraceable(complaint)
        if self.cells.varies(tensor):
            self._pin(tensor, complaint)
        return tensor

    def _within(self, selection: Selection | None) -> AbstractContextManager[Any]:
        """Around code that does nothing in an env that is not selected."""
        return _ANYWHERE

    def _masked(
        self, selection: Selection, in_place: bool, x: Tensor, indices: list[Any], *rest: Any
    ) -> Tensor:
        """``x[indices]`` for indices that are selected, or a write to it."""
        c = self.cells
        with self._within(selection):
            old = self._lowerings["index"](c, x, indices)
            taken = aten.index(x, safe := _inside(x, indices))
            if not rest:
                c.write(taken, old)
                self.selections.mark(taken, selection)
                return taken
            values, accumulate = rest
            places = [axis for axis, index in enumerate(indices) if index is not None]
            axis = places[0] if places[-1] - places[0] < len(places) else 0
            has_rows = values.ndim >= old.ndim - axis and values.shape[axis - old.ndim] != 1
            if old.shape[axis] != len(selection.mask) or self.selections.of(values) not in (
                (selection,) if has_rows else (selection, None)
            ):
                raise Untraceable(SHAPE_VARIES)
            mask = selection.mask.reshape(-1, *[1] * (old.ndim - axis - 1))
            if in_place:
                c.adopt(x)
            cells = write_where(c, x, indices, mask, values, accumulate)
        result = x if in_place else x.clone()
        c.write(result, cells)
        if not in_place and selection.parent:
            self.selections.mark(result, selection.parent)
        return aten.index_put_(result, safe, values.to(x.device, copy=True), accumulate)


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
        self._follower, self._known = follower, follower.repeats.known

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            self._known
            and (entry := self._known.get(key_of(func, args, kwargs)))
            and entry[0] is not None
        ):
            entry[1] = True
            self._follower.calls += 1
            return entry[0]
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
def _is_composite(func: Any) -> bool:
    key = "CompositeImplicitAutograd"
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)


def _has_out(func: Any) -> bool:
    return "out" in func._overloadname


def _is_double(arguments: list[Any]) -> bool:
    return any(getattr(x, "dtype", None) is torch.float64 for x in arguments)


def _inside(x: Tensor, indices: list[Any]) -> list[Any]:
    """The rows that a mask would drop may hold any index."""
    sizes = zip(indices, x.shape, strict=False)
    return [index if index is None else index.clamp(-size, size - 1) for index, size in sizes]


@functools.cache
def _defaults(func: Any) -> list[tuple[str, Any]]:
    return [(argument.name, argument.default_value) for argument in func._schema.arguments]


def named_arguments(func: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((name for name, _ in _defaults(func)), bind(func, args, kwargs), strict=True))


def bind(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    return [*args, *(kwargs.get(name, default) for name, default in _defaults(func)[len(args) :])]


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
