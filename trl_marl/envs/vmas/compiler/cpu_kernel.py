"""The CPU back end: SIMD machine code from LLVM, which needs no compiler on the machine."""

import ctypes
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trl_marl import openmp
from trl_marl.envs import tape
from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.llvm_source import LlvmLanguage
from trl_marl.envs.vmas.compiler.program import Graph
from trl_marl.machine_code import Library, host

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3)
_LINE = 16  # floats in a cache line
_OUTPUT_COST = 8  # in operations: an output is transposed, and goes to new memory
_LEAST_SHARE = 8_000  # operations on vectors that make it worth waking a thread
_SHARES_THAT_REPAY_A_PLAN = 6  # Outside a tape, Python makes one for each call.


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
        self._ports = (ctypes.c_void_p * (len(graph.inputs) + len(graph.outputs)))()
        self._reduced = [i for i, port in enumerate(graph.outputs) if port.reduced]
        self._cells = [cells]  # for each thread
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
        if self._threads(num_envs, _SHARES_THAT_REPAY_A_PLAN * _LEAST_SHARE) > 1:
            for call in self.on_tape(num_envs, rows, inputs, outputs):
                tape.make_once(call, 0)
            return outputs
        for i in self._reduced:
            outputs[i].numpy().fill(-np.inf)
        self._ports[:] = list(map(Tensor.data_ptr, inputs + outputs))
        memory = self._cells[0].data_ptr(), rows.data_ptr(), self._records.data_ptr()
        if fault := self._entry(self._ports, *memory, rows.shape[1], 0, num_envs):
            self._raise(fault)
        return outputs

    def on_tape(
        self, num_envs: int, rows: Tensor, inputs: Sequence[Tensor], outputs: list[Tensor]
    ) -> list[tape.Call]:
        """``run_into``, for contiguous tensors."""
        size = -(-num_envs // (self._threads(num_envs, _LEAST_SHARE) * self.lanes)) * self.lanes
        shares, least, merges = [], [], []
        for share, begin in enumerate(range(0, num_envs, size)):
            if share == len(self._cells):
                self._cells.append(self._cells[0].clone())
            own = list(outputs)
            for i in self._reduced:
                if share:
                    own[i] = torch.empty_like(own[i])
                    merges.append(tape.routine("keep_larger", outputs[i], own[i], own[i].numel()))
                least.append((own[i], torch.full_like(own[i], -np.inf)))
            ports = array("q", map(Tensor.data_ptr, [*inputs, *own]))
            end = min(begin + size, num_envs)
            arguments = ports, self._cells[share], rows, self._records, rows.shape[1], begin, end
            shares.append(tape.Call(self._fail, self._address, arguments, (inputs, own)))
        return [tape.copying(least), tape.together(shares), *merges]

    def _fail(self, step: int, fault: int) -> None:
        self._raise(fault)

    def _threads(self, num_envs: int, least: int) -> int:
        blocks = -(-num_envs // self.lanes)
        most = min(blocks, openmp.usable_threads(), tape.MOST_TOGETHER)
        return max(min(blocks * self._work // least, most), 1)
