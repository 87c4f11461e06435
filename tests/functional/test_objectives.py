import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import huber_loss
from torch.testing import assert_close

from trl_marl.functional.conjugate_gradient import conjugate_gradient
from trl_marl.functional.masked import masked_mean, standardise
from trl_marl.functional.objectives import duelling, half_square, log_ratio, value_loss


def test_ratios_aggregate_by_product_or_mean():
    each, zero = torch.tensor([2.0, 0.5]).log(), torch.zeros(2)
    assert log_ratio(each, zero, "prod").exp().item() == pytest.approx(1)
    assert log_ratio(each, zero, "mean").exp().item() == pytest.approx(1.25)


@pytest.mark.parametrize("aggregation", ["prod", "mean"])
def test_a_huge_ratio_stays_finite(aggregation):
    assert log_ratio(torch.full((2,), 500.0), torch.zeros(2), aggregation).exp().isfinite()


def test_huber_equals_torch():
    error = torch.linspace(-30, 30, 13)
    assert_close(half_square(error, 10.0), huber_loss(error, 0 * error, "none", delta=10.0))


def test_clipped_value_loss_takes_the_worse_of_the_two():
    value, old, target = torch.tensor([[1.0, 1.0, 0.1], [0, 0, 0], [2, -2, 2]])
    expected = torch.tensor([1.8, 3.0, 1.9]).square() / 2
    assert_close(value_loss(value, old, target, 0.2, None), expected)


def test_duelling():
    assert duelling(torch.tensor([10.0]), torch.tensor([1.0, 2, 6])).tolist() == [8, 9, 13]


@given(st.integers(0, 999))
def test_masked_statistics_equal_those_of_the_chosen_entries(seed):
    torch.manual_seed(seed)
    x, mask = torch.randn(9, 4, 3, 1), torch.rand(9, 4, 3, 1) < 0.6
    x = torch.where(mask, x, math.nan)
    assert_close(masked_mean(x, mask), x[mask].mean())
    pooled, apart = standardise(x, mask, False), standardise(x, mask, True)
    assert_close(pooled[mask], (x[mask] - x[mask].mean()) / (x[mask].std(correction=0) + 1e-5))
    own, counted = x[:, :, 1][mask[:, :, 1]], mask[:, :, 1]
    assert_close(apart[:, :, 1][counted], (own - own.mean()) / (own.std(correction=0) + 1e-5))


def test_an_empty_mask_gives_zero_and_a_misshapen_one_raises():
    x = torch.ones(4, 3, 1)
    assert masked_mean(x, x < 0) == 0
    with pytest.raises(ValueError, match="cannot weigh"):
        masked_mean(x, torch.ones(4, 1, 1, dtype=torch.bool))


@given(st.integers(0, 999))
def test_conjugate_gradient_solves(seed):
    torch.manual_seed(seed)
    root, b = torch.randn(5, 5).double(), torch.randn(5).double()
    matrix = root @ root.T + torch.eye(5)
    assert_close(conjugate_gradient(matrix.mv, b, 10), torch.linalg.solve(matrix, b))
    assert not conjugate_gradient(matrix.mv, 0 * b, 10).any()
