"""Learn, on two spare simulators, where a scenario keeps its state and how it resets."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trl_marl.envs.vmas import state
from trl_marl.envs.vmas.simulator import Blueprint, Leaves, Simulator, spare
from trl_marl.envs.vmas.state import Path, State, spell
from trl_marl.errors import RunError

SMALL, LARGE = 2, 61  # An axis is the env axis if it has both sizes, each in its simulator.


class EagerMode(TorchDispatchMode):
    """A dispatch mode that does not import TorchDynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@dataclass(frozen=True)
class Slot:
    """A place that holds a tensor with an env axis; ``shape`` is that of one env's part."""

    path: Path
    axis: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __hash__(self) -> int:
        return hash(self.path)

    def read(self, simulator: Simulator) -> Tensor | None:
        """The tensor, env axis first; None while the simulator has not made it."""
        value = state.read(simulator, self.path)
        if not isinstance(value, Tensor):
            return None
        return value.movedim(self.axis, 0) if self.axis else value

    def require(self, simulator: Simulator) -> Tensor:
        value = self.read(simulator)
        if value is None:
            raise RunError(f"The scenario no longer holds a tensor at {spell(self.path)}.")
        return value

    def write(self, simulator: Simulator, value: Tensor, in_place: bool = False) -> None:
        """Writing in place also reaches the other names that the scenario has for the tensor."""
        present = self.read(simulator) if in_place else None
        if present is not None and (0 not in present.stride() or simulator.num_envs == 1):
            present.copy_(value)
        else:
            state.write(simulator, self.path, value.movedim(0, self.axis) if self.axis else value)


