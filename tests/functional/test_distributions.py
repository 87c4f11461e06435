import pytest
import torch
from torch import distributions as reference
from torch.testing import assert_close

from trl_marl.functional.discrete import best_choices, mask_illegal, one_hot
from trl_marl.functional.distributions import Categoricals, Gaussian


def test_gaussian_equals_torch():
    first, second = ((torch.randn(5, 2), torch.rand(5, 2) + 0.1) for _ in range(2))
    ours, theirs = Gaussian(*first), reference.Normal(*first)
    sample = ours.sample()
    assert_close(ours.log_prob(sample), theirs.log_prob(sample))
    assert_close(ours.entropy(), theirs.entropy())
    kl = reference.kl_divergence(theirs, reference.Normal(*second))
    assert_close(ours.kl(Gaussian(*second)), kl)


def test_squashed_density_equals_torch_and_stays_finite():
    loc, scale = torch.randn(50, 2).double(), torch.rand(50, 2).double() + 0.1
    action, log_prob = Gaussian(loc, scale).squashed_sample()
    normal, squash = reference.Normal(loc, scale), reference.TanhTransform()
    assert_close(log_prob, reference.TransformedDistribution(normal, squash).log_prob(action))
    extreme = Gaussian(torch.tensor([80.0, -80, 1]), torch.tensor([1, 1, 2e-9]))
    assert extreme.squashed_sample()[1].isfinite().all()


def test_components_equal_torch_with_illegal_choices():
    logits, legal = torch.randn(6, 5), torch.tensor([True, True, True, False, True])
    ours = Categoricals(mask_illegal(logits, legal), (2, 3))
    parts = logits.masked_fill(~legal, -torch.inf).split([2, 3], -1)
    sample = ours.sample()
    for index, part in enumerate(parts):
        theirs = reference.Categorical(logits=part)
        assert_close(ours.log_prob(sample)[:, index], theirs.log_prob(sample[:, index]))
        assert_close(ours.entropy()[:, index], theirs.entropy())


def test_categorical_kl_is_weighted_by_the_old_probabilities():
    old, new = (Categoricals(torch.tensor(p).log(), (2,)) for p in ([0.5, 0.5], [0.6, 0.4]))
    assert old.kl(new).item() == pytest.approx(0.02041, abs=1e-5)


def test_samples_follow_the_probabilities():
    chances = torch.tensor([0.7, 0.3, 0.2, 0.0, 0.8])
    logits = mask_illegal(chances.log(), chances > 0).expand(40_000, -1)
    frequencies = one_hot(Categoricals(logits, (2, 3)).sample(), (2, 3)).mean(0)
    assert_close(frequencies, chances, atol=0.012, rtol=0)
    assert frequencies[3] == 0


def test_a_tie_gives_one_choice_and_masking_copies():
    scores = torch.ones(3)
    masked = mask_illegal(scores, torch.tensor([False, True, True]))
    assert one_hot(best_choices(masked, (3,)), (3,)).tolist() == [0, 1, 0]
    assert scores.tolist() == [1, 1, 1]
