"""Train in a new process, as a user would, and read what the run wrote."""

import csv
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Finished:
    rows: list[dict[str, float]]
    wall_seconds: float
    peak_memory_mb: float
    seconds_to_first_row: float

    @property
    def frames_per_second(self):
        """Without the first iteration, which includes compiling."""
        first, last = self.rows[0], self.rows[-1]
        return (last["frames"] - first["frames"]) / (last["seconds"] - first["seconds"])

    def share(self, part):
        return sum(row[f"time/{part}_seconds"] for row in self.rows[1:]) / (
            self.rows[-1]["seconds"] - self.rows[0]["seconds"]
        )


def read_rows(run):
    path = Path(run, "metrics.csv")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    rows = csv.DictReader(line for line in lines if line.endswith("\n"))
    return [{key: float(value) for key, value in row.items() if value} for row in rows]


def train(*overrides, empty_caches=False, until=None, python=None):
    """Run `trl-marl train`. With `until`, stop at the first row for which it holds.

    `python` is the interpreter of an environment that holds another version of this library.
    """
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w+") as log:
        run = Path(folder, "run")
        # With -P, the version in the working directory does not hide that one.
        command = [python, "-P"] if python else [sys.executable]
        command += ["-m", "trl_marl", "train", *overrides, f"out={run}"]
        env = {**os.environ, **({"TRL_MARL_CACHE": folder} if empty_caches else {})}
        start, first_row = time.perf_counter(), None
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            time.sleep(0.1)
            rows = read_rows(run) if until or first_row is None else []
            if rows and first_row is None:
                first_row = time.perf_counter() - start
            if until and (reached := [i for i, row in enumerate(rows) if until(row)]):
                seconds = time.perf_counter() - start
                process.kill()
                peak = os.wait4(process.pid, 0)[2].ru_maxrss / 1024
                return Finished(rows[: reached[0] + 1], seconds, peak, first_row)
        if ended[1]:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read()}")
        seconds = time.perf_counter() - start
        return Finished(read_rows(run), seconds, ended[2].ru_maxrss / 1024, first_row or seconds)
