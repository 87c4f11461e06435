"""The engine that compiles only ``World.step``, and runs the scenario's own code around it."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.engine import CompiledEngine
from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.program import Graph, Untraceable
from trl_marl.envs.vmas.compiler.substeps import has_stock_physics
from trl_marl.envs.vmas.compiler.wiring import Wiring
from trl_marl.envs.vmas.simulator import Leaves, Simulator
from trl_marl.envs.vmas.state import State

# All that VMAS's physics reads besides the entities' states, their shapes and their filters.
_OF_WORLD = """_x_semidim _y_semidim _dim_c _substeps _sub_dt _drag _gravity _linear_friction
    _angular_friction _collision_force _joint_force _contact_margin _torque_constraint_force"""
_OF_ENTITY = """name movable rotatable mass moment_of_inertia drag max_speed v_range gravity
    linear_friction angular_friction max_f f_range max_t t_range silent"""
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
        return repr(settings), shapes, pairs, frozenset(world._joints)

    def prepare(self) -> Kernel:
        small = self.survey.small
        with self._explained():
            if not has_stock_physics(self.simulator.world):
                raise Untraceable("its world replaces a part of VMAS's physics")
            if self.survey.unsteady:
                keys = [(self.survey.warm(small), self.key(small))[1] for _ in range(2)]
                if keys[0] != keys[1]:
                    raise Untraceable("each step changes a constant of its physics")
        return super().prepare()

    def trace(self, simulator: Simulator) -> tuple[Graph, Wiring]:
        survey = self.survey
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
        return self._trace_part(slots, lambda: simulator.world.step() or {})

    def step(self, actions: Mapping[str, Tensor]) -> Leaves:
        world = self.simulator.world
        if not self._has_stepped() or "step" in vars(world):
            return super().step(actions)
        world.step = self._move
        try:
            return super().step(actions)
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
        kernel, wiring = variant
        wiring.run(kernel, simulator)


def _settings(world: Any) -> list[Any]:
    values = [getattr(world, name) for name in _OF_WORLD.split()]
    names = _OF_ENTITY.split()
    for entity in world.entities:
        values += [getattr(entity, name, None) for name in names]
        values += vars(entity.shape).values()
    return values + [getattr(joint, name) for joint in world.joints for name in _OF_JOINT.split()]


def _is_per_env(value: Tensor, simulator: Simulator) -> bool:
    return value.ndim > 1 and len(value) == simulator.num_envs
