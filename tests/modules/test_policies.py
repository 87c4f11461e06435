import json

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, set_exploration_type

from tests.modules.support import BOX, MULTI, THREE, group, one_group, sequences, shaken, small
from trl_marl import keys, make_env
from trl_marl.errors import UsageError
from trl_marl.losses import PolicyGradientLoss
from trl_marl.modules import (
    Actor,
    CategoricalHead,
    DeterministicHead,
    GaussianHead,
    GreedyHead,
    Policy,
    SoftmaxHead,
    SquashedGaussianHead,
    TeamPolicy,
    prepare_env,
)
from trl_marl.team import ActionSpace, Roster

HEADS = {
    "logits": CategoricalHead,
    "gaussian": GaussianHead,
    "values": GreedyHead,
    "duelling_values": GreedyHead,
    "loc": DeterministicHead,
    "state_gaussian": SquashedGaussianHead,
}
ACTION = ("agents", keys.ACTION)


def policy_of(agents, output, head=None, **options):
    actor = shaken(Actor(agents, output, small(**options)))
    return Policy(actor, (head or HEADS[output])(agents))


@torch.no_grad()
def explore(policy, data):
    with set_exploration_type(ExplorationType.RANDOM):
        return policy(data.copy())


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("actions", ["auto", "multidiscrete"])
def test_unrolling_repeats_what_torchrls_collector_saw_across_episode_ends(actions, share):
    env = make_env("game/mixed", num_envs=3, actions=actions)
    options = {"memory": 4, "previous_action": True, "share_params": share, "agent_ids": True}
    team = TeamPolicy(
        policy_of(g, "gaussian" if g.action.continuous else "logits", **options)
        for g in Roster.from_env(env).values()
    )
    _, batch = (
        batch.clone()
        for batch in Collector(prepare_env(env, team), team, frames_per_batch=15, total_frames=30)
    )
    assert not batch[keys.IS_INIT][:, 0].any() and batch[keys.IS_INIT].any()
    for name, policy in team.policies.items():
        assert_close(PolicyGradientLoss(policy).log_prob(batch), batch[name, keys.LOG_PROB])
        taken = policy.head.codec.stored(batch)
        assert_close(batch[keys.NEXT, name, keys.PREVIOUS_ACTION], taken)
        carried = taken[:, :-1] * ~batch[keys.IS_INIT][:, 1:, None]
        assert_close(batch[name, keys.PREVIOUS_ACTION][:, 1:], carried)


def test_next_outputs_continue_the_episode_even_at_its_time_limit():
    roster = one_group(THREE)
    policy = policy_of(roster["agents"], "values", memory=4, previous_action=True)
    data = sequences(roster, ends=0)
    expected = policy.outputs(data)[keys.ACTION_VALUE][:, 1:4]
    data[keys.NEXT, keys.DONE][:, 2] = data[keys.IS_INIT][:, 3] = True
    assert_close(policy.next_outputs(data)[keys.ACTION_VALUE][:, :3], expected)
    assert not torch.allclose(policy.outputs(data)[keys.ACTION_VALUE][:, 3], expected[:, 2])


@pytest.mark.parametrize(
    ("output", "head", "epsilon"),
    [
        ("logits", None, 0),
        ("logits", SoftmaxHead, 0.5),
        ("values", None, 0),
        ("duelling_values", None, 1),
    ],
)
def test_no_head_takes_an_illegal_action(output, head, epsilon):
    roster = one_group(MULTI, has_action_mask=True)
    policy, data = policy_of(roster["agents"], output, head), sequences(roster, 50)
    TeamPolicy([policy]).set_epsilon(epsilon)
    for acted in (explore(policy, data), policy(data.copy())):
        assert data["agents", keys.ACTION_MASK][policy.head.codec.stored(acted).bool()].all()


def test_epsilon_has_a_coin_per_env_agent_and_component():
    roster = one_group(ActionSpace("multidiscrete", (50, 50)))
    team, data = TeamPolicy([policy_of(roster["agents"], "values")]), sequences(roster, 4000, 1)
    team.set_epsilon(0.3)
    random = (explore(team, data)[ACTION] != team(data.copy())[ACTION]).reshape(-1, 4).float()
    assert_close(random.mean(0), torch.full((4,), 0.3 * 49 / 50), atol=0.03, rtol=0)
    assert_close(random.T.corrcoef(), torch.eye(4), atol=0.07, rtol=0)


