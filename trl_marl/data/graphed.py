"""A rollout as one CUDA graph: the policy, the env's kernels, restarts and the batch's writes."""

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.cuda import graphs
from trl_marl.data.acting import Path, act
from trl_marl.data.stepping import Stepper, in_turns
from trl_marl.envs.base import NeedsHost, TeamEnv
from trl_marl.envs.batches import leaves_of
from trl_marl.envs.fixed import Same, Wanted
from trl_marl.learners.capture import comparison
from trl_marl.learners.capture.blame import Uncompilable
from trl_marl.learners.capture.rehearsal import Holder, Rehearsal, Undo
from trl_marl.learners.steps import Compiler, Step

logger = logging.getLogger(__name__)

Played = tuple[TensorDictBase, TensorDictBase]
# A capture costs about as much as five rollouts in turns.
_FREE_CAPTURES, _REPLAYS_THAT_REPAY = 4, 10


@dataclass
class _Captured:
    footing: Hashable
    start: TensorDictBase
    replay: Callable[[], None]
    played: Played
    held: Holder


class GraphedRollout:
    """Plays a policy on a GPU's env. If the env needs the host, the policy alone is a graph.

    The arguments are ``RecordedRollout``'s, and ``step_env`` steps the env with its transforms.

    Attributes:
        route: how the latest rollout was played.
    """

    def __init__(
        self,
        env: TeamEnv,
        policy: Any,
        memory: Sequence[Path] | None,
        compiler: Compiler,
        step_env: Stepper,
    ) -> None:
        self._env, self._policy, self._step_env = env, policy, step_env
        self.acting = Step(partial(act, policy, memory), compiler)
        self.route = "not played yet"
        self._captured: dict[Hashable, _Captured] = {}
        self._usual: set[Path] = set()  # the keys that a step has when another came before it
        self._refusal, self._captures, self._replays = "", 0, 0

    def __call__(
        self,
        start: TensorDictBase,
        steps: int,
        restarts: bool,
        ends: Callable[[Tensor], bool] | None,
        wanted: Wanted,
        may_overrun: bool,
    ) -> Played:
        """As ``Rollouts.play``. A graph plays all steps, whatever ``ends`` says."""
        with self.acting.compiler.undisturbed():
            may_replay = may_overrun or not ends
            if may_replay and (captured := self._graph_for(start, steps, restarts, wanted)):
                return _up_to_the_end(*self._replay(captured, start), ends)
            played = in_turns(self._act, self._step_env, start, steps, ends, wanted)
        self._usual = set(leaves_of(played[1]))
        return played

    def _act(self, step: TensorDictBase) -> TensorDictBase:
        graph, inputs = self.acting.graph_for(self._in_order(step))
        if graph is None:
            self.acting.compiler.python_ran()
            return self._policy(step)
        self.acting.history.calls += 1
        return step.update(self._env._nest(graph.result(graph.proved.graph(*inputs)).tensors))

    def _in_order(self, step: TensorDictBase) -> TensorDictBase:
        return self._env._nest(dict(sorted(leaves_of(step).items())))

    def _graph_for(
        self, start: TensorDictBase, steps: int, restarts: bool, wanted: Wanted
    ) -> _Captured | None:
        if leaves_of(start).keys() != self._usual or self._refusal:
            return None
        acting, _ = self.acting.graph_for(self._in_order(start))
        if acting is None:
            self.route = "in turns, with an eager policy"
            return None
        ready = partial(self._env._ready_to_replay, steps, restarts)
        try:
            if not acting.proved.graph.is_one_graph:  # type: ignore[attr-defined]
                raise NeedsHost("the policy calls a custom operator")
            footing, captured = (Same(acting), ready()), self._captured.get((steps, wanted))
            if captured is None or captured.footing != footing:
                self._captured.pop((steps, wanted), None)
                captured = self._capture(footing, acting, ready, start.clone(), steps, wanted)
                self._captured[steps, wanted] = captured
                ready()
        except NeedsHost as reason:
            self.route = f"in turns, with the policy as a CUDA graph, because {reason}"
            return None
        except Exception as error:
            self._refuse(error)
            return None
        self.route = "one CUDA graph"
        return captured

    def _refuse(self, error: Exception) -> None:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        is_known = isinstance(error, Uncompilable)
        self._refusal = (
            cause if is_known else f"capturing it raised {type(error).__name__}: {cause}"
        )
        self.route = f"in turns, with the policy as a CUDA graph, because {self._refusal}"
        self._captured.clear()
        logger.warning("The rollout is not one CUDA graph, because %s.", self._refusal)

    def _capture(
        self,
        footing: Hashable,
        acting: Any,
        ready: Callable[[], object],
        start: TensorDictBase,
        steps: int,
        wanted: Wanted,
    ) -> _Captured:
        """Compares the graph with the same steps in turns, and leaves no trace of either."""
        self._captures += 1
        if self._captures > _FREE_CAPTURES + self._replays // _REPLAYS_THAT_REPAY:
            raise Uncompilable("its policy or its kernels keep changing")
        device, played = self._env.device, list[TensorDictBase]()
        undo, held = Undo(device), Holder()

        def policy(step: TensorDictBase) -> TensorDictBase:
            if leaves_of(step).keys() != self._usual:
                raise Uncompilable("the keys of its steps change")
            inputs = self._in_order(step).values(True, True)
            written = acting.result(acting.proved.graph.uncaptured(*inputs)).tensors
            return step.update(self._env._nest(written))

        def play(keeper: Undo | Holder) -> list[Tensor]:
            with Rehearsal(keeper).active():
                played[:] = in_turns(policy, self._step_env, start.copy(), steps, None, wanted)
            return [x for part in played for x in leaves_of(part).values()]

        def rehearse() -> list[Tensor]:
            with graphs.warming_up(device):
                return play(undo)

        def replay_once() -> list[Tensor]:
            replay()
            return [x for part in played for x in leaves_of(part).values()]

        try:
            expected = undo.attempt(rehearse)
            ready()
            captures = graphs.Captures(device, [x for x, _ in undo.generators.values()])
            replay = captures.add(partial(play, held))
            found = undo.attempt(replay_once)
        finally:
            self._env._replayed(leaves_of(start))
        before = {storage: was for storage, (_, was) in undo.memory.items()}
        if comparison.difference(found, expected, before, weights=()):
            raise Uncompilable("its replay differs from the same steps taken in turns")
        return _Captured(footing, start, replay, (played[0], played[1]), held)

    def _replay(self, captured: _Captured, start: TensorDictBase) -> Played:
        captured.start.update_(start)
        captured.replay()
        self._replays += 1
        self.acting.history.calls += captured.played[0].shape[1]
        batch, following = (part.clone() for part in captured.played)
        self._env._replayed(leaves_of(following))
        return batch, following


def _up_to_the_end(
    batch: TensorDictBase, following: TensorDictBase, ends: Callable[[Tensor], bool] | None
) -> Played:
    for step, done in enumerate(batch.get((keys.NEXT, keys.DONE)).unbind(1) if ends else ()):
        if ends and ends(done):
            return batch[:, : step + 1], following
    return batch, following
