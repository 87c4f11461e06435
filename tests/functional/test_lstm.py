import pytest
import torch
from torch.testing import assert_close

from tests.modules.support import shaken, small
from trl_marl.functional.lstm import lstm_step
from trl_marl.modules.protocol import Context, NetworkSpec, advance


def test_zero_weights_halve_the_cell():
    zeros = torch.zeros(1, 1, 4)
    after = lstm_step(zeros, torch.tensor([[[0.7, 1.0]]]), zeros, zeros)
    assert after.flatten().tolist() == pytest.approx([0.23106, 0.5], abs=1e-5)


@pytest.mark.parametrize("share", [True, False])
def test_stacked_lstms_equal_torchs_cell_for_each_agent_and_twin_across_resets(share):
    shape = small(hidden=(), memory=4, memory_type="lstm", share_params=share)
    network = shaken(shape.build(NetworkSpec((("x", (3,)),), 2, 3, share_params=share), twins=2))
    x, is_init, start = torch.randn(5, 6, 3, 3), torch.rand(5, 6, 1) < 0.3, torch.randn(5, 3, 16)
    unrolled = advance(network, x, start, is_init, Context(), unroll=True)
    outputs, memory = network(x, unrolled), start
    for t in range(6):
        memory = advance(network, x[:, t], memory, is_init[:, t], Context(), unroll=False)
        assert_close(memory, unrolled[:, t])

    for agent, twin in torch.cartesian_prod(torch.arange(3), torch.arange(2)).tolist():
        own, cell = (0 if share else agent, twin), torch.nn.LSTMCell(3, 4)
        for layer, name in ((network.drive, "ih"), (network.recall, "hh")):
            getattr(cell, f"weight_{name}").data = layer.weight[own].T
            getattr(cell, f"bias_{name}").data = layer.bias[own][0]
        state = start[:, agent].chunk(2, -1)[twin].chunk(2, -1)
        for t in range(6):
            state = cell(x[:, t, agent], tuple(part * ~is_init[:, t] for part in state))
            assert_close(unrolled[:, t, agent].chunk(2, -1)[twin], torch.cat(state, -1))
            expected = state[0] @ network.output.weight[own] + network.output.bias[own]
            assert_close(outputs[:, t, agent].chunk(2, -1)[twin], expected)
