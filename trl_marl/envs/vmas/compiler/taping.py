"""A run of a kernel on the CPU, with its feeds, as calls of a tape."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from trl_marl.envs import tape
from trl_marl.envs.tape import Call
from trl_marl.envs.vmas.compiler.engine import Variant
from trl_marl.envs.vmas.compiler.feeds import Feed
from trl_marl.envs.vmas.compiler.resident import Resident
from trl_marl.envs.vmas.simulator import Leaves

if TYPE_CHECKING:
    from trl_marl.envs.vmas.compiler.cpu_kernel import CpuKernel


def running(
    resident: Resident, variant: Variant, given: Sequence[Tensor], results: Leaves
) -> list[Call]:
    """``Resident.run``, into ``results``. It holds until the resident gets another reading."""
    kernel, wiring, rows = cast("CpuKernel", variant.kernel), variant.wiring, resident.rows
    simulator, values = resident.reading.simulator, resident.reading.values
    count, calls, inputs = simulator.num_envs, list[Call](), list(given)

    def draw(feed: Feed, port: Tensor, *_: int) -> None:
        port.copy_(feed.first(simulator, values))

    for feed in wiring.feeds:
        if feed.is_random:
            inputs.append(rows.new_empty(count, *feed.port.shape, dtype=feed.port.dtype))
            calls.append(Call(partial(draw, feed, inputs[-1])))
        else:
            inputs.append(feed.first(simulator, values))
    outputs = kernel.new_outputs(count, rows)
    outputs[: len(wiring.keys)] = map(results.__getitem__, wiring.keys)
    run = kernel.on_tape(count, rows, inputs, outputs)
    if not (questions := [outputs[feed.asked][0] for feed in wiring.feeds if feed.asked]):
        return calls + run
    before = torch.empty_like(rows)

    def settle(*_: int) -> None:
        again = partial(kernel.run_into, count, rows, outputs=outputs)
        wiring.settle(again, rows, before.numpy(), inputs, outputs)

    # Settling twice would start from a wrong guess, so Python looks at all feeds if there are more.
    look = tape.routine("find_one", questions[0], questions[0].numel(), handler=settle)
    return [*calls, tape.copying([(before, rows)]), *run, Call(settle) if questions[1:] else look]
