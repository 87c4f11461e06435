import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from tests.learners.support import GRU, moved, train, weights
from tests.losses.support import FROZEN, free, free_module, free_policy, sgd, steps
from tests.modules.support import BIT, LINE, group, one_group
from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.learners import OnPolicyLearner, TrustRegion
from trl_marl.losses import PolicyGradientLoss, ValueLoss
from trl_marl.modules import CategoricalHead, GaussianHead
from trl_marl.team import Roster

# The simultaneous-update game, in the exact proportions of p = (0.3, 0.3).
JOINT = torch.tensor([[0, 0]] * 49 + [[0, 1]] * 21 + [[1, 0]] * 21 + [[1, 1]] * 9)
PAYOFF = torch.tensor([[0.0, 2], [2, -1]])
TWO_GROUPS = [group(BIT, 1, "first"), group(BIT, 1, "second")]


def learner_of(policies, roster, actor, clip=None, **options):
    """With a critic of zero, so that the advantage is the reward."""
    critics = [free_module(g, [keys.VALUE], [[0.0]]) for g in roster.values()]
    return OnPolicyLearner(
        [PolicyGradientLoss(policy, clip=clip) for policy in policies],
        [ValueLoss(critic, roster, normalise=False) for critic in critics],
        **{"actor": actor, "critic": FROZEN, "epochs": 1, "normalise_advantages": False} | options,
    )


def the_game(roster, start=0.3, logits=lambda p: torch.cat([1 - p, p], -1).log()):
    """Policies whose one weight is the chance of action 1, and a rollout of theirs."""
    data = steps(roster, 100, PAYOFF[JOINT.unbind(1)])
    policies = [
        free_policy(CategoricalHead(g), [[start]] * g.size, logits) for g in roster.values()
    ]
    for name, action in zip(roster, JOINT[:, None].chunk(len(roster), -1), strict=True):
        data[name, keys.ACTION] = action
        data[name, keys.LOG_PROB] = torch.where(action == 1, 0.3, 0.7).log()[..., None]
    return policies, data


def chances(policies):
    return [p for policy in policies for p in free(policy).flatten().tolist()]


def factors_seen(learner):
    seen = []

    def record(event):
        if "ratio" in event.outputs:
            seen.append(event.batch[event.group, keys.FACTOR][:, 0, 0, 0])

    learner.add_hook("step", record)
    return seen


@pytest.mark.parametrize("clip", [0.2, None])
@pytest.mark.parametrize(
    ("roster", "order", "slope"),
    [
        (one_group(BIT), "simultaneous", 0.5),
        (one_group(BIT), "fixed", -0.5),
        (Roster(TWO_GROUPS), "fixed", -0.5),
        (Roster(TWO_GROUPS, teams=[["first"], ["second"]]), "fixed", 0.5),
    ],
)
def test_the_factor_turns_the_second_agents_slope(roster, order, slope, clip):
    """A step of 0.4 takes the first agent to 0.5. The factor spans groups, but not teams."""
    policies, data = the_game(roster)
    learner_of(policies, roster, sgd(0.4), clip, order=order).update(data)
    assert chances(policies) == pytest.approx([0.5, 0.3 + 0.4 * slope], abs=1e-5)


def test_the_factor_is_the_ratio_and_one_where_the_agent_was_inactive():
    roster = one_group(BIT, has_alive=True)
    policies, data = the_game(roster)
    data["agents", keys.ALIVE].fill_(True)
    data = torch.cat([data, data])
    data["agents", keys.ALIVE][100:, :, 0] = False
    learner = learner_of(policies, roster, sgd(0.4), order="fixed")
    seen = factors_seen(learner)
    learner.update(data)
    expected = torch.cat([torch.where(JOINT[:, 0] == 1, 5 / 3, 5 / 7), torch.ones(100)])
    assert_close(
        [factor.sort().values for factor in seen], [torch.ones(200), expected.sort().values]
    )


def test_the_factor_multiplies_the_ratios_of_all_earlier_turns():
    trial, seen = train("happo", "match", "task.kwargs.n_agents=3", iterations=0, order="fixed"), []
    trial.learner.add_hook("end", lambda event: seen.append(event.batch["agents", keys.FACTOR]))
    batch = trial.collector.rollout()
    trial.learner.update(batch)
    change = trial.learner.loss_of["agents"].log_prob(batch) - batch["agents", keys.LOG_PROB]
    assert_close(seen[0][:, :, 2, 0], change[:, :, :2].sum((2, 3)).exp())


