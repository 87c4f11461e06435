"""The on-policy family: IPPO, MAPPO, A2C, COMA and the methods whose agents take turns."""

from typing import TYPE_CHECKING

from trl_marl.config import rules
from trl_marl.config.algo import OnPolicyConfig, PolicyGradientConfig
from trl_marl.config.family import ALL_KINDS, DISCRETE_KINDS, Family
from trl_marl.config.rules import Problems, unused
from trl_marl.config.schema import Config

if TYPE_CHECKING:  # Reading a config needs no torch.
    from trl_marl.config.family import OutputAndHead
    from trl_marl.team import Group, Roster

_LISTS_CHOICES = "Its baseline is a sum over an agent's choices."


def _rules(config: Config) -> Problems:
    algo = config.algo
    yield from rules.critics(config, mixed=algo.critic == "counterfactual")
    yield from rules.policy_gradient(config)
    if algo.critic == "counterfactual":
        yield from _counterfactual(config, algo)
    if algo.critic_tau is not None and config.model.critics_memory:
        yield "The target critic of algo.critic_tau keeps no memory. Set model.critic_memory=0."
    if algo.max_kl is None:
        search = "line_search_trials line_search_backtrack line_search_accept"
        yield from unused(config, f"cg_iterations cg_damping {search}", "without algo.max_kl")
    else:
        yield from unused(config, "lr", "on a trust-region step, whose size is algo.max_kl")
        if algo.critic_epochs is not None:
            yield from unused(config, "epochs", "beside algo.max_kl and algo.critic_epochs")
        if algo.order == "simultaneous" and not config.model.share_params:
            yield "Separate actors each need a trust region of their own. Set algo.order=random."
        if algo.clip is not None or algo.entropy:
            yield "A trust region has no clip or entropy. Set algo.clip=null algo.entropy=0."
    if algo.order != "simultaneous" and algo.critic_input == "local":
        yield rules.SEQUENTIAL_NEEDS_CENTRAL


def _counterfactual(config: Config, algo: OnPolicyConfig) -> Problems:
    yield from unused(config, "critic_encoder_type", "on a critic that reads flat rows", "model")
    if (algo.critic_output, algo.aggregation) != ("team", "each"):
        yield (
            "A counterfactual critic gives the team's advantage for each component of an action. "
            "Set algo.critic_output=team algo.aggregation=each."
        )


def task_rules(config: Config, roster: "Roster") -> Problems:
    return rules.unused_by_actions(config, roster, continuous="log_std", discrete="")


def actor(algo: PolicyGradientConfig, group: "Group") -> "OutputAndHead":
    from trl_marl.modules import CategoricalHead, GaussianHead

    if group.action.continuous:
        return "gaussian", GaussianHead(group)
    return "logits", CategoricalHead(group)


def _updates(algo: OnPolicyConfig) -> int:
    actor_epochs = algo.epochs if algo.max_kl is None else 0
    return algo.minibatches * (actor_epochs + (algo.critic_epochs or algo.epochs))


FAMILY = Family(
    config=OnPolicyConfig,
    recipe="trl_marl.recipes.on_policy:train",
    actor=actor,
    action_kinds=lambda algo: ALL_KINDS if algo.critic == "value" else DISCRETE_KINDS,
    rules=_rules,
    task_rules=task_rules,
    updates=_updates,
    reads_state=rules.critic_reads_state,
    own_returns=lambda algo: algo.critic_output == "agent",
    critic=lambda algo: rules.describe_critic(algo) if algo.critic == "value" else algo.critic,
    gaps=lambda algo: {"continuous": _LISTS_CHOICES} if algo.critic != "value" else {},
)
