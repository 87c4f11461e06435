"""The policy of a config, and the settings that its networks and optimisers share."""

from dataclasses import fields, replace
from typing import TypeVar

from torch import nn

from trl_marl.build.warm_start import warm_start
from trl_marl.config import Config
from trl_marl.config.families import family_of
from trl_marl.learners import Descent
from trl_marl.modules import (
    Actor,
    Architecture,
    Policy,
    TeamPolicy,
)
from trl_marl.modules.networks import AgentNetwork
from trl_marl.modules.views import PER_AGENT_SOURCES
from trl_marl.team import Roster

Module = TypeVar("Module", bound=nn.Module)


def architecture(config: Config, critic: bool = False) -> Architecture:
    model = config.model
    actors = Architecture(**{f.name: getattr(model, f.name) for f in fields(Architecture)})
    if not critic:
        return actors
    hidden = model.hidden if model.critic_hidden is None else model.critic_hidden
    return replace(actors, hidden=hidden, share_params=model.critic_share_params)


def placed(config: Config, module: Module) -> Module:
    """The module on the run's device, and in its precision."""
    for part in module.modules():
        if config.bfloat16 and isinstance(part, AgentNetwork):
            part.use_bfloat16()
    return module.to(config.device)


def descent(config: Config, lr: float) -> Descent:
    algo = config.algo
    return Descent(lr, algo.final_lr, algo.max_grad_norm, eps=algo.adam_eps)


def policy(config: Config, roster: Roster) -> TeamPolicy:
    """An actor and a head for each group, started from ``init_from`` and ``frozen`` as asked."""
    members = []
    for group in roster.values():
        output, head = family_of(config.algo).actor(config.algo, group)
        has_log_std = output == "gaussian" and hasattr(config.algo, "log_std")
        options = {"log_std": config.algo.log_std} if has_log_std else {}
        members.append(Policy(Actor(group, output, architecture(config), **options), head))
    team = placed(config, TeamPolicy(members))
    team.freeze(config.frozen)
    if config.init_from:
        warm_start(config, team)
    return team


def trained_teams(roster: Roster, policy: TeamPolicy) -> list[tuple[str, ...]]:
    return [team for team in roster.teams if any(name in policy.trained for name in team)]


def critic_scopes(config: Config, roster: Roster, policy: TeamPolicy) -> list[tuple[str, ...]]:
    """The groups of each critic: a team for a team's value of one input, else a single group."""
    per_agent_input = config.algo.critic_input in PER_AGENT_SOURCES
    if config.algo.critic_output == "team" and not per_agent_input:
        return trained_teams(roster, policy)
    return [(name,) for name in policy.trained]
