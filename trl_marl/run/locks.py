"""One writer at a time, on any storage. A lock goes with its process, however that ends."""

import errno
import logging
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLease, Timeout

logger = logging.getLogger(__name__)

# Without flock, a holder renews a lease, and one that has stopped doing so for this long is dead.
LEASE_SECONDS = 20.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquire(file: Path, wait: bool = False) -> BaseFileLock:
    """Raises ``Timeout`` if a living process holds it, unless told to ``wait`` for that."""
    try:
        lock: BaseFileLock = FileLock(file, thread_local=False, fallback_to_soft=False)
        lock.acquire(blocking=wait)
        return lock
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    lock = SoftFileLease(
        lease_of(file),
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=LEASE_SECONDS / 10,
        thread_local=False,
    )
    try:
        lock.acquire(blocking=False)
    except Timeout:
        logger.info(
            "Watching %s for %g s, to see if its holder lives.", lease_of(file), LEASE_SECONDS
        )
        lock.acquire(timeout=-1 if wait else 1.2 * LEASE_SECONDS)
    return lock


def lease_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.lease")


def is_lost(lock: BaseFileLock | None) -> bool:
    """Whether another process has taken a lease over, as when this one was suspended."""
    return getattr(lock, "compromise", None) is not None
