"""Run torch code on two envs, and record what it computes for one."""

import linecache
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.branches import outcome_that_raises, scenarios_pair_test
from trl_marl.envs.vmas.compiler.cells import ENVS, MIXED, MIXES_ENVS, Cells, of_one_env
from trl_marl.envs.vmas.compiler.control import Control
from trl_marl.envs.vmas.compiler.draws import Key, drawn, script_counters
from trl_marl.envs.vmas.compiler.excuses import is_excused, run_excused
from trl_marl.envs.vmas.compiler.feeds import Draw, Feed, FirstRow, NearPairs, Order, Parameters
from trl_marl.envs.vmas.compiler.follower import (
    BRANCHES,
    LOWERINGS,
    Follower,
    describe_operator,
    distribution,
    tensors_in,
)
from trl_marl.envs.vmas.compiler.loops import LOOPS
from trl_marl.envs.vmas.compiler.near_pairs import Gates
from trl_marl.envs.vmas.compiler.operators import for_one_env, sorted_along
from trl_marl.envs.vmas.compiler.pictures import scenario_frames
from trl_marl.envs.vmas.compiler.plan import Again, Plan
from trl_marl.envs.vmas.compiler.program import ROWS, Graph, Port, Program, Untraceable
from trl_marl.envs.vmas.compiler.schedule import live_inputs
from trl_marl.envs.vmas.compiler.selections import SHAPE_VARIES, Selection
from trl_marl.envs.vmas.constants import Conditions
from trl_marl.envs.vmas.randomness import RandomStream
from trl_marl.envs.vmas.simulator import ACTION_CHECKS, BAD_ACTION, Simulator
from trl_marl.envs.vmas.standins import Standin, plain
from trl_marl.envs.vmas.survey import SMALL

_LONG = 20_000  # calls, after which it pays to look for repeats
_COUNTERS = (Tensor.sum, torch.sum, Tensor.count_nonzero, torch.count_nonzero)

F = TypeVar("F", Parameters, NearPairs, Key)


