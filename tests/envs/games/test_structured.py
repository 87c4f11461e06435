"""The games that need a kind of network are what docs/games.md says, and that network learns."""

import pytest
import torch

import trl_marl
from tests.envs.games.test_games import agent_returns
from trl_marl.envs.games import make_game


def picture_cue(seen):
    dots = seen[..., 0] == 255
    below = (dots[..., 1:, :] & dots[..., :-1, :]).sum((-2, -1))
    beside = (dots[..., 1:] & dots[..., :-1]).sum((-2, -1))
    assert (below + beside == 1).all() and dots.sum((-2, -1)).float().mean() > 5
    return below


def crowd_cue(seen):
    first, second, third = seen["entities"].unbind(-1)
    present = seen["entities_mask"] > 0
    wanted = present & (first == second)
    assert (wanted.sum(-1) == 1).all() and present.sum(-1).unique().tolist() == [*range(1, 17)]
    return (third[wanted] > 0).view(wanted.shape[:-1]).long()


def message_cue(seen):
    assert not seen[:, 1:, :2].any()
    return seen[:, :1, 1].long().expand(-1, 2)


@pytest.mark.parametrize(
    ("game", "cue"), [("picture", picture_cue), ("crowd", crowd_cue), ("message", message_cue)]
)
def test_reading_the_cue_earns_one_and_a_guess_half(game, cue):
    env, action = make_game(game, num_envs=1000, actions="discrete"), ("agents", "action")
    assert (
        agent_returns(env, lambda td: td.set(action, cue(td["agents", "observation"]))) == 1
    ).all()
    guess = agent_returns(env, lambda td: td.set(action, torch.ones(1000, 2, dtype=torch.long)))
    assert guess.mean() == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize(
    ("game", "model", "frames", "solves"),
    [
        ("message", "gnn", 4_000, True),
        ("message", "gnn model.gnn.topology=empty", 4_000, False),
        ("message", "mlp", 4_000, False),
        ("message", "attention", 4_000, True),
        ("message", "commnet", 4_000, True),
        ("message", "tarmac", 4_000, True),
        ("memory", "lstm", 8_000, True),
        ("crowd", "deepsets", 16_000, True),
        ("crowd", "attention", 16_000, True),
        ("crowd", "mlp", 16_000, False),
        ("picture", "cnn", 200_000, True),
        ("picture", "mlp", 200_000, False),
    ],
)
def test_a_game_needs_its_network(game, model, frames, solves, tmp_path):
    settings = f"algo=mappo task=game/{game} model={model} actions=discrete algo.steps=10"
    settings += f" frames={frames} eval.interval={frames} eval.final_episodes=500"
    run = trl_marl.train([*settings.split(), f"out={tmp_path / 'run'}"])
    score = run.metrics["eval/return"][-1]
    assert score > 0.9 if solves else score < 0.75
