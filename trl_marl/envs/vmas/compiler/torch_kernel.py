"""The back end for CUDA and other devices: the same graph through ``torch.compile``."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.program import ROWS, Graph, Program, Untraceable

_MOST_OPERATIONS = 12_000
_RENAMED = {"and": "logical_and", "or": "logical_or", "not": "logical_not", "select": "where"}


def _stage_module(
    program: Program,
    nodes: list[int],
    places: dict[int, tuple[int, int]],
    matrices: int,
    results: list[list[int]],
) -> fx.GraphModule:
    """A function of matrices ``[scalars, envs]``, the first of which only gives the batch size.

    ``places`` has the matrix and row of each node that it reads; each of ``results`` is stacked
    to a matrix.
    """
    graph = fx.Graph()
    sources = [graph.placeholder(f"matrix{i}") for i in range(matrices)]
    values: dict[int, fx.Node] = {}

    def call(name: str, *args: Any) -> fx.Node:
        return graph.call_function(getattr(torch, _RENAMED.get(name, name)), args)

    def value(node: int) -> fx.Node:
        if node not in values:
            if node in program.values:
                found = call("full_like", sources[0], float(program.values[node]))
            else:
                found = graph.call_method("select", (sources[places[node][0]], 0, places[node][1]))
            values[node] = call("ne", found, 0) if program.is_boolean[node] else found
        return values[node]

    for node in nodes:
        op, args = program.ops[node], [value(arg) for arg in program.args[node]]
        if op == "table":
            values[node] = call("stack", [graph.call_method("float", (x,)) for x in args])
        elif op == "pick":
            position = call("unsqueeze", graph.call_method("long", (args[1],)), 0)
            values[node] = call("squeeze", call("gather", args[0], 0, position), 0)
        elif op == "softplus_tail":
            values[node] = call("log1p", call("exp", call("neg", *args)))
        else:
            values[node] = call(op, *args)
    stacks = [[graph.call_method("float", (value(x),)) for x in result] for result in results]
    graph.output(tuple(call("stack", rows or [sources[0]]) for rows in stacks))
    return fx.GraphModule(torch.nn.Module(), graph)


class TorchKernel(Kernel):
    """Compiled for one batch size, and replayed as a CUDA graph on a GPU; eager for other sizes.

    A call reads nothing from the device: a failed assertion waits there for ``raise_faults``.
    """

    stays_on_device = True

    def __init__(self, graph: Graph, num_envs: int, device: torch.device) -> None:
        super().__init__(graph, num_envs, device)
        if self.size > _MOST_OPERATIONS:
            raise Untraceable(f"it takes over {_MOST_OPERATIONS:,} operations an env")
        if any(graph.program.ops[x] == "random" for s in self._schedule for x in s.nodes) or any(
            loop.busy is not None for loop in graph.program.loops
        ):
            raise Untraceable(
                "it loops on the state or draws under a mask, as only a CPU's kernel can"
            )
        self._num_envs = num_envs
        self._changed = torch.tensor(list(graph.updates), dtype=torch.int64, device=device)
        self._fault = torch.zeros((), device=device)
        self._captured: tuple[Any, list[Tensor], list[Tensor]] | None = None

        # Matrices: the batch size, the rows, the inputs, then the results of the stages so far.
        program, stages = graph.program, self._schedule
        for i, stage in enumerate(stages):  # A matrix cannot hand a table on: each makes its own.
            tables = {program.args[x][0] for x in stage.nodes if program.ops[x] == "pick"}
            nodes = [x for x in stage.nodes if program.ops[x] != "table"]
            stages[i] = replace(stage, nodes=sorted([*nodes, *tables]) if tables else nodes)
        places = {
            node: (1 if program.args[node][0] == ROWS else 2 + program.args[node][0], column)
            for node, op in enumerate(program.ops)
            if op == "input"
            for column in [program.args[node][1]]
        }
        matrices = 2 + len(graph.inputs)
        self._stages: list[tuple[fx.GraphModule, int]] = []
        for i, stage in enumerate(stages):
            later = stages[i + 1 :]
            if loop := stage.loop:
                places |= {x: (matrices - 1, row) for row, x in enumerate(stage.carries)}
            needed = {arg for s in later for node in s.nodes for arg in program.args[node]}
            needed |= {x for s in later if s.loop for x in s.loop.first.values()}
            needed |= {x for s in later if s.loop for x in s.loop.following.values()}
            needed.update(graph.roots)
            kept = [x for x in stage.nodes if x in needed and program.ops[x] != "table"]
            if not later:
                results = [*graph.results, list(graph.updates.values()), [graph.fault]]
            elif loop:
                results = [kept, [loop.following[carry] for carry in stage.carries]]
            else:
                assert later[0].loop is not None
                results = [kept, [later[0].loop.first[carry] for carry in later[0].carries]]
            module = _stage_module(program, stage.nodes, places, matrices, results)
            self._stages.append((module, loop.count if loop else 1))
            places |= {node: (matrices, row) for row, node in enumerate(kept)}
            matrices += 2
        self._compiled = [
            (torch.compile(module, fullgraph=True, dynamic=False), count)
            for module, count in self._stages
        ]

    def __call__(self, num_envs: int, rows: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        if num_envs != self._num_envs:
            return self._run(self._stages, rows, inputs)
        if self._device.type != "cuda":
            return self._run(self._compiled, rows, inputs)
        graph, arguments, outputs = self._captured or self._capture(rows, inputs)
        torch._foreach_copy_(arguments, [rows, *inputs])
        graph.replay()
        rows.copy_(arguments[0])
        return [output.clone() for output in outputs]

    def raise_faults(self) -> None:
        if fault := int(self._fault):
            self._fault.zero_()
            self._raise(fault)

    @torch.no_grad()
    def _run(
        self,
        stages: Sequence[tuple[Callable[..., Any], int]],
        rows: Tensor,
        inputs: Sequence[Tensor],
    ) -> list[Tensor]:
        num_envs = rows.shape[1]
        # Flat first: an axis of size one may have any stride, and each would be compiled anew.
        columns = [x.contiguous().view(-1).float().view(num_envs, -1).T for x in inputs]
        matrices = [rows.new_empty(num_envs), rows, *columns]
        for stage, count in stages:
            results = stage(*matrices)
            for _ in range(count - 1):
                matrices[-1] = results[-1]
                results = stage(*matrices)
            matrices += results
        *outputs, updates, fault = results
        rows.index_copy_(0, self._changed, updates[: len(self._changed)])
        torch.maximum(self._fault, fault.max(), out=self._fault)
        return [
            x.T.to(port.dtype).contiguous().view(num_envs, *port.shape)
            for x, port in zip(outputs, self.outputs, strict=True)
        ]

    def _capture(
        self, rows: Tensor, inputs: Sequence[Tensor]
    ) -> tuple[Any, list[Tensor], list[Tensor]]:
        """Random numbers are inputs, drawn outside the graph, so a replay cannot freeze them."""
        arguments = [x.detach().clone() for x in (rows, *inputs)]
        with torch.cuda.device(self._device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # Compiling and tuning must be over before a capture.
                self._run(self._compiled, arguments[0], arguments[1:])
            torch.cuda.current_stream().wait_stream(stream)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                outputs = self._run(self._compiled, arguments[0], arguments[1:])
        self._captured = graph, arguments, outputs
        return self._captured
