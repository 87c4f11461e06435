"""A recorded function, replayed without Python, autograd or allocation."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from trl_marl.learners.capture import library
from trl_marl.learners.capture.blame import Uncompilable
from trl_marl.learners.capture.instructions import OPERANDS, Encoder, Instruction
from trl_marl.learners.capture.planning import lay_out, needed_calls, split_constants
from trl_marl.learners.capture.recorder import SHAPED_LIKE, Call, View, flattened, record

# Every address is an offset from a base. These bases come first; inputs and lasting tensors follow.
SCRATCH, CONSTANTS, NUMBERS, FIRST_INPUT = range(4)

Moves = Mapping[UntypedStorage, tuple[UntypedStorage, int] | None]


class Program:
    """Does on the CPU what a CUDA graph does on a GPU: the same operations on the same memory.

    Runs of operations that ``kernels.c`` knows are one call each, and torch does the others.
    ``function`` must not change its inputs. If a tensor that it closes over gets other memory,
    ``move`` must be told. Temporaries lie in ``scratch``, which programs that never run at the
    same time can share.
    """

    def __init__(self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> None:
        self._replay = library.load()
        inputs = [x.detach().clone(memory_format=torch.contiguous_format) for x in inputs]
        recorder, outputs = record(function, inputs)
        given = [recorder.view(x).buffer for x in inputs]
        sizes, returned = recorder.temporaries, {x.buffer for x in outputs}
        if not {x.buffer for call in recorder.calls for x in call.changed}.isdisjoint(given):
            raise Uncompilable("it changes its batch in place")
        once, always = split_constants(recorder.calls, sizes)
        always = needed_calls(always, sizes, used := set(returned))
        once = needed_calls(once, sizes, set(used))
        fixed = {x.buffer: sizes[x.buffer] for call in once for x in call.writes}
        constants, constants_size = lay_out(once, fixed, used)
        varying = {buffer: size for buffer, size in sizes.items() if buffer not in fixed}
        temporaries, self._scratch_size = lay_out(always, varying, returned)

        lasting = dict.fromkeys([*given, *recorder.lasting])
        self._places = {buffer: (FIRST_INPUT + i, 0) for i, buffer in enumerate(lasting)}
        self._places |= {buffer: (SCRATCH, offset) for buffer, offset in temporaries.items()}
        self._places |= {buffer: (CONSTANTS, offset) for buffer, offset in constants.items()}
        self._addresses = array("q", [0] * (FIRST_INPUT + len(lasting)))
        self._bases: dict[int, tuple[UntypedStorage, int]] = {}
        self._tensors: dict[int, list[tuple[Tensor, int, Tensor]]] = defaultdict(list)
        self._encoder = Encoder()
        self.in_torch: list[Call] = []
        self._outputs = [self._tensor(x) for x in outputs]
        prologue = self._stages(once)
        self.in_torch.clear()
        self._steps = self._stages(always)

        self.scratch = UntypedStorage(0)
        self._first_lasting = FIRST_INPUT + len(given)
        self._bind(CONSTANTS, UntypedStorage(constants_size))
        numbers = torch.tensor(self._encoder.numbers, dtype=torch.float32)
        self._bind(NUMBERS, numbers.untyped_storage())
        for buffer, storage in recorder.lasting.items():
            if buffer not in given:
                self._bind(self._places[buffer][0], storage)
        for stage in prologue:
            stage()
        self._places.clear()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if self.scratch.nbytes() < self._scratch_size:
            self.scratch.resize_(0)  # So that nothing is copied.
            self.scratch.resize_(self._scratch_size)
        if self._addresses[SCRATCH] != self.scratch.data_ptr() or SCRATCH not in self._bases:
            self._bind(SCRATCH, self.scratch)
        dense = [x.contiguous() for x in inputs]
        for base, x in enumerate(dense, FIRST_INPUT):
            self._addresses[base] = x.data_ptr()
            if base in self._tensors:
                self._bind(base, x.untyped_storage(), int(x.storage_offset()) * x.element_size())
        # No tensor here has a gradient. But only so does an LSTM keep what its backward pass needs.
        with torch.enable_grad():
            for stage in self._steps:
                stage()
        return [x.clone() for x in self._outputs]

    def move(self, moves: Moves) -> bool:
        """Follow memory to its new storage, that many bytes further on; False if one is None."""
        lasting = [(i, *base) for i, base in self._bases.items() if i >= self._first_lasting]
        for base, storage, offset in lasting:
            if (target := moves.get(storage, (storage, 0))) is None:
                return False
            self._bind(base, target[0], offset + target[1])
        return True

    def _bind(self, base: int, storage: UntypedStorage, start: int = 0) -> None:
        self._bases[base] = storage, start
        self._addresses[base] = storage.data_ptr() + start
        for tensor, offset, like in self._tensors.get(base, ()):
            tensor.set_(storage, (start + offset) // like.element_size(), like.shape, like.stride())

    def _tensor(self, x: Any) -> Any:
        """What stands for a recorded argument when torch is called."""
        if not isinstance(x, View):
            return [self._tensor(each) for each in x] if isinstance(x, tuple) else x
        base, offset = self._places[x.buffer]
        tensor = torch.empty(0, dtype=x.like.dtype)
        self._tensors[base].append((tensor, offset + x.offset, x.like))
        return tensor

    def _stages(self, calls: Iterable[Call]) -> list[Callable[[], object]]:
        stages: list[Callable[[], object]] = []
        encoded = ((call, self._encoder.encode(call)) for call in calls)
        for native, run in groupby(encoded, lambda pair: pair[1] is not None):
            if native:
                words = array("q")
                for _, instruction in run:
                    words.extend(self._words(instruction))  # type: ignore[arg-type]
                kept = (self._encoder.layouts, self._addresses, words)
                stages.append(partial(_call_kernels, self._replay, *kept))
                continue
            for call, _ in run:
                self.in_torch.append(call)
                named = {name: self._tensor(value) for name, value in call.kwargs}
                if call.op.overloadpacket in SHAPED_LIKE:
                    args, named["device"] = [call.args[0].like, *call.args[1:]], "cpu"
                else:
                    args = self._tensor(call.args)
                operation = partial(call.op, *args, **named)
                stages.append(partial(_call_torch, operation, self._tensor(call.results)))
        return stages

    def _words(self, instruction: Instruction) -> list[int]:
        words = [instruction.layout]
        for x in instruction.operands:
            if isinstance(x, View):
                base, offset = self._places[x.buffer]
                words += [base, offset + x.offset]
            else:
                words += [NUMBERS, x]
        return words + [0] * (1 + 2 * OPERANDS - len(words))


def _call_kernels(replay: Callable[..., int], *arrays: array) -> None:
    count = len(arrays[-1]) // (1 + 2 * OPERANDS)
    if replay(*(x.buffer_info()[0] for x in arrays), count, torch.get_num_threads()):
        raise IndexError("An index is out of range in a compiled update.")


def _call_torch(operation: partial[Any], places: Sequence[Tensor | None]) -> None:
    result = operation()
    values = [result] if isinstance(result, Tensor) else flattened(result)
    for place, value in zip(places, values, strict=True):
        if place is not None:
            if place.shape != value.shape:
                raise RuntimeError(
                    f"{operation.func} has changed the shape of its result, which a compiled "
                    "update cannot follow. Set compile=false."
                )
            place.copy_(value)