@pytest.mark.parametrize(("order", "worth"), [("simultaneous", -1), ("random", 2)])
def test_best_responses_at_once_and_in_turn(order, worth):
    roster = one_group(BIT)
    policies, data = the_game(roster, math.log(3 / 7), lambda x: torch.cat([0 * x, x], -1))
    learner_of(policies, roster, sgd(300.0), order=order).update(data)
    first, second = free(policies[0]).sigmoid().flatten().tolist()
    assert 2 * first + 2 * second - 5 * first * second == pytest.approx(worth, abs=1e-3)


def test_hatrpo_takes_the_factor_too():
    roster = one_group(BIT)
    policies, data = the_game(roster)
    learner_of(policies, roster, TrustRegion(max_kl=0.08), order="fixed").update(data)
    first, second = chances(policies)
    assert first > 0.45 and second < 0.2


def gaussian_bandit(reward, region, dead_steps=False):
    """``a ~ N(theta, 1)``, with expectations made exact by a grid of quantiles."""
    roster, normal = one_group(LINE, 1), torch.distributions.Normal(0.0, 1.0)
    roster = Roster([replace(roster["agents"], has_alive=dead_steps)])
    scale = torch.ones(4000, 1, 1, 1)
    if dead_steps:  # There the policy is so wide that no step moves it.
        scale = torch.cat([scale, 1000 * scale])
    policy = free_policy(
        GaussianHead(roster["agents"]), [[0.0]], lambda x: (x, scale[: len(x)].expand_as(x))
    )
    sample = normal.icdf((torch.arange(4000) + 0.5) / 4000).view(-1, 1, 1, 1)
    data = steps(roster, 4000, reward(sample))
    data["agents"].update({keys.SAMPLE: sample, keys.LOG_PROB: normal.log_prob(sample)})
    if dead_steps:
        data = torch.cat([data, data])
        data["agents", keys.ALIVE] = data[keys.NEXT, "agents", keys.ALIVE] = scale == 1
    metrics = learner_of([policy], roster, region, order="fixed").update(data)
    return free(policy).item(), metrics["agents/kl"].item(), metrics["agents/step_size"].item()


def test_hatrpos_step():
    result = gaussian_bandit(lambda a: a, TrustRegion(max_kl=0.01))
    assert result == pytest.approx((0.13484, 0.00909, 1), abs=1e-5)


def test_hatrpos_divergence_leaves_out_inactive_steps():
    """As many dead steps again would halve the mean divergence, and lengthen the step."""
    result = gaussian_bandit(lambda a: a, TrustRegion(max_kl=0.01), dead_steps=True)
    assert result == pytest.approx((0.13484, 0.00909, 1), abs=1e-5)


def test_hatrpo_backtracks_or_restores_or_skips():
    """The gain is 0.2 t - t^2 of a predicted 0.2 t, so a step must be shorter than 0.1."""

    def curved(action):
        return 0.2 * action - action.square() + 1

    theta, _, size = gaussian_bandit(curved, TrustRegion())
    assert (theta, size) == pytest.approx((0.13484 * 0.64, 0.64), abs=1e-5)
    assert gaussian_bandit(curved, TrustRegion(trials=2)) == (0, 0, 0)
    assert gaussian_bandit(lambda a: 0 * a, TrustRegion()) == (0, 0, 0)


@pytest.mark.parametrize("algo", ["happo", "hatrpo"])
def test_a_turn_moves_one_agent_and_the_order_is_drawn_afresh(algo):
    turns = []

    def before(trial):
        actor, last = trial.policy["agents"], weights(trial.policy["agents"])

        def record(event):
            if "ratio" in event.outputs:
                turns.append([i for i in range(3) if moved(actor, last, i)])
                last.update(weights(actor))

        trial.learner.add_hook("step", record)

    train(algo, "match", "task.kwargs.n_agents=3", iterations=6, before=before, epochs=1)
    orders = [turns[start : start + 3] for start in range(0, 18, 3)]
    assert all(sorted(order) == [[0], [1], [2]] for order in orders)
    assert any(order != orders[0] for order in orders)


