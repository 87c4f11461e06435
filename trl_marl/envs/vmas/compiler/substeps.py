"""Trace VMAS's substeps as a loop, so that a kernel does not grow with their number."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from trl_marl.envs.vmas.compiler.program import Loop, Untraceable
from trl_marl.envs.vmas.compiler.tracer import Tracer


def has_stock_physics(world: Any) -> bool:
    """Whether the world replaces none of the methods of VMAS's ``World``."""
    from vmas.simulator.core import World

    methods = [name for name in vars(World) if not name.startswith("__")]
    return all(
        name not in vars(world) and getattr(type(world), name) is getattr(World, name)
        for name in methods
    )


@contextmanager
def rolled_substeps(world: Any, tracer: Tracer) -> Iterator[None]:
    """Make ``world.step`` run two substeps, and record the second as the body of a loop.

    The first differs from the rest, since it alone applies drag. Between substeps, all that
    changes is the tensors of the entities' states.
    """
    count, program = world._substeps, tracer.program
    if count <= 2 or not has_stock_physics(world):
        yield
        return

    def states() -> dict[tuple[Any, str], Tensor]:
        held = [
            (entity.state, *item)
            for entity in world.entities
            for item in vars(entity.state).items()
        ]
        return {(state, name): x for state, name, x in held if isinstance(x, Tensor)}

    def step() -> None:
        tracer.control.require_no_loop()
        loop, before = Loop(count - 1, 0), states()
        carried: dict[tuple[Any, str], list[int]] = {}

        def enter_loop() -> None:
            changed = {place: x.clone() for place, x in states().items() if x is not before[place]}
            loop.start = len(program.ops)
            for (state, name), tensor in changed.items():
                carried[state, name] = carries = []
                for first in tracer.nodes(tensor):
                    carries.append(tracer.control.new_carry())
                    loop.first[carries[-1]] = first
                tracer.assign(tensor, carries)
                vars(state)[name] = tensor

        def leave_loop() -> None:
            for place, tensor in states().items():
                if place in carried:
                    loop.following.update(zip(carried[place], tracer.nodes(tensor), strict=True))
                elif tensor is not before[place]:
                    raise Untraceable("its later substeps change more than the first")
            program.add_loop(loop)

        def integrate(entity: Any, substep: int) -> None:
            type(world)._integrate_state(world, entity, substep)
            if entity is world.entities[-1]:
                (leave_loop if substep else enter_loop)()

        world._substeps, world._integrate_state = 2, integrate
        try:
            type(world).step(world)
        finally:
            world._substeps = count
            del world._integrate_state

    world.step = step
    try:
        yield
    finally:
        del world.step
