"""The config of a stored run, and which of its settings a command may change."""

from collections.abc import Sequence
from pathlib import Path

from trl_marl.config.load import read_config
from trl_marl.config.schema import Config
from trl_marl.config.text import parse_override
from trl_marl.errors import UsageError
from trl_marl.run import folder

# What may change when a saved policy plays: where its task's code is now, and for how long.
TASK_SETTINGS = ("task.scenario", "task.factory", "task.max_steps", "eval.max_steps")


def open_run(
    run: str | Path, overrides: Sequence[str] = (), changeable: Sequence[str] = TASK_SETTINGS
) -> Config:
    """A run's config, with ``out`` set to where the folder is now.

    The ``overrides`` may touch only the settings and sections in ``changeable``.
    """
    for key, _ in map(parse_override, overrides):
        if not any(key == name or key.startswith(f"{name}.") for name in changeable):
            raise UsageError(
                f"'{key}' is fixed by the run. These can change: {', '.join(changeable)}."
            )
    path = Path(run).expanduser()
    folder.read_record(path)
    config = read_config(path / folder.CONFIG, overrides)
    if overrides and "eval.kwargs" not in changeable:
        _require_same_evaluation_task(config, read_config(path / folder.CONFIG))
    config.out = str(path)
    return config


def _require_same_evaluation_task(config: Config, stored: Config) -> None:
    if config.eval.kwargs != stored.eval.kwargs:
        raise UsageError(
            "'eval.kwargs' is fixed by the run: its evaluations must all be of one task. For other "
            "arguments, use: trl-marl evaluate RUN task.kwargs.KEY=VALUE"
        )
