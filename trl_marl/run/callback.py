"""A user's function that sees each row of a run, and may stop it."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from trl_marl.run.seeds import Generators

OnRow = Callable[[dict[str, float]], object]


def asks_to_stop(callback: OnRow, row: dict[str, float], generators: Generators) -> bool:
    """Call it, without letting its draws reach the run."""
    with generators.preserved():
        try:
            answer = callback(row)
        except StopIteration:  # It could not pass through the run's iterator.
            return True
    if isinstance(answer, np.generic | np.ndarray | Tensor) and not answer.ndim:
        answer = answer.item()
    return answer is True  # Not any true value: `lambda row: file.write(...)` returns a count.
