"""A recorded function as a CUDA graph of torch's own kernels, which takes no time to build."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from trl_marl.cuda import graphs
from trl_marl.functional.gru import OPERATOR_BODIES
from trl_marl.learners.capture.blame import Uncompilable
from trl_marl.learners.capture.calls import SHAPED_LIKE, Call, View
from trl_marl.learners.capture.in_torch import InTorch
from trl_marl.learners.capture.planning import needed_calls, split_constants
from trl_marl.learners.capture.recorder import dense_copy, flattened, record

aten = torch.ops.aten
_LEAST_TERMS, _MOST_PARTS = 128, 512  # of one part of a long sum, and of the whole

#: Any tensor on each buffer's storage.
Memory = dict[int, Tensor]


def _in_parts(x: Tensor, y: Tensor) -> Tensor:
    """A weight's gradient is small and sums over all rows, which would busy only a few blocks."""
    (nets, height, terms), width = x.shape, y.shape[2]
    most = min(terms // max(height, width, _LEAST_TERMS), _MOST_PARTS)
    parts = max(n for n in range(1, most + 2) if terms % n == 0)
    if nets == 1 or parts < 8:  # For one matrix, cuBLAS splits the sum itself.
        return NotImplemented
    left, right = (z.reshape(nets * parts, terms // parts, -1) for z in (x.mT, y))
    return torch.bmm(left.mT, right).unflatten(0, (nets, parts)).sum(1)


_REWRITES: dict[Any, Callable[..., Any]] = {
    **OPERATOR_BODIES,
    aten.bmm.default: _in_parts,
    # What is done to a tensor made from Python data must not last.
    aten.lift_fresh.default: Tensor.clone,
}


class Graphed:
    """``function`` must not change its inputs, and the tensors that it uses must not move.

    A graph cannot hold a custom operator's Python, so it is cut there and the operator is called.

    Attributes:
        is_one_graph: whether it has no such cut.
    """

    def __init__(self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> None:
        self._inputs, self._device = list(map(dense_copy, inputs)), inputs[0].device
        recorder, self._results = record(function, self._inputs, _REWRITES)
        self._given = [recorder.view(x).buffer for x in self._inputs]
        if any(x.buffer in self._given for call in recorder.calls for x in call.changed):
            raise Uncompilable("it changes its batch in place")
        self._sizes, self._on_host = recorder.temporaries, recorder.on_host
        self._lasting: Memory = {
            buffer: torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            for buffer, storage in recorder.lasting.items()
        }
        literals = {buffer for buffer, x in recorder.lasting.items() if x in recorder.constants}
        once, always = split_constants(recorder.calls, self._sizes, literals)
        used = {x.buffer for x in self._results}
        self._calls = needed_calls(always, self._sizes, used)
        self._ending: dict[int, list[int]] = {}
        self._perform(needed_calls(once, self._sizes, used), self._lasting)
        self._ending = _last_uses(self._calls, {x.buffer for x in self._results})
        self.is_one_graph = all(map(_is_torchs, self._calls))

        def warm_up() -> list[Tensor]:
            with graphs.warming_up(self._device):
                return self.uncaptured(*self._inputs)

        generators = [generator for generator, _ in recorder.undo.generators.values()]
        recorder.undo.attempt(warm_up)
        self._outputs = recorder.undo.attempt(partial(self._capture, generators)).outputs

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        torch._foreach_copy_(self._inputs, inputs)
        for stage in self._stages:
            stage()
        return [x.clone() for x in self._outputs]  # The next replay overwrites them.

    @torch.no_grad()
    def repeat(self, times: int, inputs: Sequence[Tensor], stacked: Sequence[bool]) -> list[Tensor]:
        """As ``Program.repeat``. An input that is not stacked is copied only once."""
        outputs = [x.new_empty(times, *x.shape) for x in self._outputs]
        for i in range(times):
            for fixed, x, moves in zip(self._inputs, inputs, stacked, strict=True):
                if moves or not i:
                    fixed.copy_(x[i] if moves else x)
            for stage in self._stages:
                stage()
            torch._foreach_copy_([x[i] for x in outputs], self._outputs)
        return outputs

    def uncaptured(self, *inputs: Tensor) -> list[Tensor]:
        """The same by single calls of torch, which a larger graph can capture."""
        dense = (
            x if x.is_contiguous() and not x.storage_offset() else dense_copy(x) for x in inputs
        )
        memory = self._lasting | dict(zip(self._given, dense, strict=True))
        self._perform(self._calls, memory)
        return self._tensor(tuple(self._results), memory)

    def _capture(self, generators: list[torch.Generator]) -> list[Tensor]:
        captures, memory = graphs.Captures(self._device, generators), self._lasting.copy()
        self._stages: list[Callable[[], None]] = []
        for is_torchs, group in groupby(self._calls, _is_torchs):
            if is_torchs:
                self._stages.append(captures.add(partial(self._perform, list(group), memory)))
                self._stages[-1]()  # A custom operator that follows needs real values.
                continue
            for call in group:
                operation = self._operation(call, memory)
                self._stages.append(InTorch(operation, self._keep(call, operation(), memory)))
        return self._tensor(tuple(self._results), memory)

    def _perform(self, calls: Sequence[Call], memory: Memory) -> None:
        # No tensor here has a gradient. But only so does an LSTM keep what its backward pass needs.
        with torch.enable_grad():
            for call in calls:
                self._keep(call, self._operation(call, memory)(), memory)

    def _operation(self, call: Call, memory: Memory) -> partial[Any]:
        named = {name: self._tensor(value, memory) for name, value in call.kwargs}
        if call.op.overloadpacket not in SHAPED_LIKE:
            return partial(call.op, *self._tensor(call.args, memory), **named)
        named["device"] = self._device_of(call.writes[0])
        return partial(call.op, call.args[0].like, *call.args[1:], **named)

    def _keep(self, call: Call, result: Any, memory: Memory) -> list[Tensor | None]:
        """Note the tensors that a call has made, which are returned, and let go of spent ones."""
        results = zip(call.results, flattened(result), strict=True)
        made: list[Any] = [view and x for view, x in results]
        for view, x in zip(call.results, made, strict=True):
            if view is not None:
                if not _lies_as(x, view):
                    raise Uncompilable(f"{call.op} lays its result out in more than one way")
                memory[view.buffer] = x
        for buffer in self._ending.get(id(call), ()):
            memory.pop(buffer, None)
        return made

    def _tensor(self, x: Any, memory: Memory) -> Any:
        """What stands for a recorded argument."""
        if not isinstance(x, View):
            return [self._tensor(each, memory) for each in x] if isinstance(x, tuple) else x
        like, size = x.like, x.like.element_size()
        if (base := memory.get(x.buffer)) is None:  # It was made unfilled.
            count, device = -(-self._sizes[x.buffer] // size), self._device_of(x)
            base = memory[x.buffer] = torch.empty(count, dtype=like.dtype, device=device)
        if base.dtype != like.dtype:
            count = base.untyped_storage().nbytes() // size * size // base.element_size()
            if not count:
                return torch.empty_like(like, device=base.device)
            base = base.as_strided([count], [1], 0).view(like.dtype)
        return base.as_strided(like.shape, like.stride(), x.offset // size)

    def _device_of(self, x: View) -> torch.device:
        return torch.device("cpu") if x.buffer in self._on_host else self._device


def _is_torchs(call: Call) -> bool:
    return call.op.namespace == "aten"


def _lies_as(x: Tensor, view: View) -> bool:
    steps = zip(x.shape, x.stride(), view.like.stride(), strict=False)
    is_alike = x.storage_offset() * x.element_size() == view.offset and x.shape == view.like.shape
    return not x.numel() or (is_alike and all(size == 1 or a == b for size, a, b in steps))


def _last_uses(calls: Sequence[Call], kept: set[int]) -> dict[int, list[int]]:
    """By the id of a call, the buffers that nothing after it needs."""
    last = {x.buffer: call for call in calls for x in (*call.reads, *call.writes)}
    ending = defaultdict(list)
    for buffer in last.keys() - kept:
        ending[id(last[buffer])].append(buffer)
    return ending
