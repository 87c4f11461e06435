"""Independent random streams from one seed, and the state of the global generators."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torchrl.checkpoint import GlobalRNGState


class Stream(IntEnum):
    WEIGHTS = 0
    TRAINING = 1
    ENV = 2
    EVALUATION = 3


def derive_seed(seed: int, stream: Stream, *path: int) -> int:
    """A 31-bit seed that is unrelated to that of any other seed, stream or path (a rank, say)."""
    sequence = np.random.SeedSequence(seed, spawn_key=(stream.value, *path))
    return int(sequence.generate_state(1)[0] >> 1)


def seed_globally(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Generators:
    """Python's, NumPy's and torch's global generators; of the GPUs, only the one in use."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def state_dict(self) -> dict[str, Any]:
        state = GlobalRNGState().state_dict()
        state = {name: state[name] for name in ("python", "numpy", "torch_cpu")}
        if self.device.type == "cuda":
            state["cuda"] = torch.cuda.get_rng_state(self.device)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        GlobalRNGState().load_state_dict(state)
        if self.device.type == "cuda" and "cuda" in state:
            torch.cuda.set_rng_state(state["cuda"], self.device)

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Whatever is drawn inside leaves no trace outside."""
        state = self.state_dict()
        try:
            yield
        finally:
            self.load_state_dict(state)
