"""Run a step for real, refuse what a recording could not repeat, and take its effects back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
import torch.nn.functional as F
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from trl_marl.functional.ranks import rehearsing
from trl_marl.learners.capture.allocator import release_freed_memory
from trl_marl.learners.capture.blame import Uncompilable
from trl_marl.learners.capture.readers import profiled

aten = torch.ops.aten
is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor  # by `vmap` or `grad`
# The notes that are taken meanwhile split the freed blocks, so that later tensors do not fit them.
BYTES_BETWEEN_RELEASES = 128 << 20
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new)
_TO_PYTHON = (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__)
_TO_NUMBER = (Tensor.item, Tensor.__float__, Tensor.__int__, Tensor.__bool__, Tensor.__index__)


def tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, list | tuple):
        return [x for value in values for x in tensors_in(value)]
    return []


def is_on_meta(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a call only handles placeholders, as a module has whose weights are swapped in."""
    tensors = tensors_in(args)
    if (device := kwargs.get("device")) is not None:
        return torch.device(device).type == "meta"
    return bool(tensors) and all(x.is_meta for x in tensors)


@dataclass
class Outcome:
    """What a run did: its outputs, the memory that it changed, and where it left the generators."""

    outputs: list[Tensor]
    written: dict[UntypedStorage, Tensor]
    streams: list[Tensor]


class Undo:
    """Copies of the memory and of the random generators that a step touches."""

    def __init__(self, device: torch.device) -> None:
        self.memory: dict[UntypedStorage, tuple[Tensor, Tensor]] = {}  # as it is, and as it was
        self.generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        self.keep_stream(torch.default_generator)
        if device.type == "cuda":
            self.keep_stream(torch.cuda.default_generators[device.index])

    def keep(self, x: Tensor) -> None:
        if (storage := x.untyped_storage()) not in self.memory:
            whole = torch.empty(0, dtype=x.dtype, device=x.device).set_(storage)
            self.memory[storage] = whole, whole.clone()

    def keep_stream(self, generator: Any) -> None:
        self.generators.setdefault(generator._cdata, (generator, generator.get_state()))

    def attempt(self, run: Callable[[], Sequence[Tensor]]) -> Outcome:
        """What ``run`` does. It leaves no trace in what was kept, and reaches no other rank."""
        try:
            with rehearsing():
                outputs = list(run())
            written = {
                storage: now.clone()
                for storage, (now, before) in self.memory.items()
                if not same_bytes(now, before)
            }
            return Outcome(outputs, written, [g.get_state() for g, _ in self.generators.values()])
        finally:
            for now, before in self.memory.values():
                if not same_bytes(now, before):  # Memory that is only read may be read-only.
                    now.copy_(before)
            for generator, state in self.generators.values():
                generator.set_state(state)


class Holder:
    """In an ``Undo``'s place, only keeps the memory alive. A graph holds nothing but addresses."""

    def __init__(self) -> None:
        self._memory: set[UntypedStorage] = set()

    def keep(self, x: Tensor) -> None:
        self._memory.add(x.untyped_storage())

    def keep_stream(self, generator: Any) -> None:
        pass


def same_bytes(a: Tensor, b: Tensor) -> bool:
    return torch.equal(*(x.contiguous().reshape(-1).view(torch.uint8) for x in (a, b)))


def _reads_values(how: Any) -> Uncompilable:
    return Uncompilable(f"it reads a tensor's values in Python, through {how}")


class _Conversions(TorchFunctionMode):
    """Some conversions never reach the dispatcher, so they would be replayed as constants."""

    def __init__(self, is_constant: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.is_constant = is_constant

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _TO_PYTHON or (func in _TO_NUMBER and not self.is_constant(args[0])):
            raise _reads_values(func.__name__.strip("_"))
        if func in _FROM_LISTS:
            lists = [x for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)]
            if tensors_in(lists):
                raise _reads_values(f"torch.{func.__name__} of a list, in place of torch.stack")
        # These two read values only to check them, which a recording can do by itself.
        if func is torch._is_all_true:
            torch._assert_async(args[0].all(), "A distribution got a value outside its support.")
            return True
        if func is F.one_hot and (hot := _one_hot(*args, **kwargs)) is not None:
            return hot
        return func(*args, **kwargs)


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor | None:
    if num_classes < 0:
        return None
    return input.new_zeros(*input.shape, num_classes).scatter_(-1, input.unsqueeze(-1), 1)


