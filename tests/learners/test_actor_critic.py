import pytest
import torch
from torch.testing import assert_close

from tests.learners.support import moved, train, weights
from tests.losses.support import FROZEN, formula_critic, free, free_actions, free_policy, sgd, steps
from tests.modules.support import BIT, LINE, group, one_group
from trl_marl import keys
from trl_marl.learners import ActorCriticLearner
from trl_marl.losses import ActorLoss, CriticLoss, NextActions, RegressionLoss
from trl_marl.modules import GreedyHead, TeamPolicy
from trl_marl.team import Roster


@pytest.mark.parametrize(
    "roster", [one_group(LINE), Roster([group(LINE, 1, "first"), group(LINE, 1, "second")])]
)
@pytest.mark.parametrize(
    ("teammates", "order", "expected"),
    [
        ("replayed", "simultaneous", [0.1, 0.1]),
        ("current", "simultaneous", [0.5, 0.5]),
        ("current", "fixed", [0.5, 0.25]),
    ],
)
def test_the_three_update_schemes(roster, teammates, order, expected):
    policies = [free_actions(g, torch.zeros(g.size, 1)) for g in roster.values()]
    critic = formula_critic(roster, lambda a: -(a.sum(-2, keepdim=True) - 1).square())
    data = steps(roster, 3)
    for name in roster:
        data[name, keys.ACTION].fill_(0.8)
    ActorCriticLearner(
        [ActorLoss(policy, critic, teammates=teammates) for policy in policies],
        [CriticLoss(critic, NextActions(TeamPolicy(policies)))],
        actor=sgd(0.25),
        critic=FROZEN,
        order=order,
    ).update(data)
    assert torch.cat([free(p) for p in policies]).flatten().tolist() == pytest.approx(expected)


def test_had3qns_sweep():
    roster, table, targets = one_group(BIT), torch.tensor([[0.0, 2], [2, -1]]), []
    policy = free_policy(GreedyHead(roster["agents"]), [[0.5, 0.0], [0.5, 0.0]])
    critic = formula_critic(roster, lambda a: a[..., :1, :] @ table @ a[..., 1:, :].mT)
    learner = ActorCriticLearner(
        [RegressionLoss(policy, critic, fit="greedy")],
        [CriticLoss(critic, NextActions(TeamPolicy([policy])))],
        actor=sgd(0.5),
        critic=FROZEN,
        order="fixed",
    )
    learner.add_hook("step", lambda event: targets.append(event.outputs.get(keys.ENCODED_ACTION)))
    learner.update(steps(roster, 1))
    assert free(policy).tolist() == [[0, 0], [2, 0]]  # A step of 0.5 lands on the target.
    assert targets[-1].argmax(-1).flatten().tolist() == [1, 0]


@pytest.mark.parametrize("period", [None, 2])
@pytest.mark.parametrize("algo", ["matd3", "hatd3"])
def test_ten_updates_hold_five_actor_and_target_steps(algo, period):
    trial = train(algo, "match", policy_delay=2, target_period=period)
    loss, changes = trial.learner.critic_losses[0], []
    parts = [loss.critic, trial.policy, loss.target_critic, loss.next_actions.target]
    for batch in trial.replay.sample(10):
        before = [weights(part) for part in parts]
        trial.learner.update(batch)
        changes.append([moved(*pair) for pair in zip(parts, before, strict=True)])
    critic, actor, *targets = torch.tensor(changes).T.int().tolist()
    assert critic == [1] * 10 and actor == [0, 1] * 5
    assert targets == [[0, 1, 0, 0, 0, 1, 0, 0, 0, 1] if period else actor] * 2


def test_a_target_actor_moves_once_an_update_for_any_number_of_critics_and_agents():
    trial = train("maddpg", "mixed", tau=0.25, critic_output="agent", share_params=True)
    target = trial.learner.critic_losses[0].next_actions.target
    before = weights(target)
    trial.learner.update(trial.replay.sample())
    expected = {name: before[name].lerp(x, 0.25) for name, x in weights(trial.policy).items()}
    assert len(trial.learner.critic_losses) == 2
    assert_close(weights(target), expected)


def test_a_hasac_turn_moves_one_actor_and_its_own_temperature():
    trial, turns = train("hasac", "match", order="fixed"), []
    parts = [trial.policy["agents"], trial.learner.actor_losses[0].temperature]
    last = [weights(part) for part in parts]

    def record(event):
        if "loss_actor" in event.outputs:
            for part, before in zip(parts, last, strict=True):
                turns.append([i for i in range(2) if moved(part, before, i)])
                before.update(weights(part))

    trial.learner.add_hook("step", record)
    trial.learner.update(trial.replay.sample())
    assert turns == [[0], [0], [1], [1]]


def test_temperatures_have_their_own_start_and_learning_rate():
    trial = train("hasac", "match", updates=1, temperature=0.3, temperature_lr=0.07)
    assert len(trial.learner.tuned) == 2  # The actors' and the critic's.
    for temperature in trial.learner.tuned:  # The entropy is above its target; Adam moves by lr.
        assert_close(temperature.log_alpha, torch.full_like(temperature(), 0.3).log() - 0.07)


@pytest.mark.parametrize("algo", ["masac", "hasac", "iql", "qmix"])
def test_a_wholly_inactive_agent_keeps_its_weights(algo):
    trial = train(algo, "dying", share_params=False)
    actor, (batch,) = trial.policy["agents"], trial.replay.sample()
    batch["agents", keys.ALIVE][:, :, 1] = False
    before = weights(actor)
    trial.learner.update(batch)
    assert moved(actor, before, 0) and not moved(actor, before, 1)


def test_tags_reaches_its_last_temperature_with_the_run_and_is_in_the_state():
    options = {"estimator": "tags", "tags_end": 0.4, "actions": "discrete", "policy_delay": 2}
    trial = train("maddpg", "unlike", iterations=4, warm_up=200, **options)
    estimator = trial.learner.actor_losses[0].estimator
    assert estimator.updates == estimator.period == 6
    fresh = train("maddpg", "unlike", iterations=0, tags_updates=6, **options).learner
    fresh.load_state_dict(trial.learner.state_dict())
    assert fresh.actor_losses[0].estimator.temperature == pytest.approx(0.4)
