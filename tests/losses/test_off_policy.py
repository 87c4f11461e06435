import math

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.testing import assert_close

from tests.losses.support import (
    formula_critic,
    free,
    free_actions,
    free_policy,
    gradients,
    steps,
    total,
)
from tests.modules.support import BIT, BOX, LINE, MULTI, THREE, one_group, shaken, small
from trl_marl import keys
from trl_marl.losses import ActorLoss, CriticLoss, NextActions, RegressionLoss, Temperature
from trl_marl.modules import (
    Actor,
    DeterministicHead,
    GreedyHead,
    MixedCritic,
    Policy,
    QCritic,
    SoftmaxHead,
    SquashedGaussianHead,
    StraightThroughGumbel,
    TeamPolicy,
    View,
)

PAIR, BITS = one_group(LINE), one_group(BIT)
NEXT_ACTION = (keys.NEXT, "agents", keys.ENCODED_ACTION)


def constant(*values):
    return lambda actions: torch.tensor(values).expand(*actions.shape[:-2], 1, -1)


@pytest.mark.parametrize("teammates", ["replayed", "current"])
def test_no_gradient_leaks_through_team_mates_that_share_weights(teammates):
    policy = free_actions(PAIR["agents"], [[0.2], [-0.3]], share_params=True)
    critic = formula_critic(PAIR, lambda actions: actions.flip(-2), "agent")
    total(ActorLoss(policy, critic, teammates=teammates)(steps(PAIR, 5))).backward()
    assert policy.copies == 1 and not free(policy).grad.any()


def test_an_actor_loss_leaves_the_critic_alone_and_a_critic_loss_the_actor():
    policy = Policy(Actor(PAIR["agents"], "loc"), DeterministicHead(PAIR["agents"]))
    critic, data = QCritic(PAIR, ["agents"]), steps(PAIR, 5, terminated=False)
    total(ActorLoss(policy, critic)(data)).backward()
    assert all(p.grad is None for p in critic.parameters())
    assert all(p.grad.any() for p in policy.parameters())
    policy.zero_grad()
    total(CriticLoss(critic, NextActions(TeamPolicy([policy]), lagged=False))(data)).backward()
    assert all(p.grad is None for p in policy.parameters())


def test_td3_targets_the_lower_target_twin_and_its_actor_reads_the_first():
    policy = free_actions(PAIR["agents"], [[0.0], [0.0]])
    critic = formula_critic(PAIR, constant(5.0, 3.0), twins=2)
    loss = CriticLoss(critic, NextActions(TeamPolicy([policy])), gamma=0.9)
    critic.module.module.bias.data.fill_(1)  # The online twins move away from their targets.
    data = steps(PAIR, 1, 1.0, terminated=False)
    assert loss(data)["target"].item() == pytest.approx(3.7)
    assert loss(data)["loss_critic"].item() == pytest.approx((6 - 3.7) ** 2 + (4 - 3.7) ** 2)
    assert ActorLoss(policy, critic)(data)["loss_actor"] == -6 * 2
    assert loss(steps(PAIR, 1, 1.0))["target"] == 1
    data[keys.DISCOUNT] = torch.full((1, 1, 1), 0.25)
    assert loss(data)["target"] == 1.75


@pytest.mark.parametrize(("huber", "expected"), [(None, 25), (2.0, 2 * 2 * (5 - 1))])
def test_huber_is_on_the_scale_of_the_squared_error(huber, expected):
    next_actions = NextActions(TeamPolicy([free_actions(PAIR["agents"], [[0.0], [0.0]])]))
    loss = CriticLoss(formula_critic(PAIR, constant(5.0)), next_actions, huber=huber)
    assert loss(steps(PAIR, 3))["loss_critic"] == expected


def test_smoothed_actions_stay_near_the_target_actor_and_in_bounds():
    roster, mean = one_group(BOX, 1), torch.tensor([[0.9, -0.2]])
    policy = free_actions(roster["agents"], mean.clone())
    next_actions = NextActions(TeamPolicy([policy]), smoothing=0.4)
    free(policy).data.zero_()
    low, high = next_actions(steps(roster, 500))[NEXT_ACTION].flatten(0, 2).aminmax(dim=0)
    assert_close(torch.stack([low, high]), torch.tensor([[0.4, -0.7], [1.0, 0.3]]))


