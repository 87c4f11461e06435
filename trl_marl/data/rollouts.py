"""Play a policy on an env for some steps: from a recording where that can be, or else in turns."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase, TransformedEnv

from trl_marl.cuda import graphs
from trl_marl.data.graphed import GraphedRollout, Played
from trl_marl.data.recorded import RecordedRollout
from trl_marl.data.stepping import in_turns, memory_keys, stepper, uninterrupted
from trl_marl.envs.base import TeamEnv
from trl_marl.envs.fixed import Wanted
from trl_marl.learners.steps import Compiler

_OF_A_STEP = ("step", "step_and_maybe_reset")


class Rollouts:
    """Both ways give the same steps, up to rounding in the policy.

    Args:
        env: a batched env, with the transforms that the policy needs.
        policy: a function from a step to the same with its actions.
        compile: whether to record the policy. If that fails, one line says why.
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
        self._recorded: RecordedRollout | GraphedRollout | None = None
        if compile and _steps_as_a_team_env(base) and (env is base or memory is not None):
            if graphs.are_for(base.device):
                self._recorded = GraphedRollout(base, policy, memory, self.compiler, self._step_env)
            elif base.device.type == "cpu":
                self._recorded = RecordedRollout(base, policy, memory, self.compiler)

    @property
    def route(self) -> str:
        """How the latest batch was played."""
        if self._recorded is None:
            return "in turns"
        if refusal := self._recorded.acting.history.refusal:
            return f"in turns, because {refusal}"
        return self._recorded.route

    def play(
        self,
        start: TensorDictBase,
        steps: int,
        ends: Callable[[Tensor], bool] | None = None,
        wanted: Wanted = None,
        may_overrun: bool = False,
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """A new batch ``[envs, steps]``, and the step that follows it.

        If a step fails, ``start`` is left with what the policy saw last, to show the cause.

        Args:
            ends: gets each step's ``done``, and says whether to stop after it.
            wanted: says which keys the batch keeps; by default all.
            may_overrun: whether the env and the random streams may go on past that end.
        """
        with uninterrupted(self._env):
            recorded, how = self._recorded, (start, steps, self._must_restart, ends, wanted)
            played: Played | None
            if isinstance(recorded, GraphedRollout):
                played = recorded(*how, may_overrun)
            else:
                played = recorded(*how) if recorded else None
            played = played or in_turns(self.policy, self._step_env, start, steps, ends, wanted)
        if recorded:
            recorded.acting.tell_refusal()
        return played

    def forget_changes(self) -> None:
        """Record again however often the policy's Python state has changed so far."""
        for history in self.compiler.histories:
            history.changes = 0


def _steps_as_a_team_env(env: Any) -> bool:
    return (
        isinstance(env, TeamEnv)
        and env.device is not None
        and env.carries_other_keys
        and env._post_step_mdp_hooks is None
        and all(getattr(type(env), name) is getattr(TeamEnv, name) for name in _OF_A_STEP)
    )
