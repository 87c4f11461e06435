"""One step of an update, run as it is or as one compiled graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_marl.learners import compiler
from trl_marl.learners.compiler import Graph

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

    With ``compile``, the function runs once per shape of its inputs: forward, backward, clipping,
    optimiser and targets become one graph of tensor operations, which later calls replay. Tracing
    sees through TensorDicts and Python, so the graph cannot break; a read on the host raises.
    """

    def __init__(self, function: Callable[..., StepOutputs], compile: bool) -> None:
        self.function, self.compile = function, compile
        self.graphs: dict[Any, tuple[Graph, tuple[str, ...], list[tuple[str, str]]]] = {}

    def __call__(self, data: TensorDictBase, *tensors: Tensor) -> StepResult:
        if not self.compile:
            with torch.enable_grad():
                return _pack(self.function(data, *tensors))
        keys, leaves = zip(*data.items(True, True), strict=True)
        inputs = (*leaves, *tensors)
        signature = (keys, data.batch_size, *((x.shape, x.dtype) for x in inputs))
        if signature not in self.graphs:
            self.graphs[signature] = self._compile(data, keys, inputs)
        graph, names, tensor_keys = self.graphs[signature]
        scalars, *others = graph(*inputs)
        return StepResult(names, scalars, dict(zip(tensor_keys, others, strict=True)))

    def _compile(
        self, data: TensorDictBase, keys: Sequence[NestedKey], inputs: Sequence[Tensor]
    ) -> tuple[Graph, tuple[str, ...], list[tuple[str, str]]]:
        results = []

        def flat(*inputs: Tensor) -> list[Tensor]:
            traced = data.copy().clear_device_()
            for key, leaf in zip(keys, inputs, strict=False):
                traced.set(key, leaf)
            results.append(_pack(self.function(traced, *inputs[len(keys) :])))
            return [results[0].scalars, *results[0].tensors.values()]

        graph = compiler.compile_function(flat, inputs)
        return graph, results[0].names, list(results[0].tensors)
