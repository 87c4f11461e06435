"""One step of an update, run as it is or as one compiled graph."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from trl_marl.errors import UsageError
from trl_marl.learners.capture import Program
from trl_marl.learners.capture.blame import Mismatch, Uncompilable
from trl_marl.learners.capture.graphed import Graphed
from trl_marl.learners.capture.watch import Unwatched
from trl_marl.learners.proof import Proved, prove
from trl_marl.team import Group

logger = logging.getLogger(__name__)

# Scalars are named "group/metric"; any other tensor is keyed (group, name).
StepOutputs = dict[Any, Tensor]
CompileSetting = bool | Literal["auto"]

# Under "auto" a step is recorded again this often, and once more for each run of steps that
# repays a recording. Counts and not times decide, so that a command always gives the same run.
FREE_RECORDINGS, STEPS_THAT_REPAY = 3, 500
USUAL_SHAPES, MOST_GRAPHS = 8, 32

_groups_of_auto: ContextVar[tuple[Group, ...]] = ContextVar("groups_of_auto", default=())


def allow_fallback(groups: Iterable[Group]) -> None:
    """Let ``compile=True`` mean ``"auto"`` in learners of these very groups.

    A recipe gives its learner only what ``compile=auto`` chose, and not that it was a choice.
    """
    _groups_of_auto.set(tuple(groups))


@dataclass
class StepResult:
    names: tuple[str, ...]
    scalars: Tensor
    tensors: dict[Any, Tensor]


def _pack(outputs: StepOutputs) -> StepResult:
    scalars = {
        key: value.detach().float() for key, value in outputs.items() if isinstance(key, str)
    }
    tensors = {key: value.detach() for key, value in outputs.items() if key not in scalars}
    stacked = torch.stack(list(scalars.values())) if scalars else torch.empty(0)
    return StepResult(tuple(scalars), stacked, tensors)


@dataclass
class History:
    """All that decides whether a step is compiled. A resumed run must decide the same."""

    calls: int = 0
    changes: int = 0
    mismatches: int = 0  # in a row
    refusal: str = ""  # why it is no longer compiled
    fingerprints: dict[str, str] = field(default_factory=dict)  # of the values read, by shape


class Compiler(Unwatched):
    """What the steps of one learner share.

    Args:
        compile: with ``"auto"`` a step that cannot be compiled runs eagerly, and with True it is
            an error.
        groups: those that the learner trains.
        subject: what messages call its steps.
    """

    def __init__(
        self, compile: CompileSetting, groups: Sequence[Group] = (), subject: str = "update"
    ) -> None:
        self.subject = subject
        if compile not in (True, False, "auto"):
            raise UsageError(f"compile must be True, False or 'auto', not {compile!r}.")
        self.enabled = bool(compile)
        chosen = any(group is other for group in groups for other in _groups_of_auto.get())
        self.falls_back = compile == "auto" or chosen
        self.scratch = torch.UntypedStorage(0)
        self.histories: list[History] = []
        self._said: set[str] = set()
        self._checked: set[_Graph] | None = None
        self.lenient: list[Compiler] = []

    def for_optional(self, subject: str) -> "Compiler":
        """For work beside the steps, which may always fall back to running eagerly."""
        self.lenient.append(other := Compiler("auto", subject=subject))
        other.scratch = self.scratch
        other._said.add("change")  # The steps read the same networks, and name what changes.
        return other

    @contextmanager
    def undisturbed(self, is_so: bool = True) -> Iterator[None]:
        """Around steps between which no code of the user's runs, so one check serves them all."""
        self._checked = set() if is_so else None
        try:
            yield
        finally:
            self._checked = None

    def still_holds(self, graph: "_Graph") -> bool:
        if self._checked is not None and graph in self._checked:
            return True
        holds = graph.proved.watch.guards.hold()
        if holds and self._checked is not None:
            self._checked.add(graph)
        return holds

    @property
    def is_undisturbed(self) -> bool:
        return self._checked is not None

    def python_ran(self) -> None:
        """A step's own Python may have changed what another step's graph rests on."""
        if self._checked:
            self._checked.clear()

    def say_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning("%s", message)


