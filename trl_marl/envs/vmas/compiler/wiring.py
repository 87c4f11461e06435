"""Connect a kernel to a simulator's slots and random stream."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.tracer import Draw
from trl_marl.envs.vmas.simulator import Leaves, Simulator
from trl_marl.envs.vmas.state import spell
from trl_marl.envs.vmas.survey import Slot
from trl_marl.errors import RunError


@dataclass
class Wiring:
    """What a kernel's ports stand for.

    Attributes:
        reads: the slots that are its rows or, if it keeps none, its first inputs.
        writes: the slots that it changes; if it keeps no rows, they are its last outputs.
        draws: its last inputs.
        keys: the keys of its first outputs.
    """

    reads: list[Slot]
    writes: list[Slot]
    draws: list[Draw] = field(default_factory=list)
    keys: list[tuple[str, ...]] = field(default_factory=list)

    def draw(self, simulator: Simulator) -> list[Tensor]:
        """The very numbers that the scenario's own calls would draw."""
        device, generator = simulator.blueprint.device, simulator.stream.generator
        noise = []
        for draw in self.draws:
            shape = (simulator.num_envs, *draw.port.shape)
            blank = torch.empty(shape, dtype=draw.port.dtype, device=device)
            noise.append(getattr(blank, draw.method)(*draw.args, generator=generator))
        return noise

    def run(self, kernel: Kernel, simulator: Simulator) -> Leaves:
        """Run a kernel that keeps no rows on the simulator's own tensors."""
        inputs = [_checked(slot, simulator) for slot in self.reads] + self.draw(simulator)
        outputs = kernel(simulator.num_envs, kernel.new_rows(simulator.num_envs), inputs)
        for slot, output in zip(self.writes, outputs[len(self.keys) :], strict=True):
            slot.write(simulator, output)
        return dict(zip(self.keys, outputs, strict=False))


def _checked(slot: Slot, simulator: Simulator) -> Tensor:
    """A kernel reads raw memory, and the scenario may have put anything in the slot."""
    value = slot.require(simulator)
    if value.shape != (simulator.num_envs, *slot.shape):
        raise RunError(f"The shape of {spell(slot.path)} changed. Set task.compile=false.")
    return value.to(simulator.blueprint.device, slot.dtype)
