"""What steps a simulator. The compiler's engines extend the plain one."""

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor

from trl_marl.envs.vmas.constants import Constants, Reading
from trl_marl.envs.vmas.simulator import Leaves, Simulator
from trl_marl.envs.vmas.state import State
from trl_marl.envs.vmas.survey import Slot


class Starts(Protocol):
    """Start states for the envs that are done.

    Attributes:
        slots: what they replace.
        any_taken: whether any env is done, if the host does not know that one is.
    """

    slots: tuple[Slot, ...]
    any_taken: Tensor | None

    def pasted(self, slot: Slot, current: Tensor) -> Tensor:
        """A copy of a slot's ``current`` value ``[envs, ...]``, with the start states in it."""

    def paste_rows(self, rows: Tensor) -> None:
        """Write them into a kernel's ``rows`` ``[scalars of the slots, envs]``."""


class Engine:
    """Steps with VMAS's own code, so the state is always in the simulator."""

    #: Whether a step reads nothing from the device, so that resets should not either.
    stays_on_device = False
    #: Whether the scenario's own calls of ``world.collides`` lose VMAS's skip of far pairs.
    takes_every_pair = False

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator

    def step(self, actions: Mapping[str, Tensor]) -> Leaves:
        return self.simulator.step(actions)

    def release(self) -> Simulator:
        """The simulator, up to date, for the caller to read or change."""
        return self.simulator

    def current(self) -> Simulator:
        """The simulator, up to date, to read. After a change, call ``notice_changes``."""
        return self.simulator

    def notice_changes(self, expected: bool = False) -> None:
        """Follow whatever was changed from outside; a change that is ``expected`` is no news."""

    def raise_faults(self) -> None:
        """Raise a failed assertion that a step only flagged."""


class SurveyedEngine(Engine):
    """Knows where the simulator keeps its state, and so can paste start states into it."""

    #: Whether ``prepare_resets`` and ``reset`` can work.
    compiles_resets = False
    #: Whether its kernel stands for all of the scenario's code in a step.
    traces_scenario = False

    def __init__(self, simulator: Simulator, constants: Constants) -> None:
        super().__init__(simulator)
        self.constants, self.survey = constants, constants.survey

    def has_stepped(self) -> bool:
        return all(slot.read(self.simulator) is not None for slot in self.survey.made_by_step)

    def reading(self) -> Reading | None:
        """The Python side as it is now; None before the first step, which adds to it."""
        return self.constants.read(State(self.simulator)) if self.has_stepped() else None

    def prepare_resets(self, together: bool) -> str | None:
        """Compile the reset of the whole batch, or of one env; returns why that cannot be done."""
        raise NotImplementedError

    def reset(self, done: Tensor, seen: Leaves) -> Leaves | None:
        """As ``restart``, but by a compiled reset; None if there is none."""
        return None

    def restart(self, starts: Starts, done: Tensor, seen: Leaves) -> Leaves:
        """Put start states in place; returns what envs show, which is ``seen`` unless ``done``."""
        simulator = self.release()
        for slot in starts.slots:
            in_place = slot.path not in self.survey.rebound
            slot.write(simulator, starts.pasted(slot, slot.require(simulator)), in_place)
        return merged(done, simulator.observe(), seen)


def merged(done: Tensor, fresh: Leaves, seen: Leaves) -> Leaves:
    """``fresh``, but with the rows of ``seen`` for the envs that are not ``done``."""
    return {
        key: x.where(done.view(-1, *[1] * (x.ndim - 1)), seen[key])
        if fits(seen, key, x.shape)
        else x
        for key, x in fresh.items()
    }


def fits(leaves: Leaves, key: tuple[str, ...], shape: tuple[int, ...]) -> bool:
    return key in leaves and leaves[key].shape == shape
