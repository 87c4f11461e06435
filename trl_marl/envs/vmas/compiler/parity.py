"""Check one compiled step against VMAS's step from the same state."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.branches import AllPairs
from trl_marl.envs.vmas.engine import SurveyedEngine
from trl_marl.envs.vmas.simulator import Leaves, Simulator
from trl_marl.envs.vmas.state import State, spell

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
    simulator = engine.release()

    def save() -> tuple[dict, dict]:
        return State(simulator).snapshot(), simulator.stream.snapshot()

    def load(saved: tuple[dict, dict]) -> None:
        State(engine.release()).restore(saved[0])
        simulator.stream.restore(saved[1])

    def everything(leaves: Leaves) -> dict[str, Tensor]:
        engine.release()
        values = {spell(slot.path): slot.read(simulator) for slot in engine.survey.slots}
        values |= {str(key): value for key, value in leaves.items()}
        return {
            name: value.reshape(simulator.num_envs, -1).to("cpu", torch.float64, copy=True)
            for name, value in values.items()
            if value is not None
        }

    def vmas_step() -> Leaves:
        with AllPairs(everywhere=engine.takes_every_pair):
            return simulator.step(actions)

    before = save()
    expected = everything(vmas_step())
    load(before)
    leaves = engine.step(actions)
    engine.raise_faults()
    errors = _errors(everything(leaves), expected)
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
    return Parity(error, wrong, next(reversed(suspects), None))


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
