"""The cores and the memory that this process may use, which a job has less of than its node."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = [len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1]
    for group in _cgroups("cpu"):
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        words = [word for name in files for word in _words(group / name)]
        if len(words) == 2 and words[0].isdecimal():
            cores.append(math.ceil(int(words[0]) / int(words[1])))
    return min(cores)


def free_memory() -> int:
    """In bytes. Cached files count as free, since they give way."""
    free = [psutil.virtual_memory().available]
    for group in _cgroups("memory"):
        words = _words(group / "memory.stat")
        used = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        held = ("total_rss", "total_shmem") if "total_rss" in used else ("anon", "shmem")
        limits = (*_words(group / "memory.max"), *_words(group / "memory.limit_in_bytes"))
        free += [int(x) - sum(used.get(name, 0) for name in held) for x in limits if x.isdecimal()]
    return min(free)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, in version 1 or 2."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = Path(path.lstrip("/"))
                yield from (CGROUPS / controllers / part for part in (own, *own.parents))


def _words(file: Path) -> list[str]:
    return file.read_text().split() if os.access(file, os.R_OK) else []
