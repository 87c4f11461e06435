import pytest
import torch
from torch.testing import assert_close

from tests.losses.support import free, free_module, free_policy, gradients, steps
from tests.modules.support import BIT, MULTI, one_group, sequences, shaken, small, unlike
from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.losses import PolicyGradientLoss, ValueLoss
from trl_marl.modules import CategoricalHead, ValueCritic


def three_agents(ratios, advantages, space=BIT, **traits):
    """Three uniform policies, whose collected actions now have these ratios."""
    roster = one_group(space, 3, **traits)
    policy = free_policy(CategoricalHead(roster["agents"]), torch.zeros(3, space.width))
    data = steps(roster, 1)
    old = 1 / torch.tensor(space.choices) / torch.tensor(ratios).view(1, 1, 3, -1)
    data["agents", keys.LOG_PROB] = old.log()
    data["agents", keys.ADVANTAGE] = torch.tensor(advantages).view(1, 1, 3, 1)
    return policy, data


@pytest.mark.parametrize(
    ("clip", "objectives", "moving"),
    [(0.2, [1.2, -0.8, -1.5], [False, False, True]), (None, [1.5, -0.5, -1.5], [True] * 3)],
)
def test_the_clip(clip, objectives, moving):
    policy, data = three_agents([1.5, 0.5, 1.5], [1.0, -1.0, -1.0])
    loss = PolicyGradientLoss(policy, clip=clip)
    each = [-loss(data, agent)["loss_objective"].item() for agent in torch.arange(3)[:, None]]
    assert each == pytest.approx(objectives)
    loss(data)["loss_objective"].backward()
    assert free(policy).grad.any(1).tolist() == moving


@pytest.mark.parametrize(("aggregation", "ratio"), [("prod", 1.0), ("mean", 1.25)])
def test_aggregation_and_multidiscrete_entropy(aggregation, ratio):
    policy, data = three_agents([[2.0, 0.5]] * 3, [1.0] * 3, MULTI)
    outputs = PolicyGradientLoss(policy, clip=None, aggregation=aggregation)(data)
    assert outputs["ratio"].item() == pytest.approx(ratio)
    assert_close(outputs["entropy"], torch.tensor(6.0).log())


def test_the_factor_is_unclipped_and_spares_the_entropy():
    policy, data = three_agents([1.5, 0.5, 1.5], [1.0, -1.0, -1.0])
    loss = PolicyGradientLoss(policy, entropy_coeff=0.1)
    plain = loss(data)
    weighted = loss(data.set(("agents", keys.FACTOR), torch.full((1, 1, 3, 1), 5.0)))
    assert_close(weighted["loss_objective"], 5 * plain["loss_objective"])
    assert weighted["loss_entropy"] == plain["loss_entropy"] < 0


@pytest.mark.parametrize(("active_masks", "expected"), [(True, -5), (False, -7)])
def test_the_switch_for_active_masks(active_masks, expected):
    policy, data = three_agents([1.0] * 3, [1.0, 2.0, 4.0], has_alive=True)
    data["agents", keys.ALIVE] = torch.tensor([True, False, True]).view(1, 1, 3, 1)
    loss = PolicyGradientLoss(policy, active_masks=active_masks)(data)["loss_objective"]
    assert loss.item() == pytest.approx(expected)


def read_off_the_observation(roster, **options):
    critic = free_module(roster["agents"], [keys.VALUE], [[0.0]])
    critic.module.forward = lambda observation: observation
    return ValueLoss(critic, roster, gamma=0.5, gae_lambda=0.5, normalise=False, **options)


