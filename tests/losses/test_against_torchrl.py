"""Our losses equal TorchRL's where both apply. Theirs run on plain copies of our networks."""

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule as Keyed
from tensordict.nn import TensorDictSequential
from torch import nn
from torch.testing import assert_close
from torchrl import modules as rl
from torchrl import objectives
from torchrl.data import Bounded
from torchrl.objectives.multiagent import QMixerLoss
from torchrl.objectives.value import GAE

from tests.losses.support import gradients
from tests.modules.support import SQUARE, THREE, one_group, sequences, shaken, small
from trl_marl import keys, losses, modules

pytestmark = pytest.mark.filterwarnings("ignore:.*target network updater")
GAMMA, LAG = 0.9, 0.8


class Plain(nn.Sequential):
    def __init__(self, network, twin=0):
        layers = []
        for dense in (network.hidden[0], network.output):
            layers.append(nn.Linear(*dense.weight.shape[2:]))
            state = {"weight": dense.weight[0, twin].T, "bias": dense.bias[0, twin, 0]}
            layers[-1].load_state_dict(state)
        super().__init__(layers[0], nn.ELU(), layers[1])

    def forward(self, *inputs):
        return super().forward(torch.cat(inputs, -1))


def single_agent(data):
    """The one agent's entries at the root, as TorchRL's losses expect them."""
    flat = data.exclude("agents", (keys.NEXT, "agents"))
    flat.update(data["agents"].apply(lambda x: x[:, :, 0]))
    flat[keys.NEXT].update(data[keys.NEXT, "agents"].apply(lambda x: x[:, :, 0]))
    return flat


def assert_same_loss(ours, network, theirs, plain):
    """Equal values, and equal gradients in the first layer."""
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    (own,) = torch.autograd.grad(ours, network.hidden[0].weight, retain_graph=True)
    first = plain[0].weight if isinstance(plain, Plain) else plain["module", "0", "weight"]
    (expected,) = torch.autograd.grad(theirs, first, retain_graph=True)
    assert_close(own[0].mT.squeeze(0), expected, atol=1e-4, rtol=1e-3)


def lag(ours, *target_params):
    """Make the targets differ from their networks, so that reading the wrong one shows."""
    for _, target in ours.target_pairs():
        torch._foreach_mul_(list(target.parameters()), LAG)
    for params in target_params:
        params.data.mul_(LAG)


