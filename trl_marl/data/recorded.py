"""A rollout as one tape: the recorded policy, the env's step, restarts and the batch's writes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.data.acting import IS_INIT, Path, act
from trl_marl.data.stepping import blanked
from trl_marl.envs import tape
from trl_marl.envs.base import TeamEnv
from trl_marl.envs.batches import Leaves, batch_of, leaves_of
from trl_marl.envs.fixed import FLAGS, FixedSteps, Wanted
from trl_marl.envs.tape import Call, Then
from trl_marl.learners.capture import Program
from trl_marl.learners.capture.in_torch import InTorch
from trl_marl.learners.codegen.driver import Job
from trl_marl.learners.steps import Compiler, Step

_DONE = (keys.DONE,)


class RecordedRollout:
    """Plays a policy on a CPU env. The policy is proved and guarded as a learner's step is.

    Args:
        env: without transforms.
        memory: the keys that are blank in a new episode, and that the policy writes under
            ``"next"``. None if the steps have no ``"is_init"`` either.
    """

    route = "from one tape"

    def __init__(
        self, env: TeamEnv, policy: Any, memory: Sequence[Path] | None, compiler: Compiler
    ) -> None:
        self._env, self._memory = env, memory
        self.acting = Step(partial(act, policy, memory), compiler)

    def __call__(
        self,
        start: TensorDictBase,
        steps: int,
        restarts: bool,
        ends: Callable[[Tensor], bool] | None,
        wanted: Wanted,
    ) -> tuple[TensorDictBase, TensorDictBase] | None:
        """As ``Rollouts.play``; None, with nothing done, if the policy has no recording."""
        given = leaves_of(start)
        if not all(type(x) is Tensor for x in given.values()):
            return None
        fixed = self._env._fixed_steps(steps, steps * restarts, wanted)
        fixed.shown = {
            key: x.clone(memory_format=torch.contiguous_format) for key, x in given.items()
        }
        acting = _Acting(self.acting, fixed, self._memory, tape.Columns(steps, wanted), ends)
        if not acting.prepare():
            return None
        try:
            taken = fixed.play(acting.calls)
        except Exception:
            start.update(self._env._nest(fixed.shown))
            raise
        self.acting.history.calls += taken
        if ends and taken == steps:
            ends(fixed.outcome[_DONE])
        outcomes = fixed.outcomes()
        batch = batch_of(acting.columns.leaves, start.copy().set(keys.NEXT, start), steps)
        batch.set(keys.NEXT, outcomes.update(batch.get(keys.NEXT, {})))
        return batch if taken == steps else batch[:, :taken], self._following(fixed)

    def _following(self, fixed: FixedSteps) -> TensorDictBase:
        shown = fixed.shown.copy()
        if self._memory is not None:
            shown[IS_INIT] = fixed.outcome[_DONE]
            shown |= {key: blanked(shown[key], shown[IS_INIT]) for key in self._memory}
        return self._env._nest(shown)


class _Acting:
    """The calls that open each step of one rollout."""

    def __init__(
        self,
        step: Step,
        fixed: FixedSteps,
        memory: Sequence[Path] | None,
        columns: tape.Columns,
        ends: Callable[[Tensor], bool] | None,
    ) -> None:
        self._step, self._fixed, self._memory, self._ends = step, fixed, memory, ends
        self.columns, self._written = columns, Leaves()
        self._drawn: list[Tensor] | None = None

    def prepare(self) -> bool:
        """Plan for the keys that are shown now; False if the first step has no recording."""
        fixed, inputs = self._fixed, dict(sorted(self._fixed.shown.items()))
        graph, tensors = self._step.graph_for(fixed.env._nest(inputs))
        if graph is None and not self._written:
            return False
        if graph is None:
            acting = [Call(partial(self._act_eagerly, inputs))]
        else:
            (_, *outputs), stages = cast(Program, graph.proved.graph).bound(tensors)
            self._written = dict(zip(graph.tensor_keys, outputs, strict=True))
            acting = self._replaying(stages)
        acted, self._size = inputs | self._written, len(inputs)
        fixed.act_with(acted)
        writing = tape.in_shares(self.columns.writing(acted))
        self._calls = [*acting, writing, tape.copying(self._carried())]
        return True

    def calls(self) -> list[Call]:
        fixed = self._fixed
        if not fixed.outcome:
            return self._calls
        if len(fixed.shown) != self._size:
            self.prepare()
        opening = [Call(self._stop_if_over)] if self._ends else []
        if self._memory is not None:
            opening.append(tape.copying([(fixed.shown[IS_INIT], fixed.outcome[_DONE])]))
        return opening + self._calls

    def _replaying(self, stages: Sequence[InTorch | Job]) -> list[Call]:
        drawn = self._drawn_ahead([x for x in stages if isinstance(x, InTorch) and x.may_draw])
        return [
            drawn.get(x, Call(x)) if isinstance(x, InTorch) else Call(_fail, x.function, [x.words])
            for x in stages
        ]

    def _drawn_ahead(self, draws: list[InTorch]) -> dict[InTorch, Call]:
        """Make all steps' draws now, in their order, if they are all that uses torch's stream."""
        fills = list(filter(None, map(InTorch.as_fill, draws)))
        if len(fills) < len(draws) or self._ends or not self._fixed.env.has_own_random_stream:
            return {}
        if self._drawn is None:
            self._drawn = [x.new_empty(self._fixed.steps, *x.shape) for x, _ in fills]
            for blanks in zip(*self._drawn, strict=True):
                for blank, (_, fill) in zip(blanks, fills, strict=True):
                    fill(blank)
        if [(x.shape[1:], x.dtype) for x in self._drawn] != [(x.shape, x.dtype) for x, _ in fills]:
            return {}
        triples = zip(draws, fills, self._drawn, strict=True)
        return {draw: tape.reading(place, numbers) for draw, (place, _), numbers in triples}

    def _carried(self) -> list[tuple[Tensor, Tensor]]:
        """What the policy writes is shown to it again, unless the env then gives that key."""
        shown, pairs = self._fixed.shown, []
        for key, value in self._written.items():
            is_action = key[1:] == (keys.ACTION,) and key[0] in self._fixed.env.groups
            if is_action or key in (*FLAGS, (keys.NEXT, keys.IS_INIT), *(self._memory or ())):
                continue
            target = shown.setdefault(key[key[0] == keys.NEXT :], torch.empty_like(value))
            if (target.shape, target.dtype) == (value.shape, value.dtype):
                pairs.append((target, value))
        return pairs

    def _act_eagerly(self, inputs: Leaves, *_: int) -> None:
        step = self._fixed.env._nest({key: x.clone() for key, x in inputs.items()})
        written = self._step.function(step)
        for key, target in self._written.items():
            target.copy_(written[key])

    def _stop_if_over(self, *_: int) -> Then | None:
        return Then.STOP if self._ends and self._ends(self._fixed.outcome[_DONE]) else None


def _fail(*_: int) -> None:
    raise IndexError("An index is out of range in the compiled policy.")
