"""A part of a step as a kernel that works on the simulator's own tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trl_marl.envs.vmas import objects, state
from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.program import Graph, Untraceable
from trl_marl.envs.vmas.compiler.recorder import Recorder, Recording, Setup
from trl_marl.envs.vmas.compiler.schedule import drop_unread_inputs
from trl_marl.envs.vmas.compiler.steps import inexact_pair_test
from trl_marl.envs.vmas.compiler.wiring import Wiring
from trl_marl.envs.vmas.constants import Reading
from trl_marl.envs.vmas.guard import Guard, store_of
from trl_marl.envs.vmas.state import Path, State, spell
from trl_marl.envs.vmas.survey import SMALL, Slot, Survey


class Access:
    """Quick reads and writes of a simulator's slots, for as long as ``holds``."""

    def __init__(self, walk: State, reading: Reading, survey: Survey) -> None:
        self.reading, self.simulator = reading, walk.simulator
        self._homes: dict[Path, tuple[Any, Any]] = {}
        lasting = survey.without_scratch({slot.path: slot for slot in survey.slots})
        for path in [*(path for path, slot in lasting.items() if not slot.axis), *survey.scratch]:
            store = store_of(owner := walk.containers.get(path[:-1]))
            if isinstance(store, dict | list) and not callable(owner):
                self._homes[path] = store, objects.key_in(owner, path[-1])
        guarded = survey.without_scratch(walk.containers | walk.tensors).keys() - lasting.keys()
        walk.drop(lambda path: path not in guarded)
        self._guard = Guard(walk, survey.per_env, ())
        self._loose = self._guard.places(walk, [*lasting, *survey.scratch])
        #: About how many calls of torch cost as much as ``holds``.
        self.cost = 2 + (len(self._loose) + 4 * len(walk.containers)) // 50

    def holds(self) -> bool:
        """Whether the Python side is still that of the reading, but for its scratch."""
        return self._guard.intact_but_for(self._loose)

    def read(self, slot: Slot) -> Any:
        home = self._homes.get(slot.path)
        return home[0][home[1]] if home else slot.read(self.simulator)

    def write(self, slot: Slot, value: Tensor) -> None:
        if home := self._homes.get(slot.path):
            home[0][home[1]] = value
        else:
            slot.write(self.simulator, value)

    def holds_like(self, path: Path, form: Any) -> bool:
        """Whether a scratch attribute holds a container of some ``_form``."""
        store, key = self._homes.get(path, ({}, None))
        return _form(store.get(key)) == form

    def renew(self, path: Path, tensors: list[Tensor]) -> None:
        """Give that attribute a new container, with other tensors in it."""
        store, key = self._homes[path]
        old = store[key]
        store[key] = (
            dict(zip(old, tensors, strict=True)) if type(old) is dict else type(old)(tensors)
        )


def _form(thing: Any) -> Any:
    """The kind and the keys of a plain container of tensors alone; None for anything else."""
    if type(thing) not in (dict, list, tuple):
        return None
    held = thing if type(thing) is dict else dict(enumerate(thing))
    names = [getattr(key, "name", key) for key in held]
    return (type(thing), names) if all(isinstance(x, Tensor) for x in held.values()) else None


@dataclass
class Trace:
    """A part's graph, and how its code leaves the slots.

    Attributes:
        wiring: its ``writes`` are the outputs after those of the ``keys``: first the new values of
            the ``edited`` slots' tensors, then new tensors.
        sources: for each slot that gets another tensor, the output or the slot that it comes from,
            and the shape, strides and offset of one env's part if it is a view of that.
        renewed: for each scratch attribute that gets a new container, its form and its slots.
        calls: how many calls of torch it stands for.
    """

    graph: Graph
    wiring: Wiring
    edited: list[Slot]
    sources: dict[Slot, tuple[int | Slot, tuple[Any, ...] | None]]
    renewed: dict[Path, tuple[Any, list[Slot]]]
    calls: int

    @property
    def ports(self) -> int:
        return len(self.graph.inputs) + len(self.graph.outputs)


def trace_part(recorder: Recorder, survey: Survey, setup: Setup) -> Trace:
    recording = recorder.planned(lambda: recorder.record(setup))
    try:
        return _as_part(recorder, recording, survey, setup)
    finally:
        recorder.rewind()


