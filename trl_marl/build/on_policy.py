"""The critics, losses and actor step of the on-policy family."""

from collections.abc import Callable, Sequence

from tensordict.nn import TensorDictModuleBase

from trl_marl.build.policies import architecture, critic_scopes, descent, placed
from trl_marl.config import Config
from trl_marl.learners import Descent, TrustRegion
from trl_marl.losses import PolicyGradientLoss, ValueLoss
from trl_marl.modules import TeamPolicy, ValueCritic
from trl_marl.team import Roster


def value_critics(config: Config, roster: Roster, policy: TeamPolicy) -> list[ValueCritic]:
    """A critic for each trained group, or for each team if it has one value from one input.

    Each writes ``(group, "state_value")``, ``[..., n, 1]``.

    Args:
        config: ``algo.critic_input`` and ``critic_output``, and the critic's part of ``model``.
        roster: the task's groups.
        policy: says which groups are trained.
    """
    algo, shape = config.algo, architecture(config, critic=True)
    return [
        placed(config, ValueCritic(roster, groups, algo.critic_input, algo.critic_output, shape))
        for groups in critic_scopes(config, roster, policy)
    ]


def value_losses(
    config: Config, roster: Roster, critics: Sequence[TensorDictModuleBase]
) -> list[ValueLoss]:
    """A ``ValueLoss`` for each critic.

    Args:
        config: ``algo`` gives the discount, GAE's lambda and the form of the loss.
        roster: the task's groups.
        critics: from ``value_critics``, or modules that write ``(group, "state_value")``.
    """
    algo = config.algo
    return [
        ValueLoss(
            critic,
            roster,
            payoff=algo.critic_output,
            gamma=algo.gamma,
            gae_lambda=algo.gae_lambda,
            clip=algo.value_clip,
            huber=algo.huber,
            normalise=algo.normalise_values,
            scale_free=algo.scale_free_values,
        ).to(config.device)
        for critic in critics
    ]


def policy_gradient_losses(
    config: Config, policy: TeamPolicy, loss: Callable[..., PolicyGradientLoss] = PolicyGradientLoss
) -> list[PolicyGradientLoss]:
    """A loss for each trained group.

    Args:
        config: ``algo`` gives the clip, the entropy bonus and the masks.
        policy: of all groups.
        loss: your subclass of ``PolicyGradientLoss``; use ``partial`` for its own arguments.
    """
    algo = config.algo
    return [
        loss(
            member,
            clip=algo.clip,
            entropy_coeff=algo.entropy,
            aggregation=algo.aggregation,
            active_masks=algo.active_masks,
        ).to(config.device)
        for member in policy.trained.values()
    ]


def actor_step(config: Config) -> Descent | TrustRegion:
    """How on-policy actors move: the ``actor`` of an ``OnPolicyLearner``.

    Args:
        config: ``algo.max_kl`` gives a trust region, with the ``cg_*`` and ``line_search_*``
            settings. Without it the result is Adam from ``algo.lr``.
    """
    algo = config.algo
    if algo.max_kl is None:
        return descent(config, algo.lr)
    return TrustRegion(
        max_kl=algo.max_kl,
        damping=algo.cg_damping,
        iterations=algo.cg_iterations,
        trials=algo.line_search_trials,
        backtrack=algo.line_search_backtrack,
        accept=algo.line_search_accept,
    )
