from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

from trl_marl.functional.gru import gru_unroll, twice_differentiable


@pytest.mark.parametrize("mode", [nullcontext, twice_differentiable])
@pytest.mark.parametrize("rows", [3, 2100])  # Many rows take other kernels.
def test_outputs_and_gradients_equal_torch_across_resets(mode, rows):
    steps, width, nets = 5, 4, [torch.nn.GRU(3, 4) for _ in range(2)]
    x = torch.randn(steps, rows, 3, requires_grad=True)
    first = torch.randn(2, rows, width, requires_grad=True)
    keep = (torch.rand(steps, 1, rows, 1) > 0.3).float()

    expected = []
    for net, memory in zip(nets, first, strict=True):
        for t in range(steps):
            memory = net(x[t, None], (memory * keep[t, 0])[None])[1][0]
            expected.append(memory)
    expected = torch.stack(expected).unflatten(0, (2, steps)).transpose(0, 1)

    driven = torch.stack([x @ net.weight_ih_l0.T + net.bias_ih_l0 for net in nets], 1)
    weight = torch.stack([net.weight_hh_l0.T for net in nets])
    bias = torch.stack([net.bias_hh_l0[None] for net in nets])
    with mode():
        memories = gru_unroll(driven, first, keep, weight, bias)
    assert_close(memories, expected)

    inputs = [x, first, *(p for net in nets for p in net.parameters())]
    direction = torch.randn_like(expected)
    ours, theirs = (torch.autograd.grad(y, inputs, direction) for y in (memories, expected))
    assert_close(ours, theirs, atol=2e-4, rtol=1e-4)
