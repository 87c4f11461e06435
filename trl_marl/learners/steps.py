"""One step of an update, run as it is or as one compiled graph."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

# Scalars are named "group/metric"; any other tensor is keyed (group, name).
StepOutputs = dict[Any, Tensor]


@dataclass
class StepResult:
    names: tuple[str, ...]
    scalars: Tensor
    tensors: dict[tuple[str, str], Tensor]


def _pack(outputs: StepOutputs) -> StepResult:
    scalars = {
        key: value.detach().float() for key, value in outputs.items() if isinstance(key, str)
    }
    tensors = {key: value.detach() for key, value in outputs.items() if key not in scalars}
    stacked = torch.stack(list(scalars.values())) if scalars else torch.empty(0)
    return StepResult(tuple(scalars), stacked, tensors)


class Step:
    """Calls ``function(data, *tensors)``, which may change weights and optimisers in place.

    With ``compile``, the function is traced once per shape of its inputs: forward, backward,
    clipping, optimiser and targets become one graph of tensor operations for ``torch.compile``.
    Tracing sees through TensorDicts and Python, so the graph cannot break; a read on the host
    raises instead.
    """

    def __init__(self, function: Callable[..., StepOutputs], compile: bool) -> None:
        self.function, self.compile = function, compile
        self.graphs: dict[Any, Callable[..., StepResult]] = {}

    def __call__(self, data: TensorDictBase, *tensors: Tensor) -> StepResult:
        if not self.compile:
            with torch.enable_grad():
                return _pack(self.function(data, *tensors))
        names, leaves = zip(*data.items(True, True), strict=True)
        inputs = [x.contiguous() for x in (*leaves, *tensors)]
        signature = (names, data.batch_size, *(x.shape for x in tensors))
        if signature not in self.graphs:
            self.graphs[signature] = self._compile(data, inputs)
        return self.graphs[signature](*inputs)

    def trace(self, data: TensorDictBase, inputs: list[Tensor]) -> tuple[Any, StepResult]:
        """The graph from ``data``'s leaves and further tensors, and the names of its outputs."""
        from trl_marl.learners.compiler import trace

        names, layouts = list(data.keys(True, True)), []

        def flat(*inputs: Tensor) -> list[Tensor]:
            traced = data.copy().clear_device_()
            for name, leaf in zip(names, inputs, strict=False):
                traced.set(name, leaf)
            layouts.append(_pack(self.function(traced, *inputs[len(names) :])))
            return [layouts[0].scalars, *layouts[0].tensors.values()]

        return trace(flat, inputs), layouts[0]

    def _compile(self, data: TensorDictBase, inputs: list[Tensor]) -> Callable[..., StepResult]:
        from trl_marl.learners.compiler import compile_graph

        graph, layout = self.trace(data, inputs)
        compiled = compile_graph(graph, inputs[0].device)
        names, tensor_keys = layout.names, list(layout.tensors)

        def run(*inputs: Tensor) -> StepResult:
            scalars, *tensors = compiled(*inputs)
            return StepResult(names, scalars, dict(zip(tensor_keys, tensors, strict=True)))

        return run
