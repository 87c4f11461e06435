"""The two figures behind the arithmetic limit, as one line of JSON.

python benchmarks/arithmetic.py            # the most float32 operations that all cores do in 1 s
python benchmarks/arithmetic.py NAME ...   # those in a frame's matrix products, by workload
"""

import ctypes
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils.flop_counter import FlopCounterMode

import trl_marl
from trl_marl.functional.gru import twice_differentiable
from trl_marl.functional.kernels import default_kernels
from trl_marl.learners.codegen import ir, library
from trl_marl.run.machine import choose_threads

CHAINS, ROUNDS = 12, 20_000_000  # Enough independent chains to keep every unit busy.


def peak():
    """Multiply-adds on full registers that touch no memory, on as many threads as a run takes."""
    function, lanes = ir.Function(), library.registers().lanes
    places = [range(4 * lanes * i, 4 * lanes * (i + 1), 4) for i in range(CHAINS + 1)]
    half, *starts = (function.load("%numbers", place, torch.float32) for place in places)
    ends = function.repeat(ROUNDS, lambda _, xs: [x.fma(half, half) for x in xs], starts)
    function.store("%numbers", places[0], sum(ends))
    head = [*function.declarations, "define void @spin(ptr %numbers) {", "entry:"]
    (address,) = library.load("\n".join([*head, *function.lines, "ret void }"]), ["spin"])
    spin, threads = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), choose_threads("auto")

    def seconds(pool):
        numbers, start = torch.full((threads, (CHAINS + 1) * lanes), 0.5), time.perf_counter()
        list(pool.map(spin, [row.data_ptr() for row in numbers]))
        return time.perf_counter() - start

    with ThreadPoolExecutor(threads) as pool:
        return 2 * lanes * CHAINS * ROUNDS * threads / min(seconds(pool) for _ in range(10))


def operations_in_a_frame(name):
    """As torch counts them in the second iteration of an eager run, collection included."""
    counter, frames = FlopCounterMode(display=False), []

    def after_iteration(row):
        frames.append(row["frames"])
        counter.__enter__() if len(frames) == 1 else counter.__exit__(None, None, None)
        return len(frames) == 2

    # The counter knows only torch's own operators.
    with tempfile.TemporaryDirectory() as out, default_kernels(), twice_differentiable():
        settings = {"preset": f"bench/{name}", "compile": False, "device": "cpu", "out": out}
        trl_marl.train(settings, after_iteration)
    return counter.get_total_flops() / (frames[1] - frames[0])


if __name__ == "__main__":
    names = sys.argv[1:]
    print(json.dumps({name: operations_in_a_frame(name) for name in names} if names else peak()))
