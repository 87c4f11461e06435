"""Run a function once, and note every tensor operation that it makes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trl_marl.errors import UsageError
from trl_marl.functional.kernels import default_kernels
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


def storage_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def tensors_in(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


@dataclass
class Call:
    """One operation. It makes ``results`` afresh, or changes ``changed`` in place."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[Tensor]
    changed: list[Tensor]

    @property
    def arguments(self) -> list[Any]:
        """All arguments in the order of the operator's schema, with defaults filled in."""
        rest = self.op._schema.arguments[len(self.args) :]
        return [*self.args, *(self.kwargs.get(each.name, each.default_value) for each in rest)]

    @property
    def reads(self) -> list[Tensor]:
        return [] if self.op.overloadpacket in SHAPED_LIKE else tensors_in((self.args, self.kwargs))

    @property
    def writes(self) -> list[Tensor]:
        return self.results + self.changed

    @property
    def random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.op.tags


def _host_read(what: Any) -> UsageError:
    return UsageError(
        f"A compiled update cannot read a tensor's values in Python, but it calls {what}. "
        "Keep the values in tensors, or set compile=false."
    )


class _NoConversions(TorchFunctionMode):
    """These never reach the dispatcher, so their results would be replayed as constants."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise _host_read(func.__name__)
        return func(*args, **(kwargs or {}))


class Recorder(TorchDispatchMode):
    """Keeps every tensor alive, so that an address names one storage for the whole recording."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.temporaries: dict[int, Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            by_position = func is aten.index.Tensor and all(
                index is None or index.dtype == torch.int64 for index in args[1]
            )
            if not by_position:
                raise _host_read(func)
        if func in REWRITES:
            with self:
                result = REWRITES[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        with self:
            # Inside a rewrite, composite operators arrive whole.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func in REDUCTIONS and args[0].dtype == torch.float32:
            with self:
                args = (args[0].contiguous(), *args[1:])
        return self._perform(Call(func, args, kwargs, [], []))

    def _perform(self, call: Call) -> Any:
        schema = call.op._schema
        for argument, value in zip(schema.arguments, call.arguments, strict=True):
            if argument.alias_info is not None and argument.alias_info.is_write:
                call.changed += tensors_in(value)
        if torch.Tag.inplace_view in call.op.tags:
            raise UsageError(f"A compiled update cannot reshape in place, as {call.op} does.")
        if any(storage_of(x) not in self.temporaries for x in call.changed if x.numel()):
            self.calls.append(call)  # Recording must leave weights and optimisers as they are.
            return call.changed[0] if schema.returns else None
        result = call.op(*call.args, **call.kwargs)
        given = {storage_of(x) for x in tensors_in((call.args, call.kwargs))}
        call.results = [x for x in tensors_in(result) if x.numel() and storage_of(x) not in given]
        self.temporaries.update((storage_of(x), x) for x in call.results)
        if call.writes and call.op.overloadpacket not in UNFILLED:
            call.results = [x for x in tensors_in(result) if not call.changed]
            self.calls.append(call)
        return result


def record(
    function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]
) -> tuple[Recorder, list[Tensor]]:
    """The recording and the outputs. No tensor from outside changes, and no number is drawn."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        default_kernels(),
        _NoConversions(),
        Recorder() as recorder,
    ):
        return recorder, function(*inputs)
