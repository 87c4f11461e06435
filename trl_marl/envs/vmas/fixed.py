"""Steps and restarts of a whole kernel as calls of a tape, with no Python between them."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from trl_marl import keys
from trl_marl.envs import tape
from trl_marl.envs.batches import Leaves
from trl_marl.envs.fixed import FixedSteps, Same
from trl_marl.envs.tape import Call, Then
from trl_marl.envs.vmas.compiler.resident import Resident
from trl_marl.envs.vmas.compiler.taping import running
from trl_marl.envs.vmas.compiler.whole import WholeEngine

if TYPE_CHECKING:
    from trl_marl.envs.vmas.env import VmasTeamEnv


class KernelSteps(FixedSteps):
    """Each call stands for what ``VmasTeamEnv`` would do, and leaves all else to that.

    The first step is taken in Python, which shows the outcome's keys.
    """

    env: "VmasTeamEnv"

    def __init__(self, env: "VmasTeamEnv", engine: WholeEngine, *settings: Any) -> None:
        super().__init__(env, *settings)
        self._engine = engine
        self._resident: Resident | None = None  # whose kernel the tape runs

    def play(self, acting: Callable[[], Sequence[Call]]) -> int:
        self._observed = self.env._observed
        try:
            return super().play(acting)
        finally:
            if self.env._observed is self._observed:
                self.env._observed = {key: x.clone() for key, x in self._observed.items()}

    def act_with(self, acted: Leaves) -> None:
        """A step reads only the actions."""
        actions = self.env.read_actions(self.env._nest(acted))
        self._acted = {(name, keys.ACTION): x for name, x in actions.items()}

    def is_undisturbed(self) -> bool:
        """Whether nobody has used the env since the latest step."""
        is_behind = self._resident is None or self._resident.is_behind
        return is_behind and self.env._observed is self._observed and not self.env._is_watched

    def _footing(self) -> Hashable:
        resident, pool = self._engine.resident, self.env._pool
        kernels = resident and (resident.variant, resident.variant.observer, resident.reading)
        return super()._footing(), Same(resident, *kernels or (), pool and pool.states)

    def _stepping(self) -> list[Call]:
        resident, self._resident = self._engine.resident, None
        if not (resident and self._suits_a_tape(resident)):
            return super()._stepping()
        self._resident, done = resident, self.outcome[keys.DONE,]
        actions, resident.is_behind = list(self._acted.values()), True
        return [
            *running(resident, resident.variant, actions, self.outcome),
            tape.in_shares(self._writing),
            tape.routine("require_flag", done, len(done), self._restarts),
            *(self._restarting(resident) or [Call(self._restart_in_python)]),
        ]

    def _suits_a_tape(self, resident: Resident) -> bool:
        variant, kind = resident.variant, self.env._action_type
        ports = zip(variant.wiring.keys, variant.kernel.outputs, strict=False)
        return (
            {key: (port.shape, port.dtype) for key, port in ports}
            == {key: (x.shape[1:], x.dtype) for key, x in self.outcome.items()}
            and not variant.wiring.updates
            and all(x.dtype is kind for x in self._acted.values())
        )

    def _restarting(self, resident: Resident) -> list[Call] | None:
        """From the pool, once a restart in Python has drawn it and built the observer."""
        pool, observer, done = self.env._pool, resident.variant.observer, self.outcome[keys.DONE,]
        slots = pool and pool.slots_at_hand(resident.reading)
        if not (pool and slots and observer and (height := resident.height_of(slots))):
            return None
        ports = zip(observer.wiring.keys, observer.kernel.outputs, strict=False)
        if {key: x.shape for key, x in ports} != {
            k: x.shape[1:] for k, x in self._observed.items()
        }:
            return None
        seen = [self._observed[key] for key in observer.wiring.keys]
        return [
            pool.pasting(done, resident.rows, height)._replace(handler=self._restart_in_python),
            *running(resident, observer, [done, *seen], self._observed),
        ]

    def _step_in_python(self, step: int, _: int) -> Then:
        self._note_outcome(self.env._advance(self._given()), step)
        self._take_over()
        return self._restart_in_python(step, 0) if step < self._restarts else self._then()

    def _restart_in_python(self, step: int, _: int) -> Then:
        if self.env._restart(self.outcome[keys.DONE,]):
            self._show(self.env._observed)
            self._take_over()
        return self._then()

    def _take_over(self) -> None:
        self._observed = self.env._observed = {key: self.shown[key] for key in self.env._observed}
