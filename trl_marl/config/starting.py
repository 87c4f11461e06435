"""Apply ``init_from`` and ``frozen`` to a policy, whoever built it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from trl_marl.config.schema import Config
from trl_marl.config.text import read_yaml
from trl_marl.errors import UsageError
from trl_marl.run.checkpoints import Checkpoints
from trl_marl.run.folder import CONFIG
from trl_marl.run.policies import locate
from trl_marl.run.warm_start import warm_start


def has_checkpoint(config: Config) -> bool:
    """Whether the run goes on from a checkpoint of its own."""
    return config.resuming and bool(Checkpoints(Path(str(config.out))).newest_first())


def actor_shape_of(start: str) -> dict[str, Any]:
    """Those ``model`` settings of a run that its weights need, and that our presets may set."""
    try:
        model = read_yaml(locate(start)[0] / CONFIG).get("model", {})
    except UsageError:  # Taking the weights says so, if they are still needed.
        return {}
    return {k: model[k] for k in ("hidden", "agent_ids", "normalise_observations") if k in model}


def start_from_run(config: Config, policy: nn.Module) -> bool:
    """Apply ``init_from`` once. A checkpoint holds the weights, so resuming needs no other run."""
    own = {name: x.init_from for name, x in config.groups.items() if x.init_from}
    if not (config.init_from or own) or getattr(policy, "warm_started", False):
        return False
    if has_checkpoint(config) or (config.rehearsing and config.resuming):
        return False
    others = [name for name in getattr(policy, "groups", ()) if name not in own]
    if config.init_from and (others or not own):
        warm_start(policy, config.init_from, others)
    for name, run in own.items():
        warm_start(policy, run, [name])
    vars(policy)["warm_started"] = True
    return True


def is_from_config(policy: Any) -> bool:
    """Whether ``model`` describes all its actors."""
    members = getattr(policy, "policies", {}).values()
    return bool(members) and all(getattr(each, "from_config", False) for each in members)


def start_policy(config: Config, policy: Any, parts: Iterable[Any]) -> None:
    """Hold a policy that a recipe built by hand to the config, as ``build.policy`` would have.

    Args:
        config: gives ``init_from``, ``frozen`` and the user's networks.
        policy: what is about to be trained.
        parts: the learners, whose target networks take the new weights too.
    """
    for setting in (setting for model in config.models for setting in model.unbuilt):
        raise UsageError(
            f"model.{setting} has no effect, because the recipe builds that network itself. Leave "
            "it out, or take the network from `build` in the recipe."
        )
    members = getattr(policy, "policies", {})
    if any(model != config.model for model in config.models) and not is_from_config(policy):
        raise UsageError(
            "groups.GROUP.model has no effect, because the recipe builds its own policy. Leave it "
            "out, or take the policy from build.policy."
        )
    if not all(name in members and members[name].frozen for name in config.frozen):
        raise UsageError(
            "frozen has no effect, because the recipe builds its own policy. Call "
            "policy.freeze(config.frozen) there, and give losses only to policy.trained."
        )
    if not start_from_run(config, policy):
        return
    held = (module for part in parts if isinstance(part, nn.Module) for module in part.modules())
    for loss in [m for m in list[Any](held) if hasattr(type(m), "target_pairs")]:
        for online, target in loss.target_pairs():
            target.load_state_dict(online.state_dict())
