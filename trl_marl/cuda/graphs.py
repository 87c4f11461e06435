"""Capture the work that a function gives a GPU, to repeat it with no Python."""

import gc
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch


def are_for(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def warming_up(device: torch.device) -> Iterator[None]:
    """Around a real run of what is to be captured, in which libraries set themselves up.

    Waiting for the GPU is an error here. In a capture it would leave torch's generators unusable.
    """
    before = torch.cuda.get_sync_debug_mode()
    with _on_own_stream(device), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


class Captures:
    """Graphs that share their temporary memory, and so must be replayed in the order of capture.

    Args:
        generators: all that they draw from. A replay advances them as a real run would.
    """

    def __init__(self, device: torch.device, generators: Iterable[torch.Generator]) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        self._generators = [x for x in generators if x.device.type == device.type]

    def add(self, function: Callable[[], object]) -> Callable[[], None]:
        """Call it while the GPU only takes notes. Returns what has the GPU do the work.

        The caller must keep every tensor that was there before, and that ``function`` used.
        """
        graph: Any = torch.cuda.CUDAGraph()
        with _on_own_stream(self._device), _without_collection():
            for generator in self._generators:
                graph.register_generator_state(generator)
            # Other threads, such as NCCL's and a logger's, may go on using CUDA.
            with torch.cuda.graph(graph, self._pool, _stream(self._device), "thread_local"):
                function()
        return graph.replay


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be captured."""
    return torch.cuda.Stream(device)


@contextmanager
def _on_own_stream(device: torch.device) -> Iterator[None]:
    torch.cuda.synchronize(device)
    try:
        with torch.cuda.device(device), torch.cuda.stream(_stream(device)):
            yield
    finally:
        torch.cuda.synchronize(device)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Destroying an old graph during a capture would break it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
