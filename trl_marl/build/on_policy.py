"""The critics, losses and actor step of the on-policy family."""

from collections.abc import Sequence

from tensordict.nn import TensorDictModuleBase

from trl_marl.build.policies import architecture, critic_scopes, descent, placed
from trl_marl.config import Config
from trl_marl.learners import Descent, TrustRegion
from trl_marl.losses import PolicyGradientLoss, ValueLoss
from trl_marl.modules import TeamPolicy, ValueCritic
from trl_marl.team import Roster


def value_critics(config: Config, roster: Roster, policy: TeamPolicy) -> list[ValueCritic]:
    algo, shape = config.algo, architecture(config, critic=True)
    return [
        placed(config, ValueCritic(roster, groups, algo.critic_input, algo.critic_output, shape))
        for groups in critic_scopes(config, roster, policy)
    ]


def value_losses(
    config: Config, roster: Roster, critics: Sequence[TensorDictModuleBase]
) -> list[ValueLoss]:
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
        ).to(config.device)
        for critic in critics
    ]


def policy_gradient_losses(config: Config, policy: TeamPolicy) -> list[PolicyGradientLoss]:
    algo = config.algo
    return [
        PolicyGradientLoss(
            member,
            clip=algo.clip,
            entropy_coeff=algo.entropy,
            aggregation=algo.aggregation,
            active_masks=algo.active_masks,
        )
        for member in policy.trained.values()
    ]


def actor_step(config: Config) -> Descent | TrustRegion:
    """A trust region if ``algo.max_kl`` is set, else Adam."""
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
