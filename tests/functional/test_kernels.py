import torch

from trl_marl.functional.kernels import layer_norm


def test_layer_norm_has_exact_first_and_second_derivatives():
    inputs = [torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((3, 5), 5, 5)]
    expected = torch.nn.functional.layer_norm(inputs[0], [5], *inputs[1:])
    torch.testing.assert_close(layer_norm(*inputs), expected)
    assert torch.autograd.gradcheck(layer_norm, inputs)
    assert torch.autograd.gradgradcheck(layer_norm, inputs)
