"""Keep machine code on disk, where runs share it and no damage can pass for a kernel."""

import contextlib
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

logger = logging.getLogger(__name__)

MAX_ENTRIES = 500


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TRL_MARL_CACHE") or home / "trl_marl") / "kernels"


def cached(recipe: str, make: Callable[[], bytes], check: Callable[[bytes], object] = len) -> bytes:
    """The bytes that ``make`` returns, which must follow from the text ``recipe`` alone.

    A stored entry is made again if ``check`` raises ``OSError`` on it, as when it does not load.
    """
    key = hashlib.sha256(recipe.encode()).hexdigest()
    path = cache_folder() / f"{key}.kernel"

    def seal(data: bytes) -> bytes:
        return hashlib.sha256(key.encode() + data).digest()

    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == seal(entry[32:]):
            check(entry[32:])
            return entry[32:]
        logger.info("The cached kernel %s is damaged, so it is built again.", path)
    data = make()
    try:
        _write(path, seal(data) + data)
    except OSError as error:
        logger.warning("Kernels are not cached (%s). Set TRL_MARL_CACHE to a folder.", error)
    return data


def _write(path: Path, data: bytes) -> None:
    """Atomically: runs that race write equal bytes, and a reader sees all of them or none."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=path.parent, suffix=".part")
    with os.fdopen(descriptor, "wb") as file:
        file.write(data)
    os.replace(name, path)
    with contextlib.suppress(FileNotFoundError):  # Another run may be pruning too.
        entries = sorted(path.parent.iterdir(), key=lambda entry: entry.stat().st_mtime)
        for entry in entries[:-MAX_ENTRIES]:
            entry.unlink()
