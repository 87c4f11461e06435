import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from trl_marl.functional.returns import discounted_sum, gae, lambda_returns, n_step_returns

REWARD, VALUE, NEXT_VALUE = torch.tensor([[[1.0, 1, 1]], [[1, 2, 3]], [[2, 3, 6]]])
LAST, NEVER = torch.tensor([[[False, False, True]], [[False, False, False]]])


def test_gae_bootstraps_at_a_time_limit_only():
    assert gae(REWARD, VALUE, NEXT_VALUE, NEVER, LAST, 0.5, 0.5).tolist() == [[1.1875, 0.75, 1]]
    assert gae(REWARD, VALUE, NEXT_VALUE, LAST, LAST, 0.5, 0.5).tolist() == [[1, 0, -2]]


def test_td_lambda_known_answer():
    assert lambda_returns(REWARD, NEXT_VALUE, NEVER, LAST, 0.5, 0.5).tolist() == [[2.1875, 2.75, 4]]


@pytest.mark.parametrize(("taken", "expected"), [([1, 1, 1], (3, 0.125)), ([1, 1, 0], (2, 0.25))])
def test_discounted_sum_known_answer(taken, expected):
    result = discounted_sum(torch.tensor([[1.0, 2, 4]]), torch.tensor([taken]).bool(), 0.5)
    assert tuple(x.item() for x in result) == expected


def sequences(seed, steps):
    torch.manual_seed(seed)
    stop = torch.rand(3, steps) < 0.3
    return *torch.randn(3, 3, steps), stop & (torch.rand(3, steps) < 0.5), stop


@given(st.integers(0, 999), st.integers(1, 19), st.floats(0, 1), st.floats(0, 1))
def test_gae_equals_the_backward_recursion(seed, steps, gamma, lam):
    reward, value, next_value, terminated, stop = sequences(seed, steps)
    next_value[:, :-1] = torch.where(stop[:, :-1], next_value[:, :-1], value[:, 1:])
    expected, advantage = torch.zeros_like(reward), 0.0
    for t in reversed(range(steps)):
        delta = reward[:, t] + gamma * ~terminated[:, t] * next_value[:, t] - value[:, t]
        expected[:, t] = advantage = delta + gamma * lam * ~stop[:, t] * advantage
    assert_close(gae(reward, value, next_value, terminated, stop, gamma, lam), expected)


@given(st.integers(0, 999), st.integers(1, 9), st.integers(1, 12))
def test_n_step_returns_equal_a_walk(seed, steps, n):
    reward, _, next_value, terminated, stop = sequences(seed, steps)
    returns = n_step_returns(reward, next_value, terminated, stop, 0.8, n)
    for row in range(3):
        for start in range(steps):
            total = 0.0
            for t in range(start, min(start + n, steps)):
                total += 0.8 ** (t - start) * reward[row, t]
                if stop[row, t]:
                    break
            total += 0.8 ** (t - start + 1) * ~terminated[row, t] * next_value[row, t]
            assert_close(returns[row, start], total)
