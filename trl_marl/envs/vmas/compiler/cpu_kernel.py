"""The CPU back end: SIMD machine code from LLVM, which needs no compiler on the machine."""

import ctypes
import functools
import os
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs import tape
from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.llvm_source import LlvmLanguage
from trl_marl.envs.vmas.compiler.program import Graph
from trl_marl.machine_code import Library, host

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3)
_LINE = 16  # floats in a cache line
_OUTPUT_COST = 8  # in operations: an output is transposed, and goes to new memory
_LEAST_SHARE = 100_000  # operations on vectors that make it worth waking a thread


class CpuKernel(Kernel):
    """Shares a large batch among torch's number of threads, which changes no result.

    It raises a failed assertion in the step that fails it.
    """

    def __init__(self, graph: Graph, num_envs: int, device: torch.device) -> None:
        super().__init__(graph, num_envs, device)
        self.lanes = 16 if "+avx512f" in host()[2].split(",") else 8
        emitter = self._emit(graph, LlvmLanguage(self.lanes))
        # The IR holds all that the scenario, its arguments and the libraries contribute.
        self._library = Library(emitter.source)
        self._address = self._library.address("step")
        self._entry = _ENTRY(self._address)
        self._records = torch.from_numpy(emitter.records)
        cells = emitter.first_cells().repeat(1, self.lanes)
        self._work = self.size + graph.rows + _OUTPUT_COST * sum(map(len, graph.results))
        self._ports = ctypes.c_void_p * (len(graph.inputs) + len(graph.outputs))
        self._reduced = [i for i, port in enumerate(graph.outputs) if port.reduced]
        self._shares = [(cells, self._ports())]  # for each thread
        self._examples: dict[int, list[Tensor]] = {}  # of the outputs, by the number of envs

    def new_rows(self, num_envs: int) -> Tensor:
        """An odd number of cache lines long, or all rows would compete for a few of its sets."""
        return super().new_rows((-(-num_envs // _LINE) | 1) * _LINE)

    def new_outputs(self, num_envs: int, rows: Tensor) -> list[Tensor]:
        if num_envs not in self._examples:
            self._examples[num_envs] = [
                rows.new_empty(x.shape if x.reduced else (num_envs, *x.shape), dtype=x.dtype)
                for x in self.outputs
            ]
        return list(map(torch.empty_like, self._examples[num_envs]))  # torch's quickest way

    def __call__(self, num_envs: int, rows: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        return self.run_into(num_envs, rows, inputs, self.new_outputs(num_envs, rows))

    def run_into(
        self, num_envs: int, rows: Tensor, inputs: Sequence[Tensor], outputs: list[Tensor]
    ) -> list[Tensor]:
        """An output may be an input too."""
        inputs = [x.contiguous() for x in inputs]
        if (threads := self._threads(num_envs)) > 1:
            fault = self._run_shared(threads, num_envs, rows, inputs, outputs)
        else:
            fault = self._run(0, 0, num_envs, rows, inputs, outputs)
        if fault:
            self._raise(fault)
        return outputs

    def on_tape(
        self, num_envs: int, rows: Tensor, inputs: Sequence[Tensor], outputs: list[Tensor]
    ) -> list[tape.Call]:
        """``run_into``, for contiguous tensors."""

        def run(*_: int) -> None:
            self.run_into(num_envs, rows, inputs, outputs)

        if self._threads(num_envs) > 1:
            return [tape.Call(run)]
        ports = array("q", map(Tensor.data_ptr, [*inputs, *outputs]))
        arguments = ports, self._shares[0][0], rows, self._records, rows.shape[1], 0, num_envs
        least = [(outputs[i], torch.full_like(outputs[i], -np.inf)) for i in self._reduced]
        call = tape.Call(lambda _, fault: self._raise(fault), self._address, arguments)
        return [tape.copying(least), call._replace(keeps=(inputs, outputs))]

    def _threads(self, num_envs: int) -> int:
        blocks = -(-num_envs // self.lanes)
        return min(blocks * self._work // _LEAST_SHARE, blocks, torch.get_num_threads())

    def _run(
        self, share: int, begin: int, end: int, rows: Tensor, inputs: Any, outputs: list[Tensor]
    ) -> int:
        cells, ports = self._shares[share]
        for i in self._reduced:
            outputs[i].numpy().fill(-np.inf)
        ports[:] = list(map(Tensor.data_ptr, inputs + outputs))
        memory = cells.data_ptr(), rows.data_ptr(), self._records.data_ptr()
        return self._entry(ports, *memory, rows.shape[1], begin, end)

    def _run_shared(
        self, threads: int, num_envs: int, rows: Tensor, inputs: Any, outputs: list[Tensor]
    ) -> int:
        while len(self._shares) < threads:
            self._shares.append((self._shares[0][0].clone(), self._ports()))
        size = -(-num_envs // (threads * self.lanes)) * self.lanes
        jobs = [
            (share, begin, min(begin + size, num_envs), rows, inputs, list(outputs))
            for share, begin in enumerate(range(0, num_envs, size))
        ]
        for *_, own in jobs[1:]:
            for i in self._reduced:
                own[i] = torch.empty_like(own[i])
        others = [_workers(os.getpid()).submit(self._run, *job) for job in jobs[1:]]
        try:
            fault = self._run(*jobs[0])
        finally:
            wait(others)  # They write to tensors that an interrupt would free.
        for *_, own in jobs[1:]:
            for i in self._reduced:
                torch.maximum(outputs[i], own[i], out=outputs[i])
        return max(fault, *(other.result() for other in others))


@functools.cache
def _workers(process: int) -> ThreadPoolExecutor:
    """By process, since threads do not survive a fork."""
    return ThreadPoolExecutor(thread_name_prefix="vmas-kernel")
