"""The critics and losses of the off-policy actor-critic family."""

import math
from collections.abc import Callable, Sequence

from trl_marl.build.buffers import sequence_n_step
from trl_marl.build.policies import architecture, critic_scopes, of_critic, placed
from trl_marl.config import Config
from trl_marl.config.families.off_policy import chosen_estimator
from trl_marl.functional.ranks import world_size
from trl_marl.losses import ActorLoss, CriticLoss, NextActions, RegressionLoss, Temperature
from trl_marl.losses.actor import CriticGuidedLoss
from trl_marl.modules import (
    AnnealedGumbel,
    GappedStraightThrough,
    GradientEstimator,
    GumbelRao,
    MixedCritic,
    QCritic,
    QMixer,
    StraightThroughGumbel,
    SumMixer,
    TableCritic,
    TeamPolicy,
    View,
)
from trl_marl.modules.encoders.mixer_state import state_encoder
from trl_marl.modules.q_critics import ActionCritic
from trl_marl.team import Roster


def q_critics(config: Config, roster: Roster, policy: TeamPolicy) -> list[ActionCritic]:
    """An action-value critic for each trained group, or for each team that has one value.

    Args:
        config: ``algo.critic`` and its input, output and twins, and the critic's part of ``model``.
        roster: the task's groups.
        policy: says which groups are trained.
    """
    scopes = ((of_critic(config, x), x) for x in critic_scopes(config, roster, policy))
    return [placed(own, _q_critic(own, roster, groups)) for own, groups in scopes]


def _q_critic(config: Config, roster: Roster, groups: Sequence[str]) -> ActionCritic:
    algo, shape = config.algo, architecture(config, critic=True)
    if algo.critic == "network":
        return QCritic(roster, groups, algo.critic_input, algo.critic_output, shape, algo.twins)
    if algo.critic == "table":
        return TableCritic(roster, groups, algo.critic_input, shape, algo.twins)
    utilities = [QCritic(roster, [name], "local", "agent", shape, algo.twins) for name in groups]
    view = View(roster, groups[0], algo.critic_input, shape.normalise_observations)
    if algo.mixer == "sum":
        return MixedCritic(utilities, SumMixer(), view)
    agents = sum(roster[name].size for name in groups)
    encoder, monotone = state_encoder(view, shape), algo.mixer == "qmix"
    mixer = QMixer(agents, (encoder or view).size, algo.mixer_width, algo.hypernetwork, monotone)
    mixer.state_encoder = encoder
    return MixedCritic(utilities, mixer, view)


def estimator(config: Config) -> GradientEstimator | None:
    """The gradient estimator for discrete actions; None is the exact sum over choices.

    Args:
        config: ``algo.estimator`` names it, and the settings named after it shape it.
    """
    algo = config.algo
    match chosen_estimator(algo):
        case "stgs":
            return StraightThroughGumbel(algo.estimator_temperature)
        case "tags":
            period = algo.tags_updates or _updates_in_run(config)
            return AnnealedGumbel(period, algo.tags_start, algo.tags_end)
        case "grmck":
            return GumbelRao(algo.estimator_temperature, algo.grmck_samples)
        case "gst":
            return GappedStraightThrough(algo.estimator_temperature, algo.gst_gap)
    return None


def head_start(config: Config) -> int:
    """The updates that critics take before actors move: ``ActorCriticLearner``'s ``head_start``.

    Args:
        config: ``algo.critic_head_start``; ``auto`` is a twentieth of the run's, and at most 500.
    """
    given = config.algo.critic_head_start
    return min(max(_updates_in_run(config), 0) // 20, 500) if given == "auto" else given


def _updates_in_run(config: Config) -> int:
    algo, batch = config.algo, config.num_envs * config.algo.steps * world_size()
    idle = max(math.ceil(algo.warm_up / batch) - 1, 0)
    return (math.ceil(config.frames / batch) - idle) * algo.updates


def _temperature(config: Config, copies: int) -> Temperature | None:
    algo = config.algo
    if algo.actor != "soft":
        return None
    return Temperature(
        algo.temperature,
        learned=algo.learn_temperature,
        copies=copies,
        continuous_target=algo.continuous_entropy,
        discrete_target=algo.discrete_entropy,
    )


def actor_losses(
    config: Config,
    policy: TeamPolicy,
    critics: Sequence[ActionCritic],
    estimator: GradientEstimator | None,
    loss: Callable[..., CriticGuidedLoss] | None = None,
) -> list[CriticGuidedLoss]:
    """An ``ActorLoss`` for each trained group, or a ``RegressionLoss`` if ``algo.actor`` says so.

    Args:
        config: ``algo`` gives the team-mates' actions, the temperature and the regularisers.
        policy: of all groups.
        critics: from ``q_critics``; each group takes the one that serves it.
        estimator: for discrete actions; None scores every choice.
        loss: your subclass of that loss; use ``partial`` for its own arguments.
    """
    algo, losses = config.algo, list[CriticGuidedLoss]()
    for name, member in policy.trained.items():
        critic = next(critic for critic in critics if name in critic.groups)
        continuous = member.group.action.continuous
        if algo.actor == "regression":
            losses.append((loss or RegressionLoss)(member, critic, fit=algo.fit))
            continue
        built = (loss or ActorLoss)(
            member,
            critic,
            teammates=algo.teammates,
            temperature=_temperature(config, member.copies),
            estimator=None if continuous else estimator,
            regulariser=algo.action_regulariser if continuous else algo.logit_regulariser,
            saturation=algo.saturation_penalty if algo.actor == "deterministic" else 0.0,
        )
        losses.append(built)
    return [each.to(config.device) for each in losses]


def critic_losses(
    config: Config,
    policy: TeamPolicy,
    critics: Sequence[ActionCritic],
    actor_losses: Sequence[CriticGuidedLoss],
    loss: Callable[..., CriticLoss] = CriticLoss,
) -> list[CriticLoss]:
    """A ``CriticLoss`` for each critic, all bootstrapping from the same next actions.

    Args:
        config: ``algo`` gives the discount, the target actions and the entropy in the target.
        policy: of all groups.
        critics: from ``q_critics``.
        actor_losses: whose temperatures the targets use.
        loss: your subclass of ``CriticLoss``; use ``partial`` for its own arguments.
    """
    algo = config.algo
    next_actions = NextActions(
        policy,
        lagged=algo.actor != "soft",
        smoothing=algo.smoothing if algo.actor == "deterministic" else 0.0,
        smoothing_clip=algo.smoothing_clip,
        discrete=algo.target_action,
    )
    own = {each.group.name: each.temperature for each in actor_losses if each.temperature}
    return [
        loss(
            critic,
            next_actions,
            gamma=algo.gamma,
            n_step=sequence_n_step(config, policy),
            huber=algo.huber,
            temperatures=own,
            joint_temperature=_temperature(config, 1) if algo.joint_entropy else None,
        ).to(config.device)
        for critic in critics
    ]
