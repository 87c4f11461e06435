"""Let a product or a sum add straight to a running total, where an addition would follow it.

The weights' gradients of a loop over time are such totals. A tile of rows can then go through all
of time without waiting for the others.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence

from trl_marl.learners.codegen.loops import Access, Loop
from trl_marl.learners.codegen.lowering import Statement


def with_running_sums(statements: Sequence[Statement], sizes: Mapping[int, int]) -> list[Statement]:
    """``sizes`` has the bytes of each temporary."""
    uses: dict[int, list[int]] = defaultdict(list)
    for i, statement in enumerate(statements):
        for buffer in {x.buffer for x in (*statement.reads, *statement.writes)}:
            uses[buffer].append(i)
    result, renamed = dict(enumerate(statements)), dict[int, int]()
    for i, statement in enumerate(statements):
        if (buffers := _whole_addition(statement, sizes)) is None:
            continue
        out, *terms = buffers
        total, term = sorted(terms, key=lambda buffer: uses[buffer][0])
        made = uses[term][0]
        maker = statements[made]
        if (
            uses[term] == [made, i]
            and isinstance(maker, Loop)
            and _sums_from_zero(maker, term, sizes[term])
            and (earlier := bisect_left(uses[total], made)) > 0
            and uses[total][earlier] == i
            and (out == total or (uses[total][-1] == i == uses[out][0] and out != term))
            and all(isinstance(statements[j], Loop) for j in uses[out])
        ):
            head = maker.head
            result[made] = Loop(maker.sizes, (head._replace(args=(head.out, *head.args[1:])),))
            renamed[term] = renamed[out] = renamed.get(total, total)
            del result[i]

    def moved(x: Access) -> Access:
        return x._replace(buffer=renamed.get(x.buffer, x.buffer))

    for i in {i for buffer in renamed for i in uses[buffer]}:
        if isinstance(loop := result.get(i), Loop):
            result[i] = loop.changed(loop.sizes, moved)
    return list(result.values())


def _whole_addition(statement: Statement, sizes: Mapping[int, int]) -> list[int] | None:
    """The result's and the terms' buffers, if it adds two temporaries that lie alike."""
    if not isinstance(statement, Loop) or statement.head.formula != "add":
        return None
    out, _, (a, b, alpha), dtype = statement.head
    size = math.prod(statement.sizes) * dtype.itemsize
    tensors = [x for x in (out, a, b) if isinstance(x, Access) and sizes.get(x.buffer) == size]
    dense = (dtype.itemsize,) * len(statement.sizes)
    alike = [x for x in tensors if (x.offset, x.strides, x.dtype) == (0, dense, dtype)]
    return [x.buffer for x in alike] if len(alike) == 3 and alpha == "1" and a != b else None


def _sums_from_zero(loop: Loop, buffer: int, size: int) -> bool:
    """Whether it is a sum or a product with no start, which fills that buffer."""
    out = loop.head.out
    entries = math.prod(n for n, stride in zip(loop.sizes, out.strides, strict=True) if stride)
    fills = out.buffer == buffer and entries * out.dtype.itemsize == size
    return fills and loop.kind in ("sum", "product") and loop.head.args[0] in ("0", "0.0")
