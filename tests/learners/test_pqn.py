import pytest
import torch
from torch.testing import assert_close

from tests.learners.support import train
from tests.losses.support import free_policy, sgd
from tests.modules.support import BIT, THREE, one_group, sequences, shaken, small, unlike
from trl_marl import keys
from trl_marl.learners import PQNLearner
from trl_marl.losses import QLoss
from trl_marl.modules import Actor, GreedyHead, Policy, SumMixer


def targets_seen(learner, data):
    """For each step of the learner: its minibatch, and its targets."""
    seen = []
    learner.add_hook("step", lambda event: seen.append((event.batch, event.outputs["target"])))
    learner.update(data)
    return seen


@pytest.mark.parametrize(
    ("td_lambda", "end", "expected"),
    [
        (0.0, None, [2, 2.5, 4]),
        (0.5, None, [2.1875, 2.75, 4]),
        (1.0, None, [2.5, 3, 4]),
        (0.5, keys.TERMINATED, [1.75, 1, 4]),
        (0.5, keys.TRUNCATED, [2.125, 2.5, 4]),
    ],
)
def test_targets_are_computed_once_and_follow_their_shuffled_steps(td_lambda, end, expected):
    roster = one_group(BIT, 1, observation_size=2)
    policy = free_policy(GreedyHead(roster["agents"]), [[0.0, 0.0]])
    policy.actor.module.forward = lambda seen: seen + policy.actor.module.weight
    data = sequences(roster, 1, 3, ends=0)
    data["agents", keys.OBSERVATION][:] = torch.arange(3).view(3, 1, 1)
    data[keys.NEXT, "agents", keys.OBSERVATION][0, :, 0] = torch.tensor([[2, 0], [1, 3], [6, 5]])
    data[keys.NEXT, "agents", keys.REWARD].fill_(1)
    data[keys.NEXT, keys.DONE][0, 1] = end is not None
    data[keys.NEXT, keys.TERMINATED][0, 1] = end == keys.TERMINATED
    loss = QLoss([policy], roster, mixer=SumMixer(), gamma=0.5, td_lambda=td_lambda, lagged=False)
    seen = targets_seen(PQNLearner([loss], descent=sgd(0.1), epochs=2, minibatches=3), data)
    assert len(seen) == 6 and not loss.target_pairs() and policy.actor.module.weight.any()
    for step, target in seen:
        assert target.item() == expected[int(step["agents", keys.OBSERVATION].max())]


def test_with_memory_a_minibatch_is_whole_envs_from_their_stored_state_with_fresh_targets():
    roster = unlike(THREE, BIT)
    actors = [shaken(Actor(group, "values", small(memory=4))) for group in roster.values()]
    policies = [Policy(actor, GreedyHead(actor.group)) for actor in actors]
    loss = QLoss(policies, roster, mixer=SumMixer(), td_lambda=0.8, lagged=False)
    data = sequences(roster, 1, 5, ends=0)
    data[keys.IS_INIT].fill_(False)
    blank = loss(data)["target"]
    for name, group in roster.items():
        data[name, keys.MEMORY] = torch.randn(1, 5, group.size, 4)
    expected = loss(data)["target"]
    seen = targets_seen(PQNLearner([loss], descent=sgd(0.1), epochs=2, minibatches=1), data)
    assert_close(seen[0][1], expected)
    assert not torch.allclose(seen[-1][1], expected) and not torch.allclose(blank, expected)


@pytest.mark.parametrize(("td_lambda", "value_of_b"), [(0.0, 6.435), (1.0, 2.475)])
def test_the_two_step_game_under_uniform_play(td_lambda, value_of_b):
    settings = {"epsilon_end": 1.0, "gamma": 0.99, "final_lr": 0.0, "lr": 0.03, "minibatches": 4}
    trial = train(
        "pqn_vdn", "two_step", iterations=30, num_envs=128, td_lambda=td_lambda, **settings
    )
    start = trial.batch[trial.batch["agents", keys.OBSERVATION][..., 0, 0] == 1][:1, None]
    first, second = trial.policy["agents"].outputs(start)[keys.ACTION_VALUE][0, 0]
    assert (first + second.mean()).tolist() == pytest.approx([6.93, value_of_b], abs=0.3)
    assert trial.score() == 7


@pytest.mark.parametrize("place", ["before", "after"])
def test_layer_norm_is_torchs_at_each_activation_and_never_on_the_output(place):
    group = one_group(THREE)["agents"]
    options = {"layer_norm": place, "input_layer_norm": True, "share_params": False}
    network, x = shaken(Actor(group, "values", small(**options))).network, torch.randn(5, 2, 3)

    def norm(layer, x):
        return torch.nn.functional.layer_norm(
            x, x.shape[-1:], layer.weight[1, 0, 0], layer.bias[1, 0, 0]
        )

    def dense(layer, x):
        return x @ layer.weight[1, 0] + layer.bias[1, 0]

    (layer,), elu = network.hidden, torch.nn.functional.elu
    hidden = dense(layer, norm(network.input_norm, x[:, 1]))
    hidden = elu(norm(layer.norm, hidden)) if place == "before" else norm(layer.norm, elu(hidden))
    assert_close(network(x)[:, 1], dense(network.output, hidden))