class _Writes:
    """Which tensors and containers an action replaces, and which tensors it changes in place."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self.replaced: set[Path] = set()
        self.in_place: set[Path] = set()

    def __enter__(self) -> "_Writes":
        walk = State(self._simulator)
        self._before = {p: (t, t._version) for p, t in walk.tensors.items()}
        self._containers = walk.containers
        return self

    def __exit__(self, *_: object) -> None:
        walk = State(self._simulator)
        after = walk.tensors
        for path, (tensor, version) in self._before.items():
            if after.get(path) is not tensor:
                self.replaced.add(path)
            if tensor._version != version:
                self.in_place.add(path)
        self.aliases = walk.aliases()
        self.rebuilt = [p for p, x in self._containers.items() if walk.containers.get(p) is not x]


class _Draws(EagerMode):
    """Notes any draw without a part for each of ``LARGE`` envs."""

    shared = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags and result.numel() % LARGE:
            self.shared = True
        return result


class Survey:
    """What a scenario's steps and resets were seen to do to its state.

    That can rule a fast path out. Only a trace can show that one is safe.

    Attributes:
        slots: the tensors with an env axis, once a step has made them all.
        per_env: their paths, and those of numbers that follow the number of envs.
        made_by_step: slots that are empty until the first step, or that a reset drops.
        step_changes: the paths outside the slots that a step changes.
        reset_changes: the same for a reset, without the counters.
        counters: the Python numbers that a step changes, or that count resets.
        scratch: attributes that a reset changes, and that no step reads before it sets them.
        irregular: why the slots are not all of the envs' state, or None.
        unsteady: why a step is more than a function of the slots and counters, or None.
        shares_draws: whether a reset chooses one value for the whole batch.
        own_resets: why only VMAS's own reset can restart an env, or None.
        restarted: the slots that a reset writes to.
        steady: the slots that nothing writes to, and that are the same in all envs.
        aliases: sets of paths that share memory after a step or after a reset.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        self.small, self.large = spare(blueprint, SMALL), spare(blueprint, LARGE)
        self._batches: dict[int, Simulator] = {}
        self.generator = torch.Generator().manual_seed(0)
        with blueprint.file.blamed("fails in its step"):
            unstepped = State(self.large).tensors
            plan_info(self.large)
            self._new_side = _first_side(State(self.small))
            self.warm(self.small)
            irregular = self._find_slots()
            stepped = State(self.small)
            self._stepped = stepped.snapshot(), stepped, self.python_side(self.small)
            before = self.python_side(self.large)
            with _Writes(self.large) as self.step_writes:
                self.example = self.warm(self.large)
        late = [slot for slot in self.slots if slot.path not in unstepped]
        self.made_by_step = [slot for slot in late if slot.path[0] == "world"][:1]
        hidden = State(self.large).hidden
        self.unsteady = irregular or (
            f"{spell(hidden[0])} holds state that cannot be read" if hidden else None
        )
        self.step_changes = differences(before, self.python_side(self.large))
        self.counters = [path for path in self.step_changes if self._is_number(path, before)]
        self.scratch: set[Path] = set()
        self.irregular = self.unsteady
        if changed := [path for path in self.step_changes if path not in self.counters]:
            name = spell(changed[0])
            self.unsteady = f"a step changes {name}, which is not a tensor with an env axis"
        with blueprint.file.blamed("fails in its reset"):
            self._study_resets()

    def batch(self, num_envs: int) -> Simulator:
        """A spare simulator of the size that is in use."""
        if num_envs not in self._batches:
            self._batches[num_envs] = spare(self.small.blueprint, num_envs)
        return self._batches[num_envs]

    def warm(self, simulator: Simulator) -> Leaves:
        """Step at random: some tensors first appear in a step."""
        return simulator.step(simulator.random_actions(self.generator))

    def after_first_step(self, simulator: Simulator) -> None:
        """Give the small simulator the Python side that a new one has after its first step."""
        is_known = _first_side(State(simulator), self.per_env) == {
            path: value for path, value in self._new_side.items() if path not in self.per_env
        }
        if not (is_known and self.python_side(self.small) == self._stepped[2]):
            self.copy_python_side(simulator, self.small)
            self.warm(self.small)

    def imitate_step(self, simulator: Simulator) -> None:
        """Give it copies of the small one's tensors after a step, sharing memory as those do."""
        snapshot, walk, _ = self._stepped
        tensors = [(slot.axis, walk.tensors.get(slot.path)) for slot in self.slots]
        if self.irregular or not all(
            x is not None and not axis and _is_in_rows(x) for axis, x in tensors
        ):
            self.warm(simulator)
            return
        present, grown = State(simulator), dict[int, Tensor]()
        numbers = {path: value for path, value in present.leaves() if path in self.per_env}
        rows = torch.arange(simulator.num_envs, device=simulator.blueprint.device) % SMALL

        def adapt(path: Path, x: Any) -> Any:
            if path not in self.per_env or not isinstance(x, Tensor):
                return numbers.get(path, x)
            if (key := x.untyped_storage()._cdata) not in grown:
                grown[key] = x.as_strided((SMALL, x.stride(0)), (x.stride(0), 1), 0)[rows]
            return grown[key].as_strided((len(rows), *x.shape[1:]), x.stride(), x.storage_offset())

        present.restore(snapshot, walk, adapt)

    def python_side(self, simulator: Simulator) -> dict[Path, Any]:
        return State(simulator).python_side(self.per_env)

    def without_scratch(self, side: dict[Path, Any]) -> dict[Path, Any]:
        for size in {len(path) for path in self.scratch}:
            side = {path: x for path, x in side.items() if path[:size] not in self.scratch}
        return side

    def _is_number(self, path: Path, before: dict[Path, Any]) -> bool:
        """Whether a path holds a Python number, and held one ``before``."""
        was_one = str(before.get(path)).lstrip("-")[:1].isdigit()
        return was_one and type(state.read(self.large, path)) in (int, float)

    def copy_python_side(self, source: Simulator, target: Simulator) -> None:
        """Make ``target`` agree with a simulator of another size in all but its envs' state."""
        original = State(source)
        snapshot = original.snapshot()
        present = State(target)
        kept = {path: value for path, value in present.leaves() if path in self.per_env}
        axes = {slot.path: slot.axis for slot in self.slots}
        rows = torch.arange(target.num_envs, device=target.blueprint.device) % source.num_envs

        def adapt(path: Path, value: Any) -> Any:
            if path in kept and _is_like(value, kept[path]):
                return kept[path]
            is_slot = path in axes and isinstance(value, Tensor)
            return value.index_select(axes[path], rows) if is_slot else value

        present.restore(snapshot, original, adapt)

    @cached_property
    def rebound(self) -> set[Path]:
        """Slots that get a new tensor in a step or a reset, so that no other name holds them."""
        return self.step_writes.replaced | self.reset_writes.replaced

    def _find_slots(self) -> str | None:
        small, large = State(self.small), State(self.large)
        self.slots: list[Slot] = []
        irregular = None
        for path, tensor in large.tensors.items():
            other = small.tensors.get(path)
            if other is not None and other.shape == tensor.shape:
                continue
            sizes = zip(other.shape, tensor.shape, strict=False) if other is not None else ()
            unlike = [(axis, pair) for axis, pair in enumerate(sizes) if pair[0] != pair[1]]
            if [pair for _, pair in unlike] == [(SMALL, LARGE)]:
                axis = unlike[0][0]
                shape = tuple(tensor.movedim(axis, 0).shape[1:])
                self.slots.append(Slot(path, axis, shape, tensor.dtype))
            else:
                irregular = f"the shape of {spell(path)} is not one row per env"
        numbers = {path: value for path, value in small.leaves() if type(value) is int and value}
        self.per_env = {slot.path for slot in self.slots} | {
            path
            for path, value in large.leaves()
            if type(value) is int and path in numbers and value * SMALL == numbers[path] * LARGE
        }
        if small.entries.keys() != large.entries.keys() or any(
            len(held) != len(small.entries[path]) for path, held in large.entries.items()
        ):
            irregular = irregular or "it keeps state for each env in Python containers"
        return irregular

    def _study_resets(self) -> None:
        simulator = self.large
        usual = self.python_side(simulator)
        with _Writes(simulator) as self.reset_writes, _Draws() as draws:
            simulator.stream.seed(1)
            untouched = simulator.stream.host_state()
            simulator.reset()
            simulator.observe()
        self.aliases = self.step_writes.aliases + self.reset_writes.aliases
        first = self._values()
        host_draws = simulator.stream.host_state() != untouched
        changed = differences(usual, once := self.python_side(simulator))
        simulator.stream.seed(2)
        simulator.reset()
        changed += differences(usual, twice := self.python_side(simulator))
        for path in dict.fromkeys(changed):
            if all(self._is_number(path, side) for side in (usual, once, twice)):
                a, b, c = (float(side[path]) for side in (usual, once, twice))
                self.counters += [path] * (b - a == c - b == 1 and path not in self.counters)
        self.reset_changes = [path for path in changed if path not in self.counters]
        second = self._values()
        self.made_by_step += [slot for slot in self.slots if slot not in second][:1]
        random = {slot for slot in first if not _same(first[slot], second.get(slot))}
        uniform = {slot for slot, value in first.items() if _same(value, value[:1])}
        alike = {slot for slot in random & uniform if _same(second[slot], second[slot][:1])}
        self.shares_draws = bool(draws.shared or host_draws or alike)

        self.own_resets = self.unsteady
        if changed:
            self.own_resets = f"a reset changes {spell(changed[0])}, which all envs share"
        elif draws.shared:
            self.own_resets = "a reset draws one value for the whole batch"
        elif any(paths & self.step_writes.in_place for paths in self.reset_writes.aliases):
            self.own_resets = "a step writes to a tensor that has several names"
        reset = self.reset_writes.replaced | self.reset_writes.in_place
        stepped = self.step_writes.replaced | self.step_writes.in_place
        self.restarted = [slot for slot in self.slots if slot.path in reset]
        self.steady = [
            slot for slot in first if slot in uniform and slot.path not in reset | stepped
        ]

    def _values(self) -> dict[Slot, Tensor]:
        values = ((slot, slot.read(self.large)) for slot in self.slots)
        return {slot: value.clone() for slot, value in values if value is not None}


