"""Load a checkpoint into a run's parts, whose code the user may have edited since."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.run import folder
from trl_marl.run.checkpoints import MANIFEST, Checkpoints
from trl_marl.run.files import atomic_write
from trl_marl.run.sources import Sources, list_files

logger = logging.getLogger(__name__)

_SEEN = {keys.OBSERVATION, keys.STATE, keys.ACTION_MASK, keys.ALIVE}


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


def load_parts(
    parts: Mapping[str, Any], saved: dict[str, Any], edits: Mapping[str, list[str]], run: Path
) -> None:
    """Give each part its state, which leaves ``saved`` so that its memory is freed."""
    for name, part in parts.items():
        if getattr(part, "optional", False):  # Older checkpoints lack it.
            saved.setdefault(name, {})
    if unmatched := sorted(saved.keys() ^ parts.keys()):
        raise UsageError(f"The checkpoint and the recipe differ in the parts {unmatched}.")
    if edits:
        _require_same_agents(saved["collector"]["step"], parts["collector"].current_step, edits)
        # A snapshot holds the old code's constants and attributes, which must not come back.
        saved["collector"] |= {"env": None, "info": []}
    for name, part in parts.items():
        try:
            part.load_state_dict(saved.pop(name))
        except (RuntimeError, KeyError, ValueError) as error:
            cause = "Was that file, the task or the recipe changed?"
            if edits:
                cause = f"Undo the change to {list_files(edits)}, or start a new run."
            raise UsageError(
                f"The {name} in the checkpoint does not fit {run}/config.yaml. {cause} {error}"
            ) from None


def _require_same_agents(
    saved: Mapping[Any, Tensor], present: TensorDictBase, edits: Mapping[str, list[str]]
) -> None:
    """Refuse an edit after which the agents' new steps would not fit beside those in replay.

    ``saved`` and ``present`` are the steps that the collector holds, then and now.
    """
    before, now = _layout(saved.items()), _layout(present.items(True, True))
    for key in {**before, **now}:
        if before.get(key) != now.get(key):
            raise UsageError(
                f"After the change to {list_files(edits)}, the env's {key} is "
                f"{now.get(key, 'gone')}; in the checkpoint it is {before.get(key, 'absent')}. "
                "Undo the change, or start a new run, if you like with init_from=RUN."
            )


def _layout(entries: Iterable[tuple[Any, Tensor]]) -> dict[tuple[str, ...], str]:
    paths = (((key,) if isinstance(key, str) else tuple(key), x) for key, x in entries)
    return {path: f"of shape {list(x.shape[1:])}" for path, x in paths if _SEEN & set(path[:2])}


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