@pytest.mark.parametrize("algo", ["mappo", "happo", "hatrpo"])
def test_a_wholly_inactive_agent_keeps_its_weights_and_optimiser_state(algo):
    trial = train(algo, "dying", share_params=False, active_masks=False)
    actor, learner, batch = trial.policy["agents"], trial.learner, trial.collector.rollout()
    batch["agents", keys.ALIVE][:, :, 1] = False
    before = weights(actor)
    state = {name: x[1].clone() for name, x in learner.actor_optimisers.state_dict().items()}
    # The ratio is about 1, unless the skipped turn is averaged in as zeros.
    assert learner.update(batch)["agents/ratio"].item() == pytest.approx(1, abs=0.2)
    assert moved(actor, before, 0) and not moved(actor, before, 1)
    assert_close({name: x[1] for name, x in learner.actor_optimisers.state_dict().items()}, state)


@pytest.mark.parametrize(("share", "pooled"), [(True, True), (False, False), (False, True)])
def test_advantages_are_standardised_over_each_networks_active_entries(share, pooled):
    trial, seen = train("mappo", "dying", iterations=0, share_params=share), []
    trial.learner.pool_advantages = pooled and not share
    trial.learner.add_hook(
        "start", lambda event: seen.append(event.batch["agents", keys.ADVANTAGE])
    )
    batch = trial.collector.rollout()
    batch[keys.NEXT, "agents", keys.REWARD][:, :, 0] += 5
    trial.learner.update(batch)
    alive = batch["agents", keys.ALIVE]
    own = [seen[0][:, :, i][alive[:, :, i]] for i in range(2)]
    for values in [torch.cat(own)] if pooled else own:
        assert (values.mean(), values.std(correction=0)) == pytest.approx((0, 1), abs=1e-3)
    assert (own[0].mean() > 0.5) == pooled and keys.ADVANTAGE not in batch["agents"].keys()  # noqa: SIM118


@pytest.mark.parametrize("chunk_length", [3, None])
def test_recurrent_chunks_start_at_a_ratio_of_one(chunk_length):
    """Chunks of 3 cut across episodes of 5, and the normaliser moves only between updates."""
    options = {"previous_action": True, "normalise_observations": True, "steps": 6, "lr": 0.1}
    trial = train(
        "mappo", "memory", iterations=3, epochs=1, chunk_length=chunk_length, **GRU, **options
    )
    assert all(metrics["agents/kl"].abs() < 1e-7 for metrics in trial.metrics)
    assert trial.policy["agents"].actor.normaliser.count == pytest.approx(3 * 16 * 6 * 2)


def test_each_epoch_visits_every_frame_once():
    trial, seen = train("mappo", "match", iterations=0, epochs=2, minibatches=3), []

    def record(event):
        if "ratio" in event.outputs:
            seen.append(event.batch["agents", keys.SAMPLE][..., 0, 0].flatten())

    trial.learner.add_hook("step", record)
    batch = trial.collector.rollout()
    trial.learner.update(batch)
    frames = batch["agents", keys.SAMPLE][..., 0, 0].flatten().sort().values
    assert [len(rows) for rows in seen] == [54, 53, 53] * 2
    assert all(torch.equal(torch.cat(seen[i : i + 3]).sort().values, frames) for i in (0, 3))
    assert not torch.equal(seen[0], seen[3])


def test_with_one_agent_happo_is_mappo():
    one = "task.kwargs.n_agents=1"
    first, second = (
        train(algo, "match", one, iterations=2, clip=0.1) for algo in ("happo", "mappo")
    )
    assert_close(weights(first.policy), weights(second.policy), atol=1e-4, rtol=1e-4)


def test_refusals_and_the_warning_on_sharing():
    roster = one_group(BIT)
    policies, data = the_game(roster)
    with pytest.raises(UsageError, match="fill 101 minibatches"):
        learner_of(policies, roster, FROZEN, minibatches=101).update(data)
    with pytest.raises(UsageError, match=r"axes \[envs, steps\]"):
        learner_of(policies, roster, FROZEN).update(data[:, 0])
    with pytest.raises(UsageError, match=r"'action_log_prob'\) is missing"):
        learner_of(policies, roster, FROZEN).update(data.exclude(("agents", keys.LOG_PROB)))
    with pytest.raises(UsageError, match="exactly one ValueLoss"):
        learner_of(policies, Roster(TWO_GROUPS), FROZEN)
    shared = free_policy(CategoricalHead(roster["agents"]), [[0.0, 0.0]], share_params=True)
    with pytest.warns(UserWarning, match="share weights"):
        learner_of([shared], roster, FROZEN, order="random")