class Compilers:
    """The histories of all learners among a run's parts, as one part of its checkpoint."""

    optional = True

    def __init__(self, parts: Mapping[str, Any]) -> None:
        found = {name: getattr(part, "compiler", None) for name, part in parts.items()}
        every = {name: x for name, x in found.items() if isinstance(x, Compiler)}
        every |= {f"{name}: {y.subject}": y for name, x in every.items() for y in x.lenient}
        # Without a fallback, no history changes what a step does.
        self.compilers = {name: x for name, x in every.items() if x.falls_back}

    def state_dict(self) -> dict[str, Any]:
        return {name: list(map(asdict, x.histories)) for name, x in self.compilers.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, compiler in self.compilers.items():
            for history, entries in zip(compiler.histories, state.get(name, ()), strict=False):
                vars(history).update(entries)


@dataclass(eq=False)
class _Graph:
    proved: Proved
    names: tuple[str, ...]
    tensor_keys: list[tuple[str, str]]

    def result(self, outputs: Sequence[Tensor]) -> StepResult:
        tensors = dict(zip(self.tensor_keys, outputs[1:], strict=True))
        return StepResult(self.names, outputs[0], tensors)


def _signature(
    data: TensorDictBase, tensors: Sequence[Tensor]
) -> tuple[Any, Sequence[NestedKey], Sequence[Tensor]]:
    """What tells one graph from another, the keys of ``data``, and all inputs."""
    keys, leaves = zip(*data.items(True, True), strict=True)
    inputs = (*leaves, *tensors)
    return (keys, data.batch_size, *[(x.shape, x.dtype) for x in inputs]), keys, inputs


class Step(Unwatched):
    """Calls ``function(data, *tensors)``, which may change weights and optimisers in place.

    When compiled, forward, backward, clipping, optimiser and targets become one graph of tensor
    operations for each shape of the inputs. A graph is compared with the eager step before its
    first use, and made again when Python state that the function reads has changed.
    """

    def __init__(self, function: Callable[..., StepOutputs], compile: bool | Compiler) -> None:
        self.function = function
        self.compiler = compile if isinstance(compile, Compiler) else Compiler(compile)
        self.graphs: dict[Any, _Graph] = {}
        self.history = History()
        self.compiler.histories.append(self.history)

    def __call__(self, data: TensorDictBase, *tensors: Tensor) -> StepResult:
        graph, inputs = self.graph_for(data, *tensors)
        if graph is None:
            return self._eagerly(data, tensors)
        self.history.calls += 1
        return graph.result(graph.proved.graph(*inputs))

    def graph_for(
        self, data: TensorDictBase, *tensors: Tensor
    ) -> tuple[_Graph | None, Sequence[Tensor]]:
        """The graph that holds now and its inputs; None if this call is to run eagerly."""
        if not self.compiler.enabled or self.history.refusal:
            return None, ()
        signature, keys, inputs = _signature(data, tensors)
        graph, change = self.graphs.get(signature), None
        if graph is not None and not self.compiler.still_holds(graph):
            change = graph.proved.catch_up()
        if graph is None or change:
            graph = self._renew(signature, change, data, keys, inputs)
        return graph, inputs

    def repeat(
        self, times: int, given: Sequence[Any], stacked: Sequence[bool]
    ) -> StepResult | None:
        """Call it so many times at once, with each stacked argument's entries in turn.

        The result's tensors are stacked. None, with nothing done, if no graph is ready.
        """
        data, *tensors = (x[0] if moves else x for x, moves in zip(given, stacked, strict=True))
        signature, keys, _ = _signature(data, tensors)
        graph = self.graphs.get(signature)
        if graph is None or not isinstance(program := graph.proved.graph, Program | Graphed):
            return None
        if not self.compiler.still_holds(graph):
            return None
        self.history.calls += times
        inputs = [*map(given[0].get, keys), *given[1:]]
        return graph.result(
            program.repeat(times, inputs, [*stacked[:1]] * len(keys) + [*stacked[1:]])
        )

    def tell_refusal(self) -> None:
        if refusal := self.history.refusal:
            message = f"The {self.compiler.subject} is not compiled, because {refusal}."
            self.compiler.say_once("fallback", message)

    def _eagerly(self, data: TensorDictBase, tensors: Sequence[Tensor]) -> StepResult:
        self.compiler.python_ran()
        with torch.enable_grad():
            result = _pack(self.function(data, *tensors))
        self.tell_refusal()  # Only now, since an error of the step's own says more.
        return result

    def _renew(
        self,
        signature: Any,
        change: str | None,
        data: TensorDictBase,
        keys: Sequence[NestedKey],
        inputs: Sequence[Tensor],
    ) -> _Graph | None:
        """A new graph, or None if this call is to run eagerly."""
        history = self.history
        self.graphs.pop(signature, None)
        self.compiler.python_ran()
        try:
            graph = self._compile(data, keys, inputs)
        except Mismatch as mismatch:
            history.mismatches += 1
            if history.mismatches > 1:
                self._give_up(mismatch)
            return None
        except Exception as error:
            self._give_up(error)
            return None
        history.mismatches = 0
        if self._is_made_too_often(signature, graph, exactly=inputs[0].is_cpu or not change):
            what = change or "what it reads, or the shape of its batch,"
            self._give_up(Uncompilable(f"{what} keeps changing"))
            return None
        if change:
            self.compiler.say_once(
                "change",
                f"The {self.compiler.subject} is recorded again whenever {change} changes. To "
                "avoid that, keep what changes in a buffer or a learners.Coefficient.",
            )
        if len(self.graphs) >= MOST_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        self.graphs[signature] = graph
        return graph

    def _is_made_too_often(self, signature: Any, graph: _Graph, exactly: bool) -> bool:
        """``exactly`` counts only changes of values, which a resumed run sees too."""
        history, fingerprint = self.history, graph.proved.watch.fingerprint()
        shape = hashlib.sha256(repr(signature).encode()).hexdigest()[:16]
        usual = fingerprint if len(history.fingerprints) < USUAL_SHAPES else None
        history.changes += history.fingerprints.get(shape, usual) != fingerprint or not exactly
        history.fingerprints[shape] = fingerprint
        allowed = FREE_RECORDINGS + history.calls // STEPS_THAT_REPAY
        return self.compiler.falls_back and history.changes > allowed

    def _give_up(self, error: Exception) -> None:
        if isinstance(error, Uncompilable):
            reason = f"{error} ({error.place})" if error.place else str(error)
        elif self.compiler.falls_back:
            reason = f"rehearsing it raised {type(error).__name__}"
        else:
            raise error
        if not self.compiler.falls_back:
            raise UsageError(
                f"The update cannot be compiled, because {reason}. Change that, or set "
                "compile=auto or compile=false."
            ) from error
        self.history.refusal = reason
        self.graphs.clear()

    def _compile(
        self, data: TensorDictBase, keys: Sequence[NestedKey], inputs: Sequence[Tensor]
    ) -> _Graph:
        layout: list[Any] = []

        def flat(*inputs: Tensor) -> list[Tensor]:
            traced = data.copy().clear_device_()
            for key, leaf in zip(keys, inputs, strict=False):
                traced.set(key, leaf)
            result = _pack(self.function(traced, *inputs[len(keys) :]))
            layout[:] = result.names, list(result.tensors)
            return [result.scalars, *result.tensors.values()]

        return _Graph(prove(flat, inputs, self.function, self.compiler.scratch), *layout)
