"""Who has won a game, whom to play next, and how strong each player is."""

import math
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

Sampling = Literal["hard", "even", "uniform"]

DECAY = 0.99
ELO_POINTS = 400 / math.log(10)  # for one unit of log-odds


def results(scores: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By team: 1 where its score beats every other's, -1 where another's beats it, else 0."""
    return {
        team: (own - torch.stack([x for k, x in scores.items() if k != team]).amax(0)).sign()
        for team, own in scores.items()
    }


def tally(record: Tensor, games: Tensor) -> Tensor:
    """``(S, n)`` after some results in order. For each, ``S <- 0.99 S + (1, 0.5 or 0)``.

    ``n <- 0.99 n + 1`` counts them likewise.
    """
    kept = DECAY ** torch.arange(len(games) - 1, -1, -1, dtype=record.dtype)
    return record * DECAY ** len(games) + torch.stack([kept @ ((games + 1) / 2), kept.sum()])


def win_rates(records: Tensor) -> Tensor:
    """``S / n`` of ``[opponents, 2]``, and 0.5 before any game."""
    score, games = records.unbind(-1)
    return torch.where(games > 0, score / games, 0.5)


def opponent_chances(rates: Tensor, sampling: Sampling) -> Tensor:
    """In proportion to 1, to ``(1 - x)^2`` or to ``x (1 - x)`` (Vinyals et al. 2019)."""
    uniform = torch.ones_like(rates)
    weights = {"uniform": uniform, "hard": (1 - rates) ** 2, "even": rates * (1 - rates)}[sampling]
    weights = weights if weights.sum() >= 1e-10 else uniform
    return weights / weights.sum()


def ratings(points: Tensor, games: int) -> tuple[Tensor, float]:
    """Elo ratings with a mean of 0, and the first team's advantage in the same points.

    They are the most likely ones under ``P(i beats j) = sigmoid(r_i - r_j + advantage)`` (Bradley
    and Terry 1952). One more draw for each pair keeps a player that never loses finite.

    Args:
        points: ``[i, j]``: the share of games that i's first team won against j; a draw is half.
        games: of each pair.
    """
    count = len(points)
    wanted = ((points.double() * games + 0.5) / (games + 1)).flatten()
    players = torch.eye(count, dtype=torch.float64)
    design = (players[:, None] - players).flatten(0, 1)
    design = torch.cat([design, torch.ones(count**2, 1)], 1)
    fitted = design.new_zeros(count + 1)
    for _ in range(100):  # Newton's method. The pseudo-inverse keeps the mean at 0.
        chance = (design @ fitted).sigmoid()
        curvature = design.T @ (design * (chance * (1 - chance))[:, None])
        step = torch.linalg.pinv(curvature, rtol=1e-12) @ design.T @ (wanted - chance)
        fitted += step / step.abs().max().clamp_min(1)
    return ELO_POINTS * fitted[:-1], ELO_POINTS * float(fitted[-1])
