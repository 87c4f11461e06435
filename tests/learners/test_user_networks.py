"""Every algorithm trains a user's networks, compiled and not."""

import pytest
import torch
from torch.testing import assert_close

from tests.learners.support import ALGORITHMS, moved, train, weights
from tests.modules import user_networks
from trl_marl.config.families import family_of
from trl_marl.config.support import algorithms
from trl_marl.errors import UsageError


def both(name, critic=None):
    file = user_networks.__file__
    return {"network": f"{file}:{name}", "critic_network": f"{file}:{critic or name}"}


def trained(algo, networks, game="mixed", *overrides, **settings):
    if algo == "mat" or not family_of(algorithms()[algo]).has_critic:
        networks = {"network": networks["network"]}
    return train(algo, game, *overrides, **networks, **settings)


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_the_plainest_network_trains_alike_compiled_and_not(algo, caplog):
    """Unlike groups with masks and deaths, one of them continuous where the algorithm can."""
    starts, sizes = [], {"num_envs": 4, "batch_size": 16, "epochs": 2, "adam_eps": 1e-3}
    eager, compiled = (
        trained(
            algo,
            both("Mlp"),
            before=lambda trial: starts.append(weights(trial.policy)),
            compile=compile,
            **sizes,
        )
        for compile in (False, True)
    )
    # In MAT nobody reads the last agent's action, and two steps hardly reach these attention maps.
    still = ("tokens.1.", "of_actions.query.weight", "of_actions.key.weight")
    own = {name: x for name, x in starts[0].items() if not any(part in name for part in still)}
    assert own and all(moved(eager.policy, {**weights(eager.policy), k: x}) for k, x in own.items())
    assert "recorded again" not in caplog.text
    assert compiled.learner.compiled and any(step.graphs for step in compiled.learner._steps)
    assert_close(weights(compiled.learner), weights(eager.learner), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("actions", ["continuous", "discrete", "multidiscrete"])
@pytest.mark.parametrize("algo", ["happo", "masac"])
def test_the_plainest_network_learns_each_kind_of_action(algo, actions):
    effort = {"iterations": 20} if algo == "happo" else {"iterations": 5, "updates": 30}
    trial = trained(algo, both("Mlp"), "match", actions=actions, num_envs=32, **effort)
    assert trial.score() > 0.9


@pytest.mark.parametrize("algo", ["happo", "maddpg", "had3qn", "qmix"])
def test_a_users_memory_solves_the_memory_game(algo):
    """No policy without memory earns over 0.5."""
    effort = {"iterations": 12} if algo == "happo" else {"iterations": 4, "updates": 30}
    if algo == "had3qn":  # Its actors follow a table, which must settle first.
        effort |= {"iterations": 6, "lr": 0.005, "critic_lr": 0.005}
    settings = {"actions": "discrete", "num_envs": 32, "sequence_length": 2, "chunk_length": 2}
    trial = trained(algo, both("Lstm"), "memory", "task.kwargs.delay=1", **settings, **effort)
    assert trial.config.model.recurrent and trial.score() > 0.9


@pytest.mark.parametrize("algo", ["mappo", "hatrpo", "facmac", "hasac", "had3qn", "qplex"])
@pytest.mark.parametrize("name", ["Pooled", "Regularised", "Lstm"])
def test_masks_statistics_and_memory_reach_every_kind_of_learner(algo, name):
    actor = "Mlp" if name == "Pooled" and algo.startswith("ha") else name
    trial = trained(algo, both(actor, name), num_envs=4, batch_size=16, batch_sequences=4)
    assert all(value.isfinite() for value in trial.metrics[-1].values())
    if actor == "Pooled":
        seen = trial.policy["carriers"].actor.network.replicas[0].rows
        assert seen == trial.batch["carriers", "alive"].sum()


@pytest.mark.parametrize("algo", ["ippo", "maddpg", "hasac"])
@pytest.mark.parametrize("names", [("Mlp", "Lstm"), ("Lstm", "Mlp")], ids="-".join)
def test_only_the_actor_or_only_the_critic_has_memory(algo, names):
    trial = trained(algo, both(*names), "dying", num_envs=4, batch_sequences=4, iterations=2)
    assert all(value.isfinite() for value in trial.metrics[-1].values())


@pytest.mark.parametrize("algo", ["happo", "hatd3"])
@pytest.mark.parametrize(
    ("name", "share"), [("Mlp", False), ("Stacked", False), ("Embedded", True)]
)
def test_a_turn_moves_no_other_agent(algo, name, share):
    """``Embedded`` counts as shared, yet a row of its offset is one agent's."""
    moves = []

    def before(trial):
        policy = trial.policy["agents"]
        optimiser, last = trial.learner.actor_optimisers[0], [None]

        def by_agent():
            if share:
                return policy.actor.network.replicas[0].module.offset.detach().clone()
            return optimiser.weights.flatten(optimiser.weights.params).detach()

        def record(event):
            if "actor_lr" in event.outputs:
                moves.append((by_agent() != last[0]).any(1).tolist())
            last[0] = by_agent()

        last[0] = by_agent()
        trial.learner.add_hook("step", record)

    settings = {"order": "fixed", "epochs": 1, "updates": 1, "iterations": 2}
    settings |= {"policy_delay": 1} if algo == "hatd3" else {}
    trained(algo, both(name, "Mlp"), "match", before=before, share_params=share, **settings)
    assert moves == [[True, False], [False, True]] * 2


@pytest.mark.parametrize("compile", [False, True])
def test_batch_statistics_move_only_in_an_agents_own_turn(compile):
    trial = trained("happo", both("Regularised", "Mlp"), "match", epochs=4, compile=compile)
    networks = trial.policy["agents"].actor.user_networks()
    assert [each.norm.num_batches_tracked for each in networks] == [4, 4]


def test_a_loss_reaches_a_layer_of_the_network():
    trial = trained("mappo", both("Mlp"), "match", agent_ids=True, normalise_observations=True)
    actor, batch = trial.policy["agents"].actor, trial.batch
    [network] = actor.user_networks()
    assert_close(network(actor.network_input(batch)), actor(batch.copy())["agents", "loc"])


def test_an_actor_that_mixes_agents_cannot_take_turns():
    with pytest.raises(UsageError, match=r"mixes agents.*algo.order=simultaneous"):
        trained("happo", both("MeanField"))


def test_bfloat16_reaches_a_users_network():
    trial, seen = trained("mappo", both("Mlp"), "match", bfloat16=True), []
    layer = trial.policy["agents"].actor.network.replicas[0].module[0]
    layer.register_forward_hook(lambda _, __, output: seen.append(output.dtype))
    assert trial.policy["agents"].outputs(trial.batch)["loc"].dtype == torch.float32
    assert seen == [torch.bfloat16]
