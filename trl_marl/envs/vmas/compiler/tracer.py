"""Run torch code on two envs, and record what it computes for one."""

import linecache
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from trl_marl.envs.vmas.compiler.branches import outcome_that_raises, scenarios_pair_test
from trl_marl.envs.vmas.compiler.cells import MIXES_ENVS, Cells
from trl_marl.envs.vmas.compiler.feeds import Draw, Feed, NearPairs, Order, Parameters
from trl_marl.envs.vmas.compiler.follower import (
    BRANCHES,
    LOWERINGS,
    SHAPE_VARIES,
    Follower,
    describe_operator,
    distribution,
)
from trl_marl.envs.vmas.compiler.near_pairs import Gates
from trl_marl.envs.vmas.compiler.operators import sorted_along
from trl_marl.envs.vmas.compiler.program import ROWS, Graph, Port, Program, Untraceable
from trl_marl.envs.vmas.compiler.schedule import live_inputs
from trl_marl.envs.vmas.simulator import ACTION_CHECKS, BAD_ACTION
from trl_marl.envs.vmas.standins import Standin, plain
from trl_marl.envs.vmas.survey import SMALL

_ENVS = np.arange(1, SMALL + 1)

F = TypeVar("F", Parameters, NearPairs)


class Tracer(Follower):
    """Builds a ``Program``. All of its ``input``s must be made before ``tracing`` starts.

    Args:
        asks: whether the kernel may stop to ask the host, as a GPU's must not.
        all_apart: trace a step in which the scenario's own ``world.collides`` is always false.

    Attributes:
        feeds: what fills the ports that follow the inputs.
        pair_tests: where the scenario calls ``world.collides``.
    """

    def __init__(self, asks: bool = True, all_apart: bool = False) -> None:
        self.program = Program()
        ordering = {"topk": self._topk} | ({} if asks else {"sort": self._sort})
        super().__init__(Cells(self.program), LOWERINGS | ordering)
        self.inputs: list[Port] = []
        self.feeds: list[Feed] = []
        self.rows = 0
        self.pair_tests: list[str] = []
        self._asks, self._all_apart = asks, all_apart
        self.gates = Gates(self.cells)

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
        if self._mask_of(tensor) is not None:
            raise Untraceable(SHAPE_VARIES)
        return _of_one_env(self.cells.of(tensor))

    def assign(self, tensor: Tensor, nodes: list[int]) -> None:
        """The reverse of ``nodes``."""
        self.cells.write(tensor, 4 * np.array(nodes, np.int64) + _ENVS[:, None])

    def graph(self, outputs: list[Tensor], updates: dict[int, int]) -> Graph:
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
        live = {port for port, _ in live_inputs(self.program, graph.roots)}
        for number, feed in enumerate(self.feeds, len(self.inputs)):
            if number in live and (questions := feed.questions(self.program)):
                if not self._asks and isinstance(feed, Order):
                    raise Untraceable(f"it uses the indices of torch.{feed.name}, which has ties")
                feed.asked = slice(len(results), len(results) + len(questions))
                results += questions
                ports += [Port((len(x),), torch.float32, feed.reduces) for x in questions]
        return graph

    def call(self, func: Callable[..., Any], args: Any, kwargs: Any, caller: FrameType) -> Any:
        if func is Tensor.any and (site := scenarios_pair_test(caller)) is not None:
            if site:
                self.pair_tests.append(f"{site.f_code.co_filename}:{site.f_lineno}")
            if site and self._asks and not self._all_apart:
                port, feed = self._growing(NearPairs)
                flag = self.program.truth(self.program.node("input", (port, len(feed.near))))
                feed.near += self.nodes(args[0])
                feed.effects.append(self.gates.open(site, flag))
            return not (site and self._all_apart)
        result = super().call(func, args, kwargs, caller)
        self.gates.after_call(result, args, caller)
        return result

    def dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        _, in_place, is_view, _ = describe_operator(func)
        if is_view or not self.gates.any_open():
            return super().dispatch(func, args, kwargs)
        with self.gates.around(args[0] if in_place else None) as results:
            results.append(super().dispatch(func, args, kwargs))
        return results[0]

    def _assertion(self, test: Tensor, caller: FrameType) -> bool:
        node, fails_if = int(self.cells.of(test).item()) >> 2, outcome_that_raises(caller)
        if fails_if is None or self.program.ops[node] != f"{'or' if fails_if else 'and'} over envs":
            raise Untraceable(BRANCHES)
        (condition,) = self.program.args[node]
        file, line = caller.f_code.co_filename, caller.f_lineno
        source = linecache.getline(file, line).strip()
        message = f"A check of the scenario failed ({file}, line {line}): {source}"
        self.cells.forbid(
            np.array(4 * (condition if fails_if else self.program("not", condition))),
            BAD_ACTION if caller.f_code.co_name in ACTION_CHECKS else message,
        )
        return not fails_if

    def _number(self, standin: Standin) -> np.ndarray:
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
        if (found := distribution(name, named)) is None:
            raise Untraceable(f"it calls torch.{name}")
        method, limits = found
        if result.shape[:1] != (SMALL,):
            raise Untraceable("it draws one random value for the whole batch")
        cells = self._leaves(len(self.inputs) + len(self.feeds), 0, result[0].numel())
        if any(isinstance(limit, Tensor) for limit in limits):
            if method != "normal_":
                raise Untraceable(f"it calls a form of torch.{name}")
            scaled = self.cells.apply("mul", cells.reshape(result.shape), limits[1])
            cells, limits = self.cells.apply("add", scaled, limits[0]), (0.0, 1.0)
        self.cells.write(result, cells)
        self.cells.check_integers(result)
        self.feeds.append(Draw(Port(tuple(result.shape[1:]), result.dtype), method, limits))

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
            envs = [a for a in range(lines.ndim - 1) if _is_env_axis(values, a)]
            if not envs:
                raise Untraceable(f"it calls torch.{name} on something other than rows of envs")
            first = np.moveaxis(indices, envs[0], 0)
            given = self._leaves(len(self.inputs) + len(self.feeds), 0, first[0].size)
            given = np.moveaxis(given.reshape(first.shape), 0, envs[0])
            indices = c.where(c.apply("lt", given, 0), indices, given)
            compared, ties = (_of_one_env(np.moveaxis(y, envs[0], 0)) for y in (lines, tie))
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
        return 4 * np.array(nodes, np.int64) + _ENVS[:, None]


def _of_one_env(cells: np.ndarray) -> list[int]:
    cells = cells.reshape(SMALL, -1)
    if (cells & 3 & ~_ENVS[:, None]).any():
        raise Untraceable(MIXES_ENVS)
    if (cells[0] >> 2 != cells[1] >> 2).any():
        raise Untraceable("it treats one env unlike another")
    return (cells[0] >> 2).tolist()


def _is_env_axis(cells: np.ndarray, axis: int) -> bool:
    rows = np.moveaxis(cells, axis, -1)
    return rows.shape[-1] == SMALL and not (rows & 3 & ~_ENVS).any()
