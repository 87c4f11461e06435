"""Run a function once, and note every tensor operation that it makes."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from trl_marl.functional.kernels import default_kernels
from trl_marl.learners.capture.blame import Uncompilable
from trl_marl.learners.capture.rehearsal import Rehearsal, Undo, is_on_meta, tensors_in
from trl_marl.learners.capture.rewrites import REWRITES

aten = torch.ops.aten
UNFILLED = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided}
# These take only the shape and type of the tensor that they are given.
SHAPED_LIKE = {
    aten.ones_like,
    aten.zeros_like,
    aten.full_like,
    aten.new_ones,
    aten.new_zeros,
    aten.new_full,
}
REDUCTIONS = {aten.sum.dim_IntList, aten.amax.default, aten.amin.default, aten.argmax.default}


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
        return _arguments(self.op, self.args, dict(self.kwargs))

    @property
    def reads(self) -> list[View]:
        if self.op.overloadpacket in SHAPED_LIKE:
            return []
        return list(_views_in((*self.args, *(value for _, value in self.kwargs))))

    @property
    def writes(self) -> list[View]:
        return [x for x in (*self.results, *self.changed) if x is not None]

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


def _arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """All arguments in the order of the operator's schema, with defaults filled in."""
    return [*args, *(kwargs.get(name, default) for name, default in _defaults(op)[len(args) :])]


@cache
def _written_arguments(op: Any) -> list[int]:
    """Batch normalisation changes its running statistics, and its schema does not say so."""
    return [
        i
        for i, each in enumerate(op._schema.arguments)
        if (each.alias_info is not None and each.alias_info.is_write)
        or (each.name in ("running_mean", "running_var") and "backward" not in op.name())
    ]


@cache
def _is_composite(op: Any) -> bool:
    return op._can_decompose()


def _views_in(values: Sequence[Any]) -> Iterator[View]:
    for value in values:
        if isinstance(value, View):
            yield value
        elif isinstance(value, tuple):
            yield from _views_in(value)


def flattened(result: Any) -> list[Any]:
    if isinstance(result, list | tuple):
        return [x for part in result for x in flattened(part)]
    return [result]


class Recorder(Rehearsal):
    """Keeps no temporary alive, so recording takes about as much memory as an eager step."""

    def __init__(self, undo: Undo) -> None:
        super().__init__(undo)
        self.calls: list[Call] = []
        self.temporaries: dict[int, int] = {}  # the bytes of each buffer that the function makes
        self.lasting: dict[int, UntypedStorage] = {}  # the other buffers
        self._numbers: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._likes: dict[Any, Tensor] = {}

    def view(self, x: Tensor) -> View:
        if not x.is_cpu:
            raise Uncompilable(f"it mixes the CPU with the device {x.device}")
        storage = x.untyped_storage()
        if (buffer := self._numbers.get(storage)) is None:
            buffer = self._numbers[storage] = len(self.temporaries) + len(self.lasting)
        if storage in self.made:
            self.temporaries[buffer] = max(storage.nbytes(), self.temporaries.get(buffer, 0))
        else:
            self.lasting[buffer] = storage
        if (layout := (x.shape, x.stride(), x.dtype)) not in self._likes:
            self._likes[layout] = torch.empty_strided(*layout[:2], dtype=x.dtype, device="meta")
        return View(buffer, int(x.storage_offset()) * x.element_size(), self._likes[layout])

    def _noted(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(self._noted, value))
        return self.view(value) if isinstance(value, Tensor) else value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_on_meta(args, kwargs):
            return func(*args, **kwargs)
        if func is aten.lift_fresh.default:  # Its rewrite copies from it.
            self.constants.add(args[0].untyped_storage())
        if func in REWRITES:
            with self:
                result = REWRITES[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if _is_composite(func):
            with self:  # Inside a rewrite, composite operators arrive whole.
                return func.decompose(*args, **kwargs)
        if func in REDUCTIONS and args[0].dtype == torch.float32:
            with self:
                args = (args[0].contiguous(), *args[1:])
        result = self.perform(func, args, kwargs)
        only_layout = func.is_view or torch.Tag.inplace_view in func.tags
        if not (only_layout or func.overloadpacket in UNFILLED or func.namespace == "profiler"):
            self._note(func, args, kwargs, result)
        return result

    def _note(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        given = {x.untyped_storage() for x in tensors_in((*args, *kwargs.values()))}
        results = tuple(
            self.view(x) if isinstance(x, Tensor) and x.untyped_storage() not in given else None
            for x in flattened(result)
        )
        changed = []
        if positions := _written_arguments(op):
            arguments = _arguments(op, args, kwargs)
            changed = tensors_in([arguments[i] for i in positions])
        if changed or any(results) or result is None:
            named = tuple((name, self._noted(value)) for name, value in kwargs.items())
            self.calls.append(Call(op, self._noted(args), named, results, self._noted(changed)))


def record(
    function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]
) -> tuple[Recorder, list[View]]:
    """The recording and the outputs. No tensor from outside changes, and no number is drawn."""
    recorder = Recorder(Undo(torch.device("cpu")))

    def run() -> list[Tensor]:
        with default_kernels(), recorder.active():
            return function(*inputs)

    return recorder, [recorder.view(x) for x in recorder.undo.attempt(run).outputs]
