"""Run torch code on two envs, and record what it computes for one."""

import functools
import linecache
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.branches import AllPairs, outcome_that_raises
from trl_marl.envs.vmas.compiler.cells import MIXES_ENVS, Cells
from trl_marl.envs.vmas.compiler.indexing import MOVES
from trl_marl.envs.vmas.compiler.operators import ARITHMETIC
from trl_marl.envs.vmas.compiler.program import ROWS, Graph, Port, Program, Untraceable
from trl_marl.envs.vmas.simulator import ACTION_CHECKS, BAD_ACTION
from trl_marl.envs.vmas.survey import SMALL, EagerMode

LOWERINGS = ARITHMETIC | MOVES
_BRANCHES = "it branches on the state"
_READS = "it reads the state into Python"
_SHAPE_VARIES = "it has a shape that depends on the state"
_ENVS = np.arange(1, SMALL + 1)
_MAY_OVERFLOW = {"add", "sub", "rsub", "mul", "pow", "neg", "sum", "prod", "cumsum", "_to_copy",
                 "copy", "floor_divide", "remainder", "div", "fmod", "mm", "bmm", "mv"}  # fmt: skip
_SHAPE_ONLY = {f"{name}_like" for name in ("zeros", "ones", "empty", "full")} | {
    f"new_{name}" for name in ("zeros", "ones", "empty", "full")
}
_VALUE_READERS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.item, Tensor.__float__,
                  Tensor.__int__, Tensor.__index__, Tensor.__dlpack__}  # fmt: skip
_SIZE_READERS = {Tensor.__len__, Tensor.size, Tensor.numel, Tensor.__iter__, torch.numel}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


@dataclass(frozen=True)
class Draw:
    """A random input, which ``method(*args)`` fills just as the scenario's own call would."""

    port: Port
    method: str
    args: tuple[Any, ...]


