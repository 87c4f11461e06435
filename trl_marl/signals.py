"""The signals that ask a run to save and stop, as terminals and schedulers send them."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

# A scheduler sends SIGUSR1 as an early warning. Windows has no such signal.
STOPS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)
]
# SLURM and torchrun kill 30 s after their SIGTERM. The rest of that is for the checkpoint.
GRACE_SECONDS = 15.0


class Overdue(BaseException):
    """The work that was under way at a signal has used up its time."""


class StopRequest:
    """While it is entered, in the main thread, a signal only sets ``number``.

    A launcher passes on what its job has been sent already, so only a second Ctrl-C stops at once.

    Args:
        has_deadline: raise ``Overdue`` once the grace is over, unless the signal was a Ctrl-C.
    """

    def __init__(self, has_deadline: bool = False) -> None:
        self.number, self._has_deadline = 0, has_deadline
        self._was_interrupted = self._is_overdue = self._is_shielded = False
        self._handlers: dict[int, Any] = {}
        self._timer: threading.Timer | None = None

    @property
    def status(self) -> int:
        """To exit with. On a rank that only heard of it from another, that of SIGTERM."""
        return 128 + (self.number or signal.SIGTERM)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other gets signals.
            self._handlers = {number: signal.signal(number, self._handle) for number in STOPS}
        return self

    def __exit__(self, *error: Any) -> None:
        self.lift_deadline()
        while self._handlers:
            number, handler = self._handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def lift_deadline(self) -> None:
        self._has_deadline = False
        if self._timer is not None:
            self._timer.cancel()

    @contextmanager
    def shielded(self, is_so: bool = True) -> Iterator[None]:
        """Around work that must not be left half done."""
        before, self._is_shielded = self._is_shielded, is_so
        try:
            self._check_deadline()
            yield
        finally:
            self._is_shielded = before
        self._check_deadline()

    def _handle(self, number: int, frame: Any) -> None:
        self.number = self.number or number
        if number == signal.SIGINT:
            if self._was_interrupted:
                raise KeyboardInterrupt
            self._was_interrupted = True
        elif self._has_deadline and self._timer is None:
            self._timer = threading.Timer(GRACE_SECONDS, self._expire, [number])
            self._timer.start()
        else:
            self._check_deadline()

    def _expire(self, number: int) -> None:
        self._is_overdue = True
        signal.pthread_kill(threading.main_thread().ident or 0, number)  # It ends a sleep too.

    def _check_deadline(self) -> None:
        if self._is_overdue and self._has_deadline and not self._is_shielded:
            self._has_deadline = False
            raise Overdue


@contextmanager
def kept_from_children() -> Iterator[None]:
    """A process that is started inside gets none of them until it calls ``ignore_stops``."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_stops() -> None:
    """For a process that must serve its run to the end. Its own children get them as usual."""
    for number in STOPS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
