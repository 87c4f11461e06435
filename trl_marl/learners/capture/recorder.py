"""Run a function once, and note every tensor operation that it makes."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from trl_marl.functional.kernels import default_kernels
from trl_marl.learners.capture.blame import Uncompilable
from trl_marl.learners.capture.calls import Call, View, all_arguments
from trl_marl.learners.capture.rehearsal import Rehearsal, Undo, is_on_meta, tensors_in
from trl_marl.learners.capture.rewrites import REWRITES

aten = torch.ops.aten
UNFILLED = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided}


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


def flattened(result: Any) -> list[Any]:
    if isinstance(result, list | tuple):
        return [x for part in result for x in flattened(part)]
    return [result]


def dense_copy(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


class Recorder(Rehearsal):
    """Keeps no temporary alive, so recording takes about as much memory as an eager step."""

    undo: Undo

    def __init__(self, device: torch.device, rewrites: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__(Undo(device))
        self._device, self._rewrites = device, rewrites
        self.on_host: set[int] = set()  # the buffers in the CPU's memory
        self.calls: list[Call] = []
        self.temporaries: dict[int, int] = {}  # the bytes of each buffer that the function makes
        self.lasting: dict[int, UntypedStorage] = {}  # the other buffers
        self._numbers: WeakKeyDictionary[UntypedStorage, int] = WeakKeyDictionary()
        self._likes: dict[Any, Tensor] = {}

    def view(self, x: Tensor) -> View:
        storage = x.untyped_storage()
        is_own = storage in self.made or storage in self.constants
        if x.device != self._device and not (x.is_cpu and is_own):
            raise Uncompilable(f"it mixes the devices {self._device} and {x.device}")
        if (buffer := self._numbers.get(storage)) is None:
            buffer = self._numbers[storage] = len(self.temporaries) + len(self.lasting)
        if x.is_cpu:
            self.on_host.add(buffer)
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
        if func in self._rewrites:
            with self:
                result = self._rewrites[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if _is_composite(func):
            with self:  # Inside a rewrite, composite operators arrive whole.
                return func.decompose(*args, **kwargs)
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
            arguments = all_arguments(op, args, kwargs)
            changed = tensors_in([arguments[i] for i in positions])
        if changed or any(results) or result is None:
            named = tuple((name, self._noted(value)) for name, value in kwargs.items())
            self.calls.append(Call(op, self._noted(args), named, results, self._noted(changed)))


def record(
    function: Callable[..., list[Tensor]],
    inputs: Sequence[Tensor],
    rewrites: Mapping[Any, Callable[..., Any]] = REWRITES,
) -> tuple[Recorder, list[View]]:
    """The recording and the outputs. No tensor from outside changes, and no number is drawn."""
    recorder = Recorder(inputs[0].device, rewrites)

    def run() -> list[Tensor]:
        with default_kernels(), recorder.active():
            return function(*inputs)

    return recorder, [recorder.view(x) for x in recorder.undo.attempt(run).outputs]
