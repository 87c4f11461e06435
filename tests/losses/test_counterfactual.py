"""COMA, and the A2C that it builds on."""

import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.losses.support import free, free_policy, gradients, steps
from tests.modules.support import BIT, MULTI, THREE, one_group, sequences, shaken, small, unlike
from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.losses import CounterfactualLoss, PolicyGradientLoss, ValueLoss
from trl_marl.modules import (
    Actor,
    Architecture,
    CategoricalHead,
    CounterfactualCritic,
    Policy,
    TeamPolicy,
    ValueCritic,
)

PAYOFF = torch.tensor([[0.0, 2], [2, -1]])


class Exact(nn.Module):
    """The simultaneous-update game's Q. A row ends with the joint action, and then an id."""

    def __init__(self, inputs, outputs, agents):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return (x[..., -6:-4] + x[..., -4:-2]) @ PAYOFF + self.bias


class Pooled(nn.Linear):
    def __init__(self, inputs, outputs, agents):
        super().__init__(inputs, outputs)

    def forward(self, x):
        return super().forward(x + x.mean(-2, keepdim=True))


def team(roster, **options):
    actors = (shaken(Actor(group, "logits", small(**options))) for group in roster.values())
    return TeamPolicy(Policy(actor, CategoricalHead(actor.group)) for actor in actors)


def coma(roster, name="red", policy=None, normalise=False, **options):
    critic = shaken(CounterfactualCritic(roster, name, architecture=small(**options)))
    return CounterfactualLoss(critic, policy or team(roster), gamma=0.9, normalise=normalise)


def test_the_advantages_and_the_gradient_in_the_simultaneous_game():
    roster = one_group(BIT)
    policy = free_policy(CategoricalHead(roster["agents"]), torch.tensor([[0.7, 0.3]] * 2).log())
    critic = CounterfactualCritic(roster, "agents", architecture=Architecture(network=Exact))
    loss = CounterfactualLoss(critic, TeamPolicy([policy]), normalise=False)
    joint = torch.tensor(list(itertools.product(range(2), repeat=2)))
    data = policy.act(steps(roster, 100), explore=True)
    data["agents", keys.ACTION] = joint.repeat_interleave(torch.tensor([49, 21, 21, 9]), 0)[:, None]
    actor_loss = PolicyGradientLoss(policy, clip=None, aggregation="each")
    data["agents", keys.LOG_PROB] = actor_loss.log_prob(data).detach()
    advantage = loss.estimate(data)["agents", keys.ADVANTAGE][[0, 49, 70, 91], 0, 0, 0]
    assert advantage.tolist() == pytest.approx([-0.6, 0.9, 1.4, -2.1], abs=1e-5)
    (slope,) = torch.autograd.grad(-actor_loss(data)["loss_objective"], free(policy))
    assert slope[0, 1].item() == pytest.approx(0.105, abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"memory": 4}, {"memory": 4, "share_params": False}])
@pytest.mark.parametrize(("agent", "component"), [(0, 1), (2, 0)])
def test_a_components_values_ignore_its_own_choice_and_no_other(options, agent, component):
    roster = unlike(MULTI, THREE)
    data = sequences(roster, steps=4)
    data["red", keys.ALIVE].fill_(True)
    other = data.clone()
    other["red", keys.ACTION][:, 2, agent, component] += 1
    other["red", keys.ACTION] %= torch.tensor([2, 3])

    def values(batch):
        torch.manual_seed(0)
        loss = coma(roster, **options)
        written = loss._written(loss.estimate(batch).exclude(loss.memory_key or "none"))
        return written["red", keys.CHOICE_VALUES][:, 2]

    moved = torch.stack([x.any(-1) for x in (values(other) != values(data)).split([2, 3], -1)], -1)
    assert not moved[:, agent, component].any() and moved.sum() == moved.numel() - len(data)


