"""Learn, on two spare simulators, where a scenario keeps its state and how it resets."""

import math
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
    """Which tensors an action on a simulator replaces, and which it changes in place."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self.replaced: set[Path] = set()
        self.in_place: set[Path] = set()

    def __enter__(self) -> "_Writes":
        self._before = {p: (t, t._version) for p, t in State(self._simulator).tensors.items()}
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
        made_by_step: a slot of the world that is empty until the first step.
        reset_changes: the paths outside the slots that a reset changes.
        unsteady: why a step is more than a function of the slots, or None.
        shares_draws: whether a reset chooses one value for the whole batch.
        own_resets: why only VMAS's own reset can restart an env, or None.
        restarted: the slots that a reset writes to.
        steady: the slots that nothing writes to, and that are the same in all envs.
        aliases: sets of paths that share memory after a step or after a reset.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        self.small, self.large = spare(blueprint, SMALL), spare(blueprint, LARGE)
        self.generator = torch.Generator().manual_seed(0)
        with blueprint.file.blamed("fails in its step"):
            unstepped = State(self.large).tensors
            plan_info(self.large)
            self.warm(self.small)
            irregular = self._find_slots()
            before = self.python_side(self.large)
            with _Writes(self.large) as self.step_writes:
                self.example = self.warm(self.large)
        late = [slot for slot in self.slots if slot.path not in unstepped]
        self.made_by_step = next((slot for slot in late if slot.path[0] == "world"), None)
        hidden = State(self.large).hidden
        self.unsteady = irregular or (
            f"{spell(hidden[0])} holds state that cannot be read" if hidden else None
        )
        if changed := first_difference(before, self.python_side(self.large)):
            self.unsteady = f"a step changes {changed}, which is not a tensor with an env axis"
        with blueprint.file.blamed("fails in its reset"):
            self._study_resets()

    def warm(self, simulator: Simulator) -> Leaves:
        """Step at random: some tensors first appear in a step."""
        return simulator.step(simulator.random_actions(self.generator))

    def python_side(self, simulator: Simulator) -> dict[Path, Any]:
        return State(simulator).python_side(self.per_env)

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
        changed = differences(usual, self.python_side(simulator))
        simulator.stream.seed(2)
        simulator.reset()
        self.reset_changes = changed + differences(usual, self.python_side(simulator))
        second = self._values()
        random = {slot for slot in first if not _same(first[slot], second.get(slot))}
        uniform = {slot for slot, value in first.items() if _same(value, value[:1])}
        alike = {slot for slot in random & uniform if _same(second[slot], second[slot][:1])}
        self.shares_draws = bool(draws.shared or host_draws or alike)

        self.own_resets = self.unsteady
        if self.reset_changes:
            self.own_resets = (
                f"a reset changes {spell(self.reset_changes[0])}, which all envs share"
            )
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


def _is_like(a: Any, b: Any) -> bool:
    return type(a) is type(b) and getattr(a, "dtype", None) == getattr(b, "dtype", None)


def _same(a: Tensor, b: Tensor | None) -> bool:
    return b is not None and bool(((a == b) | (a.isnan() & b.isnan())).all())
