"""Connect a kernel to a simulator's slots and random stream."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from trl_marl.envs.vmas.compiler.feeds import Feed
from trl_marl.envs.vmas.compiler.kernel import Kernel
from trl_marl.envs.vmas.compiler.plan import Plan
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.envs.vmas.state import Path, spell
from trl_marl.envs.vmas.survey import Slot
from trl_marl.errors import RunError


@dataclass
class Wiring:
    """What a kernel's ports stand for.

    Attributes:
        reads: the slots that are its rows or, if it keeps none, its first inputs.
        writes: the slots that it changes; if it keeps no rows, they follow the keys' outputs.
        feeds: its last inputs.
        keys: the keys of its first outputs.
        updates: the number or stand-in that each of the counters that it changes becomes.
        plan: how its trace took loops and draws.
        calls: how many calls of torch it stands for.
        inexact: where the scenario asks ``world.collides`` and always gets yes, or None.
    """

    reads: list[Slot]
    writes: list[Slot]
    feeds: list[Feed]
    keys: list[tuple[str, ...]]
    updates: dict[Path, Any] = field(default_factory=dict)
    plan: Plan = field(default_factory=Plan)
    calls: int = 0
    inexact: str | None = None

    def call(
        self,
        kernel: Kernel,
        simulator: Simulator,
        values: Mapping[Any, Any],
        rows: Tensor,
        given: list[Tensor],
    ) -> list[Tensor]:
        """Run the kernel, and again for as long as a feed has a better answer for it."""
        inputs = given + [feed.first(simulator, values) for feed in self.feeds]
        if not any(feed.asked for feed in self.feeds):
            return kernel(simulator.num_envs, rows, inputs)
        before = rows.numpy().copy()  # Only the CPU's kernels ask, and NumPy copies faster.
        run = partial(kernel, simulator.num_envs, rows)
        return self.settle(run, rows, before, inputs, run(inputs))

    def settle(
        self,
        run: Callable[[list[Tensor]], list[Tensor]],
        rows: Tensor,
        before: np.ndarray,
        inputs: list[Tensor],
        outputs: list[Tensor],
    ) -> list[Tensor]:
        """After a first ``run``, which found the rows as they were ``before``."""
        feeds = enumerate(self.feeds, len(inputs) - len(self.feeds))
        asking = [(i, feed, feed.asked) for i, feed in feeds if feed.asked]
        while True:  # An answer depends only on those before it, so each round settles one.
            answers = {i: feed.better(inputs[i], outputs[part]) for i, feed, part in asking}
            if not (answers := {i: x for i, x in answers.items() if x is not None}):
                return outputs
            inputs = [answers.get(i, x) for i, x in enumerate(inputs)]
            rows.numpy()[:] = before
            outputs = run(inputs)

    def run(self, kernel: Kernel, simulator: Simulator) -> None:
        """Run a kernel that keeps no rows on the simulator's own tensors."""
        inputs = [_checked(slot, simulator) for slot in self.reads]
        outputs = self.call(kernel, simulator, {}, kernel.new_rows(simulator.num_envs), inputs)
        for slot, output in zip(self.writes, outputs, strict=False):
            slot.write(simulator, output)


def _checked(slot: Slot, simulator: Simulator) -> Tensor:
    """A kernel reads raw memory, and the scenario may have put anything in the slot."""
    value = slot.require(simulator)
    if value.shape != (simulator.num_envs, *slot.shape):
        raise RunError(f"The shape of {spell(slot.path)} changed. Set task.compile=false.")
    return value.to(simulator.blueprint.device, slot.dtype)
