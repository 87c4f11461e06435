"""Feeds an external logger from a thread of its own, so that training never waits for it."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import Any

from trl_marl.run.folder import Status

logger = logging.getLogger(__name__)

# How long a run waits for its loggers: to open, at its end, and when it is stopped.
OPENING_SECONDS, FINISHING_SECONDS, STOPPING_SECONDS = 10.0, 60.0, 5.0


class Relay:
    """Rows that pile up go on in one call. A logger that fails gets only the run's last status.

    Args:
        name: for messages.
        opener: makes the logger, in that thread.
    """

    def __init__(self, name: str, opener: Callable[[], Any]) -> None:
        self._name, self._opened = name, threading.Event()
        self._queue: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._has_failed = False
        self._thread = threading.Thread(target=self._serve, args=[opener], name=name, daemon=True)
        self._thread.start()
        self._opened.wait(OPENING_SECONDS)

    def log(self, row: Mapping[str, float]) -> None:
        if not self._has_failed:
            self._queue.put(("row", dict(row)))

    def log_video(self, file: Path, frames: int) -> None:
        if not self._has_failed:
            self._queue.put(("video", (file, frames)))

    def _serve(self, opener: Callable[[], Any]) -> None:
        target = self._attempt(opener)
        self._opened.set()
        while target is not None:
            items = [self._queue.get()]
            with suppress(queue.Empty):
                while True:
                    items.append(self._queue.get_nowait())
            for kind, alike in groupby(items, lambda item: item[0]):
                values = [value for _, value in alike]
                if kind == "close":
                    self._attempt(target.close, values[0])
                    return
                if kind == "row" and not self._has_failed:
                    self._attempt(target.log, values)
                for video in values if kind == "video" and not self._has_failed else ():
                    self._attempt(target.log_video, *video)

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            if not self._has_failed:
                logger.warning(
                    "The %s failed, and the run goes on without it: %r", self._name, error
                )
            self._has_failed = True
            return None


def close_all(relays: Iterable[Relay], status: Status) -> None:
    end = time.monotonic() + (STOPPING_SECONDS if status == "unfinished" else FINISHING_SECONDS)
    for relay in (relays := list(relays)):
        relay._queue.put(("close", status))
    for relay in relays:
        relay._thread.join(max(end - time.monotonic(), 0))
        if relay._thread.is_alive():
            logger.warning("The %s has not caught up. All rows are in metrics.csv.", relay._name)
