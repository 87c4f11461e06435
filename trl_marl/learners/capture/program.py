"""A recorded function, replayed without Python, autograd or allocation."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import count, groupby
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from trl_marl.learners.capture.blame import Uncompilable
from trl_marl.learners.capture.calls import SHAPED_LIKE, Call, View
from trl_marl.learners.capture.in_torch import InTorch
from trl_marl.learners.capture.planning import lay_out, needed_calls, split_constants
from trl_marl.learners.capture.recorder import dense_copy, record
from trl_marl.learners.codegen import library
from trl_marl.learners.codegen.driver import Job, Place, Routine, Work
from trl_marl.learners.codegen.ir import TYPES
from trl_marl.learners.codegen.lowering import Lowering
from trl_marl.learners.codegen.plan import Plan, make_plan
from trl_marl.openmp import usable_threads

# Every address is an offset from a base. These bases come first; the inputs, the outputs and the
# lasting tensors follow.
SCRATCH, CONSTANTS, FIRST_INPUT = range(3)

Moves = Mapping[UntypedStorage, tuple[UntypedStorage, int] | None]


class Program:
    """Does on the CPU what a CUDA graph does on a GPU: the same operations on the same memory.

    Each run of operations that ``codegen`` knows is one call, and torch does the others.
    ``function`` must not change its inputs. If a tensor that it closes over gets other memory,
    ``move`` must be told. Temporaries lie in ``scratch``, which programs that never run at the
    same time can share.
    """

    def __init__(self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> None:
        inputs = [dense_copy(x) for x in inputs]
        recorder, outputs = record(lambda *xs: list(map(dense_copy, function(*xs))), inputs)
        given = [recorder.view(x).buffer for x in inputs]
        if not {x.buffer for call in recorder.calls for x in call.changed}.isdisjoint(given):
            raise Uncompilable("it changes its batch in place")
        sizes, returned = dict(recorder.temporaries), [x.buffer for x in outputs]
        for buffer in returned:
            del sizes[buffer]  # Each call writes them straight to new tensors.
        once, always = split_constants(recorder.calls, sizes)
        always = needed_calls(always, sizes, used := set[int]())
        fixed = {x.buffer: sizes[x.buffer] for call in once for x in call.writes}
        once = needed_calls(once, sizes, set(used))

        outside = dict.fromkeys([*given, *returned, *recorder.lasting])
        self._places = {buffer: Place(FIRST_INPUT + i, 0) for i, buffer in enumerate(outside)}
        self._addresses = array("q", [0] * (FIRST_INPUT + len(outside)))
        self._advances = array("q", self._addresses)
        self._bases: dict[int, tuple[UntypedStorage, int]] = {}
        self._tensors: dict[int, list[tuple[Tensor, int, Tensor]]] = defaultdict(list)
        self._outputs = [torch.empty(x.like.shape, dtype=x.like.dtype) for x in outputs]
        self._first_lasting = FIRST_INPUT + len(given) + len(returned)

        uniform = self._work_out_constants(once, fixed, used)
        varying = {buffer: size for buffer, size in sizes.items() if buffer not in fixed}
        numbers = count(len(recorder.temporaries) + len(recorder.lasting))

        def new_buffer(size: int) -> int:
            varying[buffer := next(numbers)] = size
            return buffer

        statements = list(Lowering(new_buffer, uniform)(always))
        plan = make_plan(statements, varying, new_buffer, SCRATCH)
        self._places |= plan.places
        self._shared, self._private = plan.shared, plan.private
        self.in_torch = [stage for stage in plan.stages if isinstance(stage, Call)]
        self._stages = self._ready(plan)
        self._most_threads = max([1, *(x.shards for x in plan.stages if isinstance(x, Work))])

        self.scratch = UntypedStorage(0)
        self._bind(CONSTANTS, self._bases[CONSTANTS][0])
        for buffer, storage in recorder.lasting.items():
            if buffer not in given:
                self._bind(self._places[buffer].base, storage)
        self._places.clear()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        threads, outputs = self._prepare(), list(map(torch.empty_like, self._outputs))
        dense = [x.contiguous() for x in inputs]
        self._point_at(dense + outputs)
        self._run(threads)
        return outputs

    def bound(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[InTorch | Job]]:
        """New outputs, and stages that fill them from the very memory of contiguous ``inputs``.

        The caller runs the stages, as often as it likes, until it uses the program in another way.
        """
        threads, outputs = self._prepare(), list(map(torch.empty_like, self._outputs))
        self._point_at([*inputs, *outputs])
        return outputs, [x.job(threads) if isinstance(x, Routine) else x for x in self._stages]

    def repeat(self, times: int, inputs: Sequence[Tensor], stacked: Sequence[bool]) -> list[Tensor]:
        """The stacked outputs of so many calls. Each gets the next entry of a stacked input."""
        threads = self._prepare()
        outputs = [x.new_empty(times, *x.shape) for x in self._outputs]
        tensors = [x.contiguous() for x in inputs] + outputs
        moving = [*stacked, *[True] * len(outputs)]
        for base, (x, moves) in enumerate(zip(tensors, moving, strict=True), FIRST_INPUT):
            self._advances[base] = x.nbytes // times if moves else 0
        if len(self._stages) == 1 and isinstance(self._stages[0], Routine):
            self._point_at(tensors)
            self._stages[0](threads, times)
            return outputs
        for done in range(times):
            self._point_at(tensors, done)
            self._run(threads)
        return outputs

    def move(self, moves: Moves) -> bool:
        """Follow memory to its new storage, that many bytes further on; False if one is None."""
        lasting = [(i, *base) for i, base in self._bases.items() if i >= self._first_lasting]
        for base, storage, offset in lasting:
            if (target := moves.get(storage, (storage, 0))) is None:
                return False
            self._bind(base, target[0], offset + target[1])
        return True

    def _prepare(self) -> int:
        """The number of threads, with room in ``scratch`` for each."""
        threads = min(usable_threads(), self._most_threads)
        if self.scratch.nbytes() < (size := self._shared + threads * self._private):
            self.scratch.resize_(0)  # So that nothing is copied.
            self.scratch.resize_(size)
        if self._addresses[SCRATCH] != self.scratch.data_ptr() or SCRATCH not in self._bases:
            self._bind(SCRATCH, self.scratch)
        return threads

    def _point_at(self, tensors: Sequence[Tensor], repeats_done: int = 0) -> None:
        for base, x in enumerate(tensors, FIRST_INPUT):
            further = repeats_done * self._advances[base]
            self._addresses[base] = x.data_ptr() + further
            if base in self._tensors:
                start = int(x.storage_offset()) * x.element_size() + further
                self._bind(base, x.untyped_storage(), start)

    def _run(self, threads: int) -> None:
        for stage in self._stages:
            stage(threads)

    def _bind(self, base: int, storage: UntypedStorage, start: int = 0) -> None:
        self._bases[base] = storage, start
        self._addresses[base] = storage.data_ptr() + start
        for tensor, offset, like in self._tensors.get(base, ()):
            tensor.set_(storage, (start + offset) // like.element_size(), like.shape, like.stride())

    def _work_out_constants(
        self, calls: Sequence[Call], sizes: Mapping[int, int], used: set[int]
    ) -> Callable[[View], float | None]:
        """Returns a function for the one value of a tensor, if it is constant and has one."""
        steps = [[x.buffer for x in (*call.reads, *call.writes)] for call in calls]
        offsets, size = lay_out(steps, sizes, used)
        self._places |= {buffer: Place(CONSTANTS, offset) for buffer, offset in offsets.items()}
        stages = list(map(self._in_torch, calls))
        self._bind(CONSTANTS, storage := UntypedStorage(size))
        for stage in stages:
            stage(1)
        self._tensors.pop(CONSTANTS, None)

        @cache
        def uniform(x: View) -> float | None:
            like, start = x.like, (offsets[x.buffer] + x.offset) // x.like.element_size()
            values = torch.empty(0, dtype=like.dtype).set_(
                storage, start, like.shape, like.stride()
            )
            first = values[(0,) * values.ndim].item()
            alike = (values == first) & (values.signbit() == (math.copysign(1, first) < 0))
            return first if math.isfinite(first) and alike.all() else None

        return lambda x: uniform(x) if x.buffer in offsets and x.like.dtype in TYPES else None

    def _ready(self, plan: Plan) -> list[InTorch | Routine]:
        signatures = [library.signature_of(*entry) for entry in plan.entries()]
        kernels = iter(library.addresses(signatures)).__next__
        stages: list[InTorch | Routine] = []
        for kind, group in groupby(plan.stages, type):
            run: list[Any] = list(group)
            if kind is Call:
                stages += map(self._in_torch, run)
            else:
                tables = self._addresses, self._advances
                stages.append(Routine(run, self._places, kernels, *tables))
        return stages

    def _in_torch(self, call: Call) -> InTorch:
        named = {name: self._tensor(value) for name, value in call.kwargs}
        if call.op.overloadpacket in SHAPED_LIKE:
            args, named["device"] = [call.args[0].like, *call.args[1:]], "cpu"
        else:
            args = self._tensor(call.args)
        return InTorch(partial(call.op, *args, **named), self._tensor(call.results))

    def _tensor(self, x: Any) -> Any:
        """What stands for a recorded argument when torch is called."""
        if not isinstance(x, View):
            return [self._tensor(each) for each in x] if isinstance(x, tuple) else x
        place = self._places[x.buffer]
        tensor = torch.empty(0, dtype=x.like.dtype)
        self._tensors[place.base].append((tensor, place.offset + x.offset, x.like))
        return tensor