@cache
def _depends_on_values(op: Any) -> bool:
    """Whether the operator gives Python a number, or a tensor of a shape that varies."""
    if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags):
        return True
    numbers = any("Tensor" not in str(result.type) for result in op._schema.returns)
    return numbers and op.namespace not in ("aten", "prim", "profiler")


@cache
def _is_repeatable(op: Any) -> bool:
    """Whether equal arguments give an equal result."""
    return op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags


class Rehearsal(TorchDispatchMode):
    """Hands ``undo`` each tensor from outside the step, before its first use."""

    def __init__(self, undo: Undo | Holder) -> None:
        super().__init__()
        self.undo = undo
        self.made: WeakSet[UntypedStorage] = WeakSet()
        self.constants: WeakSet[UntypedStorage] = WeakSet()
        self._allocated = 0

    def is_constant(self, x: Tensor) -> bool:
        """Whether the step made it from Python's numbers alone, so that it is safe to read."""
        return (
            not is_wrapped(x)
            and x.layout == torch.strided
            and x.untyped_storage() in self.constants
        )

    @contextmanager
    def active(self) -> Iterator[None]:
        # On a GPU the backward pass would otherwise run in a thread that nothing listens to.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, torch.enable_grad(), _Conversions(self.is_constant), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.perform(func, args, kwargs or {})

    def perform(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_on_meta(args, kwargs):
            return op(*args, **kwargs)
        values = (*args, *kwargs.values())
        fixed = op is aten.lift_fresh.default or (
            _is_repeatable(op) and all(map(self.is_constant, tensors_in(values)))
        )
        if _depends_on_values(op) and not (fixed and op is aten._local_scalar_dense.default):
            if op is not aten.index.Tensor:
                raise _reads_values(op.overloadpacket.__name__.strip("_"))
            if any(
                index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1]
            ):
                raise _reads_values("indexing with a mask, in place of torch.where")
        if op.namespace == "c10d":
            raise Uncompilable("it calls torch.distributed")
        given = set()
        for x in tensors_in(values):
            if x.layout != torch.strided or x.is_nested or x.is_conj() or x.is_neg():
                raise Uncompilable(f"it gives {op} a sparse, nested or conjugate tensor")
            given.add(storage := x.untyped_storage())
            if storage not in self.made and op is not aten.lift_fresh.default:
                self.undo.keep(x)
        for value in values:
            if isinstance(value, torch.Generator):
                self.undo.keep_stream(value)
        if torch.Tag.inplace_view in op.tags and args[0].untyped_storage() not in self.made:
            raise Uncompilable(f"it reshapes a lasting tensor in place, with {op}")
        if op.namespace == "aten":
            result = op(*args, **kwargs)
        else:
            with profiled(None):  # A custom operator's Python runs at every replay too.
                result = op(*args, **kwargs)
        if not fixed and (op._schema.is_mutable or "batch_norm" in op.name()):
            self.constants -= given
        for x in tensors_in(result):
            if x.layout != torch.strided or x.is_nested:
                raise Uncompilable(f"it makes a sparse or nested tensor, with {op}")
            if x.untyped_storage() not in given or op is aten.lift_fresh.default:
                self.made.add(x.untyped_storage())
                if fixed:
                    self.constants.add(x.untyped_storage())
                self._allocated += x.untyped_storage().nbytes()
        if self._allocated > BYTES_BETWEEN_RELEASES:
            self._allocated = 0
            release_freed_memory()
        return result
