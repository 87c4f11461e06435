import gc
import os
import re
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


def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    slow = re.compile("|".join(line for line in lines if not line.startswith("#")))
    for item in items:
        if slow.match(item.name):
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """Keep the garbage collector from going through all of torch again and again."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_plot(request, monkeypatch):
    """Drawing takes longer than a tiny run. A test that wants the curve asks for ``plots``."""
    if "plots" not in request.fixturenames:
        monkeypatch.setattr("trl_marl.run.reporter.plot_curve", lambda *_: None)


@pytest.fixture
def plots():
    """Turns ``no_plot`` off."""


@pytest.fixture
def cuda_route(monkeypatch):
    """The CPU takes the CUDA route, through a stand-in for the GPU."""
    from tests.cuda import standin

    standin.install(monkeypatch)