class Tracer(Follower):
    """Builds a ``Program``. All of its ``input``s must be made before ``tracing`` starts.

    Args:
        asks: whether the kernel may stop to ask the host, as a GPU's must not.
        all_apart: trace a step in which the scenario's own ``world.collides`` is always false.
        simulator: the one that is traced; without it, no branch can be followed.
        beside: an earlier trace of the same code, whose program this one adds to.
        answers: for ``Control``.

    Attributes:
        feeds: what fills the ports that follow the inputs.
        calls: how many calls of torch the code has made.
        pair_tests: where the scenario calls ``world.collides``.
        env: the one env that the traced code is for, or 0 for the batch.
    """

    env = 0

    def __init__(
        self,
        asks: bool = True,
        all_apart: bool = False,
        simulator: Simulator | None = None,
        plan: Plan | None = None,
        beside: "Tracer | None" = None,
        **answers: Any,
    ) -> None:
        self.program: Program = beside.program if beside else Program()
        own: dict[str, Any] = {"topk": self._topk, "gather": self._gather}
        own |= {} if asks else {"sort": self._sort}
        super().__init__(Cells(self.program), LOWERINGS | own)
        self.inputs: list[Port] = []
        self.plan = plan or Plan()
        self.feeds: list[Feed] = [Key()] if self.plan.own_draws else []
        self.rows = self._draws = self._effects = 0
        self.pair_tests: list[str] = []
        self._asks, self._all_apart, self._beside = asks, all_apart, beside
        self.gates = Gates(self.cells)
        self.control = Control(self.cells, self.selections, simulator, self.plan, **answers)

    def take_parameters(self) -> None:
        """Give them their port now, so that it is the same in all traces of one program."""
        self.has_standins = True
        self.feeds.append(self._beside._growing(Parameters)[1] if self._beside else Parameters())

    @contextmanager
    def tracing(self, stream: RandomStream | None = None, *_: Any) -> Iterator[None]:
        try:
            with super().tracing(stream, self.plan.excused):
                yield
        finally:
            self.control.stop()

    def input(self, example: Tensor, kept: bool = False) -> Tensor:
        """A symbolic copy of ``example`` ``[2, ...]``: a new port, or rows that are ``kept``."""
        tensor = example.clone(memory_format=torch.contiguous_format)
        if kept:
            self.cells.write(tensor, self._leaves(ROWS, self.rows, tensor[0].numel()))
            self.rows += tensor[0].numel()
        else:
            self.cells.write(tensor, self._leaves(len(self.inputs), 0, tensor[0].numel()))
            self.inputs.append(Port(tuple(tensor.shape[1:]), tensor.dtype))
        return tensor

    def parameter(self, tensor: Tensor, whole: Standin) -> None:
        """Make a tensor that all envs share an input; ``whole`` stands for all its elements."""
        self.cells.adopt(tensor)
        elements = [self._number(whole.part(index)) for index in range(tensor.numel())]
        self.cells.write(tensor, np.array(elements, np.int64))

    def nodes(self, tensor: Tensor) -> list[int]:
        """What a tensor ``[2, ...]`` holds for one env, provided that it is the same for both."""
        if self.selections.of(tensor):
            raise Untraceable(SHAPE_VARIES)
        return of_one_env(self.cells.of(tensor))

    def assign(self, tensor: Tensor, nodes: list[int]) -> None:
        """The reverse of ``nodes``."""
        self.repeats.forget()
        self.cells.write(tensor, 4 * np.array(nodes, np.int64) + ENVS[:, None])

    def graph(
        self, outputs: list[Tensor], updates: dict[int, int], needed: int | None = None
    ) -> Graph:
        """Of several failed assertions, the first one made has the largest number."""
        messages = list(dict.fromkeys(self.cells.faults.values()))[::-1]
        fault = self.program.constant(0)
        for node, message in reversed(self.cells.faults.items()):
            fault = self.program.select(
                node, self.program.constant(messages.index(message) + 1), fault
            )
        ports = [Port(tuple(x.shape[1:]), x.dtype) for x in outputs]
        results = [self.nodes(x) for x in outputs]
        inputs = self.inputs + [feed.port for feed in self.feeds]
        graph = Graph(self.program, self.rows, updates, inputs, ports, results, fault, messages)
        graph.needed = needed
        asking = [
            (i, x, x.questions(self.program)) for i, x in enumerate(self.feeds, len(self.inputs))
        ]
        asking = [each for each in asking if each[2]]
        live = {port for port, _ in live_inputs(self.program, graph.roots)} if asking else ()
        for number, feed, questions in asking:
            if number in live:
                if not self._asks and isinstance(feed, Order):
                    raise Untraceable(f"it uses the indices of torch.{feed.name}, which has ties")
                feed.asked = slice(len(results), len(results) + len(questions))
                results += questions
                ports += [Port((len(x),), torch.float32, feed.reduces) for x in questions]
        return graph

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType) -> Any:
        self.control.pause()
        try:
            self.calls += 1
            if self.plan.excused and is_excused(self.plan, caller):
                return run_excused(self.cells, caller, func, args, kwargs)
            if func is Tensor.any and (site := scenarios_pair_test(caller)) is not None:
                return self._is_near(site, args[0]) if site else True
            if func in _COUNTERS and len(args) == 1 and not kwargs and self._is_mask(args[0]):
                self.has_standins = True
                return self.selections.count(self.selections.by(args[0]))
            effects = self._effects
            result = super().call(func, args, kwargs, caller)
            self.gates.after_call(result, args, caller)
            if self.calls > _LONG and self.plan.repeats:
                if self.control.is_inside or self.gates.any_open() or "out" in kwargs:
                    self.repeats.forget()
                elif effects == self._effects and not any(
                    map(self.selections.of, tensors_in([*args, result]))
                ):
                    self.repeats.remember(func, args, kwargs, result)
            return result
        finally:
            self.control.resume()

    def _is_near(self, site: FrameType, near: Tensor) -> bool:
        self.repeats.forget()
        self.pair_tests.append(f"{site.f_code.co_filename}:{site.f_lineno}")
        if self._all_apart:
            self._growing(NearPairs)  # so that later feeds have the ports of the first trace
        elif self._asks and not self.control.is_inside:
            port, feed = self._growing(NearPairs)
            flag = self.program.truth(self.program.node("input", (port, len(feed.near))))
            feed.near += self.nodes(near)
            feed.effects.append(self.gates.open(site, flag))
        return not self._all_apart

    def _is_mask(self, x: Tensor) -> bool:
        """Whether it has flags of both envs."""
        return x.dtype is torch.bool and np.bitwise_or.reduce(self.cells.owners(x), None) == MIXED

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        _, in_place, is_view, is_random = describe_operator(func)
        self._effects += in_place or is_random
        if in_place and not self.repeats.allows_write(args[0]):
            self.plan.repeats = False
            raise Again("it writes to a result that stood for two")
        if in_place and not is_view:
            self.control.writes.append(args[0].untyped_storage()._cdata)
        if is_view or not self.gates.any_open():
            return super().dispatch(func, args, kwargs)
        with self.gates.around(args[0] if in_place else None) as results:
            results.append(super().dispatch(func, args, kwargs))
        return results[0]

    def inspect(self, func: Callable[..., Any], args: Any, caller: FrameType) -> Any:
        if func is Tensor.item and args[0].dtype is torch.bool:
            func = Tensor.__bool__ if self.cells.of_an_env(args[0]) else func
        return super().inspect(func, args, caller)

    def _answer(self, test: Tensor, caller: FrameType) -> bool:
        node = int(self.cells.of(test).item()) >> 2
        if not self.program.ops[node].endswith("over envs"):
            raise Untraceable(BRANCHES)
        busy, (condition,) = self.program.ops[node] == "or over envs", self.program.args[node]
        return self._answer_any(caller, condition if busy else self.program("not", condition), busy)

    def _has_rows(self, selection: Selection, if_so: bool) -> bool:
        if selection.parent:
            raise Untraceable(SHAPE_VARIES)
        condition = for_one_env(self.cells, "or", selection.mask)
        answer = self._answer_any(next(scenario_frames(sys._getframe())), condition, if_so)
        self.control.resume()
        return answer

    def _answer_any(self, caller: FrameType, condition: int, busy: bool) -> bool:
        """For a test that gives ``busy`` if and only if ``condition`` holds in any env."""
        if outcome_that_raises(caller) is busy:
            self._assert_never(condition, caller)
            return not busy
        self.repeats.forget()
        answer = self.control.branch(caller, condition, busy)
        if answer != busy and self._beside:  # What an idle side adds is no feed of the first trace.
            self.feeds += self._beside.feeds[len(self.feeds) :] * self.control.is_inside
        return answer

    def _assert_never(self, condition: int, caller: FrameType) -> None:
        file, line = caller.f_code.co_filename, caller.f_lineno
        source = linecache.getline(file, line).strip()
        message = f"A check of the scenario failed ({file}, line {line}): {source}"
        is_of_actions = caller.f_code.co_name in ACTION_CHECKS
        self.cells.forbid(np.array(4 * condition), BAD_ACTION if is_of_actions else message)

    @contextmanager
    def _within(self, selection: Selection | None) -> Iterator[None]:
        before = self.cells.given
        self.cells.given = [*before, *self._of_each_env(selection)]
        try:
            yield
        finally:
            self.cells.given = before

    def _of_each_env(self, selection: Selection | None) -> list[int]:
        """Nodes that all hold in an env of which a selection has any row."""
        nodes = []
        while selection:
            with suppress(Untraceable):
                nodes.append(for_one_env(self.cells, "or", selection.mask))
            selection = selection.parent
        return nodes

    def _number(self, standin: Standin) -> np.ndarray:
        if not isinstance(standin.watcher, Conditions):
            raise Untraceable(f"{LOOPS}, and a round computes with its own number")
        port, feed = self._growing(Parameters)
        self.cells.has_inputs_of_no_env = True
        return np.array(4 * self.program.node("input", (port, feed.column(standin))))

    def _pin(self, tensor: Tensor, complaint: str) -> None:
        nodes = (self.cells.of(tensor) >> 2).ravel().tolist()
        for port, column in live_inputs(self.program, nodes):
            if not isinstance(feed := self.feeds[port - len(self.inputs)], Parameters):
                raise Untraceable(complaint)
            plain(feed.standins[column])

    def pin(self, tensor: Tensor) -> None:
        """Assume that a tensor of no env, which a step has computed, keeps its present value."""
        self._constant(tensor, BRANCHES)

    def _draw(self, result: Tensor, name: str, named: dict[str, Any]) -> None:
        selection = self.selections.common(named.values())
        rows = len(selection.mask) if selection else SMALL
        if not self.env and (name == "randperm" or result.shape[:1] != (rows,)):
            raise Untraceable("it draws one random value for the whole batch")
        if self.plan.own_draws:
            with self.following():
                values = drawn(name, named, result, self._uniform)
            self.cells.write(result, self.cells.of(values))
            return
        found = distribution(name, named)
        if found is None or selection or self.control.is_inside:
            self.plan.own_draws = True
            raise Again("it draws in a way that needs a kernel's own random numbers")
        method, limits = found
        cells = self._leaves(len(self.inputs) + len(self.feeds), 0, result[0].numel())
        if any(isinstance(limit, Tensor) for limit in limits):
            if method != "normal_":
                raise Untraceable(f"it calls a form of torch.{name}")
            scaled = self.cells.apply("mul", cells.reshape(result.shape), limits[1])
            cells, limits = self.cells.apply("add", scaled, limits[0]), (0.0, 1.0)
        self.cells.write(result, cells)
        self.cells.check_integers(result)
        self.feeds.append(Draw(Port(tuple(result.shape[1:]), result.dtype), method, limits))

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        """Numbers that the kernel draws; each has a counter of its own, unless in a script."""
        program, (port, _) = self.program, self._growing(Key)
        key = [program.node("input", (port, column)) for column in range(2)]
        is_script, turn = program("lt", key[0], program.constant(0)), self.control.round()
        counters = script_counters(shape, has_rows=not self.env)
        nodes = []
        for counter in counters.reshape(1 if self.env else SMALL, -1)[0].tolist():
            self._draws += 1
            counter = program.select(is_script, *map(program.constant, (counter, self._draws)))
            nodes.append(program("random", *key, turn, counter))
        numbers = torch.full(shape, 0.5, device="cpu")
        self.cells.write(numbers, 4 * np.array(nodes, np.int64) + (self.env or ENVS[:, None]))
        return numbers

    def _gather(self, c: Cells, x: Tensor, dim: int, index: Tensor, sparse: bool) -> np.ndarray:
        """With one row of indices, torch takes from the first row: that of one env, for all."""
        selection = self.selections.of(x)
        if (
            selection
            and dim % x.ndim
            and len(index) == 1
            and len(x) == len(selection.mask) == SMALL
        ):
            if not self._asks or selection.parent or self.control.is_inside:
                raise Untraceable(MIXES_ENVS)
            values, port = of_one_env(c.of(x)), len(self.inputs) + len(self.feeds)
            self.feeds.append(FirstRow(of_one_env(selection.mask)[0], values))
            c.has_inputs_of_no_env = True
            c.write(x := x[:1].clone(), self._leaves(port, 0, len(values))[0] & ~3)
        return LOWERINGS["gather"](c, x, dim, index, sparse)

    def _topk(self, c: Cells, x: Tensor, k: int, dim: int, largest: bool, is_sorted: bool) -> Any:
        if not is_sorted:
            raise Untraceable("it calls torch.topk with sorted=False, whose order is not defined")
        return self._ordered("topk", x, k, dim, largest)

    def _sort(self, c: Cells, x: Tensor, *rest: Any) -> Any:
        if len(rest) == 3 and rest[0]:
            return LOWERINGS["sort"](c, x, *rest)
        return self._ordered("sort", x, x.shape[rest[-2]], *rest[-2:])

    def _ordered(self, name: str, x: Tensor, k: int, dim: int, largest: bool) -> Any:
        """Indices are those of a stable sort, unless the host hands in torch's own for a tie."""
        c = self.cells
        lines = np.moveaxis(np.atleast_1d(c.of(x)), dim, -1)
        values, indices = sorted_along(c, lines, lines.ndim - 1, largest, k + 1)
        ahead, behind = values[..., :-1], values[..., 1:]
        tie = c.apply("or", c.apply("eq", ahead, behind), c.map(c.program.is_nan, ahead))
        values, indices = values[..., :k], indices[..., :k]
        if tie.size:
            self.control.require_no_loop()
            envs = [a for a in range(lines.ndim - 1) if _is_env_axis(values, a)]
            if not envs:
                raise Untraceable(f"it calls torch.{name} on something other than rows of envs")
            first = np.moveaxis(indices, envs[0], 0)
            given = self._leaves(len(self.inputs) + len(self.feeds), 0, first[0].size)
            given = np.moveaxis(given.reshape(first.shape), 0, envs[0])
            indices = c.where(c.apply("lt", given, 0), indices, given)
            compared, ties = (of_one_env(np.moveaxis(y, envs[0], 0)) for y in (lines, tie))
            port = Port((first[0].size,), torch.float32)
            self.feeds.append(Order(port, name, lines.shape[-1], k, largest, compared, ties))
        return np.moveaxis(values, -1, dim), np.moveaxis(indices, -1, dim)

    def _growing(self, kind: type[F]) -> tuple[int, F]:
        """The one feed of a kind whose port gains a column at each use, and that port."""
        for port, feed in enumerate(self.feeds, len(self.inputs)):
            if isinstance(feed, kind):
                return port, feed
        self.feeds.append(kind())
        return self._growing(kind)

    def _leaves(self, port: int, start: int, count: int) -> np.ndarray:
        nodes = [self.program.node("input", (port, i)) for i in range(start, start + count)]
        return 4 * np.array(nodes, np.int64) + ENVS[:, None]


def _is_env_axis(cells: np.ndarray, axis: int) -> bool:
    rows = np.moveaxis(cells, axis, -1)
    return rows.shape[-1] == SMALL and not (rows & 3 & ~ENVS).any()
