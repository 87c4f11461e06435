"""The back end for NVIDIA's GPUs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trl_marl.cuda import kernels
from trl_marl.envs.vmas.compiler.cuda_source import ENTRY, THREADS, CudaLanguage
from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.program import Graph, Untraceable


class CudaKernel(Kernel):
    """A call reads nothing from the device: a failed assertion waits there for ``raise_faults``."""

    lanes = THREADS
    stays_on_device = True
    most_unrolled = 20_000

    def __init__(self, graph: Graph, num_envs: int, device: torch.device) -> None:
        super().__init__(graph, num_envs, device)
        if any(port.reduced for port in graph.outputs):
            raise Untraceable("it needs an answer from the host, which only a CPU's kernel can get")
        emitter = self._emit(graph, CudaLanguage())
        try:
            self._number = kernels.load(emitter.source, ENTRY, device)
        except Exception as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise Untraceable(f"no CUDA kernel can be built for {device}: {cause}") from error
        self._records = torch.from_numpy(emitter.records).to(device)
        self._first_cells = emitter.first_cells().to(device)
        self._fault = torch.zeros((), dtype=torch.int32, device=device)
        self._cells: dict[int, Tensor] = {}  # by the length of a row

    def __call__(self, num_envs: int, rows: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
        if (stride := rows.shape[1]) not in self._cells:
            self._cells[stride] = self._first_cells.repeat(1, stride)
        outputs = [rows.new_empty(num_envs, *x.shape, dtype=x.dtype) for x in self.outputs]
        data = [self._cells[stride], rows, self._records, self._fault]
        data += [x.contiguous() for x in inputs] + outputs
        kernels.launch(self._number, -(-num_envs // THREADS), THREADS, [num_envs, stride], data)
        return outputs

    def raise_faults(self) -> None:
        if fault := int(self._fault):
            self._fault.zero_()
            self._raise(fault)
