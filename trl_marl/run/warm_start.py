"""Start a run's policy from the weights of another run."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_marl.errors import UsageError, blamed
from trl_marl.modules.transfer import TrainedActor, load_actor
from trl_marl.run.policies import read_policy
from trl_marl.team import Group

logger = logging.getLogger(__name__)


def warm_start(policy: Any, run: str, groups: Sequence[str] = ()) -> None:
    """Give each of ``groups``, or of all, the actor and normaliser of its namesake in ``run``.

    Only weights are read, so none of that run's code is imported.
    """
    saved = read_policy(Path(run).expanduser())
    if not hasattr(policy, "policies"):  # Any other TensorDict module is taken whole.
        with blamed(f"The recipe's policy cannot start from {run}"):
            policy.load_state_dict(saved["weights"])
        return
    source = _trained_actors(saved, list(policy.groups))
    shared = [name for name in groups or policy.groups if name in source]
    for name in groups or policy.groups:
        if name not in shared and (not shared or policy[name].frozen):
            raise UsageError(
                f"init_from={run} has no group '{name}', only {list(source)}. "
                "Start from a run of the same task."
            )
        if name not in shared:
            logger.info("Group '%s' is not in %s, so it starts untrained.", name, run)
    for name in shared:
        load_actor(policy[name], source[name], f"Group '{name}' cannot start from {run}")
    logger.info("Starting %s from the weights of %s", ", ".join(shared), run)


def _trained_actors(saved: Mapping[str, Any], names: list[str]) -> dict[str, TrainedActor]:
    """By group. A format-1 file of a recipe's own actor names none, so those go in order."""
    actors = {}
    for index, entry in enumerate(saved["description"] or saved["groups"] or [{}] * len(names)):
        if entry.get("actor", {}).get("kind") == "script":
            continue
        group = Group.from_description(entry["group"]) if entry else None
        prefix = f"members.{index}.actor."
        weights = {
            name.removeprefix(prefix): value
            for name, value in saved["weights"].items()
            if name.startswith(prefix)
        }
        actors[group.name if group else names[index]] = TrainedActor(
            group, entry.get("actor"), weights
        )
    return actors
