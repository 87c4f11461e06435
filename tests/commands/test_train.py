"""``trl_marl.train``, as a script or a notebook calls it."""

import json
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import trl_marl
from trl_marl.cli import main
from trl_marl.commands.train import _words
from trl_marl.config import load_config
from trl_marl.errors import UsageError
from trl_marl.run import folder
from trl_marl.run.metrics import as_columns, read_metrics

TINY = ["algo=ippo", "task=game/match", "num_envs=8", "algo.steps=8", "algo.epochs=1", "frames=320"]
TINY += ["algo.minibatches=2", "eval.interval=128", "eval.final_episodes=8"]


def untimed(columns):
    return {name: x for name, x in columns.items() if not name.endswith("seconds")}


def stored(run):
    return untimed(as_columns(read_metrics(run / "metrics.csv")))


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """What the command line gives."""
    run = tmp_path_factory.mktemp("train") / "run"
    assert main(["train", *TINY, f"out={run}"]) == 0
    return stored(run)


def test_a_list_and_a_mapping_give_the_command_lines_run(tmp_path, expected):
    settings = {
        "algo": {"name": "ippo", "steps": np.int64(8), "epochs": 1},
        "task": "game/match",
        "algo.minibatches": 2,
        "num_envs": 8,
        "frames": 3.2e2,
        "eval": {"interval": 128, "final_episodes": 8},
        "out": tmp_path / "a folder",
    }
    for overrides in (settings, [*TINY, f"out={tmp_path}/list"]):
        result = trl_marl.train(overrides)
        np.testing.assert_equal(untimed(result.metrics), expected)
    assert (result.path, result.finished) == (tmp_path / "list", True)
    assert result.metrics["frames"].tolist() == [64, 128, 192, 256, 320]
    assert np.isnan(result.metrics["eval/return"]).tolist() == [True, False, True, False, False]
    torch.testing.assert_close(
        result.policy.state_dict(), trl_marl.load_policy(result.path).state_dict()
    )
    assert ("agents", "action") in trl_marl.make_env("game/match").rollout(1, result.policy)


@pytest.mark.parametrize(
    "value",
    ["3", "null", "true", "[a]", "", "'x'", "a=b, c", 1e-7, float("inf"), None, [1, "2", [0.5]]],
)
def test_a_mappings_values_arrive_as_they_are(value):
    config = load_config(_words({"algo": "ippo", "task": "game/match", "options": {"x": value}}))
    assert config.options["x"] == value


def test_the_callback_sees_each_row_and_cannot_change_the_run(tmp_path, expected):
    rows = []

    def callback(row):
        rows.append(dict(row))
        row.clear()
        return torch.rand(1).item() + np.random.rand() + random.random()  # True, but not `True`.

    result = trl_marl.train([*TINY, f"out={tmp_path}"], callback)
    seen = {name: [row.get(name, np.nan) for row in rows] for name in result.metrics}
    np.testing.assert_equal(seen, result.metrics)
    np.testing.assert_equal(untimed(result.metrics), expected)


def stop_iteration():
    raise StopIteration


@pytest.mark.parametrize("stop", [lambda: True, lambda: np.float32(1) > 0, stop_iteration])
def test_a_run_that_the_callback_stops_resumes_exactly(tmp_path, expected, stop):
    result = trl_marl.train([*TINY, f"out={tmp_path}"], lambda row: row["frames"] > 64 and stop())
    assert (result.metrics["frames"].tolist(), result.finished) == ([64, 128], False)
    assert main(["resume", str(tmp_path)]) == 0
    np.testing.assert_equal(stored(tmp_path), expected)


@pytest.mark.parametrize(
    ("act", "error"),
    [
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: os.kill(os.getpid(), signal.SIGINT), KeyboardInterrupt),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), KeyboardInterrupt),
    ],
)
def test_an_error_or_a_signal_is_raised_and_loses_nothing(tmp_path, expected, act, error):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    with pytest.raises(error):
        trl_marl.train([*TINY, f"out={tmp_path}"], lambda row: row["frames"] == 128 and act())
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert (tmp_path / folder.POLICY).exists()
    assert main(["resume", str(tmp_path)]) == 0
    np.testing.assert_equal(stored(tmp_path), expected)


@pytest.mark.parametrize(
    ("overrides", "callback", "message"),
    [
        ([*TINY, "algo.lrr=1"], None, "algo.lr"),
        ([*TINY, "--help"], None, "Unknown argument"),
        ("algo=ippo task=game/match", None, "list of texts"),
        ({"algo": "ippo", "model.network": torch.nn.Linear}, None, "FILE.py:NAME"),
        (TINY, [print], "function of one row"),
    ],
)
def test_a_mistake_raises_before_anything_is_written(
    overrides, callback, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        trl_marl.train(overrides, callback)
    assert not list(tmp_path.iterdir())


def test_calls_from_other_threads_give_the_same_run(tmp_path, expected):
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(trl_marl.train, [[*TINY, f"out={tmp_path}/{i}"] for i in range(2)])
    for result in results:
        np.testing.assert_equal(untimed(result.metrics), expected)


def test_the_callers_modes_of_torch_do_not_reach_the_run(tmp_path, expected):
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            result = trl_marl.train([*TINY, f"out={tmp_path}"])
            assert torch.is_inference_mode_enabled()
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_equal(untimed(result.metrics), expected)


FIRST_CALLS = """
import json, logging, random, signal, sys, threading
import numpy as np, torch, trl_marl

def state():
    return {
        "random": [random.getstate(), repr(np.random.get_state()), torch.get_rng_state().tolist()],
        "signals": [repr(signal.getsignal(number)) for number in signal.valid_signals()],
        "threads": [torch.get_num_threads(), *(thread.name for thread in threading.enumerate())],
        "logging": [repr(logging.getLogger(name).handlers) for name in (None, "trl_marl")],
    }

signal.signal(signal.SIGTERM, print)
sys.stderr.isatty = lambda: True  # For the progress bar.
changed, before, returns = [], state(), []
for task in ("vmas/simple", "vmas/simple", "vmas/nowhere"):
    try:
        more = [f"task={task}", "task.max_steps=4", "task.compile=false", "threads=2"]
        returns.append(trl_marl.train([*sys.argv[1:], *more]).metrics["train/return"].tolist())
    except ValueError:
        pass
    changed += [name for name, now in state().items() if now != before[name]]
print(json.dumps([changed, returns]))
"""


def test_a_new_process_is_left_as_it_was_found(tmp_path):
    command = [sys.executable, "-c", FIRST_CALLS, *(x for x in TINY if x != "task=game/match")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    changed, (first, second) = json.loads(done.stdout.splitlines()[-1])
    assert changed == []
    assert first == second
    assert len(list((tmp_path / "runs").iterdir())) == 2