def plan_info(simulator: Simulator) -> Leaves:
    """Find out when ``info`` may be called, on a new simulator; returns its first step."""
    plan = simulator.blueprint.info
    try:
        simulator.info()
        works_at_once = True
    except Exception:  # It reads what the first reward notes, which VMAS itself allows.
        works_at_once = False
    leaves = simulator.step(simulator.random_actions(torch.Generator().manual_seed(0)))
    before = State(simulator).python_side(()), simulator.stream.state()
    with _Writes(simulator) as writes:
        simulator.info()
    after = State(simulator).python_side(()), simulator.stream.state()
    plan.has_effects = bool(before != after or writes.replaced or writes.in_place)
    plan.at_resets = plan.reported and works_at_once and not plan.has_effects
    return leaves


def differences(before: dict[Path, Any], after: dict[Path, Any]) -> list[Path]:
    return [path for path in after | before if before.get(path) != after.get(path)]


def first_difference(before: dict[Path, Any], after: dict[Path, Any]) -> str | None:
    return next(map(spell, differences(before, after)), None)


def _first_side(walk: State, per_env: Collection[Path] = ()) -> dict[Path, Any]:
    return {path: x for path, x in walk.python_side(per_env).items() if path not in per_env}


def _is_in_rows(x: Tensor) -> bool:
    """Whether the first half of its memory is the first env's, and the second the second's."""
    row = x.untyped_storage().nbytes() // x.itemsize // SMALL
    return x.stride(0) == row > x.storage_offset()


def _is_like(a: Any, b: Any) -> bool:
    return type(a) is type(b) and getattr(a, "dtype", None) == getattr(b, "dtype", None)


def _same(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and bool(((a == b) | (a.isnan() & b.isnan())).all())