def test_the_advantages_of_all_legal_choices_have_a_mean_of_zero():
    roster = unlike(THREE, BIT)
    policy, data, total = team(roster), sequences(roster, 6, 1), 0
    loss = coma(roster, policy=policy)
    chances = policy["red"].head.distribution(policy["red"].outputs(data)).log_probs.exp()
    for choice in range(3):
        data["red", keys.ACTION][..., 1], loss.last_joint_action = choice, None
        advantage = loss.estimate(data.copy())["red", keys.ADVANTAGE][..., 1, 0]
        total = total + chances[..., 1, choice] * advantage
    assert advantage.abs().max() > 0.01 and not advantage.requires_grad
    assert_close(total, torch.zeros_like(total))


def test_targets_bootstrap_from_the_next_taken_action_or_from_a_drawn_one():
    roster = unlike(THREE, MULTI)
    data, loss = sequences(roster, 5, 6), coma(roster)
    for name in roster:  # Only one choice is left to draw.
        mask = data[keys.NEXT, name, keys.ACTION_MASK]
        mask[:] = torch.tensor([1, 0, 0] if name == "red" else [1, 0, 1, 0, 0]).bool()
    targets = loss.estimate(data.copy())["red", keys.VALUE_TARGET]
    reward = torch.cat([data[keys.NEXT, g, keys.REWARD] for g in roster], -2).mean(-2)
    for env, time in itertools.product(range(5), reversed(range(6))):
        now, step = data[env, time], data[env, time][keys.NEXT].copy()
        goes_on = time < 5 and not step[keys.DONE]
        for name in roster:
            step[name, keys.ACTION] = data[env, (time + 1) % 6][name, keys.ACTION] * goes_on
        step[keys.LAST_JOINT_ACTION] = loss.joint_action(now)[0]
        ahead = loss.value_in(loss.critic(step))
        if goes_on:
            ahead = 0.1 * ahead + 0.9 * targets[env, time + 1]
        expected = reward[env, time] + 0.9 * ahead * ~step[keys.TERMINATED]
        assert_close(targets[env, time], expected)


def test_the_last_joint_action_spans_rollouts_and_is_blank_at_an_episodes_start():
    roster = unlike(THREE, BIT)
    data, loss = sequences(roster, 9, 6), coma(roster)
    parts = [loss.estimate(part.copy())[keys.LAST_JOINT_ACTION] for part in data.split(3, 1)]
    expected = loss.joint_action(data)[:, :, 0].roll(1, 1) * ~data[keys.IS_INIT]
    assert torch.cat(parts, 1).equal(expected)


def test_a_critic_that_mixes_agents_is_refused():
    with pytest.raises(UsageError, match="must not know an agent's own action"):
        CounterfactualCritic(one_group(BIT), "agents", architecture=Architecture(network=Pooled))


def test_a2cs_gradient_is_ppos_at_a_ratio_of_one_and_that_of_the_log_probability():
    roster = one_group(THREE)
    policy = team(roster)["agents"]
    data = policy.act(sequences(roster), explore=True).detach()
    data["agents", keys.ADVANTAGE] = advantage = torch.randn(*data.shape, 2, 1)
    a2c, ppo = (PolicyGradientLoss(policy, clip=clip) for clip in (None, 0.2))
    plain = gradients(-(advantage * a2c.log_prob(data)).mean(), policy)
    for loss in (a2c, ppo):
        assert_close(gradients(loss(data)["loss_objective"], policy), plain)


def test_n_step_targets_come_from_the_target_critic_and_advantages_from_the_critic():
    roster = one_group(BIT, 1, observation_size=1)
    critic = ValueCritic(roster, ["agents"], "local", architecture=Architecture(hidden=()))
    critic.network.output.weight.data.fill_(1)
    loss = ValueLoss(critic, roster, gamma=0.5, n_step=2, tau=0.01, normalise=False)
    critic.network.output.weight.data.fill_(2)
    data = sequences(roster, 1, 3, ends=0)
    data["agents", keys.OBSERVATION][:] = torch.tensor([1, 2, 3]).view(3, 1, 1)
    data[keys.NEXT, "agents", keys.OBSERVATION][:] = torch.tensor([2, 3, 6]).view(3, 1, 1)
    data[keys.NEXT, "agents", keys.REWARD].fill_(1)
    written = loss.estimate(data)["agents"]
    assert written[keys.VALUE_TARGET].flatten().tolist() == [2.25, 3, 4]
    assert written[keys.ADVANTAGE].flatten().tolist() == [0.25, -1, -2]
