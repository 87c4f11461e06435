import pytest
import torch

from tests.envs.vmas.conftest import scenario as scenario

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["stand-in", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    """A device that takes the CUDA route."""
    if request.param == "cuda":
        return "cuda"
    request.getfixturevalue("cuda_route")
    return "cpu"
