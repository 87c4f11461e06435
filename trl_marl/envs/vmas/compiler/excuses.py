"""Get a trace past a line that cannot be compiled, so that it finds the obstacles beyond."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from trl_marl.envs.vmas.compiler.bytecode import routine
from trl_marl.envs.vmas.compiler.cells import ENVS, Cells
from trl_marl.envs.vmas.compiler.follower import tensors_in
from trl_marl.envs.vmas.compiler.pictures import scenario_frames
from trl_marl.envs.vmas.compiler.plan import Plan
from trl_marl.envs.vmas.standins import Standin


def is_excused(plan: Plan, caller: FrameType) -> bool:
    return any((x.f_code.co_filename, x.f_lineno) in plan.excused for x in scenario_frames(caller))


def run_excused(
    cells: Cells, caller: FrameType, func: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """Make a call on real values. A result with a row for each env is unknown to the trace."""
    if func is Tensor.__bool__ and (test := routine(caller.f_code).deciding(caller.f_lasti)):
        no, yes = test.sides
        if no.repeats != yes.repeats:
            return no.repeats
        if not routine(caller.f_code).raises_in(no.region | yes.region):
            return len(yes.region) >= len(no.region)
    args, kwargs = tree_map(lambda x: x.value if isinstance(x, Standin) else x, (args, kwargs))
    with torch._C._DisableTorchDispatch():
        result = func(*args, **kwargs)
        is_state = any(map(cells.of_an_env, tensors_in([*args, *kwargs.values()])))
        for x in tensors_in([result]) if is_state else ():
            if not cells.holds(x) and x.shape[:1] == ENVS.shape and x.is_contiguous():
                program = cells.program
                nodes = [program.node("input", (-2, len(program.ops))) for _ in range(x[0].numel())]
                cells.write(x, 4 * np.array(nodes, np.int64) + ENVS[:, None])
    return result
