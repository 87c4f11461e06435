"""Build the policy that a run folder holds again."""

import copy
import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from trl_marl import launch
from trl_marl.config import Config, read_config
from trl_marl.config.by_group import fixed_player, of_group, own_settings
from trl_marl.config.stored import moved_file, open_run
from trl_marl.config.text import flatten, read_yaml
from trl_marl.descriptions import RANDOM
from trl_marl.errors import UsageError
from trl_marl.modules import TeamPolicy
from trl_marl.run import folder
from trl_marl.run.policies import locate, read_policy
from trl_marl.run.seeds import Generators
from trl_marl.user_code import Reference

logger = logging.getLogger(__name__)


def stored_policy(
    place: str | Path,
    *,
    best: bool = False,
    trust: bool,
    config: Config | None = None,
    groups: Collection[str] = (),
    spare: tuple[str, str | None] | None = None,
) -> Any:
    """The deterministic policy, on the CPU.

    Args:
        place: a run folder, or a policy file in one.
        config: says where the user's files are now; by default the run's own does.
        groups: take only these; by default all.
        spare: a setting, and the network that it names for any whose file is gone.
    """
    run, saved = locate(place)[0], read_policy(place, best)
    if groups and saved["description"]:  # So that the others' code need not be imported.
        saved = _only(groups, saved, place)
    with Generators(torch.device("cpu")).preserved():
        if saved["description"] is None:
            policy = _built_by_recipe(run, trust, config)
        else:
            policy = _built_from_description(run, saved["description"], trust, config, spare)
    try:
        policy.load_state_dict(saved["weights"])
    except (RuntimeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"The policy of {run} does not match its description, or the code that builds it has "
            f"changed: {error}"
        ) from None
    if groups and not saved["description"]:
        _require_groups(groups, getattr(policy, "groups", ()), place)
        policy = TeamPolicy(x for name, x in policy.policies.items() if name in groups)
    policy = policy.deterministic() if hasattr(policy, "deterministic") else policy
    return policy.requires_grad_(False).eval()


def _require_groups(wanted: Collection[str], known: Collection[str], place: str | Path) -> None:
    for name in (name for name in wanted if name not in known):
        raise UsageError(
            f"The policy of {place} has no group '{name}', only {list(known)}. Use a run of the "
            "same task, whose policy is a modules.TeamPolicy."
        )


def _only(groups: Collection[str], saved: dict[str, Any], place: str | Path) -> dict[str, Any]:
    names = [entry["group"]["name"] for entry in saved["description"]]
    _require_groups(groups, names, place)
    kept = [index for index, name in enumerate(names) if name in groups]
    weights = {
        key.replace(f"members.{old}.", f"members.{new}.", 1): value
        for new, old in enumerate(kept)
        for key, value in saved["weights"].items()
        if key.startswith(f"members.{old}.")
    }
    return {"description": [saved["description"][index] for index in kept], "weights": weights}


def require_trust(run: Path, trust: bool, what: str) -> None:
    if not trust:
        raise UsageError(
            f"The policy of {run} is built by {what}, and loading it runs that code. If you trust "
            "it, pass trust=True."
        )


def _moved(run: Path, setting: str, text: str) -> UsageError:
    return UsageError(
        f"{moved_file(run, setting, text)} load_policy takes the path in `overrides`."
    )


def _built_from_description(
    run: Path,
    description: Any,
    trust: bool,
    config: Config | None,
    spare: tuple[str, str | None] | None,
) -> TeamPolicy:
    try:
        if code := _code_in(description):
            named = sorted({holder[key] for _, holder, key in code})
            kind = "network" if any(key == "network" for _, _, key in code) else "script"
            require_trust(run, trust, f"the {kind} {', '.join(named)}")
            _follow_moves(run, code, config or read_config(run / folder.CONFIG), spare)
        return TeamPolicy.from_description(description)
    except UsageError:
        raise
    except (RuntimeError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise UsageError(f"The policy of {run} does not match its description: {error}") from None


def _code_in(description: Any) -> list[tuple[str, dict[str, Any], str]]:
    """Each place that names the user's code: the group, and the mapping and key of the text."""
    places = (
        (entry["group"]["name"], holder, key)
        for entry in description
        for holder, key in (
            (entry["actor"].get("architecture", {}), "network"),
            (entry["actor"], "source"),
        )
    )
    return [
        (group, holder, key)
        for group, holder, key in places
        if holder.get(key, RANDOM) not in (None, RANDOM)
    ]


def _follow_moves(
    run: Path,
    code: list[tuple[str, dict[str, Any], str]],
    config: Config,
    spare: tuple[str, str | None] | None,
) -> None:
    """The config follows a file that has moved since the policy was written."""
    present: dict[str, tuple[str, str]] = {}
    for group, holder, key in code:
        player, model = fixed_player(config, group), of_group(config, group).model
        setting = "model.network" if model is config.model else f"groups.{group}.model.network"
        text = model.network
        if player and key == "source":
            setting, text = f"groups.{group}.policy", player
        elif player:
            setting, text = (
                f"groups.{group}.policy_network",
                own_settings(config, group).policy_network,
            )
        text = text if text and Reference.parse(text).is_whole else holder[key]
        if (
            spare
            and key == "network"
            and (file := Reference.parse(text).file)
            and not file.is_file()
        ):
            setting, text = spare[0], spare[1] or text
        present.setdefault(holder[key], (setting, text))
        holder[key] = present[holder[key]][1]
    for setting, text in present.values():
        if (file := Reference.parse(text).file) and not file.is_file():
            raise _moved(run, setting, text)
        logger.info("Importing the run's %s %s", setting.rpartition(".")[2], text)


def _is_player(key: str) -> bool:
    return key.startswith("groups.") and key.endswith((".policy", ".init_from"))


def _built_by_recipe(run: Path, trust: bool, config: Config | None) -> Any:
    """Run the recipe as far as ``build.run``, on the task that it trained on."""
    record = folder.read_record(run)
    script = record.get("script")
    named = [x.get("reference") for k, x in record.get("sources", {}).items() if "recipe" in k]
    # A stored player's recipe counts too.
    named = named or [
        x
        for key, x in flatten(read_yaml(run / folder.CONFIG)).items()
        if _is_player(key) and not script
    ]
    if not (named or script):
        raise UsageError(
            f"The policy of {run} holds a module of your own, and the run names no recipe that "
            "builds it. Train through recipe=FILE.py or build.main, or build it yourself and load "
            f"the 'weights' entry of {folder.POLICY}."
        )
    # Before anything reads the config, which may import a family of the user's.
    require_trust(run, trust, f"the recipe {named[0] if named else script}")
    trained = read_config(run / folder.CONFIG)
    config = copy.deepcopy(config or open_run(run))
    recipe = config.recipe or config.script or ""
    if (file := Reference.parse(recipe).file) and not file.is_file():
        raise _moved(run, "recipe", recipe)
    config.task.kwargs, config.task.max_steps = trained.task.kwargs, trained.task.max_steps
    config.device, config.resuming, config.init_from = "cpu", True, None
    return launch.rehearse(config).policy
