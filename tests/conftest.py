import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# One thread a process: the tensors are small, and the suite runs one worker a core.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
# Kernels are shared between workers, but kept out of the user's own cache.
os.environ.setdefault("TRL_MARL_CACHE", str(Path(__file__).parent.parent / ".pytest_cache/kernels"))

settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    """Keep the garbage collector from going through all of torch again and again."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
