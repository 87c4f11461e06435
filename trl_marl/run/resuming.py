"""What a resumed run does about edits to the user's code."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trl_marl.run import folder
from trl_marl.run.checkpoints import MANIFEST, Checkpoints
from trl_marl.run.files import atomic_write
from trl_marl.run.sources import Sources, list_files

logger = logging.getLogger(__name__)


def find_edits(sources: Sources, checkpoint: Mapping[str, Any], run: Path) -> dict[str, list[str]]:
    """By setting, the files that are not what the newest checkpoint was made with.

    The checkpoint decides, not ``run.json``: a run may be killed before it has saved anything
    that the new code made.
    """
    if "sources" in checkpoint:
        saved = checkpoint["sources"]
        gone = saved.keys() - sources.describe().keys()  # Now they name an installed package.
        return sources.changed_since(saved) | {key: [saved[key]["reference"]] for key in gone}
    if not sources:
        return {}
    logger.warning("This checkpoint has no hash of your files. Going by their modification times.")
    written = (run / folder.CONFIG, Checkpoints(run).newest_first()[0] / MANIFEST)
    return sources.written_after(min(path.stat().st_mtime for path in written))


def report_edits(edits: Mapping[str, list[str]]) -> None:
    logger.warning(
        "Your code has changed since the checkpoint: %s. Weights, optimisers and any replay are "
        "kept. Episodes restart under the new code, and the ones that were cut count as truncated.",
        list_files(edits),
    )


def keep_old_best(run: Path, frames: int) -> None:
    """Returns on the edited task do not compare with earlier ones, so the best starts afresh."""
    best = run / folder.BEST_POLICY
    kept = best.with_stem(f"{best.stem}_until_{frames}")
    if best.exists() and not kept.exists():
        with atomic_write(kept) as file:
            file.write(best.read_bytes())
