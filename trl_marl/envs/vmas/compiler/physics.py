"""The engine that compiles only ``World.step``, and runs the scenario's own code around it."""

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.engine import CompiledEngine, Variant, pays
from trl_marl.envs.vmas.compiler.explaining import explained
from trl_marl.envs.vmas.compiler.plan import Plan
from trl_marl.envs.vmas.compiler.program import Graph, Untraceable
from trl_marl.envs.vmas.compiler.recorder import Recorder
from trl_marl.envs.vmas.compiler.schedule import drop_unread_inputs
from trl_marl.envs.vmas.compiler.substeps import has_stock_physics
from trl_marl.envs.vmas.compiler.wiring import Wiring
from trl_marl.envs.vmas.constants import Conditions, Reading
from trl_marl.envs.vmas.simulator import Leaves, Simulator
from trl_marl.envs.vmas.state import State

# All that VMAS's physics reads besides the entities' states, their shapes and their filters.
_OF_WORLD = """_x_semidim _y_semidim _dim_c _substeps _sub_dt _drag _gravity _linear_friction
    _angular_friction _collision_force _joint_force _contact_margin _torque_constraint_force"""
_OF_ENTITY = """name movable rotatable mass moment_of_inertia drag max_speed v_range gravity
    linear_friction angular_friction max_f f_range max_t t_range silent"""
_CALLS_TO_START, _CALLS_FOR_A_PORT = 150, 8  # of torch, that take as long as the overhead
_PHYSICS = "the constants of the physics"
_OF_JOINT = "dist rotate fixed_rotation anchor_a anchor_b"


class PhysicsEngine(CompiledEngine):
    """The state stays in the simulator. The scenario may change anything, so each step looks."""

    def key(self, simulator: Simulator) -> Hashable:
        world, entities = simulator.world, simulator.world.entities
        settings = tuple(
            value
            if not isinstance(value, Tensor)
            else value.shape[1:]
            if _is_per_env(value, simulator)
            else tuple(value.flatten().tolist())
            for value in _settings(world)
        )
        shapes = tuple(type(entity.shape).__name__ for entity in entities)
        pairs = tuple(bool(a.collides(b)) for a in entities for b in entities if a is not b)
        return repr(settings), shapes, pairs, tuple(sorted(map(tuple, map(sorted, world._joints))))

    def prepare(self) -> Variant:
        small = self.survey.small
        with explained(self.simulator):
            if not has_stock_physics(self.simulator.world):
                raise Untraceable("its world replaces a part of VMAS's physics")
            if self.survey.unsteady:
                keys = [(self.survey.warm(small), self.key(small))[1] for _ in range(2)]
                if keys[0] != keys[1]:
                    raise Untraceable("each step changes a constant of its physics")
            self._count_choices()
            self.survey.copy_python_side(self.simulator, small)
            self.survey.warm(small)
        return self._first_variant(Reading(small, self.key(small), (), {}))

    def trace(self, reading: Reading, conditions: Conditions) -> tuple[Graph, Wiring]:
        survey, simulator = self.survey, self.survey.small
        known = {id(x) for path, x in State(simulator).tensors.items() if path in survey.per_env}
        for value in _settings(simulator.world):
            if isinstance(value, Tensor) and value.ndim > 1 and id(value) not in known:
                raise Untraceable("a constant of its physics is a matrix with no known env axis")
        slots = [
            slot
            for slot in survey.slots
            if slot.path[0] not in ("scenario", "env")
            and slot.dtype is torch.float32
            and slot.read(simulator) is not None
        ]
        recorder = Recorder(
            self.constants, reading, conditions, Plan(repeats=False), slots, kept=False
        )
        recording = recorder.record(lambda _: torch.no_grad()(lambda: simulator.world.step()))
        after, tracer = recording.for_each_env(), recording.tracer
        writes = [slot for slot in slots if after[slot] != recording.before[slot]]
        if any(slot.path in recording.edited for slot in writes):
            raise Untraceable("it changes the state in place")
        graph = tracer.graph([slot.require(simulator) for slot in writes], {})
        reads = [slots[port] for port in drop_unread_inputs(graph, len(slots))]
        return graph, Wiring(reads, writes, tracer.feeds, [], calls=tracer.calls)

    def pays(self, variant: Variant) -> bool:
        """Whether VMAS's physics takes longer than looking at the world and starting a kernel."""
        wiring, elements = variant.wiring, variant.kernel.size * self.simulator.num_envs
        overhead = _CALLS_TO_START + _CALLS_FOR_A_PORT * (len(wiring.reads) + len(wiring.writes))
        # The trace has two substeps at most.
        repeats = max(1, self.simulator.world._substeps // 2)
        return self.stays_on_device or pays(repeats * wiring.calls, repeats * elements, overhead)

    def step(self, actions: Mapping[str, Tensor]) -> Leaves:
        with self.moving():
            return super().step(actions)

    @contextmanager
    def moving(self) -> Iterator[None]:
        """Have ``world.step`` run the kernel."""
        world = self.simulator.world
        if not self.has_stepped() or "step" in vars(world):
            yield
            return
        world.step = self._move
        try:
            yield
        finally:
            del world.step

    def _move(self) -> None:
        simulator, world = self.simulator, self.simulator.world
        del world.step  # It is no part of the state that a new trace copies.
        try:
            variant = self._variant()
        finally:
            world.step = self._move
        if variant is None:
            return type(world).step(world)
        variant.wiring.run(variant.kernel, simulator)

    def _variant(self) -> Variant | None:
        """The kernel for the world as it is now; None if VMAS must take this step."""
        if self._pinned:
            return self._pinned
        try:
            if not self.constants.has_been_restless(_PHYSICS):
                key = self.key(self.simulator)
                if not self.constants.is_restless(_PHYSICS, sha256(repr(key).encode()).hexdigest()):
                    return self._variants.get(Reading(self.simulator, key, (), {}))
            raise Untraceable("a constant of its physics keeps changing")
        except Untraceable as reason:
            self._say(f"some steps run in plain VMAS, because {reason}.")
            return None


def _settings(world: Any) -> list[Any]:
    values = [getattr(world, name) for name in _OF_WORLD.split()]
    names = _OF_ENTITY.split()
    for entity in world.entities:
        values += [getattr(entity, name, None) for name in names]
        values += vars(entity.shape).values()
    return values + [getattr(joint, name) for joint in world.joints for name in _OF_JOINT.split()]


def _is_per_env(value: Tensor, simulator: Simulator) -> bool:
    return value.ndim > 1 and len(value) == simulator.num_envs
