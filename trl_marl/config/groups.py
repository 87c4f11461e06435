"""The files of ``conf/``: which names exist, and what Hydra composes from a choice of them."""

import copy
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from trl_marl.config.task import EXTERNAL_KINDS, KINDS
from trl_marl.errors import UsageError, suggest

CONF = Path(str(files("trl_marl.conf")))


def names(group: str) -> list[str]:
    """The choices that have a file. A file whose name starts with ``_`` is only a base."""
    paths = (CONF / group).rglob("[!_]*.yaml")
    return sorted(path.relative_to(CONF / group).with_suffix("").as_posix() for path in paths)


def task_names(kind: str) -> list[str]:
    """The known tasks of a kind. External libraries have more than are listed here."""
    known = {name for name in names("task") if name.startswith(f"{kind}/")}
    if kind == "vmas":
        from trl_marl.envs.vmas import scenario_names

        known |= {f"vmas/{name}" for name in scenario_names()}
    if kind == "game":
        from trl_marl.envs.games import GAMES

        return sorted(known | {f"game/{name}" for name in GAMES})
    return sorted(known | {f"{kind}/custom"})


def find(group: str, name: str) -> str:
    """The proper spelling of a choice that may be in the wrong case."""
    known = {choice.lower(): choice for choice in names(group)}
    wanted = name.strip().lower()
    if wanted in known:
        return known[wanted]
    if group == "task":
        return _find_task_without_file(name.strip())
    raise UsageError(f"Unknown {group} '{name}'. {suggest(wanted, known.values())}")


def _find_task_without_file(name: str) -> str:
    kind, _, rest = name.partition("/")
    kind = kind.lower()
    if kind in EXTERNAL_KINDS and rest:
        return f"{kind}/{rest}"  # Only its library can tell whether it exists.
    known = [task for k in ([kind] if kind in KINDS else KINDS) for task in task_names(k)]
    if name.lower() in known:
        return name.lower()
    lacks_kind = [task for task in known if task.partition("/")[2] == name.lower()]
    advice = suggest(lacks_kind[0] if lacks_kind else name.lower(), known)
    raise UsageError(f"Unknown task '{name}'. {advice}")


def compose(**choices: str | None) -> dict[str, Any]:
    """The chosen files of ``algo``, ``model``, ``task`` and ``preset``, merged in their order."""
    task = choices.get("task")
    if task and task not in names("task"):
        default = f"{task.partition('/')[0]}/_default"
        choices["task"] = default if (CONF / "task" / f"{default}.yaml").exists() else None
    overrides = tuple(f"{group}='{name}'" for group, name in choices.items() if name)
    return copy.deepcopy(_compose(overrides))


@cache
def _compose(overrides: tuple[str, ...]) -> Any:
    import hydra
    from hydra.core.global_hydra import GlobalHydra
    from omegaconf import OmegaConf

    # Hydra allows one instance a process, and the caller may be a Hydra application.
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_dir(str(CONF), job_name="trl_marl", version_base="1.3"):
            return OmegaConf.to_container(hydra.compose("config", list(overrides)), resolve=True)
    finally:
        GlobalHydra.instance().hydra = callers
