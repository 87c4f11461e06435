"""The policy of a config, and the settings that its networks and optimisers share."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from trl_marl.config import Config
from trl_marl.config.by_group import of_group
from trl_marl.config.convert import to_data
from trl_marl.config.families import family_of
from trl_marl.config.model import ModelConfig
from trl_marl.config.rules import has_auto_steps, has_per_agent_input
from trl_marl.config.starting import start_from_run
from trl_marl.errors import UsageError
from trl_marl.learners import Descent
from trl_marl.modules import Actor, Architecture, Policy, TeamPolicy
from trl_marl.network_settings import SECTIONS_OF
from trl_marl.team import Group, Roster

logger = logging.getLogger(__name__)

Module = TypeVar("Module", bound=nn.Module)


def architecture(config: Config, critic: bool = False) -> Architecture:
    """The actors' network in ``config.model``, or the critics'."""
    model = config.model
    chosen = Architecture(
        share_params=model.critic_share_params if critic else model.share_params,
        agent_ids=model.agent_ids,
        previous_action=model.previous_action,
        normalise_observations=model.normalise_observations,
        observation=model.observation,
        observation_of=model.observation_of,
    )
    if network := model.critic_network if critic else model.network:
        return replace(
            chosen, network=network, kwargs=model.critic_kwargs if critic else model.kwargs
        )
    hidden = model.critic_hidden if critic and model.critic_hidden is not None else model.hidden
    encoder_type = model.critics_encoder if critic else model.encoder_type
    return replace(
        chosen,
        hidden=hidden,
        activation=model.activation,
        memory=model.critics_memory if critic else model.memory,
        encoder=model.encoder,
        encoder_type=encoder_type,
        layer_norm=model.layer_norm,
        input_layer_norm=model.input_layer_norm,
        memory_type=(model.critic_memory_type if critic else None) or model.memory_type,
        **{name: getattr(model, name) for name in SECTIONS_OF[encoder_type]},
    )


def of_critic(config: Config, groups: Sequence[str]) -> Config:
    """The config whose ``model`` shapes a critic or mixer of these groups: that of the first."""
    first, *others = (of_group(config, name) for name in groups)
    for name, other in zip(groups[1:], others, strict=True):
        for key in (key for key in to_data(other.model) if key.startswith("critic_")):
            if getattr(other.model, key) not in (
                getattr(x, key) for x in (first.model, ModelConfig())
            ):
                raise UsageError(
                    f"groups.{name}.model.{key} has no effect, since the team's one critic follows "
                    f"the model of '{groups[0]}'. Set it there."
                )
        if other.model.critic_network:  # It is the first's, and is built there.
            other.model.has_memory.setdefault("critic_network", False)
    return first


def placed(config: Config, module: Module) -> Module:
    """The module on the run's device, and in its precision. The config learns of its memory."""
    for part in list[Any](module.modules()):
        if config.bfloat16 and hasattr(type(part), "use_bfloat16"):
            part.use_bfloat16()
    _note_networks(config, module.modules())
    return module.to(config.device)


def _note_networks(config: Config, modules: Iterable[Any]) -> None:
    has_memory = config.model.has_memory
    for part in modules:
        if getattr(type(part), "takes_spec", False):
            setting = "network" if part.spec.role == "actor" else "critic_network"
            has_memory[setting] = has_memory.get(setting, False) or bool(part.memory_shape)


def descent(config: Config, lr: float) -> Descent:
    """How a learner descends.

    Args:
        config: ``algo`` gives ``optimiser``, ``final_lr``, ``max_grad_norm`` and ``adam_eps``.
        lr: the first learning rate, such as ``config.algo.critic_lr``.
    """
    algo = config.algo
    others = {"rmsprop": torch.optim.RMSprop, "radam": torch.optim.RAdam}
    rule = (
        partial(others[algo.optimiser], eps=algo.adam_eps) if algo.optimiser != "adam" else "adam"
    )
    return Descent(lr, algo.final_lr, algo.max_grad_norm, rule, algo.adam_eps)  # type: ignore[arg-type]


def policy(config: Config, roster: Roster) -> TeamPolicy:
    """An actor and a head for each group, started from ``init_from`` and ``frozen`` as asked.

    The policy reads ``(group, "observation")``, ``[..., n, F]``, and writes ``(group, "action")``.

    Args:
        config: ``model`` gives the network, and ``algo`` the head.
        roster: the task's groups, from ``build.task``.
    """
    for group in roster.values():
        _note_missing_sets(architecture(of_group(config, group.name)), group)
    return started(config, [group_policy(config, group) for group in roster.values()])


def group_policy(config: Config, group: Group) -> Policy:
    """A new actor of ``config.model``, with the head of the algorithm's family."""
    output, head = family_of(config.algo).actor(config.algo, group)
    if has_auto_steps(config.algo) and (mark := getattr(head, "mark_exploration", None)):
        mark()
    has_log_std = output == "gaussian" and hasattr(config.algo, "log_std")
    options = {"log_std": config.algo.log_std} if has_log_std else {}
    return Policy(Actor(group, output, architecture(of_group(config, group.name)), **options), head)


def started(config: Config, members: Sequence[Policy]) -> TeamPolicy:
    """The policy of these members, placed, and with ``init_from`` and ``frozen`` applied."""
    team = TeamPolicy(placed(of_group(config, x.group.name), x) for x in members)
    team.freeze(config.frozen)
    for member in members:
        member.from_config = True
    start_from_run(config, team)
    return team


def _note_missing_sets(chosen: Architecture, group: Group) -> None:
    if chosen.encoder_type == "deepsets" and not chosen.structure(group).entities:
        logger.info(
            "Group '%s' observes no list of entities, so its actor has nothing to pool. For a flat "
            "observation, see model.observation.entities.",
            group.name,
        )


def trained_teams(roster: Roster, policy: TeamPolicy) -> list[tuple[str, ...]]:
    return [team for team in roster.teams if any(name in policy.trained for name in team)]


def critic_scopes(config: Config, roster: Roster, policy: TeamPolicy) -> list[tuple[str, ...]]:
    """The groups of each critic: a team for a team's value of one input, else a single group."""
    if config.algo.critic_output == "team" and not has_per_agent_input(config.algo):
        return trained_teams(roster, policy)
    return [(name,) for name in policy.trained]
