"""The CPU back end: SIMD machine code from LLVM, which needs no compiler on the machine."""

import ctypes
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import torch
from torch import Tensor

from trl_marl.cache import cached
from trl_marl.envs.vmas.compiler.emit import Emitter
from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.program import Graph

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3, *[ctypes.c_int64] * 2)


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
    """Runs on one thread, and raises a failed assertion in the step that fails it."""

    max_operations = 100_000

    def __init__(self, graph: Graph, num_envs: int, device: torch.device) -> None:
        super().__init__(graph, num_envs, device)
        target = host()
        self.lanes = 16 if "+avx512f" in target[2].split(",") else 8
        emitter = Emitter(graph, self.lanes)
        # The IR holds all that the scenario, its arguments and the libraries contribute.
        recipe = f"{llvm.llvm_version_info} {target}\n{emitter.ir}"
        code = cached(recipe, lambda: machine_code(emitter.ir, *target))
        self._loader = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(*target))
        self._loader.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._loader.finalize_object()
        self._code = code  # LLVM keeps pointers into it.
        self._entry = _ENTRY(self._loader.get_function_address("step"))
        self._cells = torch.zeros(
            emitter.cell_count, self.lanes, dtype=torch.float32, device=device
        )
        self._ports = (ctypes.c_void_p * (len(graph.inputs) + len(graph.outputs)))()
        self._examples: dict[int, list[Tensor]] = {}  # of the outputs, by the number of envs

    def __call__(self, num_envs: int, rows: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        inputs = [x.contiguous() for x in inputs]
        if num_envs not in self._examples:
            self._examples[num_envs] = [
                rows.new_empty(x.shape if x.reduced else (num_envs, *x.shape), dtype=x.dtype)
                for x in self.outputs
            ]
        outputs = list(map(torch.empty_like, self._examples[num_envs]))  # torch's quickest way
        self._ports[:] = list(map(Tensor.data_ptr, inputs + outputs))
        cells = self._cells.data_ptr()
        if fault := self._entry(self._ports, cells, rows.data_ptr(), rows.shape[1], num_envs):
            self._raise(fault)
        return outputs
