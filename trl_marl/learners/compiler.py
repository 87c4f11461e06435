"""Turn a function of tensors, with its side effects on weights, into one graph."""

import os
import shlex
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trl_marl.errors import UsageError
from trl_marl.learners.capture import Program

Graph = Callable[..., list[Tensor]]


def compile_function(function: Graph, inputs: Sequence[Tensor]) -> Graph:
    """Neither route changes a weight or draws a number until its result is called."""
    return Program(function, inputs) if inputs[0].is_cpu else torch_compile(function, inputs)


def trace(function: Graph, inputs: Sequence[Tensor]) -> torch.fx.GraphModule:
    """On fake tensors, which have no values to read and refuse to mix devices."""
    from torch.fx.experimental.proxy_tensor import make_fx

    # An input that is passed twice would be recorded as one.
    distinct = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
    with torch.enable_grad():
        return make_fx(function, tracing_mode="fake", _allow_non_fake_inputs=True)(*distinct)


def torch_compile(function: Graph, inputs: Sequence[Tensor]) -> Graph:
    """The traced graph through ``torch.compile``, with CUDA graphs on a GPU."""
    on_gpu = inputs[0].is_cuda
    # Torch's own generator keeps a compiled run's draws equal to an eager run's.
    options: dict[str, Any] = {"fallback_random": True, "triton.cudagraphs": on_gpu}
    compiled = torch.compile(
        trace(function, inputs), fullgraph=True, dynamic=False, options=options
    )

    @torch.no_grad()
    def run(*inputs: Tensor) -> list[Tensor]:
        if on_gpu:
            torch.compiler.cudagraph_mark_step_begin()
        # The next replay of a CUDA graph overwrites its outputs.
        return [x.clone() for x in compiled(*(x.contiguous() for x in inputs))]

    return run


def require_c_compiler() -> None:
    """For a GPU only: Triton builds its launchers with the host's, or with the one in ``CC``."""
    text = os.environ.get("CC", "").strip()
    try:
        names = [text, *shlex.split(text)[:1]] if text else ["cc", "gcc", "clang"]
    except ValueError:
        names = [text]
    if not any(map(shutil.which, names)):
        raise UsageError(
            "Compiling the learner for a GPU needs a C compiler, but "
            f"{f'CC={text} was not' if text else 'none was'} found. Install gcc or clang, name one "
            "in CC, or set compile=false."
        )