class Tracer:
    """Builds a ``Program`` from the ATen calls made inside ``tracing``.

    ``x[mask]`` has a shape that depends on the state. It is traced as all of ``x``, marked as
    *selected* by that mask, and may only end up in an assignment ``y[mask] = ...``.
    """

    def __init__(self) -> None:
        self.program = Program()
        self.cells = Cells(self.program)
        self.inputs: list[Port] = []
        self.draws: list[Draw] = []
        self.rows = 0
        self._selected: dict[int, tuple[bytes, Any]] = {}

    def input(self, example: Tensor, kept: bool = False) -> Tensor:
        """A symbolic copy of ``example`` ``[2, ...]``: a new port, or rows that are ``kept``."""
        tensor = example.clone(memory_format=torch.contiguous_format)
        if kept:
            self.cells.write(tensor, self._leaves(ROWS, self.rows, tensor))
            self.rows += tensor[0].numel()
        else:
            self.cells.write(tensor, self._new_port(tensor))
        return tensor

    def nodes(self, tensor: Tensor) -> list[int]:
        """What a tensor ``[2, ...]`` holds for one env, provided that it is the same for both."""
        if self._mask_of(tensor) is not None:
            raise Untraceable(_SHAPE_VARIES)
        cells = self.cells.of(tensor).reshape(SMALL, -1)
        if (cells & 3 & ~_ENVS[:, None]).any():
            raise Untraceable(MIXES_ENVS)
        if (cells[0] >> 2 != cells[1] >> 2).any():
            raise Untraceable("it treats one env unlike another")
        return (cells[0] >> 2).tolist()

    def assign(self, tensor: Tensor, nodes: list[int]) -> None:
        """The reverse of ``nodes``."""
        self.cells.write(tensor, 4 * np.array(nodes, np.int64) + _ENVS[:, None])

    def graph(self, outputs: list[Tensor], updates: dict[int, int]) -> Graph:
        """Of several failed assertions, the first one made has the largest number."""
        messages = list(dict.fromkeys(self.cells.faults.values()))[::-1]
        fault = self.program.constant(0)
        for node, message in reversed(self.cells.faults.items()):
            fault = self.program.select(
                node, self.program.constant(messages.index(message) + 1), fault
            )
        ports = [Port(tuple(x.shape[1:]), x.dtype) for x in outputs]
        results = [self.nodes(x) for x in outputs]
        return Graph(self.program, self.rows, updates, self.inputs, ports, results, fault, messages)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with _PythonWatch(self), _Dispatch(self):
            yield

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, in_place, is_view, is_random = _describe(func)
        if is_view:
            return func(*args, **kwargs)
        tensors = list(_tensors([*args, *kwargs.values()]))
        if not is_random and not any(map(self.cells.holds, tensors)):
            return func(*args, **kwargs)
        bound = _bind(func, args, kwargs)
        masks = {mask for x in tensors if (mask := self._mask_of(x)) is not None}
        if len(masks) > 1 or (masks and is_random):
            raise Untraceable(_SHAPE_VARIES)
        if name in ("index", "index_put") and self._is_mask(bound[1]):
            return self._masked(name, bound, masks)
        if name == "_local_scalar_dense":
            return self._constant(args[0], _READS).item()
        if is_random:
            return self._draw(func, name, args, kwargs, bound)
        if name in _SHAPE_ONLY:
            cells = None
        elif name not in LOWERINGS or "out" in func._overloadname:
            varying = torch.Tag.dynamic_output_shape in func.tags
            raise Untraceable(_SHAPE_VARIES if varying else f"it calls torch.{name}")
        else:
            try:
                cells = LOWERINGS[name](self.cells, *bound)
            except TypeError as error:  # An overload with arguments that the lowering lacks.
                raise Untraceable(f"it calls a form of torch.{name}") from error
        if in_place:
            if masks and self._mask_of(args[0]) is None:
                raise Untraceable(_SHAPE_VARIES)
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
            if self._mask_of(subject) is None and self.cells.varies(subject):
                return self._assertion(subject, caller)
            self._constant(subject, _BRANCHES)
        elif func in _VALUE_READERS:
            self._constant(subject, _READS)
        elif func in _CONSTRUCTORS:
            for part in _tensors([x for x in args if isinstance(x, list | tuple)]):
                self._constant(part, _READS)
        elif self._selected and isinstance(subject, Tensor) and self._mask_of(subject) is not None:
            attribute = getattr(getattr(func, "__self__", None), "__name__", "")
            if func in _SIZE_READERS or attribute == "shape":
                raise Untraceable(_SHAPE_VARIES)
        return None

    def _assertion(self, test: Tensor, caller: FrameType) -> bool:
        node, fails_if = int(self.cells.of(test).item()) >> 2, outcome_that_raises(caller)
        if fails_if is None or self.program.ops[node] != f"{'or' if fails_if else 'and'} over envs":
            raise Untraceable(_BRANCHES)
        (condition,) = self.program.args[node]
        file, line = caller.f_code.co_filename, caller.f_lineno
        source = linecache.getline(file, line).strip()
        message = f"A check of the scenario failed ({file}, line {line}): {source}"
        self.cells.forbid(
            np.array(4 * (condition if fails_if else self.program("not", condition))),
            BAD_ACTION if caller.f_code.co_name in ACTION_CHECKS else message,
        )
        return not fails_if

    def _constant(self, tensor: Tensor, complaint: str) -> Tensor:
        if self._mask_of(tensor) is not None or self.cells.varies(tensor):
            raise Untraceable(complaint)
        return tensor

    def _is_mask(self, indices: list[Tensor | None]) -> bool:
        only = indices[0] if len(indices) == 1 else None
        return only is not None and only.dtype is torch.bool and self.cells.varies(only)

    def _masked(self, name: str, bound: list[Any], masks: set[bytes]) -> Tensor:
        x, (mask,) = bound[:2]
        identity, rest = self.cells.of(mask).tobytes(), x.shape[mask.ndim :]
        if masks - {identity} or any(self._mask_of(y) is not None for y in (x, mask)):
            raise Untraceable(_SHAPE_VARIES)
        if name == "index":
            result = x.reshape(-1, *rest).clone()
            self.cells.write(result, self.cells.of(x))
            self._select(result, identity)
            return result
        _, _, values, accumulate = bound
        if accumulate or (not masks and values.ndim > len(rest) and len(values) != 1):
            raise Untraceable(_SHAPE_VARIES)
        cells = np.broadcast_to(self.cells.of(values), (mask.numel(), *rest)).reshape(x.shape)
        mask = mask.view(*mask.shape, *[1] * len(rest))
        self.cells.adopt(x)
        self.cells.write(x, self.cells.where(mask, cells, x))
        values = values.to(x.device).expand(mask.numel(), *rest).reshape(x.shape)
        return x.copy_(torch.where(mask, values, x))

    def _draw(self, func: Any, name: str, args: Any, kwargs: Any, bound: list[Any]) -> Tensor:
        named = dict(
            zip((argument.name for argument in func._schema.arguments), bound, strict=True)
        )
        if name in ("rand", "rand_like", "uniform"):
            method, limits = "uniform_", (named.get("from", 0.0), named.get("to", 1.0))
        elif name in ("randn", "randn_like", "normal"):
            method, limits = "normal_", (named.get("mean", 0.0), named.get("std", 1.0))
        elif name in ("randint", "randint_like"):
            method, limits = "random_", (named.get("low", 0), named["high"])
        else:
            raise Untraceable(f"it calls torch.{name}")
        if named.get("generator") is not None:
            raise Untraceable("it draws from a generator of its own")
        if _describe(func)[1]:
            self.cells.adopt(args[0])
        result = func(*args, **kwargs)
        if result.shape[:1] != (SMALL,):
            raise Untraceable("it draws one random value for the whole batch")
        cells = self._new_port(result)
        if any(isinstance(limit, Tensor) for limit in limits):
            if method != "normal_":
                raise Untraceable(f"it calls a form of torch.{name}")
            scaled = self.cells.apply("mul", cells.reshape(result.shape), limits[1])
            cells, limits = self.cells.apply("add", scaled, limits[0]), (0.0, 1.0)
        self.cells.write(result, cells)
        self.cells.check_integers(result)
        self.draws.append(Draw(self.inputs[-1], method, limits))
        return result

    def _new_port(self, tensor: Tensor) -> np.ndarray:
        self.inputs.append(Port(tuple(tensor.shape[1:]), tensor.dtype))
        return self._leaves(len(self.inputs) - 1, 0, tensor)

    def _leaves(self, port: int, start: int, tensor: Tensor) -> np.ndarray:
        columns = range(start, start + tensor.numel() // SMALL)
        nodes = [self.program.node("input", (port, column)) for column in columns]
        return 4 * np.array(nodes, np.int64) + _ENVS[:, None]

    def _select(self, tensor: Tensor, mask: bytes) -> None:
        storage = tensor.untyped_storage()
        self._selected[storage._cdata] = mask, storage

    def _mask_of(self, tensor: Tensor) -> bytes | None:
        entry = self._selected.get(tensor.untyped_storage()._cdata) if self._selected else None
        return entry and entry[0]


class _Dispatch(EagerMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._tracer.dispatch(func, args, kwargs or {})


class _PythonWatch(AllPairs):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType) -> Any:
        answer = self._tracer.inspect(func, args, caller)
        return func(*args, **kwargs) if answer is None else answer


@functools.cache
def _describe(func: Any) -> tuple[str, bool, bool, bool]:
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
