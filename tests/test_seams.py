"""TorchRL's parts in ours, and ours in TorchRL's, against what each gives alone."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase, TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl.data import SamplerWithoutReplacement, SliceSampler
from torchrl.envs import ExplorationType, RewardScaling, set_exploration_type
from torchrl.modules import (
    MultiAgentMLP,
    NormalParamExtractor,
    ProbabilisticActor,
    TanhNormal,
    recurrent_mode,
)
from torchrl.objectives import ClipPPOLoss, HardUpdate, SoftUpdate, ValueEstimators
from torchrl.objectives.value import GAE

import trl_marl
from tests.learners.support import moved, weights
from tests.modules.support import MULTI, SQUARE, THREE, one_group, sequences, shaken, small
from trl_marl import keys, learners, losses, modules
from trl_marl.data import Replay, TeamCollector
from trl_marl.errors import UsageError
from trl_marl.learners import Descent
from trl_marl.team import Roster

OBSERVATION, ACTION = ("agents", keys.OBSERVATION), ("agents", keys.ACTION)
LOG_PROB, REWARD = ("agents", keys.LOG_PROB), (keys.NEXT, "agents", keys.REWARD)
ADVANTAGE, VALUE = ("agents", keys.ADVANTAGE), ("agents", keys.VALUE)


def on_policy(roster, **shape):
    group = roster["agents"]
    continuous = group.action.continuous
    actor = modules.Actor(group, "gaussian" if continuous else "logits", small(**shape))
    head = modules.GaussianHead if continuous else modules.CategoricalHead
    return modules.Policy(shaken(actor), head(group))


def collected(roster, policy):
    data = sequences(roster)
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        return policy(data).set(ADVANTAGE, torch.randn(4, 6, 2, 1))


def torchrls_loss(actor):
    critic = TensorDictModule(nn.Linear(3, 1), [OBSERVATION], [VALUE])
    loss = ClipPPOLoss(actor, critic, entropy_coeff=0.1, critic_coeff=0.0)
    loss.set_keys(action=ACTION, sample_log_prob=LOG_PROB, advantage=ADVANTAGE, value=VALUE)
    loss.set_keys(value_target=ADVANTAGE)
    return loss


def assert_same_terms(ours, theirs, module, names=("loss_objective", "loss_entropy")):
    for name in names:
        assert_close(ours[name], theirs[name])
        gradient = partial(torch.autograd.grad, materialize_grads=True, retain_graph=True)
        assert_close(*(gradient(x[name], list(module.parameters())) for x in (ours, theirs)))


@pytest.mark.parametrize("space", [SQUARE, THREE, MULTI], ids=lambda space: space.kind)
@pytest.mark.parametrize("team", [False, True])
def test_our_policy_in_clip_ppo_loss(space, team):
    roster = one_group(space)
    policy = on_policy(roster)
    data, theirs = collected(roster, policy), torchrls_loss(policy)
    theirs = torchrls_loss(modules.TeamPolicy([policy])) if team else theirs
    assert theirs(data)["kl_approx"].abs() < 1e-6
    shaken(policy, 0.3)
    ours = losses.PolicyGradientLoss(policy, entropy_coeff=0.1)
    assert_same_terms(ours(data), theirs(data), policy)


def probabilistic_actor(group):
    continuous, width = group.action.continuous, group.action.width
    network = nn.Linear(group.observation_size, width * (1 + continuous))
    names = ["loc", "scale"] if continuous else ["logits"]
    written = [("agents", name) for name in names]
    network = nn.Sequential(network, NormalParamExtractor()) if continuous else network
    return ProbabilisticActor(
        TensorDictModule(network, [OBSERVATION], written),
        in_keys=written,
        out_keys=[ACTION],
        distribution_class=TanhNormal if continuous else torch.distributions.Categorical,
        return_log_prob=True,
        log_prob_key=LOG_PROB,
    )


@pytest.mark.parametrize("space", [SQUARE, THREE], ids=lambda space: space.kind)
def test_a_probabilistic_actor_in_our_loss(space):
    roster = one_group(space)
    actor = probabilistic_actor(roster["agents"])
    with pytest.raises(UsageError, match="ProbabilisticHead"):
        losses.PolicyGradientLoss(actor)
    data = collected(roster, actor)
    policy = modules.Policy(shaken(actor), modules.ProbabilisticHead(roster["agents"]))
    ours = losses.PolicyGradientLoss(policy, entropy_coeff=0.1)
    names = ["loss_objective"] + ["loss_entropy"] * (not space.continuous)  # Else it is sampled.
    assert_same_terms(ours(data), torchrls_loss(actor)(data), actor, names)
    turns = [ours(data, torch.tensor([agent]))["loss_objective"] for agent in (0, 1)]
    assert_close(sum(turns) / 2, ours(data)["loss_objective"])


def learn_match(make_policy, updates=12, actions="discrete", **options):
    env = trl_marl.make_env("game/match", num_envs=32, actions=actions)
    roster = Roster.from_env(env)
    policy = make_policy(roster["agents"])
    critic = modules.ValueCritic(roster, ["agents"], architecture=small())
    learner = learners.OnPolicyLearner(
        [options.pop("loss", losses.PolicyGradientLoss)(policy)],
        [losses.ValueLoss(critic, roster)],
        **{"actor": Descent(0.1), "critic": Descent(0.01), **options},
    )
    team = modules.TeamPolicy([policy])
    collector = TeamCollector(trl_marl.prepare_env(env, team), team, steps=4)
    metrics = [learner.update(collector.rollout()) for _ in range(updates)]
    return learner, metrics, env.rollout(1, team.deterministic())[REWARD].mean()


def test_a_probabilistic_actor_learns_and_needs_nothing_of_the_env():
    def policy(group):
        return modules.Policy(probabilistic_actor(group), modules.ProbabilisticHead(group))

    learner, _, reward = learn_match(policy)
    env = trl_marl.make_env("game/match", num_envs=2)
    assert reward > 0.9 and trl_marl.prepare_env(env, learner.trained["agents"].actor) is env


def test_our_actor_inside_a_sequential_normalises_what_it_is_given():
    roster = one_group(THREE)
    actor = modules.Actor(roster["agents"], "logits", small(normalise_observations=True, memory=4))
    shift = TensorDictModule(lambda x: x + 5, [OBSERVATION], [OBSERVATION])
    head = modules.CategoricalHead(roster["agents"])
    policy = modules.Policy(TensorDictSequential(shift, actor), head)
    learner = learners.OnPolicyLearner(
        [losses.PolicyGradientLoss(policy)],
        [losses.ValueLoss(modules.ValueCritic(roster, ["agents"]), roster)],
        actor=Descent(),
        critic=Descent(),
    )
    data = sequences(roster).set(("agents", keys.MEMORY), torch.zeros(4, 6, 2, 4))
    learner.observe(data)
    assert_close(actor.normaliser.mean, data[OBSERVATION].mean((0, 1, 2)) + 5, atol=1e-4, rtol=0)
    assert policy.recurrent and actor.normaliser.count == pytest.approx(48, abs=0.01)


@pytest.mark.filterwarnings("ignore:The agents of")
@pytest.mark.parametrize("update", [Descent(0.1), partial(torch.optim.AdamW, lr=0.1)])
def test_a_shared_encoder_does_not_let_momentum_move_an_agent_out_of_turn(update):
    heads = MultiAgentMLP(4, 3, 2, centralized=False, share_params=False, depth=1, num_cells=4)
    network = TensorDictModule(
        nn.Sequential(nn.Linear(3, 4), heads), [OBSERVATION], [("agents", "logits")]
    )
    learner, *_ = learn_match(
        lambda group: modules.Policy(network, modules.CategoricalHead(group)),
        updates=1,
        actor=update,
        order="fixed",
    )
    roster, before = one_group(THREE), weights(heads)
    data = collected(roster, learner.trained["agents"])
    learner.actor_steps["agents"](data, torch.arange(4), torch.tensor([0]))
    assert moved(heads, before, 0) and not moved(heads, before, 1)


def q_loss(roster, mixer=None, loss=losses.QLoss):
    group = roster["agents"]
    policy = modules.Policy(
        shaken(modules.Actor(group, "values", small())), modules.GreedyHead(group)
    )
    view = modules.View(roster, "agents", "state") if mixer else None
    return loss([policy], roster, mixer=mixer, view=view)


def critic_loss(roster):
    group = roster["agents"]
    policy = modules.Policy(modules.Actor(group, "logits", small()), modules.SoftmaxHead(group))
    critic = modules.QCritic(roster, ["agents"], architecture=small())
    return losses.CriticLoss(critic, losses.NextActions(modules.TeamPolicy([policy])))


@pytest.mark.parametrize("make", [partial(q_loss, mixer=modules.QMixer(2, 4)), critic_loss])
def test_torchrls_target_updaters(make):
    loss = make(one_group(THREE))
    soft, hard = SoftUpdate(loss, tau=0.25), HardUpdate(loss, value_network_update_interval=1)
    pairs = [(shaken(online), target, weights(target)) for online, target in loss.target_pairs()]
    soft.step()
    for online, target, before in pairs:
        expected = {k: 0.75 * before[k] + 0.25 * x for k, x in weights(online).items()}
        assert_close(weights(target), expected)
    hard.step()
    assert len(pairs) == 2 and not any(moved(a, weights(b)) for a, b, _ in pairs)
    assert not [key for key in loss.state_dict() if "network_params" in key]


def test_make_value_estimator():
    roster = one_group(THREE)
    data, loss = sequences(roster), q_loss(roster)
    before = loss(data)["target"]
    assert_close(loss.make_value_estimator()(data)["target"], before)
    loss.make_value_estimator(ValueEstimators.TDLambda, gamma=0.5, lmbda=0.7)
    expected = losses.QLoss(list(loss.policies), roster, gamma=0.5, td_lambda=0.7)
    assert_close(loss(data)["target"], expected(data)["target"])
    assert_close(loss.make_value_estimator(ValueEstimators.TD0, gamma=0.95)(data)["target"], before)
    for kind, options in [(ValueEstimators.VTrace, {}), (GAE, {}), (None, {"lambda_": 1})]:
        with pytest.raises(UsageError, match="Use ValueEstimators"):
            loss.make_value_estimator(kind, **options)

    critic = TensorDictModule(nn.Linear(3, 1), [OBSERVATION], [VALUE])
    ours = losses.ValueLoss(critic, roster, normalise=False)
    ours.make_value_estimator(ValueEstimators.GAE, gamma=0.8, lmbda=0.6)
    theirs = GAE(gamma=0.8, lmbda=0.6, value_network=critic)
    flags = {name: ("agents", name) for name in (keys.DONE, keys.TERMINATED)}
    theirs.set_keys(value=VALUE, advantage=ADVANTAGE, reward=REWARD[1:], **flags)
    for name, key in flags.items():
        data[keys.NEXT, *key] = data[keys.NEXT, name].unsqueeze(-1).expand(4, 6, 2, 1)
    assert_close(ours.estimate(data.clone())[ADVANTAGE], theirs(data)[ADVANTAGE])


def numbered_steps():
    data = sequences(one_group(THREE, has_alive=True))
    return data.set(REWARD, torch.arange(24.0).view(4, 6, 1, 1).expand(4, 6, 2, 1))


def test_a_sampler_and_a_transform_in_replay():
    def make():
        parts = {"sampler": SamplerWithoutReplacement(), "transform": RewardScaling(1, 2, [REWARD])}
        return Replay([REWARD], capacity=24, num_envs=4, batch_size=6, **parts)

    replay, resumed = make(), make()
    replay.extend(numbered_steps())
    first = list(replay.sample(1))
    resumed.load_state_dict(deepcopy(replay.state_dict()))
    drawn = torch.cat([*first, *resumed.sample(3)])
    assert drawn.shape == (24, 1) and drawn["index"].flatten().sort().values.tolist() == [
        *range(24)
    ]
    assert drawn[REWARD][:, 0, 0, 0].sort().values.tolist() == [*range(1, 49, 2)]
    with pytest.raises(UsageError, match="sequence_length"):
        Replay([REWARD], capacity=24, num_envs=4, batch_size=6, sampler=SliceSampler(slice_len=2))


def test_n_step_replay_leaves_info_alone_and_ends_an_own_return_at_death():
    data, alive = numbered_steps()[:1, :3], ("agents", keys.ALIVE)
    data[keys.NEXT, keys.DONE] = torch.zeros(1, 3, 1, dtype=torch.bool)
    data[alive] = torch.tensor([[1, 1], [1, 1], [1, 0]]).bool().view(1, 3, 2, 1)
    data[info := (keys.NEXT, "agents", keys.INFO, keys.REWARD)] = data[REWARD] + 10
    sizes = {"capacity": 3, "num_envs": 1, "batch_size": 3, "n_step": 3, "gamma": 1.0}
    replay = Replay(
        [REWARD, alive, info], sampler=SamplerWithoutReplacement(shuffle=False), **sizes
    )
    replay.extend(data)
    first = next(replay.sample())[0, 0]
    assert first[REWARD].flatten().tolist() == [3, 3] and first[info].flatten().tolist() == [12, 12]
    loss = q_loss(one_group(THREE, has_alive=True))
    assert loss.reward(first).flatten().tolist() == [3, 1]


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("form", ["rule", "class", "instance"])
def test_torchs_adam_in_a_learner_equals_ours_and_resumes(form, share, caplog):
    roster = one_group(THREE)
    first, data = q_loss(roster), sequences(roster)
    actor = shaken(modules.Actor(roster["agents"], "values", small(share_params=share)))
    first = losses.QLoss([modules.Policy(actor, first.policies[0].head)], roster)

    def theirs():
        loss = deepcopy(first)
        descent = {
            "rule": lambda: Descent(0.01, rule=torch.optim.Adam),
            "class": lambda: partial(torch.optim.Adam, lr=0.01),
            "instance": lambda: torch.optim.Adam(loss.parameters(), lr=0.01),
        }[form]()
        return learners.QLearner([loss], descent=descent, compile=True)

    ours, started, resumed = (
        learners.QLearner([deepcopy(first)], descent=Descent(0.01)),
        theirs(),
        theirs(),
    )
    ours.update([data] * 4)
    started.update([data] * 2)
    resumed.load_state_dict(started.state_dict())
    assert resumed.update([data] * 2)["agents/lr"] == pytest.approx(0.01)
    assert_close(weights(resumed), weights(ours))
    assert "not compiled" in caplog.text


class Accumulator(TensorDictModuleBase):
    """A recurrent critic whose value is the episode's sum of the first feature, scaled."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))
        self.in_keys, self.out_keys = [OBSERVATION, "sum", keys.IS_INIT], [VALUE, ("next", "sum")]

    def forward(self, data):
        def add(step, total):
            return total * ~step[keys.IS_INIT] + step[OBSERVATION][..., 0]

        totals = [data["sum"][:, 0]]
        for step in data.unbind(1) if recurrent_mode() else ():
            totals.append(add(step, totals[-1]))
        total = torch.stack(totals[1:], 1) if recurrent_mode() else add(data, data["sum"])
        return data.set(VALUE, self.scale * total[..., None]).set(("next", "sum"), total)


