"""Write the tables from which ``driver.ll`` runs a list of passes, and call it."""

import ctypes
import platform
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from trl_marl import openmp
from trl_marl.learners.codegen import library
from trl_marl.learners.codegen.loops import Access, Loop

# COUNTERS: what an operand's address moves with.
TILE, SHARD, THREAD = range(3)
_REPEATS, _THREADS = 3, 6  # in a job

# Tells a core that it only waits, so that its other hardware thread gets the time.
_RELAX_X86 = """declare void @llvm.x86.sse2.pause()
define internal void @relax() { call void @llvm.x86.sse2.pause() ret void }"""
_RELAX = "define internal void @relax() { ret void }"


class Place(NamedTuple):
    """Where a buffer lies. Unless ``step`` is given, each operand has its own."""

    base: int
    offset: int
    counter: int = TILE
    step: int | None = None


class Entry(NamedTuple):
    loop: Loop
    operands: list[Access]


class Work(NamedTuple):
    """A pass that is ready to run. ``last`` is empty if the last tile is like the others."""

    tiles: int
    shards: int
    lists: tuple[list[Entry], list[Entry], list[Entry]]  # opening, body and last


class Job(NamedTuple):
    """Machine code that takes the address of ``words``, and returns 1 for an index out of range."""

    function: int
    words: array


def driver_source(machine: str) -> str:
    relax = _RELAX_X86 if machine in ("x86_64", "AMD64") else _RELAX
    return f"{Path(__file__).with_name('driver.ll').read_text()}\n{relax}"


@cache
def _replay() -> Callable[[int], int]:
    (address,) = library.load(driver_source(platform.machine()), ["replay"])
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(address)


def _address(words: array) -> int:
    return words.buffer_info()[0]


class Routine:
    """Passes that run in one call, on the addresses in ``bases``.

    Args:
        kernels: the address of each entry's kernel, in order. This takes its own from it.
        advances: by how much each base moves on from one repeat to the next.
    """

    def __init__(
        self,
        passes: Sequence[Work],
        places: Mapping[int, Place],
        kernels: Callable[[], int],
        bases: array,
        advances: array,
    ) -> None:
        self.most_threads = max(work.shards for work in passes)
        words, marks = array("q"), []
        for work in passes:
            spans = []
            for entries in work.lists:
                first = len(words)
                for entry in entries:
                    words.extend((kernels(), len(entry.operands)))
                    for x in entry.operands:
                        base, offset, counter, step = places[x.buffer]
                        words.extend((base, offset + x.offset, counter, step or x.step))
                spans.append((first, len(words)))
            marks.append([*spans[0], *spans[1], *spans[2 if work.lists[2] else 1]])
        table = array("q")
        for work, ends in zip(passes, marks, strict=True):
            table.extend((work.tiles, work.shards, *(_address(words) + 8 * end for end in ends)))
        job = [_address(bases), _address(table), len(passes), 1, _address(advances), len(bases), 1]
        self._job, self._replay = array("q", job + openmp.functions()), _replay()
        self._kept = words, table, bases, advances

    def __call__(self, threads: int, repeats: int = 1) -> None:
        self._job[_THREADS], self._job[_REPEATS] = min(threads, self.most_threads), repeats
        if self._replay(_address(self._job)):
            raise IndexError("An index is out of range in a compiled update.")

    def job(self, threads: int) -> Job:
        self._job[_THREADS], self._job[_REPEATS] = min(threads, self.most_threads), 1
        return Job(ctypes.cast(self._replay, ctypes.c_void_p).value or 0, self._job)  # type: ignore[arg-type]
