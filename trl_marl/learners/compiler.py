"""Trace a function with side effects into one graph, and compile that."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx


def trace(function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> GraphModule:
    """Record ``function`` on fake tensors, so that no weight changes and no number is drawn."""
    # An input that is passed twice would be recorded as one.
    distinct = [x.clone() for x in inputs]
    with torch.enable_grad():
        graph = make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*distinct)
    return graph


def compile_graph(graph: GraphModule, device: torch.device) -> Callable[..., list[Tensor]]:
    on_gpu = device.type == "cuda"
    # Torch's own generator keeps a compiled run's draws equal to an eager run's.
    options = {"fallback_random": True, "triton.cudagraphs": on_gpu}
    compiled = torch.compile(graph, fullgraph=True, dynamic=False, options=options)

    @torch.no_grad()
    def run(*inputs: Tensor) -> list[Tensor]:
        if not on_gpu:
            return compiled(*inputs)
        torch.compiler.cudagraph_mark_step_begin()
        # The next replay of a CUDA graph overwrites its outputs.
        return [x.clone() for x in compiled(*inputs)]

    return run
