"""An env's steps on tensors that keep their memory, so that a tape can repeat them."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING

from tensordict import TensorDict
from torch import Tensor

from trl_marl import keys
from trl_marl.envs import tape
from trl_marl.envs.batches import Leaves, batch_of, leaves_of
from trl_marl.envs.tape import Call, Then
from trl_marl.errors import RunError

if TYPE_CHECKING:
    from trl_marl.envs.base import TeamEnv

FLAGS = ((keys.DONE,), (keys.TERMINATED,), (keys.TRUNCATED,))
#: Says which of a batch's keys to keep; None keeps all.
Wanted = Callable[[tuple[str, ...]], bool] | None


class FixedSteps:
    """Plays one rollout on the CPU. This one steps in Python, which suits any ``TeamEnv``.

    Attributes:
        shown: what the next step starts from. The env writes its observations, info and state.
        outcome: all that the latest step gave. Its observations are the tensors of ``shown``.
    """

    def __init__(self, env: "TeamEnv", steps: int, restarts: int, wanted: Wanted = None) -> None:
        """Episodes that end in the first ``restarts`` steps are restarted."""
        self.env, self.steps, self._restarts = env, steps, restarts
        self.shown: Leaves = {}
        self.outcome: Leaves = {}
        self._columns = tape.Columns(steps, wanted and (lambda key: wanted((keys.NEXT, *key))))

    def act_with(self, acted: Leaves) -> None:
        """Name the tensors that hold a step, with its actions, once its opening calls are made."""
        self._acted = {key: x for key, x in acted.items() if key[0] != keys.NEXT}

    def play(self, acting: Callable[[], Sequence[Call]]) -> int:
        """Returns the number of steps taken.

        Args:
            acting: gives the calls that open a step. It is asked again when ``shown`` gains a key.
        """

        def plan() -> list[Call]:
            calls = [*acting(), *self._stepping()]
            self._planned = self._footing()
            return calls

        return tape.play(plan, self.steps)

    def outcomes(self) -> TensorDict:
        """Those of all steps, ``[envs, steps]``."""
        return batch_of(self._columns.leaves, self.env._nest(self.outcome), self.steps)

    def _footing(self) -> Hashable:
        """All that a plan rests on."""
        return len(self.shown), len(self.outcome)

    def _then(self) -> Then:
        return Then.NEXT_STEP if self._footing() == self._planned else Then.NEW_PLAN

    def _stepping(self) -> list[Call]:
        return [Call(self._step_in_python)]

    def _step_in_python(self, step: int, _: int) -> Then:
        if step < self._restarts:
            outcome, start = self.env._step_and_restart(self._given())
        else:
            outcome = start = self.env._step(self._given())
        self._note_outcome(leaves_of(outcome), step)
        if start is not outcome:
            self._show(leaves_of(start))
        return self._then()

    def _given(self) -> TensorDict:
        """Copies, since the env may keep them."""
        return self.env._nest({key: x.clone() for key, x in self._acted.items()})

    def _note_outcome(self, leaves: Leaves, step: int) -> None:
        if missing := self.outcome.keys() - leaves.keys():
            raise RunError(f"The env's step gave no {min(missing)}, though an earlier one did.")
        is_new = len(leaves) > len(self.outcome)
        for key, value in leaves.items():
            is_shown = key not in FLAGS and key[1:] != (keys.REWARD,)
            self.outcome[key] = _kept(self.shown if is_shown else self.outcome, key, value)
        if is_new:
            self._writing = self._columns.writing(self.outcome)
        tape.make_once(self._writing, step)

    def _show(self, leaves: Leaves) -> None:
        for key, value in leaves.items():
            if key not in FLAGS:
                _kept(self.shown, key, value)


def _kept(fixed: Leaves, key: tuple[str, ...], value: Tensor) -> Tensor:
    if (target := fixed.get(key)) is None:
        target = fixed[key] = value.new_empty(value.shape)
    elif target.shape != value.shape or target.dtype is not value.dtype:
        raise RunError(
            f"The env gave {key} as {value.dtype} {list(value.shape)}, and before as "
            f"{target.dtype} {list(target.shape)}. It must keep to its specs."
        )
    return target.copy_(value.detach())


class Same:
    """Equal to another if it holds the very same objects."""

    def __init__(self, *things: object) -> None:
        self._things = things

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and list(map(id, self._things)) == list(
            map(id, other._things)
        )

    def __hash__(self) -> int:
        return len(self._things)
