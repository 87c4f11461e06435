"""The config that a command line trains with."""

from collections.abc import Sequence
from pathlib import Path

from trl_marl.config.compose import compose_config as compose_config
from trl_marl.config.compose import load_task as load_task
from trl_marl.config.schema import Config
from trl_marl.config.support import check_settings


def load_config(overrides: Sequence[str] = (), file: str | Path | None = None) -> Config:
    """The config that ``trl-marl train [--config FILE] OVERRIDES`` trains with.

    Args:
        overrides: ``KEY=VALUE`` texts, such as ``["algo=mappo", "task=vmas/navigation"]``.
            ``config_dir=DIR`` stands for ``--config-dir DIR``.
        file: a YAML file of settings, which the overrides beat.

    Raises:
        UsageError: for every mistake that shows without building the task.
    """
    config = compose_config(overrides, file)
    check_settings(config)
    return config