def test_a_recurrent_critic_of_the_users_remembers_across_rollouts():
    roster = one_group(THREE)
    data = sequences(roster, ends=0.0)
    loss = losses.ValueLoss(Accumulator(), roster, memory=(2,), normalise=False)
    halves = [loss.estimate(half.clone()) for half in data.split(3, 1)]
    expected = data[OBSERVATION][..., :1].cumsum(1)
    assert_close(torch.cat(halves, 1)["agents", keys.OLD_VALUE], expected)
    chunk = halves[1][:, 1:]
    assert_close(loss(chunk)["target"] - loss(chunk)["td_error"], expected[:, 4:])


def test_a_recurrent_critic_finds_the_starts_that_a_plain_actor_does_not_collect():
    roster = one_group(THREE)
    data = sequences(roster)
    done = torch.tensor([[0, 0, 1, 0, 0, 0], [0, 1, 0, 0, 1, 0]] * 2).bool()[..., None]
    data[keys.NEXT, keys.DONE], data[keys.IS_INIT] = done, done.roll(1, 1)
    whole, first, resumed = (
        losses.ValueLoss(Accumulator(), roster, memory=(2,), normalise=False) for _ in range(3)
    )
    bare = data.exclude(keys.IS_INIT).clone()
    halves = [first.estimate(bare[:, :3].clone())]
    resumed.load_state_dict(first.state_dict())
    halves.append(resumed.estimate(bare[:, 3:].clone()))
    key = ("agents", keys.OLD_VALUE)
    assert_close(torch.cat(halves, 1)[key], whole.estimate(data)[key])


