"""Every algorithm solves the plain games. Set SEED in the environment to try another seed."""

import os

import pytest
import torch

from tests.learners.support import ALGORITHMS, GRU, configure, moved, run_recipe, train, weights
from trl_marl import keys
from trl_marl.config.types import Provisional

SEED = int(os.environ.get("SEED", 0))
SOLVED = 0.9
REWARD = (keys.NEXT, "agents", keys.REWARD)


def solve(algo, game, *overrides, effort=1.0, compile=True, **settings):
    config = configure(algo, game, *overrides, seed=SEED, num_envs=64, **settings)
    if not hasattr(config.algo, "updates"):
        if getattr(config.algo, "max_kl", None):
            config.algo.max_kl, config.algo.cg_iterations = 0.03, 4
        return run_recipe(config, int(20 * effort)).score()
    config.algo.updates, config.compile = 40, compile  # So many updates repay their recording.
    if config.algo.recipe == "off_policy":
        # An actor that outruns its critic saturates, and a recurrent critic is slow to start.
        config.algo.lr = 0.002 if config.model.memory else 0.005
    return run_recipe(config, int(6 * effort)).score()


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_solves_unlike_groups_with_masks_and_deaths(algo):
    """Where the algorithm takes both kinds, one group is continuous and the other discrete."""
    effort = 1.5 if algo in ("had3qn", "qtran", "matd3", "hatd3") else 1.0  # Two stages; delays.
    assert solve(algo, "mixed", effort=effort) > SOLVED


@pytest.mark.parametrize("algo", [name for name in ALGORITHMS if name != "mat"])
def test_a_gru_solves_the_memory_game(algo):
    """No policy without memory earns over 0.5. A continuous one nears 1 only slowly."""
    assert solve(algo, "memory", "task.kwargs.delay=2", **GRU, sequence_length=3) > 0.8


def test_burn_in_carries_a_cue_from_before_the_window():
    settings = {**GRU, "sequence_length": 2, "effort": 2.0}
    assert solve("qmix", "memory", **settings, burn_in=4) > SOLVED
    assert solve("qmix", "memory", **settings, burn_in=0) < 0.8


@pytest.mark.parametrize("algo", ["mappo", "qmix"])
def test_no_mlp_solves_the_memory_game(algo):
    assert solve(algo, "memory", "task.kwargs.delay=2", effort=0.5) < 0.62


@pytest.mark.parametrize("game", ["masks", "dying", "unlike"])
def test_recurrent_qmix_solves(game):
    assert solve("qmix", game, **GRU, sequence_length=2) > SOLVED


@pytest.mark.parametrize("algo", ["mappo", "maddpg", "masac", "qmix"])
def test_solves_multidiscrete_masks(algo):
    assert solve(algo, "masks", actions="multidiscrete", estimator="exact") > SOLVED


def test_an_estimator_learns_multidiscrete_masks():
    """It follows the critic's slope at a one-hot, which can leave one cue in seven wrong."""
    assert solve("maddpg", "masks", actions="multidiscrete", estimator="gst") > 0.75


@pytest.mark.parametrize("estimator", ["stgs", "tags", "grmck", "gst"])
def test_each_estimator_learns(estimator):
    settings = {"actions": "discrete", "estimator": estimator, "compile": False}
    assert solve("maddpg", "match", **settings, effort=0.5) > SOLVED


def test_xor_needs_separate_weights_or_ids():
    """Equal chances are a saddle, which the noise of small batches leaves."""
    settings = {"seed": SEED, "iterations": 40, "num_envs": 4, "lr": 0.03, "activation": "tanh"}
    shared = train("mappo", "xor", share_params=True, **settings)
    assert torch.cat([shared.collector.rollout() for _ in range(20)])[REWARD].mean() < 0.56
    assert train("mappo", "xor", share_params=True, agent_ids=True, **settings).score() == 1
    assert train("happo", "xor", **settings).score() == 1


@pytest.mark.parametrize(
    ("algo", "metric"),
    [
        *((algo, "value") for algo in ("mappo", "happo", "coma")),
        *((algo, "q") for algo in ("maddpg", "masac", "haddpg", "facmac", "had3qn", "iql")),
        *((algo, "q_total") for algo in ("vdn", "qmix", "qplex", "ow_qmix", "qtran")),
    ],
)
def test_a_time_limit_bootstraps(algo, metric):
    """The value is 1 / (1 - 0.9); taking the limit for the end would give 3.571."""
    quick = {"tau": 1.0, "updates": 10, "batch_size": 16, "critic_epochs": 10, "epochs": 1}
    settings = quick | {"temperature": 0.0, "learn_temperature": False, "num_envs": 4}
    trial = train(algo, "truncation", iterations=25, seed=SEED, actions="discrete", **settings)
    assert trial.metrics[-1][f"agents/{metric}"] == pytest.approx(10, abs=0.4)


