"""The files of ``conf/``: which names exist, and what Hydra composes from a choice of them."""

import copy
import json
import threading
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from trl_marl.config.task import EXTERNAL_KINDS, KINDS
from trl_marl.errors import UsageError, suggest

CONF = Path(str(files("trl_marl.conf")))
GROUPS = ("algo", "task", "model", "preset")
CUSTOM_MODEL = "custom"  # What a stored config calls an actor that is none of ours.
_TOP_LEVEL = {*GROUPS, "options", "frames", "num_envs", "actions", "eval"}
_HYDRA = threading.Lock()


def names(group: str, folders: Sequence[str] = ()) -> list[str]:
    """The choices that have a file, ours or in the user's ``folders``.

    A file whose name starts with ``_`` is only a base.
    """
    roots = [*(Path(folder, group) for folder in folders), CONF / group]
    paths = (path.relative_to(root) for root in roots for path in root.rglob("[!_]*.yaml"))
    return sorted({path.with_suffix("").as_posix() for path in paths})


def task_names(kind: str, folders: Sequence[str] = ()) -> list[str]:
    """The known tasks of a kind. External libraries have more than are listed here."""
    known = {name for name in names("task", folders) if name.startswith(f"{kind}/")}
    if kind == "vmas":
        from trl_marl.envs.vmas import scenario_names

        known |= {f"vmas/{name}" for name in scenario_names()}
    if kind == "game":
        from trl_marl.envs.games import GAMES

        return sorted(known | {f"game/{name}" for name in GAMES})
    if kind == "mamujoco":
        from trl_marl.envs.external import mamujoco

        return sorted(known | {f"mamujoco/{name}" for name in mamujoco.NAMES})
    if kind == "jaxmarl":
        from trl_marl.envs.jaxmarl.names import NAMES

        known |= {f"jaxmarl/{name}" for name in NAMES}
    return sorted(known | {f"{kind}/custom"})


def find(group: str, name: str, folders: Sequence[str] = ()) -> str:
    """The proper spelling of a choice that may be in the wrong case."""
    known = {choice.lower(): choice for choice in names(group, folders)}
    wanted = name.strip().lower()
    if wanted in known:
        return known[wanted]
    if group == "task":
        return _find_task_without_file(name.strip(), list(known.values()))
    if group == "model" and wanted == CUSTOM_MODEL:
        return wanted
    raise UsageError(f"Unknown {group} '{name}'. {suggest(wanted, known.values())}")


def _find_task_without_file(name: str, with_files: list[str]) -> str:
    kind, _, rest = name.partition("/")
    kind = kind.lower()
    known = [task for k in ([kind] if kind in KINDS else KINDS) for task in task_names(k)]
    if spelt := [task for task in known if task.lower() == name.lower()]:
        return spelt[0]
    if kind in EXTERNAL_KINDS and rest:
        return f"{kind}/{rest}"  # Only its library can tell whether it exists.
    lacks_kind = [task for task in known if task.partition("/")[2].lower() == name.lower()]
    advice = suggest(lacks_kind[0] if lacks_kind else name.lower(), {*known, *with_files}, 3)
    raise UsageError(f"Unknown task '{name}'. {advice}")


def compose(*, folders: Sequence[str] = (), **choices: str | None) -> dict[str, Any]:
    """The chosen files of ``algo``, ``model``, ``task`` and ``preset``, merged in their order.

    A file in one of the user's ``folders`` is found before ours.
    """
    task = choices.get("task")
    if task and task not in names("task", folders):
        default = f"{task.partition('/')[0]}/_default"
        choices["task"] = default if (CONF / "task" / f"{default}.yaml").exists() else None
    if choices.get("model") not in names("model", folders):
        choices["model"] = None
    overrides = tuple(f"{group}='{name}'" for group, name in choices.items() if name)
    if not folders:
        return copy.deepcopy(_compose_ours(overrides, CONF))
    data = _compose_users(overrides, folders)
    own_task = task and any(Path(folder, "task", f"{task}.yaml").exists() for folder in folders)
    if own_task and (name := _task_behind(str(task), data.get("task", {}), folders)) != task:
        base = compose(task=name).get("task", {})
        kwargs = base.get("kwargs", {}) | (data["task"].get("kwargs") or {})
        data["task"] = base | data["task"] | {"name": name, "kwargs": kwargs}
    return data


def _task_behind(choice: str, settings: dict[str, Any], folders: Sequence[str]) -> str:
    """A user's task file is a name for one of our tasks, or for a custom one, with arguments."""
    if "name" in settings:
        return find("task", str(settings["name"]))
    if settings.get("scenario"):
        return "vmas/custom"
    kind = choice.partition("/")[0]
    if kind not in KINDS:
        raise UsageError(
            f"task/{choice}.yaml in {', '.join(folders)} must say which task it is, as in "
            "`name: vmas/navigation`, `name: pettingzoo/custom` or `scenario: FILE.py`."
        )
    return f"{kind}/custom" if settings.get("factory") else choice


def _compose_users(overrides: Sequence[str], folders: Sequence[str]) -> dict[str, Any]:
    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException

    where = f"the files of {' '.join(overrides)} in {', '.join(folders)}"
    try:
        data = _compose(overrides, [*folders, CONF])
    except RecursionError:
        raise UsageError(f"One of {where} lists itself in `defaults`. Rename it.") from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, OSError) as error:
        problem = " ".join(str(error).partition("\n\n")[0].split())
        raise UsageError(f"Cannot read {where}: {problem}") from None
    for group in GROUPS:
        section = data.get(group, {})
        # Without the header, Hydra puts all of a file under the name of its group.
        if (isinstance(section, dict) and section.keys() & _TOP_LEVEL) or (
            group == "preset" and section
        ):
            raise UsageError(
                f"The {group} file among {where} must start with the line `# @package _global_`."
            )
    return data


@cache
def _compose_ours(overrides: tuple[str, ...], conf: Path) -> dict[str, Any]:
    return _compose(overrides, [conf])


def _compose(overrides: Sequence[str], folders: Sequence[str | Path]) -> Any:
    import hydra
    from hydra.core.global_hydra import GlobalHydra
    from omegaconf import OmegaConf

    search_path = json.dumps([f"file://{folder}" for folder in folders], ensure_ascii=False)
    # Hydra allows one instance a process, and the caller may be a Hydra application.
    with _HYDRA:
        callers = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        try:
            # It looks in the folder of the root file first, so that folder holds nothing else.
            root = str(CONF / "_root")
            with hydra.initialize_config_dir(root, job_name="trl_marl", version_base="1.3"):
                composed = hydra.compose("config", [*overrides, f"hydra.searchpath={search_path}"])
                return OmegaConf.to_container(composed, resolve=True)
        finally:
            GlobalHydra.instance().hydra = callers