def test_ppo_and_gae():
    roster = one_group(THREE, 1)
    actor = shaken(modules.Actor(roster["agents"], "logits", small()))
    critic = shaken(modules.ValueCritic(roster, ["agents"], "state", "agent", small()))
    policy = modules.Policy(actor, modules.CategoricalHead(roster["agents"]))
    data = sequences(roster, 8)
    data["agents", keys.LOG_PROB] = -2 * torch.rand(8, 6, 1, 1)
    flat = single_agent(data)
    flat[keys.LOG_PROB] = flat[keys.LOG_PROB].squeeze(-1)

    logits, value = Plain(actor.network), Plain(critic.network)
    their_critic = Keyed(value, ["state"], ["state_value"])
    their_actor = rl.ProbabilisticActor(
        Keyed(logits, ["observation"], ["logits"]),
        ["logits"],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    with torch.no_grad():
        GAE(gamma=GAMMA, lmbda=0.7, value_network=their_critic)(flat)
    theirs = objectives.ClipPPOLoss(
        their_actor, their_critic, entropy_coeff=0.1, critic_coeff=0.5, loss_critic_type="l2"
    )(flat)

    value_loss = losses.ValueLoss(critic, roster, gamma=GAMMA, gae_lambda=0.7, normalise=False)
    assert_close(value_loss.estimate(data)["agents", keys.ADVANTAGE][:, :, 0], flat["advantage"])
    ours = losses.PolicyGradientLoss(policy, clip=0.2, entropy_coeff=0.1)(data)
    assert 0.1 < theirs["clip_fraction"] < 0.9
    for name in ("loss_objective", "loss_entropy"):
        assert_same_loss(ours[name], actor.network, theirs[name], logits)
    assert_same_loss(value_loss(data)["loss_critic"], critic.network, theirs["loss_critic"], value)


class ActorCritic:
    def __init__(self, output, head, twins):
        roster = one_group(SQUARE, 1)
        self.actor = shaken(modules.Actor(roster["agents"], output, small()), 0.25)
        self.policy = modules.Policy(self.actor, head(roster["agents"]))
        self.team = modules.TeamPolicy([self.policy])
        self.critic = shaken(modules.QCritic(roster, ["agents"], "local", "agent", small(), twins))
        self.plain_actor, self.data = Plain(self.actor.network), sequences(roster, 8)
        self.their_critics = [
            Keyed(Plain(self.critic.network, k), ["observation", "action"], ["state_action_value"])
            for k in range(twins)
        ]

    def their_actor(self):
        return TensorDictSequential(
            Keyed(self.plain_actor, ["observation"], ["loc"]),
            Keyed(torch.tanh, ["loc"], ["action"]),
        )

    def run(self, theirs, *ours):
        theirs.make_value_estimator(gamma=GAMMA)
        torch.manual_seed(1)
        expected = theirs(single_agent(self.data).reshape(-1))
        torch.manual_seed(1)
        return {k: v for loss in ours for k, v in loss(self.data).items()}, expected


def test_ddpg():
    s = ActorCritic("loc", modules.DeterministicHead, 1)
    critic_loss = losses.CriticLoss(s.critic, losses.NextActions(s.team), gamma=GAMMA)
    loss = objectives.DDPGLoss(s.their_actor(), s.their_critics[0], delay_actor=True)
    lag(critic_loss, loss.target_actor_network_params, loss.target_value_network_params)
    ours, theirs = s.run(loss, critic_loss, losses.ActorLoss(s.policy, s.critic))
    assert_same_loss(ours["loss_actor"], s.actor.network, theirs["loss_actor"], s.plain_actor)
    plain = s.their_critics[0].module
    assert_same_loss(ours["loss_critic"], s.critic.network, theirs["loss_value"], plain)


def test_td3():
    s = ActorCritic("loc", modules.DeterministicHead, 2)
    next_actions = losses.NextActions(s.team, smoothing=0.6, smoothing_clip=0.7)
    critic_loss = losses.CriticLoss(s.critic, next_actions, gamma=GAMMA)
    noise = {"policy_noise": 0.6, "noise_clip": 0.7, "action_spec": Bounded(-1, 1, (2,))}
    loss = objectives.TD3Loss(s.their_actor(), s.their_critics, loss_function="l2", **noise)
    lag(critic_loss, loss.target_actor_network_params, loss.target_qvalue_network_params)
    ours, theirs = s.run(loss, critic_loss, losses.ActorLoss(s.policy, s.critic))
    assert_same_loss(ours["loss_actor"], s.actor.network, theirs["loss_actor"], s.plain_actor)
    twins = loss.qvalue_network_params
    assert_same_loss(ours["loss_critic"], s.critic.network, theirs["loss_qvalue"], twins)


def test_sac():
    s, alpha = (
        ActorCritic("state_gaussian", modules.SquashedGaussianHead, 2),
        losses.Temperature(0.3),
    )
    next_actions = losses.NextActions(s.team, lagged=False)
    critic_loss = losses.CriticLoss(
        s.critic, next_actions, gamma=GAMMA, temperatures={"agents": alpha}
    )
    actor = rl.ProbabilisticActor(
        TensorDictSequential(
            Keyed(s.plain_actor, ["observation"], ["raw"]),
            Keyed(lambda raw: (raw[..., :2], raw[..., 2:].exp()), ["raw"], ["loc", "scale"]),
        ),
        ["loc", "scale"],
        distribution_class=rl.TanhNormal,
    )
    loss = objectives.SACLoss(
        actor, s.their_critics, loss_function="l2", alpha_init=0.3, target_entropy=-2.0
    )
    lag(critic_loss, loss.target_qvalue_network_params)
    ours, theirs = s.run(loss, critic_loss, losses.ActorLoss(s.policy, s.critic, temperature=alpha))
    assert_same_loss(ours["loss_actor"], s.actor.network, theirs["loss_actor"], s.plain_actor)
    twins = loss.qvalue_network_params
    assert_same_loss(ours["loss_critic"], s.critic.network, theirs["loss_qvalue"], twins)
    (slope,) = torch.autograd.grad(theirs["loss_alpha"], loss.log_alpha)
    assert_close(gradients(ours["loss_temperature"], alpha)[0].squeeze(), slope)


def test_qmix():
    roster = one_group(THREE, 3)
    actor, data = shaken(modules.Actor(roster["agents"], "values", small())), sequences(roster, 8)
    mixer, their_mixer = modules.QMixer(3, 4, 6, None), rl.QMixer((4,), 6, 3, "cpu")
    twins = {"first_weight": "hyper_w_1", "first_bias": "hyper_b_1"}
    for own, other in (twins | {"second_weight": "hyper_w_final", "second_bias": "V"}).items():
        getattr(their_mixer, other).load_state_dict(getattr(mixer, own).state_dict())
    policy = modules.Policy(actor, modules.GreedyHead(roster["agents"]))
    view = modules.View(roster, "agents", "state")
    ours = losses.QLoss([policy], roster, mixer=mixer, view=view, gamma=GAMMA, double=False)

    plain, written = Plain(actor.network), ("action", "action_value", "chosen_action_value")
    action, values, chosen = (("agents", key) for key in written)
    theirs = QMixerLoss(
        TensorDictSequential(
            Keyed(plain, [("agents", "observation")], [values]),
            rl.QValueModule("categorical", values, out_keys=[action, values, chosen]),
        ),
        Keyed(their_mixer, [chosen, "state"], ["chosen_action_value"]),
        action_space="categorical",
    )
    theirs.make_value_estimator(gamma=GAMMA)
    lag(ours, theirs.target_local_value_network_params, theirs.target_mixer_network_params)
    flat = TensorDict(data.to_dict(), data.shape).reshape(-1)
    flat[keys.NEXT, keys.REWARD] = flat[keys.NEXT, "agents", keys.REWARD].mean(-2)
    assert_same_loss(ours(data)["loss_q"], actor.network, theirs(flat)["loss"], plain)
