"""Wait for a command's progress, and kill it with all its workers."""

import time
from contextlib import suppress

import psutil


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        members = [process, *process.children(recursive=True)]
        for action in ("suspend", "kill"):
            for member in members:
                with suppress(psutil.NoSuchProcess):
                    getattr(member, action)()
        process.wait()


def until(condition):
    deadline = time.monotonic() + 300
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result
