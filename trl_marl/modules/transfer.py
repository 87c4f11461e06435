"""Put an actor's weights to work for another group, or say what does not fit."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.modules.policies import Policy, TeamPolicy
from trl_marl.modules.reading import unflatten_observation
from trl_marl.modules.weights import weight_slots
from trl_marl.network_settings import LAYOUTS
from trl_marl.team import Group, Roster

_REPLICA = re.compile(r"(?<=^network\.replicas\.)\d+")
_SAME_TASK = "Each agent must observe and do the same things in both tasks."
_SAME_SIZE = (
    f"{_SAME_TASK} Keep the size fixed, or describe what grows in model.observation.entities and "
    "use model=deepsets or attention. A network of your own whose weights do not depend on the "
    "size needs model.normalise_observations=false."
)


@dataclass(frozen=True)
class TrainedActor:
    """An actor as data.

    Args:
        group: whom it was trained for; None if that was not stored.
        description: ``Actor.describe()``; None for a recipe's own module.
        weights: its ``state_dict``.
    """

    group: Group | None
    description: Mapping[str, Any] | None
    weights: Mapping[str, Any]

    @property
    def copies(self) -> int:
        if self.group is None or self.description is None:
            return 1
        return 1 if self.description["architecture"]["share_params"] else self.group.size


@torch.no_grad()
def load_actor(policy: Policy, source: TrainedActor, refusal: str) -> None:
    """Give ``policy`` the source's weights and normaliser.

    Shared weights go to every agent, and separate ones are dealt out in turn. A ``UsageError``
    that starts with ``refusal`` says what does not fit.
    """
    before = _traits(source.group, source.description)
    for (trait, advice), value in _traits(policy.group, policy.describe_actor()).items():
        if before.get((trait, advice), value) != value:
            raise UsageError(
                f"{refusal}: {trait} is {value} here, but {before[trait, advice]} there. {advice}"
            )
    if source.copies > 1 and policy.copies == 1 and policy.group.size > 1:
        raise UsageError(f"{refusal}, whose agents have separate weights. Turn off sharing.")
    stacked = {id(s[0]) for s in weight_slots(policy.actor) if len(s) == 1 and s[0].ndim}
    deals = source.description is not None and max(policy.copies, source.copies) > 1
    replicas = 1 + max((int(m[0]) for m in map(_REPLICA.search, source.weights) if m), default=0)
    weights = {}
    for name, new in policy.actor.state_dict(keep_vars=True).items():
        old = source.weights.get(_REPLICA.sub(lambda m: str(int(m[0]) % replicas), name))
        if isinstance(new, Tensor):
            if old is None:
                raise UsageError(f"{refusal}, whose actor has no '{name}'. Use the same network.")
            if (
                deals
                and id(new) in stacked
                and (len(old), len(new)) == (source.copies, policy.copies)
            ):
                old = old[torch.arange(len(new)) % len(old)]
            _check_shape(name, old, new, source.group, policy.group, refusal)
        weights[name] = old
    known = {_REPLICA.sub("", name) for name in weights}
    if extra := [name for name in source.weights if _REPLICA.sub("", name) not in known]:
        raise UsageError(f"{refusal}, whose actor also has '{extra[0]}'. Use the same network.")
    policy.actor.load_state_dict(weights)


def _traits(group: Group | None, actor: Mapping[str, Any] | None) -> dict[tuple[str, str], Any]:
    """What is known to give the weights their meaning, each with the fix for a mismatch."""
    if group is None:
        return {}
    traits: dict[tuple[str, str], Any] = {}
    settings = dict(actor["architecture"]) if actor else {}
    # A user's network or an encoder of sets may take any size; then its weights' shapes decide.
    if actor and "encoder_type" in settings:
        names = [name for name, _ in group.observation_fields]
        traits["the list of observation fields' names", _SAME_TASK] = names
    elif actor and ("network" not in settings or settings["normalise_observations"]):
        traits["the observation size", _SAME_SIZE] = group.observation_size
        traits["the list of observation fields", _SAME_TASK] = list(group.observation_fields)
    traits["the action space", f"{_SAME_TASK} Check `actions`."] = group.action
    if actor is None:
        return traits
    traits["the actor's output", "Use an algorithm of the same family."] = actor["output"]
    del settings["share_params"]
    if "network" not in settings:
        plain = {"encoder_type": "mlp", "memory_type": "gru", "layer_norm": "none"}
        settings = plain | settings
    for layout in LAYOUTS:  # Another task may have its lists elsewhere, or longer ones.
        settings.pop(layout, None)
    # A network's file may have moved.
    settings["network"] = settings.get("network", "built in").rpartition(":")[2]
    for name, value in settings.items():
        listed = list(value) if isinstance(value, tuple) else value
        traits[f"the model's '{name}'", "Use the model settings in that run's config.yaml."] = (
            listed
        )
    ids = group.size if settings["agent_ids"] and group.size > 1 else 0
    traits["the number of agent ids", "Train with model.agent_ids=false."] = ids
    return traits


def _check_shape(
    name: str, old: Tensor, new: Tensor, before: Group | None, now: Group, refusal: str
) -> None:
    if old.shape == new.shape:
        return
    advice = "Use the same network."
    if before is not None and before.observation_size != now.observation_size:
        sizes = f"{now.observation_size} here, but {before.observation_size} there"
        advice = f"The observation size is {sizes}. {_SAME_SIZE}"
    elif before is not None and before.size != now.size:
        advice = "Train a network whose weights do not depend on the number of agents."
    raise UsageError(
        f"{refusal}: '{name}' is {list(new.shape)} here, but {list(old.shape)} there. {advice}"
    )


def fit_policy(policy: TeamPolicy, roster: Roster) -> TeamPolicy:
    """A policy with the same weights for the groups of another task, such as a larger team.

    It is ``policy`` itself if the groups are the same. Otherwise take it anew after each update.
    """
    groups = getattr(policy, "groups", None)
    if groups is None or groups == dict(roster):
        return policy
    if missing := [name for name in roster if name not in groups]:
        raise UsageError(
            f"The policy has no group '{missing[0]}', only {list(groups)}. Train on a task that "
            "has every group it is to play."
        )
    members = [_fitted(policy[name], group) for name, group in roster.items()]
    return TeamPolicy(members, policy.explores)


def _fitted(old: Policy, group: Group) -> Policy:
    if old.group == group:
        return old
    if old.is_scripted:
        script = type(old.actor)(group, old.actor.source)
        return Policy(script, type(old.head)(group)).to(old.head.codec.low.device)
    refusal = (
        f"Group '{group.name}' ({group.size} agents here) cannot act with weights trained for "
        f"{old.group.size}"
    )
    if old.copies > 1 and group.size != old.group.size:
        raise UsageError(
            f"{refusal}: each of those agents has separate weights. Train with "
            "model.share_params=true."
        )
    if group.action != old.group.action:
        raise UsageError(
            f"{refusal}: the action space is {group.action} here, but {old.group.action} there. "
            + _SAME_TASK
        )
    device, head = next(old.parameters()).device, type(old.head)(group, **old.head.settings())
    with torch.random.fork_rng(devices=[]):
        if not hasattr(type(old.actor), "for_group"):
            new = Policy(old.actor, head.to(device), old.carried.get(keys.MEMORY, 0))
            _try_a_step(new, device, refusal)
            return new
        new = Policy(old.actor.for_group(group), head)
    source = TrainedActor(old.group, old.describe_actor(), old.actor.state_dict())
    load_actor(new, source, refusal)
    return new.to(device).requires_grad_(False).eval()


@torch.no_grad()
def _try_a_step(policy: Policy, device: torch.device, refusal: str) -> None:
    """A recipe's own module cannot be built for another size, but it may take any."""
    group = policy.group

    def zeros(width: int) -> Tensor:
        return torch.zeros(2, group.size, width, device=device)

    entries = {key: zeros(width) for key, width in policy.carried.items()}
    entries[keys.OBSERVATION] = unflatten_observation(zeros(group.observation_size), group)
    entries |= {keys.ALIVE: zeros(1) == 0, keys.ACTION_MASK: zeros(group.action.width) == 0}
    step = TensorDict({group.name: entries, keys.IS_INIT: zeros(1)[:, 0] == 0}, [2])
    if any(step.get(key, None) is None for key in policy.in_keys):
        return  # It reads more of the env than a group tells, so only playing can show.
    try:
        policy.act(step, explore=False)
    except (RuntimeError, ValueError, IndexError, AssertionError) as error:
        raise UsageError(
            f"{refusal}: the recipe's own actor fails on observations [batch, {group.size}, "
            f"{group.observation_size}]: {error}"
        ) from error
