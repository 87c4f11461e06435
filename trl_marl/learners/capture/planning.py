"""Decide which recorded operations are replayed, and where their tensors live."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from trl_marl.learners.capture.calls import Call

ALIGNMENT = 64  # as torch's allocator has it


def split_constants(
    calls: Sequence[Call], temporaries: Collection[int], literals: Iterable[int] = ()
) -> tuple[list[Call], list[Call]]:
    """The calls whose results never vary, given that ``literals`` do not, and the others."""
    writes = Counter(x.buffer for call in calls for x in call.writes)
    buffers = set(literals)
    constant, varying = [], []
    for call in calls:
        written = {x.buffer for x in call.writes}
        same_inputs = {x.buffer for x in call.reads} - written <= buffers
        written_once = all(buffer in temporaries and writes[buffer] == 1 for buffer in written)
        if same_inputs and written_once and not call.has_effect:
            buffers |= written
            constant.append(call)
        else:
            varying.append(call)
    return constant, varying


def needed_calls(calls: Sequence[Call], temporaries: Collection[int], used: set[int]) -> list[Call]:
    """Without the calls whose results are never used. ``used`` gains what the others read."""
    needed = []
    for call in reversed(calls):
        if call.has_effect or any(
            x.like.numel() and (x.buffer in used or x.buffer not in temporaries)
            for x in call.writes
        ):
            used.update(x.buffer for x in call.reads)
            needed.append(call)
    return needed[::-1]


def lay_out(
    steps: Sequence[Iterable[int]], sizes: Mapping[int, int], kept: Collection[int] = ()
) -> tuple[dict[int, int], int]:
    """An offset in one block for each buffer in ``sizes`` that is used, and the block's size.

    ``steps`` has the buffers that are used at each time. A buffer takes the first gap that earlier
    ones have left, which is likely to be still cached. Those in ``kept`` stay to the end.
    """
    first, last = defaultdict(list), {}
    for i, used in enumerate(steps):
        for buffer in used:
            if buffer in sizes:
                if buffer not in last:
                    first[i].append(buffer)
                last[buffer] = i
    first[len(steps)] = [
        buffer for buffer in sorted(kept) if buffer in sizes and buffer not in last
    ]
    ending = defaultdict(list)
    for buffer, i in last.items():
        if buffer not in kept:
            ending[i].append(buffer)

    block, offsets = _Block(), {}
    for i in range(len(steps) + 1):
        for buffer in first.pop(i, ()):
            offsets[buffer] = block.take(_aligned(sizes[buffer]))
        for buffer in ending.pop(i, ()):
            block.give_back(offsets[buffer], _aligned(sizes[buffer]))
    return offsets, block.size


def _aligned(size: int) -> int:
    return max(-(-size // ALIGNMENT), 1) * ALIGNMENT


class _Block:
    def __init__(self) -> None:
        self.size = 0
        self.gaps: list[tuple[int, int]] = []  # each one's start and end, in order

    def take(self, size: int) -> int:
        for i, (start, end) in enumerate(self.gaps):
            if end - start >= size or end == self.size:
                self.gaps[i : i + 1] = [(start + size, end)] if start + size < end else []
                self.size = max(self.size, start + size)
                return start
        self.size += size
        return self.size - size

    def give_back(self, start: int, size: int) -> None:
        end = start + size
        i = bisect_left(self.gaps, (start, end))
        if i < len(self.gaps) and self.gaps[i][0] == end:
            end = self.gaps.pop(i)[1]
        if i and self.gaps[i - 1][1] == start:
            i -= 1
            start = self.gaps.pop(i)[0]
        self.gaps.insert(i, (start, end))
