"""A CPU in the place of ``trl_marl.cuda``, which is as strict as a GPU."""

import ctypes
import shutil
import subprocess
import tempfile
import weakref
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trl_marl.cache import cached
from trl_marl.cuda import graphs, hardware, kernels
from trl_marl.envs.vmas.compiler import route
from trl_marl.envs.vmas.compiler.cuda_kernel import CudaKernel

UNARY = "fabs sqrt floor trunc rint sin cos tan asin acos atan tanh exp log log2 log10 log1p"
KEYWORDS = """
#define __global__
#define __device__
#define __noinline__
#define __launch_bounds__(threads)
static struct { unsigned x; } blockIdx, threadIdx;
static float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
static unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
static void atomicMax(int* place, int x) { if (x > *place) *place = x; }
struct Word { long long x; template <class T> operator T() const { return (T)x; } };
extern "C" float fmodf(float, float), powf(float, float), atan2f(float, float);
""" + "".join(f'extern "C" float {name}f(float);\n' for name in UNARY.split())
GRID = """
extern "C" void run_grid(unsigned blocks, unsigned threads, const Word* words) {{
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {name}({arguments});
}}
"""
HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def install(monkeypatch):
    """From here on, the CPU takes the CUDA route."""
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    monkeypatch.setattr(route, "back_end_for", lambda device_type: CudaKernel)
    monkeypatch.setattr(kernels, "launcher", launcher)
    monkeypatch.setattr(graphs, "are_for", lambda device: True)
    monkeypatch.setattr(graphs, "warming_up", lambda device: nullcontext())
    monkeypatch.setattr(graphs, "Captures", Captures)
    monkeypatch.setattr(hardware, "describe", lambda device: "a stand-in")
    monkeypatch.setattr(hardware, "total_memory", lambda device: 16 * 2**30)


@cache
def launcher(source, name, device):
    """Runs the very text of a CUDA kernel as C++, a thread at a time."""
    count = source.rpartition(f"{name}(")[2].partition(")")[0].count(",") + 1
    arguments = ", ".join(f"words[{i}]" for i in range(count))
    text = KEYWORDS + source + GRID.format(name=name, arguments=arguments)
    command = ["c++", "-O0", "-ffp-contract=off", "-shared", "-fPIC", "-xc++", "-", "-o"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.so")

        def build():
            subprocess.run([*command, path], input=text.encode(), check=True)
            return path.read_bytes()

        path.write_bytes(cached(f"{command}\n{text}", build))
        run = ctypes.CDLL(str(path)).run_grid

    def launch(blocks, threads, numbers, places):
        assert len(numbers) + len(places) == count
        run(blocks, threads, (ctypes.c_longlong * count)(*numbers, *places))

    return launch


class GraphError(RuntimeError):
    pass


class Address:
    """What a graph has of a tensor: where it was. That does not keep it there."""

    def __init__(self, x):
        self.storage, self.start = weakref.ref(x.untyped_storage()), x.untyped_storage().data_ptr()
        self.layout, self.dtype = (x.storage_offset(), x.shape, x.stride()), x.dtype

    def tensor(self):
        if (storage := self.storage()) is None or storage.data_ptr() != self.start:
            raise GraphError("a graph uses memory that has been freed")
        return torch.empty(0, dtype=self.dtype).set_(storage, *self.layout)


def as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


class NoConversions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            raise GraphError("the host reads a value during a capture")
        return func(*args, **(kwargs or {}))


class Capture(TorchDispatchMode):
    """It runs each operator to learn the result's shape, and ``forget`` takes that back."""

    def __init__(self, generators):
        super().__init__()
        self.calls, self.own, self.before = [], set(), {}
        self.generators = {x._cdata: (x, x.get_state()) for x in generators}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        values = tree_leaves((args, kwargs))
        tensors = [x for x in values if torch.is_tensor(x) and not x.is_meta]
        is_gather = func is torch.ops.aten.index.Tensor and torch.bool not in (
            x.dtype for x in tensors[1:]
        )
        if HOST_READS.intersection(func.tags) and not is_gather:
            raise GraphError(f"the host reads a value during a capture, through {func}")
        if func is torch.ops.aten.lift_fresh.default and args[0].ndim:
            raise GraphError("the host's memory is copied during a capture")
        if func.namespace != "aten" and func is not kernels.launch:
            raise GraphError(f"the Python of {func} would not run at a replay")
        if any(type(x) is torch.Generator and x._cdata not in self.generators for x in values):
            raise GraphError("a capture draws from a generator that is not registered")
        given = {x.untyped_storage() for x in tensors}
        for storage in given - self.own - self.before.keys():
            self.before[storage] = as_bytes(storage).clone()
        result = func(*args, **kwargs)
        results = [x for x in tree_leaves(result) if torch.is_tensor(x)]
        made = [None if x.untyped_storage() in given else Address(x) for x in results]
        self.own |= {x.untyped_storage() for x in results} - given
        if not func.is_view:
            noted = tree_map_only(Tensor, lambda x: x if x.is_meta else Address(x), (args, kwargs))
            self.calls.append((func, noted, made))
        return result

    def forget(self):
        while self.before:
            storage, content = self.before.popitem()
            as_bytes(storage).copy_(content)
        for storage in self.own:
            as_bytes(storage).fill_(255)
        for generator, state in self.generators.values():
            generator.set_state(state)

    def replay(self):
        for func, noted, made in self.calls:
            args, kwargs = tree_map_only(Address, Address.tensor, noted)
            with torch.enable_grad():  # The CPU's LSTM gives its workspace only so.
                results = filter(torch.is_tensor, tree_leaves(func(*args, **kwargs)))
            for address, x in zip(made, results, strict=True):
                if address:
                    address.tensor().copy_(x)


class Captures:
    #: How many graphs have been captured.
    count = 0

    def __init__(self, device, generators):
        self.generators = [torch.default_generator, *generators]

    def add(self, function):
        Captures.count += 1
        capture = Capture(self.generators)
        try:
            with NoConversions(), capture:
                function()
        finally:
            capture.forget()
        return capture.replay