@pytest.mark.parametrize(("discrete", "share"), [("sample", 0.75), ("greedy", 1.0)])
def test_discrete_target_actions_obey_the_next_mask(discrete, share):
    roster = one_group(THREE, 1, has_action_mask=True)
    policy = free_policy(SoftmaxHead(roster["agents"]), [[0.0, math.log(3), 9.0]])
    data = steps(roster, 4000)
    data[keys.NEXT, "agents", keys.ACTION_MASK][:] = torch.tensor([True, True, False])
    shares = NextActions(TeamPolicy([policy]), discrete=discrete)(data)[NEXT_ACTION].mean((0, 1, 2))
    assert shares[1] == pytest.approx(share, abs=0.03) and shares[2] == 0


def test_facmac_differentiates_all_actions_through_the_mixer():
    utility = QCritic(PAIR, ["agents"], "local", "agent", small(hidden=()))
    utility.network.output.weight.data.copy_(torch.tensor([[0.0], [0], [0], [1]]))
    mixer = TensorDictModule(
        lambda q: 2 * q[..., 0, :] + 3 * q[..., 1, :], [keys.UTILITIES], [keys.TEAM_VALUE]
    )
    critic = MixedCritic([utility], mixer, View(PAIR, "agents", "state"))
    policy = free_actions(PAIR["agents"], [[0.1], [0.4]])
    total(ActorLoss(policy, critic, teammates="current")(steps(PAIR, 3))).backward()
    assert_close(-free(policy).grad, torch.tensor([[2.0], [3.0]]))


def descend(loss, data, policy, lr, count):
    for _ in range(count):
        (slope,) = torch.autograd.grad(total(loss(data)), free(policy))
        free(policy).data.sub_(lr * slope)


class Unsquashed(SquashedGaussianHead):
    def propose(self, outputs):
        gaussian = self.distribution(outputs)
        action = gaussian.sample()
        return {keys.ENCODED_ACTION: action, keys.LOG_PROB: gaussian.log_prob(action)}


@pytest.mark.parametrize("payoff", ["team", "agent"])
def test_the_soft_policys_variance_is_half_the_temperature_for_any_team_size(payoff):
    roster = one_group(LINE, 3)
    head = Unsquashed(roster["agents"])
    policy = free_policy(head, [[0.0]], lambda x: (0 * x, x.exp()), share_params=True)
    critic = formula_critic(roster, lambda a: -a.square().sum(-2, keepdim=True), payoff)
    loss = ActorLoss(
        policy, critic, teammates="current", temperature=Temperature(0.6, learned=False)
    )
    descend(loss, steps(roster, 4000), policy, 0.4, 15)
    assert (2 * free(policy)).exp().item() == pytest.approx(0.3, rel=0.05)


@pytest.mark.parametrize("space", [BIT, MULTI])
def test_the_exact_discrete_soft_policy_is_the_softmax_of_its_values(space):
    roster = one_group(space)
    policy = free_policy(SoftmaxHead(roster["agents"]), torch.zeros(2, space.width))
    worth = torch.tensor([0.0, 1, 2, 0, 1])[: space.width]
    critic = formula_critic(roster, lambda a: (a @ worth).sum(-1)[..., None, None])
    loss = ActorLoss(policy, critic, teammates="current", temperature=Temperature(1, learned=False))
    descend(loss, steps(roster, 2), policy, 2.0, 40)
    for logits, values in zip(*(x.split(space.choices, -1) for x in (free(policy), worth))):  # noqa: B905
        assert_close(logits.softmax(-1), values.softmax(-1).expand(2, -1), atol=1e-3, rtol=0)
    assert free(policy)[0, :2].softmax(-1)[1].item() == pytest.approx(0.7311, abs=1e-4)


def test_the_actor_loss_descends_its_estimators_gradient():
    policy = free_policy(SoftmaxHead(BITS["agents"]), [[0.0, 0.0], [2.0, 0.0]])
    critic = formula_critic(BITS, lambda actions: actions[..., :1], "agent")
    for estimator, slopes in ((None, [0.25, 0.105]), (StraightThroughGumbel(), [1 / 6, 0.1133])):
        loss = total(ActorLoss(policy, critic, estimator=estimator)(steps(BITS, 20_000)))
        (slope,) = torch.autograd.grad(-loss, free(policy))
        assert slope[:, 0].tolist() == pytest.approx(slopes, abs=0.003)


def test_the_regulariser_reads_legal_logits_only():
    roster = one_group(THREE, 1, has_action_mask=True)
    policy, data = free_policy(SoftmaxHead(roster["agents"]), [[1.0, 3.0, 50.0]]), steps(roster, 2)
    data["agents", keys.ACTION_MASK][:] = torch.tensor([True, True, False])
    loss = ActorLoss(policy, formula_critic(roster, constant(0.0)), regulariser=0.1)
    assert loss(data)["loss_regulariser"].item() == pytest.approx(0.5)


