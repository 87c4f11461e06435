"""The config of a stored run, and which of its settings a command may change."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_marl.config.code import CODE_SETTINGS, named_code, run_wide
from trl_marl.config.compose import read_config
from trl_marl.config.convert import to_data
from trl_marl.config.schema import OPERATIONAL, Config
from trl_marl.config.text import flatten, is_under, parse_override, read_yaml
from trl_marl.errors import UsageError
from trl_marl.run import folder
from trl_marl.run.sources import Sources, list_files
from trl_marl.user_code import Reference, forget_edited

logger = logging.getLogger(__name__)

# What may change when a saved policy plays: where its code is now, and for how long it plays.
TASK_SETTINGS = (*CODE_SETTINGS, "task.max_steps", "eval.max_steps")


def open_run(
    run: str | Path,
    overrides: Sequence[str] = (),
    changeable: Sequence[str] = TASK_SETTINGS,
    *,
    resuming: bool = False,
) -> Config:
    """A run's config, with ``out`` set to where the folder is now.

    The ``overrides`` may change only the settings and sections in ``changeable``.
    """
    path = Path(run).expanduser()
    record = folder.read_record(path)
    moves = [text for text in overrides if run_wide(parse_override(text)[0]) == "algo.recipe"]
    for setting, family in record.get("sources", {}).items():
        if run_wide(setting) == "algo.recipe":  # Reading the config imports it.
            text = dict(map(parse_override, moves)).get(setting, family["reference"])
            _require_file(path, setting, text)
            logger.warning("Importing %s, which this run names as its family.", text)
    stored = flatten(read_yaml(path / folder.CONFIG)) if overrides else {}
    for key, _ in map(parse_override, overrides):
        section = ".".join(key.split(".")[:3])
        is_whole = section.startswith("groups.") and section.endswith((".algo", ".model"))
        if is_whole and f"{section}.name" not in stored:
            raise UsageError(f"'{key}' is fixed by the run, which has no {section}.")
    config = read_config(path / folder.CONFIG, overrides)
    if overrides:
        _refuse_changes(read_config(path / folder.CONFIG, moves), config, changeable, record)
    config.out, config.script = str(path), record.get("script")
    config.resuming = resuming
    code = {key: text for key, text in named_code(config).items() if run_wide(key) in changeable}
    for setting, text in code.items():
        # What else a command needs depends on the policy, and a script is known once it runs.
        if setting.startswith("task.") or (resuming and text != config.script):
            _require_file(path, setting, text)
        forget_edited(Reference.parse(text))
    if not resuming:  # A run that goes on compares with its checkpoint.
        recorded = record.get("sources", {})
        sources = Sources({key: text for key, text in code.items() if key in recorded})
        if edits := sources.changed_since(recorded):
            logger.warning("Your code has changed since the run trained: %s.", list_files(edits))
    return config


def as_typed(overrides: Sequence[str], file: str | None) -> dict[str, str]:
    """A command's settings by their keys, each as the text of an override."""
    listed = flatten(read_yaml(file)) if file else {}
    typed = {key: x if isinstance(x, str) else json.dumps(x) for key, x in listed.items()}
    return typed | {parse_override(text)[0]: text.partition("=")[2] for text in overrides}


def changes_since_start(run: Path, typed: Mapping[str, str]) -> list[str]:
    """The overrides of a command that differ from those of the one that started ``run``.

    The two are compared as typed, so that a later change of a default or a preset is no matter.
    """
    before = folder.read_record(run).get("typed", {})
    for key in (x for x in before if x not in typed and not is_under(x, ["out", *OPERATIONAL])):
        raise UsageError(
            f"{run} was started with {key}={before[key]}, which this command lacks. Add it, or "
            "choose another out=."
        )
    return [
        f"{key}={text}" for key, text in typed.items() if key != "out" and before.get(key) != text
    ]


def moved_file(run: Path, setting: str, text: str) -> str:
    """The message for a file that a run names, and that is not there."""
    reference = Reference.parse(text)
    name = f":{reference.name}" if reference.name else ""
    message = (
        f"{setting} names the file {reference.file}, which does not exist. If it has moved, give "
        f"its new path: {setting}=FILE.py{name}."
    )
    if entry := folder.read_record(run).get("sources", {}).get(setting):
        message += f" The run has a copy in {run / entry['copy']}."
    return message


def _require_file(run: Path, setting: str, text: str) -> None:
    if (file := Reference.parse(text).file) and not file.is_file():
        raise UsageError(moved_file(run, setting, text))


def _refuse_changes(
    old: Config, new: Config, changeable: Sequence[str], record: Mapping[str, Any]
) -> None:
    before, after = flatten(to_data(old)), flatten(to_data(new))
    old.script = record.get("script")
    had_code, has_code = named_code(old), named_code(new)
    for key in {**after, **before}:
        if key in before and key in after and repr(before[key]) == repr(after[key]):
            continue
        is_player = key.startswith("groups.") and key.endswith(".policy") and key not in had_code
        if is_player or not is_under(run_wide(key), changeable):
            raise UsageError(
                f"'{key}' is fixed by the run. These can change: {', '.join(changeable)}."
            )
        if is_under(key, ["eval.kwargs"]) and "eval.kwargs" not in changeable:
            raise UsageError(
                f"'{key}' is fixed by the run, whose evaluations must all be of one task. For "
                "other arguments, use: trl-marl evaluate RUN task.kwargs.KEY=VALUE"
            )
        if (key in had_code) != (key in has_code) or (key == "algo.recipe" and key not in had_code):
            raise UsageError(f"'{key}' is fixed by the run: it can only follow a file that moved.")
