"""Write a stored run's actors as files that run without this library."""

from collections.abc import Sequence
from pathlib import Path

from trl_marl.commands.load import codecs_of, stored_policy
from trl_marl.config.stored import open_run
from trl_marl.run.export import Format, export_policy

# Exporting plays no episode, so only the policy's own code can have moved.
_CHANGEABLE = ("model.network", "recipe", "algo.recipe")


def export(
    run: str, out: str | None, format: Format, best: bool = False, overrides: Sequence[str] = ()
) -> list[Path]:
    """Export the run's actors into the folder ``out``, by default ``RUN/export``."""
    path = Path(run).expanduser()
    config = open_run(path, overrides, _CHANGEABLE) if overrides else None
    policy = stored_policy(path, best=best, trust=True, config=config)
    return export_policy(policy, Path(out or path / "export").expanduser(), format, codecs_of(path))
