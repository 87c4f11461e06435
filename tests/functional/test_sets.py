import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from trl_marl.functional.sets import attend, masked_softmax, pool, pool_neighbours

POOLS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}


def everyone(count):
    return torch.ones(count, 1, dtype=torch.bool)


@given(st.sampled_from(list(POOLS)), st.lists(st.booleans(), max_size=5))
def test_a_pool_equals_a_loop_over_those_present_and_ignores_the_rest(how, marks):
    present = torch.tensor(marks, dtype=torch.bool)[:, None]
    x = torch.randn(len(marks), 3).where(present, torch.nan).requires_grad_()
    expected = POOLS[how](x[present[:, 0]], 0) if any(marks) else torch.zeros(3)
    pooled = pool(x, present, how)
    assert_close(pooled, expected)
    (slope,) = torch.autograd.grad(pooled.sum(), x)
    assert slope.isfinite().all() and not slope[~present[:, 0]].any()


@pytest.mark.parametrize(("how", "factor"), [("sum", 2), ("mean", 1), ("max", 1)])
def test_listing_every_element_twice_doubles_only_the_sum(how, factor):
    x = torch.randn(4, 3)
    assert_close(pool(x.repeat(2, 1), everyone(8), how), factor * pool(x, everyone(4), how))


@pytest.mark.parametrize("how", POOLS)
def test_each_row_pools_its_own_neighbours(how):
    x, links = torch.randn(2, 4, 3), torch.rand(2, 4, 4) < 0.5
    links[0, 1] = False
    rows = [pool(x, links[:, i, :, None], how) for i in range(4)]
    assert_close(pool_neighbours(x, links, how), torch.stack(rows, 1))


def test_attention_has_the_known_answers():
    query, keys = torch.tensor([[1.0, 0.0]]), torch.tensor([[1.0, 0.0], [0.0, 0.0], [0.0, 0.0]])
    values, two = torch.tensor([[1.0], [3.0], [0.0]]), torch.tensor([[True], [True], [False]])
    weights = attend(query, keys, torch.eye(3), two)
    assert weights[0].tolist() == pytest.approx([0.66976, 0.33024, 0.0], abs=1e-5)
    assert attend(query, keys, values, two).item() == pytest.approx(1.66048, abs=1e-5)
    assert attend(query, keys, values, everyone(3)).item() == pytest.approx(1.24826, abs=1e-5)


def test_with_nothing_to_attend_to_the_result_is_zero_and_its_gradient_finite():
    query = torch.randn(2, 4, requires_grad=True)
    absent, junk = ~everyone(3), torch.full((3, 4), torch.nan)
    results = attend(query, junk, junk.clone(), absent, 2), masked_softmax(query, query > 99)
    for result in results:
        assert not result.any()
        assert torch.autograd.grad(result.sum(), query)[0].isfinite().all()