@pytest.mark.parametrize("output", ["gaussian", "loc", "state_gaussian"])
def test_continuous_actions_fill_each_dimensions_own_bounds(output):
    roster = one_group(BOX)
    policy, data = shaken(policy_of(roster["agents"], output), 2.0), sequences(roster, 100)
    for acted in (explore(policy, data), policy(data.copy())):
        extremes = acted[ACTION].reshape(-1, 2).aminmax(dim=0)
        assert_close(torch.stack(extremes), torch.tensor([BOX.low, BOX.high]))


def test_noise_and_warm_up_scale_with_each_dimensions_range():
    agents, data = group(BOX), sequences(one_group(BOX), 500)
    team = TeamPolicy([Policy(Actor(agents, "loc"), DeterministicHead(agents, noise=0.1))])
    noise = explore(team, data)[ACTION] - team(data.copy())[ACTION]
    assert_close(noise.std((0, 1, 2)), torch.tensor([0.2, 0.05]), rtol=0.05, atol=0)
    team.set_epsilon(1.0)
    spread = explore(team, data)[ACTION].std((0, 1, 2))
    assert_close(spread, torch.tensor([4.0, 1.0]) / 12**0.5, rtol=0.05, atol=0)


def test_a_gaussians_log_probability_is_that_of_the_unclipped_sample():
    roster = one_group(BOX)
    policy = policy_of(roster["agents"], "gaussian")
    acted = explore(policy, sequences(roster))
    outputs, sample = policy.outputs(acted), acted["agents", keys.SAMPLE]
    assert (sample.abs() > 1).any()
    normal = torch.distributions.Normal(outputs[keys.LOC], outputs[keys.SCALE])
    assert_close(acted["agents", keys.LOG_PROB], normal.log_prob(sample))


@pytest.mark.parametrize("output", HEADS)
def test_a_description_rebuilds_the_policy_and_the_deterministic_view_never_explores(output):
    roster = one_group(BOX if HEADS[output].continuous else MULTI)
    team = TeamPolicy([policy_of(roster["agents"], output, normalise_observations=True)])
    data = sequences(roster)
    team["agents"].actor.observe(data)
    team.set_epsilon(1.0)
    rebuilt = TeamPolicy.from_description(json.loads(json.dumps(team.describe())))
    rebuilt.load_state_dict(team.state_dict())
    assert_close(explore(rebuilt.deterministic(), data)[ACTION], team(data.copy())[ACTION])
    assert rebuilt.deterministic().out_keys == [ACTION]


def test_mistakes_name_their_cause():
    agents, data = group(THREE), sequences(one_group(THREE))
    with pytest.raises(UsageError, match="prepare_env"):
        policy_of(agents, "logits", memory=4)(data)
    with pytest.raises(UsageError, match=r"'observation'\) has shape \[4, 6, 2, 3\], not"):
        policy_of(group(THREE, observation_size=5), "logits")(data)
    with pytest.raises(UsageError, match=r"'action_mask'\) is missing"):
        policy_of(group(THREE, has_action_mask=True), "logits")(data)
    with pytest.raises(UsageError, match="cannot choose the discrete actions"):
        GaussianHead(agents)
    with pytest.raises(UsageError, match="GreedyHead reads"):
        policy_of(agents, "logits", GreedyHead)
    with pytest.raises(UsageError, match="infinite action bounds"):
        DeterministicHead(group(ActionSpace("continuous", low=(0.0,), high=(torch.inf,))))
    with pytest.raises(UsageError, match="nothing to train"):
        TeamPolicy([policy_of(agents, "logits")]).freeze(["agents"])
    remembers = TensorDictModule(
        lambda x: (x, x), [("agents", keys.OBSERVATION)], [("agents", keys.LOGITS), ("next", "h")]
    )
    with pytest.raises(UsageError, match="Policy's `memory`"):
        Policy(remembers, CategoricalHead(agents))
