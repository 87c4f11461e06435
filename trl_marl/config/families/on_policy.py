"""The on-policy family: IPPO, MAPPO and the methods whose agents take turns."""

from typing import TYPE_CHECKING

from trl_marl.config import rules
from trl_marl.config.algo import OnPolicyConfig
from trl_marl.config.family import Family
from trl_marl.config.rules import Problems, unused
from trl_marl.config.schema import Config

if TYPE_CHECKING:  # Reading a config needs no torch.
    from trl_marl.config.family import OutputAndHead
    from trl_marl.team import Group, Roster


def _rules(config: Config) -> Problems:
    algo = config.algo
    yield from rules.critics(config)
    length = (algo.chunk_length or algo.steps) if config.model.recurrent else 1
    if config.model.recurrent is False:
        yield from unused(config, "chunk_length", "without model=gru")
    if algo.steps % length:
        yield f"algo.chunk_length={length} must divide algo.steps={algo.steps}."
    elif algo.minibatches > (pieces := config.num_envs * algo.steps // length):
        yield (
            f"algo.minibatches={algo.minibatches} is more than the {pieces} "
            f"{'frames' if length == 1 else 'chunks'} of a batch. Lower it, or raise num_envs."
        )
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


def _task_rules(config: Config, roster: "Roster") -> Problems:
    return rules.unused_by_actions(config, roster, continuous="log_std", discrete="")


def _actor(algo: OnPolicyConfig, group: "Group") -> "OutputAndHead":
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
    actor=_actor,
    rules=_rules,
    task_rules=_task_rules,
    updates=_updates,
    reads_state=rules.critic_reads_state,
    own_returns=lambda algo: algo.critic_output == "agent",
    critic=rules.describe_critic,
)
