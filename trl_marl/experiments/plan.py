"""Turn a sweep's overrides into validated configs, and record them before anything runs."""

import copy
import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from trl_marl import launch
from trl_marl.build.env import roster_of
from trl_marl.config import Config, load_config, to_data
from trl_marl.config.by_group import has_lineup
from trl_marl.config.code import announce_code, has_own_method, named_code
from trl_marl.config.support import check_task
from trl_marl.config.text import dump_yaml
from trl_marl.errors import UsageError
from trl_marl.experiments import grid
from trl_marl.experiments.records import beside, planned_runs
from trl_marl.experiments.settings import (
    Settings,
    describe,
    differing,
    flatten,
    is_operational,
    read_settings,
    spell,
)
from trl_marl.run import folder, loggers
from trl_marl.run.files import write_text
from trl_marl.run.machine import TooLargeError
from trl_marl.run.sources import Sources, list_files
from trl_marl.team import Roster

logger = logging.getLogger(__name__)


def plan(overrides: Sequence[str], file: str | Path | None) -> dict[Path, Config]:
    """The config of each run folder. Raises for the first mistake in any, and writes nothing."""
    out, axes = grid.parse_axes(overrides)
    configs: dict[Path, Config] = {}
    labels: dict[Path, str] = {}
    seen: dict[str, str] = {}
    recorded = _recorded(out)
    varied = [key for key, values in axes.items() if len(values) > 1]
    for point in grid.expand(axes):
        label = " ".join(f"{key}={value}" for key, value in point.items() if len(axes[key]) > 1)
        try:
            config = load_config([f"{key}={value}" for key, value in point.items()], file)
            run = out / grid.run_name(point, axes, config.seed)
            if not beside(run, ".yaml").exists():  # It may have been typed in another way.
                run = _same_run(config, recorded, varied) or run
            _check_folder(run, config)
            loggers.check_installed(config.loggers)
        except UsageError as error:
            raise refusal(label, error) from None
        text = _text(config)
        if text in seen:
            raise UsageError(f"'{seen[text]}' and '{label}' are the same run. Give a value once.")
        seen[text] = labels[run] = label
        configs[run] = config

    to_do = [run for run in configs if folder.status(run) != "finished"]
    unseeded = {_text(dataclasses.replace(configs[run], seed=0)): run for run in reversed(to_do)}
    for run in reversed(unseeded.values()):
        try:
            check_builds(configs[run])
        except UsageError as error:
            raise refusal(labels[run], error) from None
    warn_of_edits(configs)
    return configs


def check_builds(config: Config) -> Roster:
    """Find the mistakes that show only once the task and the user's own parts are built."""
    announce_code(config.task)
    with _quiet("trl_marl.envs"):
        roster = roster_of(config)  # The runs' devices may be on other machines.
    if not has_lineup(config):
        check_task(config, roster)
    if has_own_method(config):
        _check_method(config)
    return roster


def warn_of_edits(configs: Mapping[Path, Config]) -> None:
    """Finished runs are kept, though the user's code may have changed since."""
    stale = [
        edits
        for run, config in configs.items()
        if folder.status(run) == "finished"
        and (recorded := folder.read_record(run).get("sources"))
        and (edits := Sources(named_code(config)).changed_since(recorded))
    ]
    if stale:
        logger.warning(
            "%d finished run(s) trained before the edit of %s. To train them again, change out=.",
            *(len(stale), list_files(stale[0])),
        )


def record(configs: Mapping[Path, Config]) -> None:
    """Write the configs that the runs start from, so that what was validated is what runs."""
    for run, config in configs.items():
        path = beside(run, ".yaml")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"Cannot make {path.parent}: {error.strerror}. Change out=.") from None
        write_text(path, _text(config))
        beside(run, ".error").unlink(missing_ok=True)


def operational(config: Config) -> dict[str, str]:
    """The operational settings, but for those left at `auto`: a run keeps what it chose."""
    settings = settings_of(config)
    keys = [key for key, value in settings.items() if is_operational(key) and value != "auto"]
    if config.compile == "auto":
        keys.remove("compile_fallback")  # It is a part of that choice.
    return {key: spell(settings, key) for key in keys}


def _recorded(out: Path) -> dict[Path, Settings]:
    """The settings of the runs that earlier sweeps planned. Damage shows when a run needs them."""
    recorded: dict[Path, Settings] = {}
    for run in sorted(planned_runs(out)):
        with suppress(ValueError, yaml.YAMLError):
            recorded[run] = read_settings(beside(run, ".yaml"))
    return recorded


def _same_run(config: Config, recorded: Mapping[Path, Settings], varied: list[str]) -> Path | None:
    """Operational settings tell two runs apart only where the sweep varies them."""
    new = settings_of(config)
    for run, old in recorded.items():
        if old["seed"] == new["seed"] and all(
            is_operational(key) and key not in varied for key in differing([old, new])
        ):
            return run
    return None


def _data(config: Config) -> dict[str, Any]:
    return {key: value for key, value in to_data(config).items() if key != "out"}


def settings_of(config: Config) -> Settings:
    return flatten(_data(config))


def _text(config: Config) -> str:
    return dump_yaml(_data(config))


def refusal(label: str, error: UsageError) -> UsageError:
    return UsageError(f"No run was started. {f'With {label}: ' if label else ''}{error}")


def _check_folder(run: Path, config: Config) -> None:
    """The same overrides can come to mean other settings, when a preset or `--config` changes."""
    if folder.status(run) == "absent":
        folder.check_unused(run)
        return
    if not beside(run, ".yaml").exists():
        raise UsageError(f"{run} holds a run that no sweep has recorded. Move it, or change out=.")
    try:
        old, new = read_settings(beside(run, ".yaml")), settings_of(config)
    except (ValueError, yaml.YAMLError):
        raise UsageError(f"{beside(run, '.yaml')} is damaged. Change out=.") from None
    if keys := [key for key in differing([old, new]) if not is_operational(key)]:
        raise UsageError(
            f"{run} was run with {describe(old, keys)}, but would now have {describe(new, keys)}. "
            "Change out=, or delete that folder."
        )


def _check_method(config: Config) -> None:
    """Build what a user's recipe or network builds, to see that it works and reads its options."""
    stand_in = dataclasses.replace(
        config,
        device="cpu",
        tf32=False,
        threads=1,
        task=dataclasses.replace(config.task),
        eval=dataclasses.replace(config.eval),
        algo=copy.deepcopy(config.algo),
        model=copy.deepcopy(config.model),
        groups=copy.deepcopy(config.groups),
        options=to_data(config)["options"],
    )
    with suppress(TooLargeError), _quiet("trl_marl"):  # The runs may have other machines.
        launch.rehearse(stand_in)


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    """What a stand-in says about how it is simulated would not be true of the runs."""
    quieted = logging.getLogger(name)
    level = quieted.level
    quieted.setLevel(max(logging.WARNING, level))
    try:
        yield
    finally:
        quieted.setLevel(level)