class Predicting(losses.PolicyGradientLoss):
    extra_keys = (REWARD,)

    def __init__(self, policy):
        super().__init__(policy)
        self.guess = nn.Linear(3, 1)
        nn.init.constant_(self.guess.bias, 5.0)

    def forward(self, data):
        error = self.guess(data[OBSERVATION]) - data[REWARD]
        return super().forward(data).set("loss_guess", self.masked_mean(error.square(), data))


def default_policy(group):
    return modules.Policy(modules.Actor(group, "logits", small()), modules.CategoricalHead(group))


@pytest.mark.parametrize("compile", [False, True])
def test_the_layers_of_a_users_loss_are_trained(compile):
    _, metrics, _ = learn_match(default_policy, loss=Predicting, compile=compile)
    assert metrics[0]["agents/loss_guess"] > 9 and metrics[-1]["agents/loss_guess"] < 0.5


@pytest.mark.parametrize(
    "options",
    [{}, {"compile": True}, {"actor": partial(torch.optim.AdamW, lr=0.1)}],
    ids=["eager", "compiled", "torch"],
)
def test_a_layer_can_be_frozen_and_thawed_between_updates(options):
    learner, *_ = learn_match(default_policy, updates=2, **options)
    policy = learner.trained["agents"]
    layer, other = policy.actor.network.hidden, policy.actor.network.output
    for trains in (False, True):
        layer.requires_grad_(trains)
        before, data = (weights(layer), weights(other)), collected(one_group(THREE), policy)
        learner.actor_steps["agents"](data, torch.arange(4))
        assert moved(layer, before[0]) == trains and moved(other, before[1])


