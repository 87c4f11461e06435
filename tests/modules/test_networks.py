import pytest
import torch
from torch.nn.functional import elu
from torch.testing import assert_close

from tests.modules.support import shaken, small
from trl_marl.modules.protocol import Context, NetworkSpec, advance


@pytest.mark.parametrize("memory", [0, 4])
@pytest.mark.parametrize("share", [True, False])
def test_stacked_networks_equal_one_plain_network_per_agent_and_twin(share, memory):
    shape = small(encoder=(5,), memory=memory, share_params=share, agent_ids=True)
    network = shaken(shape.build(NetworkSpec((("x", (3,)),), 2, 3, share_params=share), twins=2))
    x, is_init = torch.randn(4, 6, 3, 3), torch.rand(4, 6, 1) < 0.3

    def run(x, agents):
        context = Context(agents=agents)
        after = advance(network, x, None, is_init, context, unroll=True) if memory else None
        return network(x, after, context)

    def plain(agent, twin):
        def weights(layer):
            return (p[0 if share else agent, twin] for p in (layer.weight, layer.bias))

        def dense(layer, x):
            weight, bias = weights(layer)
            return x @ weight + bias

        own = torch.cat([x[:, :, agent], torch.eye(3)[agent].expand(4, 6, 3)], -1)
        features = elu(dense(network.encoder[0], own))
        if memory:
            (w_in, b_in), (w_state, b_state) = weights(network.drive), weights(network.recall)
            states = [torch.zeros(4, memory)]
            for t in range(6):
                parameters = w_in.T, w_state.T, b_in[0], b_state[0]
                states += [torch.gru_cell(features[:, t], states[-1] * ~is_init[:, t], *parameters)]
            features = torch.stack(states[1:], 1)
        return dense(network.output, elu(dense(network.hidden[0], features)))

    expected = torch.stack([torch.cat([plain(i, 0), plain(i, 1)], -1) for i in range(3)], 2)
    assert_close(run(x, None), expected)
    some = torch.tensor([2, 0])
    assert_close(run(x[:, :, some], some), expected[:, :, some])
