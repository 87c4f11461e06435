"""Check one compiled step against VMAS's step from the same state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trl_marl.envs.vmas import state
from trl_marl.envs.vmas.compiler.branches import AllPairs
from trl_marl.envs.vmas.compiler.draws import scripted
from trl_marl.envs.vmas.compiler.program import Untraceable
from trl_marl.envs.vmas.engine import SurveyedEngine
from trl_marl.envs.vmas.simulator import Leaves, Simulator
from trl_marl.envs.vmas.state import State, spell
from trl_marl.envs.vmas.survey import Survey, first_difference

TOLERANCE = 1e-4  # absolute plus relative
_NUDGE = 1e-6  # about ten units in the last place of a position
_NUDGES = 12


@dataclass
class Parity:
    """How a step compared; all are ``[envs]``, and errors are relative to ``1 + |VMAS's value|``.

    Attributes:
        error: the largest error in observations, rewards and end flags.
        wrong: envs where those, or the next state, are off by more than the tolerance, and by more
            than VMAS's own result moves when positions are nudged in their last digits. That
            leaves aside ties at a threshold.
        culprit: the name of a value that is wrong, or None.
    """

    error: Tensor
    wrong: Tensor
    culprit: str | None


def compare_step(
    engine: SurveyedEngine, actions: Mapping[str, Tensor], generator: torch.Generator
) -> Parity:
    """Leaves the engine after its own step, with its random stream where VMAS's would be."""
    with scripted(engine.release(), getattr(engine, "plan", None), generator):
        return _compare_step(engine, actions, generator)


def _compare_step(
    engine: SurveyedEngine, actions: Mapping[str, Tensor], generator: torch.Generator
) -> Parity:
    simulator = engine.release()

    def save() -> tuple[dict, dict]:
        return State(simulator).snapshot(), simulator.stream.snapshot()

    def load(saved: tuple[dict, dict]) -> None:
        State(engine.release()).restore(saved[0])
        simulator.stream.restore(saved[1])

    def everything(leaves: Leaves) -> dict[str, Tensor]:
        return _values(engine.survey, engine.release(), leaves)

    def vmas_step() -> Leaves:
        stages = simulator.stages()  # A mode slows each call, so it is on only where it matters.
        watched = len(stages) if engine.takes_every_pair else 1
        with AllPairs(everywhere=engine.takes_every_pair):
            pieces = simulator.run(stages[:watched], actions)
        return simulator.assemble(pieces | simulator.run(stages[watched:], actions))

    before = save()
    expected, side = everything(vmas_step()), _python_side(engine.survey, simulator)
    load(before)
    with AllPairs():  # for the parts that it leaves to VMAS
        leaves = engine.step(actions)
    engine.raise_faults()
    errors = _errors(everything(leaves), expected)
    unlike = first_difference(side, _python_side(engine.survey, simulator))
    suspects = {name: error for name, error in errors.items() if (error > TOLERANCE).any()}
    if suspects:
        after = save()
        for _ in range(_NUDGES):
            load(before)
            _nudge(simulator, generator)
            spread = _errors(everything(vmas_step()), expected)
            suspects = {
                name: rest
                for name, error in suspects.items()
                for rest in [error.masked_fill(error <= TOLERANCE + 2 * spread[name], 0)]
                if rest.any()
            }
            if not suspects:
                break
        load(after)
    error = torch.cat([errors[str(key)] for key in leaves], 1).amax(1)
    wrong = torch.cat([torch.zeros(len(error), 1), *suspects.values()], 1).any(1)
    return Parity(
        error, wrong, next(reversed(suspects), unlike if engine.traces_scenario else None)
    )


def require_parity(engine: SurveyedEngine, steps: int) -> None:
    """Check the engine of a spare simulator, with the Python side of the survey's small one."""
    survey, simulator = engine.survey, engine.simulator
    if simulator is survey.large:
        simulator.reset()
    for step in range(steps):
        if not step or survey.counters:  # The kernel holds only while their tests come out alike.
            survey.copy_python_side(survey.small, engine.release())
        if step == min(1, steps - 1):
            crowd(engine.release(), survey.generator)
        actions = simulator.random_actions(survey.generator)
        if culprit := compare_step(engine, actions, survey.generator).culprit:
            raise Untraceable(f"its kernel and VMAS disagree on {culprit}")


def compare_run(
    survey: Survey,
    simulator: Simulator,
    in_vmas: Callable[[], Leaves | None],
    in_kernel: Callable[[], Leaves | None],
) -> None:
    """Raise unless two ways to do one thing show, and leave, the same. No physics may be in it."""
    start, stream = State(simulator).snapshot(), simulator.stream.snapshot()
    expected, side = _values(survey, simulator, in_vmas() or {}), _python_side(survey, simulator)
    State(simulator).restore(start)
    simulator.stream.restore(stream)
    errors = _errors(_values(survey, simulator, in_kernel() or {}), expected)
    wrong = next((name for name, error in errors.items() if (error > TOLERANCE).any()), None)
    if culprit := wrong or first_difference(side, _python_side(survey, simulator)):
        raise Untraceable(f"its kernel and VMAS disagree on {culprit}")


def _python_side(survey: Survey, simulator: Simulator) -> dict[state.Path, Any]:
    """Less the types of slots, which a kernel leaves as they are."""
    side = survey.without_scratch(survey.python_side(simulator))
    side = {path: value for path, value in side.items() if path not in survey.per_env}
    return side | {("Python's random generators",): simulator.stream.host_state()}


def _values(survey: Survey, simulator: Simulator, leaves: Leaves) -> dict[str, Tensor]:
    """The slots, counters and ``leaves``, each as ``[envs, numbers]``."""
    count, slots = simulator.num_envs, survey.without_scratch({x.path: x for x in survey.slots})
    values = {spell(path): slot.read(simulator) for path, slot in slots.items()}
    for path in survey.counters:
        values[spell(path)] = torch.full([count], state.read(simulator, path), dtype=torch.float64)
    values |= {str(key): value for key, value in leaves.items()}
    return {
        name: value.reshape(count, -1).to("cpu", torch.float64, copy=True)
        for name, value in values.items()
        if value is not None
    }


def crowd(simulator: Simulator, generator: torch.Generator) -> None:
    """In every other env, move each agent next to some entity, so that there are contacts."""
    entities, count = simulator.world.entities, simulator.num_envs
    device = simulator.blueprint.device
    envs = torch.arange(count, device=device)
    for agent in simulator.world.agents:
        others = torch.stack([entity.state.pos for entity in entities])
        chosen = torch.randint(len(entities), (count,), generator=generator).to(device)
        near = others[chosen, envs] + 0.08 * torch.randn(count, 2, generator=generator).to(device)
        agent.state.pos = torch.where(envs[:, None] % 2 == 1, near, agent.state.pos)


def _nudge(simulator: Simulator, generator: torch.Generator) -> None:
    for entity in simulator.world.entities:
        for name in ("pos", "rot"):
            value = getattr(entity.state, name)
            noise = torch.randn(value.shape, generator=generator).to(value.device)
            setattr(entity.state, name, value + _NUDGE * noise * (1 + value.abs()) / 2)


def _errors(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, Tensor]:
    errors = {}
    for name, wanted in expected.items():
        value = found.get(name, torch.nan * wanted)
        error = ((value - wanted).abs() / (1 + wanted.abs())).nan_to_num(torch.inf, torch.inf)
        errors[name] = error.masked_fill((value == wanted) | (value.isnan() & wanted.isnan()), 0)
    return errors
