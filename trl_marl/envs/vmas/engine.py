"""What steps a simulator. The compiler's engines extend the plain one."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from trl_marl.envs.vmas.simulator import Leaves, Simulator
from trl_marl.envs.vmas.survey import Survey

if TYPE_CHECKING:
    from trl_marl.envs.vmas.starts import StartPool


class Engine:
    """Steps with VMAS's own code, so the state is always in the simulator."""

    #: Whether a step reads nothing from the device, so that resets should not either.
    stays_on_device = False

    def __init__(self, simulator: Simulator, survey: Survey) -> None:
        self.simulator, self.survey = simulator, survey

    def step(self, actions: Mapping[str, Tensor]) -> Leaves:
        return self.simulator.step(actions)

    def can_use_pool(self, done: Tensor) -> bool:
        """Whether pooled start states are still what VMAS's own reset would give."""
        return bool(done.any()) and self.survey.resets_as_surveyed(self.simulator)

    def restart(self, pool: "StartPool", taken: tuple[Tensor, Any]) -> None:
        """Put the start states that were taken from the pool in place."""
        for slot, fresh in zip(self.survey.restarted, pool.values, strict=True):
            if (current := slot.read(self.simulator)) is not None:
                in_place = slot.path not in self.survey.rebound
                slot.write(self.simulator, pool.paste(current, fresh, taken), in_place)

    def observer(self) -> Callable[[Simulator], Leaves]:
        """A function that does what ``Simulator.observe`` does, for the pool of start states."""
        return Simulator.observe

    def release(self) -> Simulator:
        """The simulator, up to date, for the caller to read or change."""
        return self.simulator

    def raise_faults(self) -> None:
        """Raise a failed assertion that a step only flagged."""
