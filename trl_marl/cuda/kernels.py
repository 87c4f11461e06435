"""Build CUDA C with NVRTC, and launch it in torch's stream."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from trl_marl.cache import cached
from trl_marl.errors import import_extra

#: Gets the number of blocks, the threads of a block, and the kernel's integers and addresses.
Launcher = Callable[[int, int, Sequence[int], Sequence[int]], None]

_launchers: list[Launcher] = []  # They are never unloaded, since a graph may still hold one.


def cubin(source: str, architecture: str) -> bytes:
    """Machine code for a GPU such as ``sm_90``. Building it needs no GPU, driver or compiler."""
    nvrtc = import_extra("cuda.bindings.nvrtc", "cuda")
    # A fused multiply-add would round otherwise than VMAS's two operations.
    options = [f"--gpu-architecture={architecture}".encode(), b"--fmad=false"]

    def build() -> bytes:
        program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
        try:
            if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
                log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
                _checked(nvrtc.nvrtcGetProgramLog(program, log))
                raise RuntimeError(log.decode().strip("\0\n"))
            code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
            _checked(nvrtc.nvrtcGetCUBIN(program, code))
            return bytes(code)
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    return cached(f"{nvrtc.nvrtcVersion()[1:]} {options}\n{source}", build)


def launcher(source: str, name: str, device: torch.device) -> Launcher:
    driver = import_extra("cuda.bindings.driver", "cuda")
    code = cubin(source, "sm_{}{}".format(*torch.cuda.get_device_capability(device)))
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # It makes the device's context the driver's present one.
        module = _checked(driver.cuModuleLoadData(code))
        function = _checked(driver.cuModuleGetFunction(module, name.encode()))

    def launch(blocks: int, threads: int, numbers: Sequence[int], places: Sequence[int]) -> None:
        types = (ctypes.c_longlong,) * len(numbers) + (ctypes.c_void_p,) * len(places)
        sizes, arguments = (blocks, 1, 1, threads, 1, 1), ((*numbers, *places), types)
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream().cuda_stream  # the capturing one, in a capture
            _checked(driver.cuLaunchKernel(function, *sizes, 0, stream, arguments, 0))

    return launch


@cache
def load(source: str, name: str, device: torch.device) -> int:
    """The number by which ``launch`` knows a ``__global__`` function."""
    _launchers.append(launcher(source, name, device))
    return len(_launchers) - 1


def _launch(kernel: int, blocks: int, threads: int, numbers: list[int], data: list[Tensor]) -> None:
    _launchers[kernel](blocks, threads, numbers, [x.data_ptr() for x in data])


def _checked(result: Sequence[Any]) -> Any:
    status, *values = result
    if status:
        raise RuntimeError(status.name)
    return values[0] if values else None


# An operator, so that whatever follows torch's calls sees which memory a kernel uses.
_library = torch.library.Library("trl_marl", "FRAGMENT")
_library.define(
    "launch(int kernel, int blocks, int threads, int[] numbers, Tensor(a!)[] data) -> ()"
)
_library.impl("launch", _launch, "CompositeExplicitAutograd")

#: Runs a kernel whose arguments are ``long long`` numbers, and then pointers to contiguous data.
launch = torch.ops.trl_marl.launch.default
