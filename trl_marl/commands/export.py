"""Write a stored run's actors as files that run without this library."""

from collections.abc import Sequence
from pathlib import Path

from trl_marl.commands.load import codecs_of, load_policy
from trl_marl.run.export import Format, export_policy


def export(
    run: str,
    out: str | None,
    format: Format,
    best: bool = False,
    overrides: Sequence[str] = (),
    team: str | None = None,
) -> list[Path]:
    """Export the run's actors, or one team's, into ``out``, by default ``RUN/export``."""
    path = Path(run).expanduser()
    policy = load_policy(path, best=best, trust=True, overrides=overrides, team=team)
    return export_policy(policy, Path(out or path / "export").expanduser(), format, codecs_of(path))