def test_each_temperature_rises_while_its_entropy_is_below_the_share_of_log_k():
    roster = one_group(THREE, 3, has_action_mask=True, has_alive=True)
    policy = free_policy(SoftmaxHead(roster["agents"]), [[0.0, 0, 0], [5, 0, 0], [0, 0, 0]])
    data, alpha = steps(roster, 2), Temperature(1.0, copies=3, discrete_target=0.5)
    data["agents", keys.ACTION_MASK][:] = torch.tensor([True, True, False])
    data["agents", keys.ALIVE][:] = torch.tensor([[True], [True], [False]])
    loss = ActorLoss(policy, formula_critic(roster, constant(0.0)), temperature=alpha)
    loss(data)["loss_temperature"].backward()
    entropy = torch.distributions.Categorical(logits=free(policy)[:2, :2]).entropy()
    assert_close(alpha.log_alpha.grad[:2, 0], entropy - 0.5 * math.log(2))
    assert alpha.log_alpha.grad.sign().flatten().tolist() == [1, -1, 0]
    assert free(policy).grad is None


@pytest.mark.parametrize(
    ("payoff", "joint", "value"),
    [("agent", False, 6.238), ("team", False, 6.238), ("team", True, 12.477)],
)
def test_masac_counts_an_agents_own_entropy_and_hasac_the_teams(payoff, joint, value):
    """The value is the fixed point of the target."""
    team = TeamPolicy([free_policy(SoftmaxHead(BITS["agents"]), torch.zeros(2, 2))])
    alpha = Temperature(1.0, learned=False)
    bonus = {"joint_temperature": alpha} if joint else {"temperatures": {"agents": alpha}}
    critic = formula_critic(BITS, constant(value), payoff)
    loss = CriticLoss(critic, NextActions(team, lagged=False), gamma=0.9, **bonus)
    assert loss(steps(BITS, 2, terminated=False))["td_error"].abs().max() < 1e-4


def test_the_joint_temperature_aims_at_the_living_agents_summed_targets():
    roster = one_group(LINE, 3, has_alive=True)
    actor = shaken(Actor(roster["agents"], "state_gaussian", small()))
    team = TeamPolicy([Policy(actor, SquashedGaussianHead(roster["agents"]))])
    alpha, critic, data = Temperature(1.0), formula_critic(roster, constant(0.0)), steps(roster, 1)
    data["agents", keys.ALIVE][:] = torch.tensor([[True], [True], [False]])
    data["agents", keys.LOG_PROB] = torch.tensor([0.5, 4.0, 99]).view(1, 1, 3, 1)
    loss = CriticLoss(critic, NextActions(team), joint_temperature=alpha)
    loss.joint_temperature_loss(data).backward()
    assert alpha.log_alpha.grad == -(4.5 - 2)


@pytest.mark.parametrize(("fit", "fitted"), [("all", [1, 1, 0]), ("greedy", [0, 1, 0])])
def test_regression_fits_legal_choices_or_the_greedy_one(fit, fitted):
    roster = one_group(THREE, 1, has_action_mask=True)
    policy, data = free_policy(GreedyHead(roster["agents"]), [[1.0, 2, 3]]), steps(roster, 2)
    data["agents", keys.ACTION_MASK][:] = torch.tensor([True, True, False])
    critic = formula_critic(roster, lambda a: a @ torch.tensor([[7.0], [5], [9]]))
    loss = RegressionLoss(policy, critic, fit=fit)
    total(loss(data)).backward()
    expected = 2 * torch.tensor([[1 - 7, 2 - 5, 0]]) * torch.tensor(fitted) / sum(fitted)
    assert_close(free(policy).grad, expected)
    assert loss.hand_over(data, torch.tensor([0]))[keys.ENCODED_ACTION].argmax() == 0


def test_the_saturation_penalty_reaches_an_actor_at_its_bound():
    roster = one_group(LINE)
    policy = free_policy(DeterministicHead(roster["agents"]), [[-21.0], [0.9]])
    loss = ActorLoss(policy, formula_critic(roster, lambda a: 0 * a[..., :1, :]), saturation=0.01)
    outputs = loss(steps(roster, 3))
    assert outputs["loss_saturation"].item() == pytest.approx(4)
    assert gradients(total(outputs), policy)[0].flatten().tolist() == pytest.approx([-0.4, 0])
