"""Decide which recorded operations are replayed, and where their tensors live."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from trl_marl.learners.capture.recorder import Call, storage_of


def needed_calls(
    calls: Sequence[Call], temporaries: Mapping[int, Tensor], outputs: Sequence[Tensor]
) -> list[Call]:
    """Without the calls whose results are never used, or are the same every time."""
    writes = Counter(storage_of(x) for call in calls for x in call.writes)
    constant: set[int] = set()
    varying = []
    for call in calls:
        written = set(map(storage_of, call.writes))
        same_inputs = set(map(storage_of, call.reads)) - written <= constant
        written_once = all(storage in temporaries and writes[storage] == 1 for storage in written)
        if same_inputs and written_once and not call.random:
            constant |= written
        else:
            varying.append(call)

    used, needed = set(map(storage_of, outputs)), []
    for call in reversed(varying):
        seen = (
            storage in used or storage not in temporaries
            for storage in map(storage_of, call.writes)
        )
        # A draw is kept even if unused, so that the random stream stays that of an eager run.
        if call.random or any(seen):
            used.update(map(storage_of, call.reads))
            needed.append(call)
    return needed[::-1]


class Memory:
    """Gives each temporary a buffer that an earlier one is done with, and so still cached."""

    def __init__(
        self, calls: Sequence[Call], temporaries: Mapping[int, Tensor], outputs: Sequence[Tensor]
    ) -> None:
        last_use = {storage_of(x): i for i, c in enumerate(calls) for x in (*c.reads, *c.writes)}
        last_use |= {storage_of(x): len(calls) for x in outputs}
        self.buffers: dict[int, torch.UntypedStorage] = {}
        free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)
        for i, call in enumerate(calls):
            for x in call.writes:
                if (storage := storage_of(x)) in temporaries and storage not in self.buffers:
                    spare = free[x.untyped_storage().nbytes()]
                    self.buffers[storage] = spare.pop() if spare else x.untyped_storage()
            for storage in dict.fromkeys(map(storage_of, (*call.reads, *call.writes))):
                if last_use[storage] == i and storage in self.buffers:
                    free[self.buffers[storage].nbytes()].append(self.buffers[storage])

    def place(self, x: Tensor) -> Tensor:
        """The tensor that stands for a recorded one during replay."""
        storage = self.buffers.get(storage_of(x), x.untyped_storage())
        return torch.empty(0, dtype=x.dtype).set_(storage, x.storage_offset(), x.shape, x.stride())
