"""Compile a step only if that is shown to change nothing, and keep watch on why it was so."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from trl_marl.learners import compiler
from trl_marl.learners.capture import Program, comparison
from trl_marl.learners.capture.allocator import release_freed_memory
from trl_marl.learners.capture.blame import Mismatch, Uncompilable, place_in_library, place_of
from trl_marl.learners.capture.readers import Readers, line_that_causes
from trl_marl.learners.capture.rehearsal import Outcome, Rehearsal, Undo
from trl_marl.learners.capture.watch import Watch, short
from trl_marl.learners.compiler import Graph


@dataclass
class Proved:
    """A graph that equals its step for as long as ``watch`` holds."""

    graph: Graph
    watch: Watch
    root: Callable[..., Any]

    def catch_up(self) -> str | None:
        """After the watch has failed: follow tensors that only moved, or name what changed."""
        try:
            old, new = self.watch, Watch(self.root, self.watch.readers)
        except Uncompilable:
            return "an attribute"
        for path in {**new.description, **old.description}:
            if old.description.get(path) != new.description.get(path):
                return short(path)
        moves: dict[UntypedStorage, tuple[UntypedStorage, int] | None] = {}
        moved = None
        for path, (_, was) in old.tensors.items():
            now = new.tensors[path][1]
            shift = int(now.storage_offset() - was.storage_offset()) * now.element_size()
            target = (now.untyped_storage(), shift)
            if moves.setdefault(was.untyped_storage(), target) != target:
                moves[was.untyped_storage()] = None  # Tensors that shared memory have parted.
            if target != (was.untyped_storage(), 0):
                moved = path
        followed = self.graph.move(moves) if isinstance(self.graph, Program) else moved is None
        if not followed:
            return f"the memory of {short(str(moved))}"
        self.watch = new
        return None


def prove(
    function: Graph, inputs: Sequence[Tensor], root: Callable[..., Any], scratch: UntypedStorage
) -> Proved:
    """Compile ``function``, and compare the result with an eager run of it.

    No tensor changes and no random number is used up. Python's state is put back too if this
    fails; if it succeeds, caches that the first run filled are kept.

    Args:
        root: the step's own function, from which all the state that it reads can be reached.
        scratch: memory for temporaries, shared with other graphs.

    Raises:
        Uncompilable: or any error of the function's own.
    """
    scratch.resize_(0)  # The eager run needs as much.
    trial = _Trial(function, inputs, root)
    with trial.on_failure:
        try:
            proved = trial.prove(scratch)
        except Uncompilable as refusal:
            refusal.place = (
                refusal.place
                or place_of(refusal)
                or trial.readers.first_foreign_place()
                or place_in_library(refusal)
            )
            raise
        trial.on_failure.pop_all()
    return proved


class _Trial:
    def __init__(self, function: Graph, inputs: Sequence[Tensor], root: Callable[..., Any]) -> None:
        self.function, self.root = function, root
        self.inputs = [x.detach().clone(memory_format=torch.contiguous_format) for x in inputs]
        self.readers, self.undo, self.on_failure = Readers(), Undo(inputs[0].device), ExitStack()

    def prove(self, scratch: UntypedStorage) -> Proved:
        expected = self._reference()
        watch = self._watch()
        try:
            release_freed_memory()
            graph = compiler.compile_function(self.function, self.inputs)
            release_freed_memory()
            if isinstance(graph, Program):
                graph.scratch = scratch
            self._require_no_change(watch)
            found = self.undo.attempt(lambda: graph(*self.inputs))
        except Uncompilable:
            raise
        except Exception as error:
            first_line = str(error).strip().partition("\n")[0][:300].rstrip(".")
            reason = f"compiling it raised {type(error).__name__}: {first_line}"
            raise Uncompilable(reason, place_of(error)) from error
        before = {storage: start for storage, (_, start) in self.undo.memory.items()}
        weights = {
            x.untyped_storage() for x, _ in watch.tensors.values() if isinstance(x, nn.Parameter)
        }
        if what := comparison.difference(found, expected, before, weights):
            raise Mismatch(f"its recording differs from the eager step in {what}")
        return Proved(graph, watch, self.root)

    def _reference(self) -> Outcome:
        """The eager step. It may change Python's state only to fill caches."""
        watch = self._watch()
        outcome = self._listen(watch)
        if any(x.untyped_storage() in outcome.written for x in self.inputs):
            raise Uncompilable("it changes its batch in place")
        if watch.changes():
            watch = self._watch()
            again = self._listen(watch)
            self._require_no_change(watch)
            if not comparison.identical(outcome, again):
                raise Mismatch("it does something else each time that it runs")
        return outcome

    def _watch(self) -> Watch:
        watch = Watch(self.root, self.readers)
        self.on_failure.callback(watch.restore)
        return watch

    def _listen(self, watch: Watch) -> Outcome:
        def run() -> list[Tensor]:
            with Rehearsal(self.undo).active(), self.readers.listening(watch.extend):
                return self.function(*self.inputs)

        return self.undo.attempt(run)

    def _require_no_change(self, watch: Watch) -> None:
        if not (changes := watch.changes()):
            return
        path = changes[0]
        watch.restore()

        def run() -> list[Tensor]:
            with Rehearsal(self.undo).active():
                return self.function(*self.inputs)

        place = line_that_causes(lambda: path in watch.changes(), lambda: self.undo.attempt(run))
        if path in watch.streams:
            raise Uncompilable("it draws random numbers from outside torch", place)
        raise Uncompilable(
            f"it changes {short(path)} in Python, and not in place in a tensor", place
        )
