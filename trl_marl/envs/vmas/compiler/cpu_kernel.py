"""The CPU back end: SIMD machine code from LLVM, which needs no compiler on the machine."""

import ctypes
import functools
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import llvmlite.binding as llvm
import numpy as np
import torch
from torch import Tensor

from trl_marl.cache import cached
from trl_marl.envs.vmas.compiler.emit import Emitter
from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.program import Graph
from trl_marl.envs.vmas.compiler.rolling import RolledEmitter

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 4, *[ctypes.c_int64] * 3)
_MOST_UNROLLED = 40_000  # operations; a larger program is rolled
_LINE = 16  # floats in a cache line
_OUTPUT_COST = 8  # in operations: an output is transposed, and goes to new memory
_LEAST_SHARE = 100_000  # operations on vectors that make it worth waking a thread


def host() -> tuple[str, str, str]:
    """This machine's target triple, CPU and CPU features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on some systems; the CPU's name then implies them.
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def machine_code(ir: str, triple: str, cpu: str, features: str) -> bytes:
    module = llvm.parse_assembly(ir, llvm.create_context())
    module.triple = triple
    module.verify()
    return _machine(triple, cpu, features).emit_object(module)


def _machine(triple: str, cpu: str, features: str) -> Any:
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=1, jit=True)


class CpuKernel(Kernel):
    """Shares a large batch among torch's number of threads, which changes no result.

    It raises a failed assertion in the step that fails it.
    """

    def __init__(self, graph: Graph, num_envs: int, device: torch.device) -> None:
        super().__init__(graph, num_envs, device)
        target = host()
        self.lanes = 16 if "+avx512f" in target[2].split(",") else 8
        kind = RolledEmitter if self.size > _MOST_UNROLLED else Emitter
        emitter = kind(graph, self._schedule, self.lanes)
        del self._schedule
        # The IR holds all that the scenario, its arguments and the libraries contribute.
        recipe = f"{llvm.llvm_version_info} {target}\n{emitter.ir}"
        code = cached(recipe, lambda: machine_code(emitter.ir, *target))
        self._loader = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(*target))
        self._loader.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._loader.finalize_object()
        self._code = code  # LLVM keeps pointers into it.
        self._entry = _ENTRY(self._loader.get_function_address("step"))
        self._records = torch.from_numpy(emitter.records)
        cells = torch.zeros(emitter.cell_count, self.lanes, dtype=torch.float32, device=device)
        cells.numpy()[list(emitter.presets)] = np.array([*emitter.presets.values()])[:, None]
        self._work = self.size + graph.rows + _OUTPUT_COST * sum(map(len, graph.results))
        self._ports = ctypes.c_void_p * (len(graph.inputs) + len(graph.outputs))
        self._reduced = [i for i, port in enumerate(graph.outputs) if port.reduced]
        self._shares = [(cells, self._ports())]  # for each thread
        self._examples: dict[int, list[Tensor]] = {}  # of the outputs, by the number of envs

    def new_rows(self, num_envs: int) -> Tensor:
        """An odd number of cache lines long, or all rows would compete for a few of its sets."""
        return super().new_rows((-(-num_envs // _LINE) | 1) * _LINE)

    def __call__(self, num_envs: int, rows: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        inputs = [x.contiguous() for x in inputs]
        if num_envs not in self._examples:
            self._examples[num_envs] = [
                rows.new_empty(x.shape if x.reduced else (num_envs, *x.shape), dtype=x.dtype)
                for x in self.outputs
            ]
        outputs = list(map(torch.empty_like, self._examples[num_envs]))  # torch's quickest way
        blocks = -(-num_envs // self.lanes)
        threads = min(blocks * self._work // _LEAST_SHARE, blocks, torch.get_num_threads())
        if threads > 1:
            fault = self._run_shared(threads, num_envs, rows, inputs, outputs)
        else:
            fault = self._run(0, 0, num_envs, rows, inputs, outputs)
        if fault:
            self._raise(fault)
        return outputs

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
