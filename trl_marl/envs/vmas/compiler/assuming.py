"""Simplify a program's nodes, given what some of them are."""

from trl_marl.envs.vmas.compiler.program import LEAVES, Program


class Substitution:
    """Maps a node to what it is once each node of ``known`` is replaced.

    A loop's results are left as they are. A product with a factor that has become zero is zero.
    """

    def __init__(self, program: Program, known: dict[int, int], are_facts: bool = False) -> None:
        self._program, self._results = program, dict(known)
        self._facts = known if are_facts else {}  # They hold of what is rebuilt, too.
        self._first = min(known, default=len(program.ops))

    def __call__(self, root: int) -> int:
        program, results, stack = self._program, self._results, [root]
        while stack:
            node = stack[-1]
            op, args = program.ops[node], program.args[node]
            if node in results or node < self._first or op in LEAVES or op == "copy":
                results.setdefault(stack.pop(), node)
                continue
            if op == "select" and (condition := results.get(args[0])) in program.values:
                args = (args[1 if program.values[condition] else 2],)
            waiting = [arg for arg in args if arg not in results]
            if waiting:
                stack += waiting[:1] if op == "select" else waiting
            else:
                new = self._rebuilt(node, [results[arg] for arg in args])
                results[stack.pop()] = self._facts.get(new, new)
        return results[root]

    def _rebuilt(self, node: int, args: list[int]) -> int:
        program = self._program
        op, before = program.ops[node], program.args[node]
        if len(args) < len(before):
            return program.number(args[0])
        if tuple(args) == before:
            return node
        if op == "mul" and any(program.values.get(x) == 0 for x in set(args) - set(before)):
            return program.constant(0)
        return program.rebuilt(op, args)


def given_false(program: Program, condition: int) -> Substitution:
    """With all that follows at once from a boolean node being false."""
    known, waiting = {}, [(condition, False)]
    while waiting:
        node, value = waiting.pop()
        known[node] = program.constant(value)
        if program.ops[node] == "not":
            waiting.append((program.args[node][0], not value))
        elif program.ops[node] == ("and" if value else "or"):
            waiting += [(arg, value) for arg in program.args[node]]
    return Substitution(program, known, are_facts=True)
