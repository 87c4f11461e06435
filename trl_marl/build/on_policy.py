"""The critics, losses and actor step of the on-policy family."""

from collections.abc import Callable, Sequence
from typing import Any

from tensordict.nn import TensorDictModuleBase

from trl_marl import keys
from trl_marl.build.policies import architecture, critic_scopes, descent, of_critic, placed
from trl_marl.config import Config
from trl_marl.errors import UsageError
from trl_marl.learners import Descent, TrustRegion
from trl_marl.losses import CounterfactualLoss, PolicyGradientLoss, ValueLoss
from trl_marl.modules import CounterfactualCritic, TeamPolicy, ValueCritic
from trl_marl.team import Roster


def value_critics(config: Config, roster: Roster, policy: TeamPolicy) -> list[TensorDictModuleBase]:
    """A critic for each trained group, or for each team if it has one value from one input.

    Each writes ``(group, "state_value")``, ``[..., n, 1]``. Under ``algo.critic=counterfactual``
    they are COMA's, one for each trained group.

    Args:
        config: ``algo.critic_input`` and ``critic_output``, and the critic's part of ``model``.
        roster: the task's groups.
        policy: says which groups are trained.
    """
    scopes = critic_scopes(config, roster, policy)
    if config.algo.critic == "counterfactual":
        scopes = [(name,) for name in policy.trained]
    return [_value_critic(of_critic(config, groups), roster, groups) for groups in scopes]


def _value_critic(config: Config, roster: Roster, groups: Sequence[str]) -> TensorDictModuleBase:
    algo, shape = config.algo, architecture(config, critic=True)
    if algo.critic == "counterfactual":
        return placed(config, CounterfactualCritic(roster, groups[0], algo.critic_input, shape))
    return placed(config, ValueCritic(roster, groups, algo.critic_input, algo.critic_output, shape))


def value_losses(
    config: Config,
    roster: Roster,
    critics: Sequence[TensorDictModuleBase],
    policy: TeamPolicy | None = None,
) -> list[ValueLoss]:
    """A ``ValueLoss`` for each critic, or a ``CounterfactualLoss`` if it gives ``choice_values``.

    Args:
        config: ``algo`` gives the discount, the kind of return and the form of the loss.
        roster: the task's groups.
        critics: from ``value_critics``, or modules that write ``(group, "state_value")``.
        policy: of all groups; only COMA's losses need it.
    """
    algo, losses = config.algo, []
    options = {
        "payoff": algo.critic_output,
        "gamma": algo.gamma,
        "gae_lambda": algo.gae_lambda,
        "n_step": algo.n_step,
        "clip": algo.value_clip,
        "huber": algo.huber,
        "normalise": algo.normalise_values,
        "scale_free": algo.scale_free_values,
        "popart": algo.popart,
        "tau": getattr(algo, "critic_tau", None),
    }
    for critic in list[Any](critics):
        if not any(key[-1] == keys.CHOICE_VALUES for key in getattr(critic, "out_keys", ())):
            losses.append(ValueLoss(critic, roster, **options))
        elif policy is None:
            raise UsageError("COMA needs build.value_losses(config, roster, critics, policy).")
        else:
            losses.append(CounterfactualLoss(critic, policy, **options))
    return [loss.to(config.device) for loss in losses]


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