@pytest.mark.parametrize(
    ("end", "payoff", "expected"),
    [
        ("limit", "agent", [1.1875, 0.75, 1]),
        ("terminated", "agent", [1, 0, -2]),
        ("death", "agent", [1, 0, -2]),
        ("death", "team", [1.1875, 0.75, 1]),
    ],
)
def test_advantages_at_each_kind_of_end(end, payoff, expected):
    """A fourth step follows, from another episode, and must not leak into the first three."""
    roster = one_group(BIT, 1, observation_size=1, has_alive=True)
    data = sequences(roster, 1, 4, ends=0)
    data["agents", keys.OBSERVATION] = torch.tensor([1.0, 2, 3, 50]).view(1, 4, 1, 1)
    data[keys.NEXT, "agents", keys.OBSERVATION] = torch.tensor([2.0, 3, 6, 70]).view(1, 4, 1, 1)
    data[keys.NEXT, "agents", keys.REWARD].fill_(1)
    data["agents", keys.ALIVE].fill_(True)
    data[keys.NEXT, "agents", keys.ALIVE].fill_(True)[:, 2] = end != "death"
    data[keys.NEXT, keys.DONE][:, 2] = True
    data[keys.NEXT, keys.TERMINATED][:, 2] = end == "terminated"
    read_off_the_observation(roster, payoff=payoff).estimate(data)
    advantage = data["agents", keys.ADVANTAGE]
    assert advantage.flatten()[:3].tolist() == expected
    assert_close(data["agents", keys.VALUE_TARGET], advantage + data["agents", keys.OBSERVATION])


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("teams", [[["red", "blue"]], [["red"], ["blue"]]])
def test_a_teams_reward_is_the_stated_reduction_over_its_own_agents(teams, reduction):
    roster = unlike(BIT, BIT, teams=teams, team_reward=reduction)
    critic, data = ValueCritic(roster, teams[0], "state", "team"), sequences(roster)
    ValueLoss(critic, roster, gamma=0.0).estimate(data)
    rewards = torch.cat([data[keys.NEXT, name, keys.REWARD] for name in teams[0]], 2)
    assert_close(data["red", keys.VALUE_TARGET][:, :, 1], getattr(rewards, reduction)(2))
    assert_close(data[teams[0][-1], keys.ADVANTAGE][:, :, 0], data["red", keys.ADVANTAGE][:, :, 2])


def test_a_normalised_critic_bootstraps_in_reward_units_and_not_after_the_end():
    roster = one_group(BIT, 1)
    loss = ValueLoss(free_module(roster["agents"], [keys.VALUE], [[1.0]]), roster, gamma=0.5)
    first = loss.estimate(steps(roster, 2, [1.0, 3.0]))
    assert first["agents", keys.VALUE_TARGET].flatten().tolist() == pytest.approx([1, 3])
    assert loss(first)["loss_critic"].item() == pytest.approx(1)  # Errors of -2 and 0, halved.
    second = loss.estimate(steps(roster, 1, 0.0, terminated=False))
    assert second["agents", keys.VALUE_TARGET].item() == pytest.approx(0.5 * 3)


@pytest.mark.parametrize("share", [True, False])
def test_a_recurrent_critic_carries_its_memory_between_rollouts_and_into_chunks(share):
    roster = one_group(BIT)
    shape = small(memory=4, share_params=share)
    critic = shaken(ValueCritic(roster, ["agents"], "state", "agent", shape))
    data = sequences(roster, 4, 8, ends=0.15)

    def fresh():
        return ValueLoss(critic, roster, gae_lambda=0.0, normalise=False)

    whole, first, second = fresh().estimate(data.clone()), fresh(), fresh()
    first.estimate(data[:, :4].clone())
    second.load_state_dict(first.state_dict())
    half = second.estimate(data[:, 4:].clone())
    assert_close(half["agents", keys.ADVANTAGE], whole["agents", keys.ADVANTAGE][:, 4:])
    in_chunks = second(half.reshape(-1, 2))
    assert_close(in_chunks["td_error"].flatten(), half["agents", keys.ADVANTAGE].flatten())
    assert all(slope.any() for slope in gradients(in_chunks["loss_critic"], critic))


def test_a_critic_with_other_keys_is_refused():
    roster = one_group(BIT)
    critic = free_module(roster["agents"], [keys.VALUE], [[0.0]])
    critic.out_keys = [keys.VALUE]
    with pytest.raises(UsageError, match="this one writes"):
        ValueLoss(critic, roster)
    critic.out_keys = [("agents", keys.VALUE), (keys.NEXT, "memory")]
    with pytest.raises(UsageError, match="ValueLoss's `memory`"):
        ValueLoss(critic, roster)
