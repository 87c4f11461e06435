"""The known answers of self-play's bookkeeping, and ratings."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trl_marl.functional import competition


@pytest.mark.parametrize(
    ("rates", "sampling", "chances"),
    [
        ([0.1, 0.5, 0.9], "hard", [0.75701, 0.23364, 0.00935]),
        ([0.1, 0.5, 0.9], "even", [0.2093, 0.5814, 0.2093]),
        ([0.1, 0.5, 0.9], "uniform", [1 / 3] * 3),
        ([1.0, 1.0], "hard", [0.5, 0.5]),
        ([1.0, 0.0], "even", [0.5, 0.5]),
    ],
)
def test_the_chance_of_each_opponent(rates, sampling, chances):
    found = competition.opponent_chances(torch.tensor(rates), sampling)
    assert found.tolist() == pytest.approx(chances, abs=1e-5)


def test_a_win_and_then_a_loss_and_no_game_at_all():
    record = competition.tally(torch.zeros(2), torch.tensor([1.0, -1.0]))
    rates = competition.win_rates(torch.stack([record, torch.zeros(2)]))
    assert rates.tolist() == pytest.approx([0.49749, 0.5], abs=1e-5)


@given(st.lists(st.sampled_from([-1.0, 0.0, 1.0]), max_size=30), st.integers(0, 30))
def test_a_tally_in_two_parts_equals_one_game_at_a_time(games, cut):
    score = count = 0
    for game in games:
        score, count = 0.99 * score + {1: 1, 0: 0.5, -1: 0}[game], 0.99 * count + 1
    record = torch.zeros(2, dtype=torch.float64)
    for part in (games[:cut], games[cut:]):
        record = competition.tally(record, torch.tensor(part, dtype=torch.float64))
    assert record.tolist() == pytest.approx([score, count])


def test_a_team_wins_only_if_it_beats_every_other():
    scores = {"a": [3.0, 2, 0], "b": [1.0, 2, 1], "c": [2.0, 1, 1]}
    found = competition.results({team: torch.tensor(x) for team, x in scores.items()})
    assert {k: x.tolist() for k, x in found.items()} == {
        "a": [1, 0, -1],
        "b": [-1, 0, 0],
        "c": [-1, -1, 0],
    }


def test_ratings_recover_the_strengths_and_the_advantage_of_a_side():
    true = torch.tensor([-300.0, 50.0, 250.0])
    points = 1 / (1 + 10 ** -((true[:, None] - true + 120) / 400))
    ratings, advantage = competition.ratings(points, games=10**7)
    assert [*ratings.tolist(), advantage] == pytest.approx([*true.tolist(), 120], abs=0.01)


def test_a_player_that_never_loses_is_rated_as_if_it_had_drawn_once():
    ratings, advantage = competition.ratings(torch.tensor([[0.5, 1.0], [0.0, 0.5]]), games=49)
    gap = 400 * math.log10(99)
    assert [*ratings.tolist(), advantage] == pytest.approx([gap / 2, -gap / 2, 0], abs=1e-6)
