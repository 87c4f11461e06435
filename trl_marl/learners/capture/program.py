"""A recorded function, replayed without Python, autograd or allocation."""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trl_marl.learners.capture import library
from trl_marl.learners.capture.instructions import Instruction, encode
from trl_marl.learners.capture.planning import Memory, needed_calls
from trl_marl.learners.capture.recorder import Call, record, tensors_in


class Program:
    """Does on the CPU what a CUDA graph does on a GPU: the same operations on the same memory.

    Runs of operations that ``kernels.c`` knows are one call each, and torch does the others.
    ``function`` must not change its inputs, and the tensors that it closes over must keep their
    memory: changing them in place is fine, assigning to ``.data`` is not.
    """

    def __init__(self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> None:
        self.replay = library.load()
        self.inputs = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
        self.copied = [(weakref.ref(x), x._version) for x in inputs]
        recorder, outputs = record(function, self.inputs)
        calls = needed_calls(recorder.calls, recorder.temporaries, outputs)
        memory = Memory(calls, recorder.temporaries, outputs)
        self.outputs = [memory.place(x) for x in outputs]
        self.in_torch: list[Call] = []
        self.stages: list[Callable[[], object]] = []

        placed = [
            Call(
                call.op,
                *tree_map_only(
                    Tensor, memory.place, (call.args, call.kwargs, call.results, call.changed)
                ),
            )
            for call in calls
        ]
        for native, run in groupby(
            ((call, encode(call)) for call in placed), lambda pair: pair[1] is not None
        ):
            if native:
                instructions = [instruction for _, instruction in run if instruction]
                words = torch.tensor([instruction.words() for instruction in instructions])
                self.stages.append(partial(self._replay, words, instructions))
            else:
                for call, _ in run:
                    self.in_torch.append(call)
                    self.stages.append(partial(_call_torch, call))

    def _replay(self, words: Tensor, instructions: Sequence[Instruction]) -> None:
        """``instructions`` keep alive the tensors whose addresses are in ``words``."""
        if self.replay(words.data_ptr(), len(instructions), torch.get_num_threads()):
            raise IndexError("An index is out of range in a compiled update.")

    @torch.no_grad()
    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        for i, x in enumerate(inputs):
            # A rollout is passed again with each of its minibatches.
            last, version = self.copied[i]
            if last() is not x or version != x._version:
                self.inputs[i].copy_(x)
                self.copied[i] = weakref.ref(x), x._version
        for stage in self.stages:
            stage()
        return [x.clone() for x in self.outputs]


def _call_torch(call: Call) -> None:
    result = call.op(*call.args, **call.kwargs)
    if call.results:
        values = [result] if isinstance(result, Tensor) else tensors_in(result)
        for place, value in zip(call.results, values, strict=True):
            place.copy_(value)