def _as_part(recorder: Recorder, recording: Recording, survey: Survey, setup: Setup) -> Trace:
    tracer, slots = recording.tracer, list(recording.before)
    first = dict(zip(slots, recording.tensors, strict=True))
    last = {slot: slot.require(survey.small) for slot in slots}
    edited = [slot for slot in slots if slot.path in recording.edited]
    rebound = [slot for slot in slots if _layout(last[slot]) != _layout(first[slot])]
    renewed = {}
    for path in dict.fromkeys(x.path[:-1] for x in rebound if x.path[:-1] in survey.scratch):
        inside = [slot for slot in rebound if slot.path[:-1] == path and not slot.axis]
        if (form := _form(state.read(survey.small, path))) and len(form[1]) == len(inside):
            renewed[path] = form, inside
    written = {x.path: x for x in edited + [x for x in rebound if x.path[:-1] not in renewed]}
    if changing := [*recording.updates, *written.keys() - survey.without_scratch(written).keys()]:
        raise Untraceable(f"it changes {spell(changing[0])}, which keeps changing in Python")

    origins: dict[int, tuple[int | Slot, Tensor]] = {
        _layout(x)[0]: (s, x) for s, x in first.items()
    }
    fresh: list[Tensor] = []
    sources = {}
    for slot in sorted(rebound, key=lambda slot: -last[slot].numel()):
        tensor = last[slot]
        if (storage := _layout(tensor)[0]) not in origins:
            origins[storage] = len(edited) + len(fresh), tensor
            fresh.append(tensor)
        source, base = origins[storage]
        is_same = _layout(tensor) == _layout(base)
        sources[slot] = source, None if is_same else _view(slot, tensor, base, source)

    outputs = [*recording.leaves.values(), *(first[slot] for slot in edited), *fresh]
    graph = tracer.graph(outputs, {})
    recorder.require_exact(recording, graph, [])
    if inexact_pair_test(recorder, recording, setup):
        raise Untraceable("its use of world.collides depends on the other envs")
    reads = [slots[port] for port in drop_unread_inputs(graph, len(slots))]
    keys = list(recording.leaves)
    wiring = Wiring(reads, [*edited, *rebound], tracer.feeds, keys, plan=tracer.plan)
    return Trace(graph, wiring, edited, sources, renewed, tracer.calls)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.untyped_storage()._cdata, x.shape, x.stride(), x.storage_offset()


def _view(slot: Slot, x: Tensor, base: Tensor, source: int | Slot) -> tuple[Any, ...]:
    is_plain = base.is_contiguous() and not base.storage_offset() and len(base) == SMALL
    if not (is_plain and isinstance(source, int) and x.stride(0) == base.stride(0)):
        raise Untraceable(f"it makes {spell(slot.path)} a view of another tensor")
    return x.shape[1:], x.stride(), x.storage_offset()


class Part:
    def __init__(self, trace: Trace, compiled: Callable[[Graph], Kernel]) -> None:
        self._wiring, self._edited, self._sources = trace.wiring, trace.edited, trace.sources
        self._renewed = trace.renewed
        self._kernel = compiled(trace.graph)
        self._others = [slot for slot in self._wiring.reads if slot not in self._edited]
        self._rows = self._kernel.new_rows(0)

    def run(self, access: Access, given: Sequence[Tensor] = ()) -> Mapping[Any, Tensor] | None:
        """None if the slots are not as the trace found them, so that VMAS must run the part."""
        wiring, simulator, read = self._wiring, access.simulator, access.read
        inputs, targets = list(map(read, wiring.reads)), list(map(read, self._edited))
        for slot, x in zip([*wiring.reads, *self._edited], inputs + targets, strict=True):
            is_alike = isinstance(x, Tensor) and x.dtype is slot.dtype and x.shape[1:] == slot.shape
            if not is_alike or x.shape[0] != simulator.num_envs:
                return None
        if not all(access.holds_like(path, form) for path, (form, _) in self._renewed.items()):
            return None
        if targets:  # A write would reach the tensor's other names in the midst of the part.
            written = {x.untyped_storage()._cdata for x in targets}
            others = (read(slot).untyped_storage()._cdata for slot in self._others)
            if len(written) < len(targets) or not written.isdisjoint(others):
                return None
        values = access.reading.values
        outputs = wiring.call(self._kernel, simulator, values, self._rows, [*inputs, *given])
        results = outputs[len(wiring.keys) :]
        for target, value in zip(targets, results, strict=False):
            target.copy_(value)
        found = {}
        for slot, (source, view) in self._sources.items():
            x = results[source] if isinstance(source, int) else read(source)
            found[slot] = x.as_strided((x.shape[0], *view[0]), *view[1:]) if view else x
        for path, (_, slots) in self._renewed.items():
            access.renew(path, list(map(found.pop, slots)))
        for slot, x in found.items():
            access.write(slot, x)
        return dict(zip(wiring.keys, outputs, strict=False))