def test_a_layer_that_no_optimiser_holds_cannot_be_thawed():
    loss = q_loss(one_group(THREE))
    layer = loss.policies[0].actor.network.hidden.requires_grad_(False)
    learner = learners.QLearner([loss], descent=Descent())
    layer.requires_grad_(True)
    with pytest.raises(UsageError, match="only after the learner is built"):
        learner.update(sequences(one_group(THREE)))


def test_a_loss_that_cannot_be_trained_as_written_is_refused():
    with pytest.raises(UsageError, match="extra_keys"):
        learn_match(default_policy, loss=type("Mine", (Predicting,), {"extra_keys": ()}))
    with pytest.raises(UsageError, match="layers of its own"):
        learn_match(default_policy, loss=Predicting, actor=learners.TrustRegion())


@pytest.mark.filterwarnings("ignore:The agents of")
@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (Predicting.forward, r"needs forward\(data, agents=None\)"),
        (lambda self, data, agents: self.guess.bias.sum(), "terms by name"),
        (lambda self, data, agents: self.masked_mean(data[REWARD], data, agents), "only the rows"),
    ],
)
def test_a_loss_that_ignores_whose_turn_it_is_is_refused(forward, message):
    with pytest.raises(UsageError, match=message):
        loss = type("Mine", (Predicting,), {"forward": forward})
        learn_match(default_policy, loss=loss, order="fixed")


def test_a_trust_region_follows_an_extra_term():
    class Contrary(losses.PolicyGradientLoss):
        def forward(self, data, agents=None):
            terms = super().forward(data, agents)
            return terms.set("loss_contrary", -2 * terms["loss_objective"])

    region = learners.TrustRegion(max_kl=0.05)
    assert learn_match(default_policy, actor=region)[2] > 0.9
    assert learn_match(default_policy, actor=region, loss=Contrary)[2] < 0.1
