"""Start a run's policy from the weights of another run."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from trl_marl.config import Config
from trl_marl.errors import UsageError
from trl_marl.modules import TeamPolicy
from trl_marl.modules.policies import Policy
from trl_marl.run.checkpoints import Checkpoints
from trl_marl.run.saved import load_policy

logger = logging.getLogger(__name__)


def warm_start(config: Config, policy: TeamPolicy) -> None:
    """Give each group the actor and normaliser of its namesake in the run ``config.init_from``.

    Critics and optimisers start afresh. Once a run has a checkpoint, that holds its weights, so
    resuming does not need the other run.
    """
    if config.resuming and Checkpoints(Path(str(config.out))).newest_first():
        return
    run = str(config.init_from)
    source = load_policy(run)
    shared = [name for name in policy.groups if name in source.groups]
    for name in policy.groups:
        if name not in shared and (not shared or name in config.frozen):
            raise UsageError(
                f"init_from={run} has no group '{name}', only {list(source.groups)}. "
                "Start from a run of the same task."
            )
        if name not in shared:
            logger.info("Group '%s' is not in %s, so it starts untrained.", name, run)
    for name in shared:
        _check_fit(source[name], policy[name], f"Group '{name}' cannot start from {run}")
        _copy_actor(source[name], policy[name])
    logger.info("Starting %s from the weights of %s", ", ".join(shared), run)


def _check_fit(old: Policy, new: Policy, refusal: str) -> None:
    if not hasattr(new.actor, "describe"):
        raise UsageError(f"{refusal}: its actor is a module of your own. Load it in your recipe.")
    before, now = _traits(old), _traits(new)
    for (trait, advice), value in now.items():
        if before[trait, advice] != value:
            raise UsageError(
                f"{refusal}: {trait} is {value} here, but {before[trait, advice]} there. {advice}"
            )
    if old.copies > 1 and new.copies == 1:
        raise UsageError(f"{refusal}, whose agents have separate weights. Turn off sharing.")


def _traits(policy: Policy) -> dict[tuple[str, str], Any]:
    """All that gives the weights their shapes and meaning, each with the fix for a mismatch."""
    group, actor = policy.group, policy.actor
    architecture = asdict(actor.architecture)
    del architecture["share_params"]
    same_task = "Each agent must observe and do the same things in both tasks."
    same_model = "Use the model settings in that run's config.yaml."
    traits = {
        ("the observation size", same_task): group.observation_size,
        ("the list of observation fields", same_task): list(group.observation_fields),
        ("the action space", f"{same_task} Check `actions`."): group.action,
        ("the actor's output", "Use an algorithm of the same family."): actor.output,
    }
    for name, value in architecture.items():
        listed = list(value) if isinstance(value, tuple) else value
        traits[f"the model's '{name}'", same_model] = listed
    ids = group.size if actor.network.agent_ids else 0
    traits["the number of agent ids", "Train both runs with model.agent_ids=false."] = ids
    return traits


@torch.no_grad()
def _copy_actor(old: Policy, new: Policy) -> None:
    weights = old.actor.state_dict()
    # Every parameter has one slice per set of weights. Further agents take the old ones in turn.
    donors = torch.arange(new.copies) % old.copies
    for name, _ in old.actor.named_parameters():
        weights[name] = weights[name][donors]
    new.actor.load_state_dict(weights)
