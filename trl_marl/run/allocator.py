"""Keep freed memory in the process, so that a training step does not fault it in again."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """By default glibc hands each large tensor back, which costs more than its arithmetic."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that glibc allows.
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
