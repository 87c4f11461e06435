"""Torch's own OpenMP threads, for our machine code: two pools would fight for the cores."""

import ctypes
from functools import cache

import torch


@cache
def functions() -> list[int]:
    """The addresses of GOMP_parallel, omp_get_thread_num and sched_yield; [] without OpenMP."""
    try:
        loaded = ctypes.CDLL(torch._C.__file__)
        found = [loaded.GOMP_parallel, loaded.omp_get_thread_num, loaded.sched_yield]
    except (OSError, AttributeError):
        return []
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found]


def usable_threads() -> int:
    return torch.get_num_threads() if functions() else 1
