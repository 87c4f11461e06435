"""The Multi-Agent Transformer, and MAT-Dec."""

from typing import TYPE_CHECKING

from trl_marl.config import rules
from trl_marl.config.algo import MatConfig
from trl_marl.config.by_group import of_group
from trl_marl.config.families import on_policy
from trl_marl.config.family import Family
from trl_marl.config.rules import Problems, unused
from trl_marl.config.schema import Config

if TYPE_CHECKING:  # Reading a config needs no torch.
    from trl_marl.team import Roster

_GAPS = {
    "memory": "Its sequence runs over the agents of one step, and not over time.",
    "separate": "One transformer serves the whole team.",
}
_OF_CRITICS = "critic_hidden critic_encoder_type critic_memory_type critic_network critic_kwargs"


def _rules(config: Config) -> Problems:
    algo, model = config.algo, config.model
    yield from rules.policy_gradient(config)
    if algo.critic_output == "agent":
        yield from rules.own_returns(config)
    if algo.width % algo.heads:
        yield f"algo.heads={algo.heads} must divide algo.width={algo.width}."
    if model.critic_memory or not model.critic_share_params:
        yield (
            "MAT's critic is one transformer without memory. Set model.critic_memory=0 "
            "model.critic_share_params=true."
        )
    if not algo.decoder:
        return
    yield from unused(config, _OF_CRITICS, "on MAT, whose critic is its actor's encoder", "model")
    yield from unused(config, "log_std", "on MAT, whose deviation starts at 0.37")
    if model.memory or model.previous_action:
        yield f"MAT has no memory or previous action. {_GAPS['memory']} algo=mat_dec takes both."
    if not model.share_params:
        yield f"MAT has no separate weights. {_GAPS['separate']} algo=mat_dec takes them."


def _task_rules(config: Config, roster: "Roster") -> Problems:
    yield from on_policy.task_rules(config, roster)
    for team in roster.teams if config.algo.decoder else ():
        if 0 < len(set(team) & set(config.frozen)) < len(team):
            yield f"The groups {list(team)} share one transformer. Freeze all of them, or none."
        if any(of_group(config, name).model != of_group(config, team[0]).model for name in team):
            yield f"The groups {list(team)} share one transformer. Give them the same model."


FAMILY = Family(
    config=MatConfig,
    recipe="trl_marl.recipes.mat:train",
    actor=on_policy.actor,
    rules=_rules,
    task_rules=_task_rules,
    updates=lambda algo: algo.epochs * algo.minibatches,
    reads_state=lambda algo: False,
    own_returns=lambda algo: algo.critic_output == "agent",
    critic=lambda algo: "transformer over agents",
    gaps=lambda algo: _GAPS if algo.decoder else {},
)
