"""Drop a program's unused nodes, and put the rest in the order in which they run."""

from collections.abc import Iterable
from dataclasses import dataclass

from trl_marl.envs.vmas.compiler.program import LEAVES, Graph, Loop, Program


@dataclass
class Stage:
    """Nodes that run once, or as the body of ``loop``, whose used carries are ``carries``."""

    nodes: list[int]
    loop: Loop | None
    carries: list[int]


def live_nodes(program: Program, roots: Iterable[int]) -> set[int]:
    feeds = {
        x: (loop.first[x], loop.following.get(x, x), x if loop.busy is None else loop.busy)
        for loop in program.loops
        for x in loop.first
    }
    live, stack = set(), list(roots)
    ops, args = program.ops, program.args
    while stack:
        if (node := stack.pop()) not in live:
            live.add(node)
            stack.extend(feeds.get(node, ()) if ops[node] in LEAVES else args[node])
    return live


def live_inputs(program: Program, roots: Iterable[int]) -> set[tuple[int, ...]]:
    """The (port, column) of each input that the roots depend on."""
    return {program.args[x] for x in live_nodes(program, roots) if program.ops[x] == "input"}


def drop_unread_inputs(graph: Graph, count: int) -> list[int]:
    """Of its first ``count`` inputs, keep those that it reads; returns their former numbers."""
    live = {port for port, _ in live_inputs(graph.program, graph.roots)}
    used = sorted(live.intersection(range(count)))
    graph.keep_inputs([*used, *range(count, len(graph.inputs))])
    return used


def schedule(graph: Graph) -> list[Stage]:
    program = graph.program
    live = live_nodes(program, graph.roots)
    stages, start = [], 0
    for loop in program.loops:
        moving = set(loop.first)  # What no round changes is computed once, before them.
        for node in range(loop.start, loop.end):
            if program.ops[node] not in LEAVES and not moving.isdisjoint(program.args[node]):
                moving.add(node)
        before = [x for x in range(start, loop.end) if x in live and x not in moving]
        stages.append(Stage(_depth_first(program, before), None, []))
        carries = [carry for carry in loop.first if carry in live]
        stages.append(Stage(_depth_first(program, moving & live), loop, carries))
        start = loop.end
    rest = live.intersection(range(start, len(program.ops)))
    return [*stages, Stage(_depth_first(program, rest), None, [])]


def _depth_first(program: Program, nodes: Iterable[int]) -> list[int]:
    """Each value just before its use. A trace has all pairs' first steps, then all second ones."""
    waiting = {x for x in nodes if program.ops[x] not in LEAVES}
    used = {arg for node in waiting for arg in program.args[node]}
    order = []
    stack = [(node, False) for node in sorted(waiting - used, reverse=True)]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node in waiting:
            waiting.remove(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(program.args[node]) if arg in waiting)
    return order
