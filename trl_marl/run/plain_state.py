"""Whether the state of a recipe's part can be read back from a checkpoint."""

import io
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trl_marl.errors import UsageError

logger = logging.getLogger(__name__)


def check_parts(parts: Mapping[str, Any]) -> None:
    """Refuse a part that has no state, and warn now of one that resuming would stumble over."""
    for name, part in parts.items():
        if not (hasattr(part, "state_dict") and hasattr(part, "load_state_dict")):
            raise UsageError(f"The part '{name}' needs state_dict and load_state_dict methods.")
        for place, value in _leaves(part.state_dict(), f"{name}.state_dict()"):
            if not _loads_without_unpickling(value):
                logger.warning(
                    "This run cannot be resumed: %s is a %s. Checkpoints are read without "
                    "unpickling, so give only tensors, numbers, text, lists and dicts.",
                    *(place, type(value).__name__),
                )
                break


def _leaves(state: Any, place: str) -> Iterator[tuple[str, Any]]:
    if isinstance(state, dict | list | tuple):
        for key, value in state.items() if isinstance(state, dict) else enumerate(state):
            yield from _leaves(value, f"{place}[{key!r}]")
    elif not (isinstance(state, torch.Tensor) or type(state) in (int, float, bool, str)):
        yield place, state


def _loads_without_unpickling(value: Any) -> bool:
    try:
        torch.save(value, file := io.BytesIO())
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception:  # Pickling fails in many ways.
        return False
    return True