def squared_td_error(algo, game, **settings):
    errors = []

    def record(event):
        if "td_error" in event.outputs:
            errors.append(event.outputs["td_error"].square().mean())

    def before(trial):
        trial.learner.add_hook("step", record)

    train(algo, game, before=before, seed=SEED, num_envs=128, **settings)
    return torch.stack(errors[-10:]).mean()


def test_only_a_central_value_critic_sees_the_state():
    settings = {"critic_epochs": 60, "iterations": 2}
    assert squared_td_error("mappo", "hidden_bit", **settings) < 0.01
    assert squared_td_error("ippo", "hidden_bit", **settings) == pytest.approx(0.25, abs=0.02)


def test_only_a_central_q_critic_sees_team_mates_actions():
    settings = {"updates": 200, "policy_delay": 1000}
    assert squared_td_error("maddpg", "product", **settings) < 0.01
    assert squared_td_error("iddpg", "product", **settings) == pytest.approx(1 / 9, abs=0.025)


def on_uniform_data(algo, game, **own):
    settings = {"epsilon_end": 1.0, "updates": 100, "gamma": 0.99, "final_lr": 0.0, "lr": 0.02}
    sizes = {"num_envs": 256, "steps": 20, "batch_size": 256, "mixer_width": 16}
    return train(algo, game, iterations=4, seed=SEED, **settings | sizes | own)


def fitted(trial, state=0):
    """What the loss predicts for each joint action in a state: ``[first's, second's, agent]``."""
    batch = torch.cat(list(trial.replay.sample(4)))
    batch = batch[batch["agents", keys.OBSERVATION][:, 0, 0, state] == 1]
    outputs, actions = trial.learner.losses[0](batch), batch["agents", keys.ACTION][:, 0]
    values, size = (outputs["target"] - outputs["td_error"])[:, 0, :, 0], int(actions.max()) + 1
    table = torch.full((size, size, values.shape[1]), torch.nan)
    return table.index_put(actions.unbind(1), values).squeeze(-1)


def assert_near(values, expected, tolerance=0.35):
    torch.testing.assert_close(values, torch.tensor(expected), atol=tolerance, rtol=0)


def test_two_step_game_iql_learns_the_means_and_returns_7():
    trial = on_uniform_data("iql", "two_step")
    assert_near(fitted(trial, 2).diagonal(), [[0.5, 4.5]] * 2, 0.4)
    assert trial.score() == 7


@pytest.mark.parametrize(
    ("algo", "first_step", "second_step", "returned"),
    [
        ("vdn", [6.93, 6.435], [[-1.5, 2.5], [2.5, 6.5]], 7),
        ("qmix", [6.93, 7.92], [[0.0, 1.0], [1.0, 8.0]], 8),
    ],
)
def test_two_step_game(algo, first_step, second_step, returned):
    trial = on_uniform_data(algo, "two_step")
    assert_near(fitted(trial, 0).mean(1), first_step)
    assert_near(fitted(trial, 2), second_step, 0.6)
    assert trial.score() == returned


def test_monotone_mixers_return_0_in_the_non_monotonic_game():
    trial = on_uniform_data("vdn", "non_monotonic")
    assert_near(fitted(trial).diagonal(), [-6.22, -3.56, -3.56], 0.8)
    assert trial.score() == on_uniform_data("qmix", "non_monotonic").score() == 0


def test_qplex_returns_8_in_the_non_monotonic_game():
    """Greedy choices must cross a ridge together, which takes large and noisy steps."""
    settings = {"qplex_heads": 10, "hypernetwork": 64, "batch_size": 32, "updates": 150, "lr": 0.03}
    assert on_uniform_data("qplex", "non_monotonic", **settings).score() == 8


def test_the_default_targets_keep_qmixs_answer_under_uniform_play_where_plain_ones_lose_it():
    auto = on_uniform_data("qmix", "two_step", n_step=Provisional(1))
    assert auto.replay.n_step == 5 and auto.score() == 8
    assert on_uniform_data("qmix", "two_step", n_step=5).score() == 7


def test_critics_and_their_targets_move_alone_during_the_head_start():
    start = {}

    def note(trial):
        loss = trial.learner.critic_losses[0]
        trial.parts = loss.critic, loss.target_critic, trial.policy
        start.update({part: weights(part) for part in trial.parts})

    for updates, actors_moved in ((3, False), (4, True)):
        trial = train("matd3", before=note, updates=updates, critic_head_start=3)
        assert [moved(part, start[part]) for part in trial.parts] == [True, True, actors_moved]
