"""Play a policy on an env for some steps: from a recording where that can be, or else in turns."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, TransformedEnv

from trl_marl import keys
from trl_marl.data.recorded import RecordedRollout
from trl_marl.data.stepping import memory_keys, stepper, uninterrupted
from trl_marl.envs.base import TeamEnv
from trl_marl.envs.batches import entries_of, leaves_of, stack_steps
from trl_marl.envs.fixed import Wanted
from trl_marl.learners.steps import Compiler

_OF_A_STEP = ("step", "step_and_maybe_reset")


class Rollouts:
    """Both ways give the same steps, up to rounding in the policy.

    Args:
        env: a batched env, with the transforms that the policy needs.
        policy: a function from a step to the same with its actions.
        compile: whether to record the policy, on a CPU. If that fails, one line says why.
        must_restart: false if an env whose episode has ended may simply be stepped on.
    """

    def __init__(
        self, env: EnvBase, policy: Any, compile: bool = False, must_restart: bool = True
    ) -> None:
        self._env, self.policy, self._must_restart = env, policy, must_restart
        self._step_env = stepper(env, must_restart)
        self.compiler = Compiler("auto" if compile else False, subject="rollout")
        base = env.base_env if isinstance(env, TransformedEnv) else env
        memory = None if env is base else memory_keys(env)
        self._recorded = None
        if compile and _steps_as_a_team_env(base) and (env is base or memory is not None):
            self._recorded = RecordedRollout(base, policy, memory, self.compiler)

    def play(
        self,
        start: TensorDictBase,
        steps: int,
        ends: Callable[[Tensor], bool] | None = None,
        wanted: Wanted = None,
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """A new batch ``[envs, steps]``, and the step that follows it.

        Args:
            ends: gets each step's ``done``, and says whether to stop after it.
            wanted: says which keys the batch keeps; by default all.
        """
        with uninterrupted(self._env):
            recorded = self._recorded
            played = recorded and recorded(start, steps, self._must_restart, ends, wanted)
            played = played or self._in_turns(start, steps, ends, wanted)
        if recorded:
            recorded.acting.tell_refusal()
        return played

    def forget_changes(self) -> None:
        """Record again however often the policy's Python state has changed so far."""
        for history in self.compiler.histories:
            history.changes = 0

    def _in_turns(
        self, start: TensorDictBase, count: int, ends: Any, wanted: Any
    ) -> tuple[TensorDictBase, TensorDictBase]:
        steps = []
        for _ in range(count):
            step, start = self._step_env(self.policy(start))
            steps.append(step.select(*filter(wanted, leaves_of(step))) if wanted else step)
            if ends and ends(step.get((keys.NEXT, keys.DONE))):
                break
        batch = stack_steps(steps, self._env.batch_dims)
        private = [key for key in entries_of(batch) if key.startswith("_")]  # such as "_reset"
        return batch.exclude(*private, inplace=True), start


def _steps_as_a_team_env(env: Any) -> bool:
    return (
        isinstance(env, TeamEnv)
        and env.device.type == "cpu"
        and env.carries_other_keys
        and env._post_step_mdp_hooks is None
        and all(getattr(type(env), name) is getattr(TeamEnv, name) for name in _OF_A_STEP)
    )
