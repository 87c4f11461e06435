"""A config as flat `a.b.c` settings, and which of them make two runs different experiments."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from trl_marl.config import AlgoConfig, Config, to_data
from trl_marl.config.algo import BEFORE_THEY_EXISTED
from trl_marl.config.families import FAMILIES
from trl_marl.config.schema import OPERATIONAL
from trl_marl.config.task import TaskConfig
from trl_marl.config.text import flatten as flatten
from trl_marl.config.text import is_under

Settings = Mapping[str, Any]

# What is played, and so what a return means.
_TASK = (
    "task.name",
    "task.max_steps",
    "task.kwargs",
    "task.scenario",
    "task.factory",
    "eval.kwargs",
    "task.opponent",  # as `RunResult.by_team` names it
)
# What a label shows by preference: the causes, where one choice changes many settings.
OWN_CODE = ("recipe", "script", "algo.recipe", "model.network", "model.critic_network")
_USERS_OWN = (*OWN_CODE, "options")


def read_settings(file: Path) -> dict[str, Any]:
    """A config file as it stands, unvalidated, so that runs of any version can be compared."""
    config = yaml.safe_load(file.read_bytes())
    settings = flatten(config) if isinstance(config, dict) else {}
    if missing := {"algo.name", "task.name", "seed"} - settings.keys():
        raise ValueError(f"{file.name} has no {', '.join(sorted(missing))}")
    return settings | {k: v for k, v in _defaults(settings).items() if k not in settings}


def _defaults(settings: Settings) -> dict[str, Any]:
    """For the settings that a file lacks, as it does those that are newer than it is."""
    family = FAMILIES.get(str(settings.get("algo.recipe")))
    algo = (family.config if family else AlgoConfig)(name="", recipe="")
    defaults = flatten(to_data(Config(algo, TaskConfig())))
    del defaults["out"]
    defaults |= {f"algo.{k}": x for k, x in BEFORE_THEY_EXISTED.items() if hasattr(algo, k)}
    return {key: value for key, value in defaults.items() if family or not is_under(key, ["algo"])}


def is_operational(key: str) -> bool:
    return is_under(key, OPERATIONAL) and not defines_task(key)


def defines_task(key: str) -> bool:
    return is_under(key, _TASK)


def spell(settings: Settings, key: str) -> str:
    """A setting's value as it would be typed in an override."""
    if key not in settings:
        return "(unset)"
    value = settings[key]
    return (
        value if isinstance(value, str) else json.dumps(value, default=str, separators=(",", ":"))
    )


def describe(settings: Settings, keys: Iterable[str]) -> str:
    return ", ".join(f"{key}={spell(settings, key)}" for key in keys)


def differing(group: Sequence[Settings]) -> list[str]:
    """The keys that do not have one value throughout `group`."""
    keys = dict.fromkeys(key for settings in group for key in settings)
    return [key for key in keys if len({spell(settings, key) for settings in group}) > 1]


def _names_a_choice(key: str) -> bool:
    return key.startswith("groups.") and key.endswith(("algo.name", "model.name", "policy"))


def distinguishing(groups: Sequence[Sequence[Settings]]) -> list[str]:
    """A few keys that, inside each group, tell apart any two members that differ at all.

    One choice, such as `model=gru`, can change many settings, and a label should show just one.
    """
    found = dict.fromkeys(key for group in groups for key in differing(group))
    candidates = sorted(
        found, key=lambda key: (not is_under(key, _USERS_OWN), not _names_a_choice(key))
    )

    def merit(keys: list[str]) -> tuple[int, int]:
        labels = [{describe(settings, keys) for settings in group} for group in groups]
        # Of keys that split equally well, prefer the one whose values recur across groups.
        return sum(map(len, labels)), -len(set().union(*labels))

    chosen: list[str] = []
    while merit(chosen)[0] < merit(list(candidates))[0]:
        chosen.append(max(candidates, key=lambda key: merit([*chosen, key])))
    return chosen
