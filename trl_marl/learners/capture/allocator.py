"""Hand the memory of a rehearsal back, which the allocator would keep beside the replay's own."""

import ctypes
import platform


def release_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
