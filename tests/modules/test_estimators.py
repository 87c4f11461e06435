import pytest
import torch
from torch.testing import assert_close

from trl_marl.functional.discrete import mask_illegal, one_hot
from trl_marl.functional.relaxations import conditional_gumbels
from trl_marl.modules import (
    AnnealedGumbel,
    GappedStraightThrough,
    GumbelRao,
    StraightThroughGumbel,
)

ESTIMATORS = [
    StraightThroughGumbel(0.3),
    AnnealedGumbel(10),
    GumbelRao(2.0, 3),
    GappedStraightThrough(0.5),
]


@pytest.mark.parametrize(
    ("estimator", "delta", "mean", "variance"),
    [
        (StraightThroughGumbel(1.0), 0.0, 1 / 6, 1 / 180),
        (StraightThroughGumbel(1.0), 2.0, 0.11333, 0.006467),
        (StraightThroughGumbel(0.5), 0.0, 0.21460, 0.031564),
        (StraightThroughGumbel(0.5), 2.0, 0.11369, 0.023746),
        (AnnealedGumbel(10, start=0.5), 0.0, 0.21460, 0.031564),
        (GumbelRao(1.0, 10), 0.0, 1 / 6, 1 / 1800),
        (GumbelRao(1.0, 10), 2.0, 0.11333, 0.001339),
        (GumbelRao(1.0, 1), 2.0, 0.11333, 0.006467),
        (GappedStraightThrough(1.0, 1.0), 0.0, 0.19661, 0.0),
        (GappedStraightThrough(1.0, 1.0), 2.0, 0.11591, 0.000881),
    ],
)
def test_mean_and_variance_of_the_gradient(estimator, delta, mean, variance):
    """The expected values come from quadrature, and for GST from enumeration."""
    logits = torch.tensor([delta, 0.0]).repeat(100_000, 1).requires_grad_()
    estimator(logits)[:, 0].sum().backward()
    slopes = logits.grad[:, 0]
    assert slopes.mean() == pytest.approx(mean, abs=5 * (variance / len(slopes)) ** 0.5 + 1e-5)
    assert slopes.var() == pytest.approx(variance, rel=0.04, abs=1e-9)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_draws_are_exact_legal_and_safe_from_overflow(estimator):
    chances = torch.tensor([0.6, 0.0, 0.1, 0.3])
    logits = (chances.clamp_min(0.5e-1).log() + 500).repeat(30_000, 1).requires_grad_()
    draws = estimator(mask_illegal(logits, chances > 0))
    assert torch.equal(draws, one_hot(draws.argmax(-1, keepdim=True), (4,)))
    assert_close(draws.mean(0), chances, atol=0.015, rtol=0)
    (draws * torch.arange(4)).sum().backward()
    assert logits.grad.isfinite().all() and logits.grad.any()
    assert not draws[:, 1].any() and not logits.grad[:, 1].any()


def test_every_conditional_noise_keeps_the_winner():
    winners = torch.randint(5, (200, 1))
    noisy = conditional_gumbels(torch.randn(200, 5), one_hot(winners, (5,)), 20)
    assert (noisy.argmax(-1, keepdim=True) == winners).all()


def test_the_annealing_schedule_ends_and_is_saved():
    estimator, temperatures = AnnealedGumbel(4, start=2.0, end=0.5), []
    for _ in range(7):
        temperatures.append(estimator.temperature.item())
        estimator.step()
    assert temperatures[::2] == pytest.approx([2, 1, 0.5, 0.5])
    restored = AnnealedGumbel(4, start=2.0, end=0.5)
    restored.load_state_dict(estimator.state_dict())
    assert restored.temperature == 0.5
