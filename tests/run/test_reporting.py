"""metrics.csv, the curve, the progress display and the external loggers."""

import importlib.util
import io
import json
import sys

import pytest
import torch
import yaml

from tests.run import support
from tests.run.support import BATCH, Command, rows, settings, train
from trl_marl import cli
from trl_marl.run import loggers, reporter
from trl_marl.run.metrics import MetricsFile, read_metrics


def test_the_run_folder(tmp_path, plots, capsys):
    auto = ["compile=auto", "task.compile=auto", "threads=auto", "device=auto"]
    run = train(tmp_path / "a b,c=é", task="game/truncation", iterations=3, extra=auto)
    table = rows(run, timings=True)
    assert [row["frames"] for row in table] == ["24", "48", "72"]
    assert [row["eval/return"] for row in table] == ["", "5.0", "5.0"]
    assert [row["train/return/agents"] for row in table] == ["5.0"] * 3
    phases = [float(value) for row in table for key, value in row.items() if "time/" in key]
    assert sum(phases) == pytest.approx(float(table[-1]["seconds"]), abs=1e-4)
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert "out" not in config
    settled = [config[key] for key in ("compile", "threads", "device", "actions")]
    assert "auto" not in [*settled, config["task"]["compile"]]
    record = json.loads((run / "run.json").read_text())
    assert (record["format"], record["status"]) == (2, "finished")
    assert record["versions"]["torch"].startswith(torch.__version__.split("+")[0])
    assert (run / "curve.png").read_bytes().startswith(b"\x89PNG")
    shown = capsys.readouterr().err
    assert "72/72 frames" in shown
    assert "frames/s" in shown
    assert "\r" not in shown


def test_a_terminal_gets_a_bar(tmp_path, monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    train(tmp_path / "run", task="game/truncation", iterations=2)
    assert "\r100%" in terminal.getvalue()
    assert "return 5" in terminal.getvalue()


def test_columns_can_appear_late_and_rows_after_a_checkpoint_go(tmp_path):
    path = tmp_path / "metrics.csv"
    file = MetricsFile(path, ["frames"])
    file.start(frames=0, iterations=0)
    for row in ({"frames": 1}, {"frames": 2, "a,b": 0.1}, {"frames": 3, "late": 1.0}):
        file.append(row)
    assert path.read_text() == 'frames,"a,b",late\n1,,\n2,0.1,\n3,,1.0\n'
    MetricsFile(path, ["frames"]).start(frames=2, iterations=2)
    assert read_metrics(path) == [{"frames": "1", "a,b": ""}, {"frames": "2", "a,b": "0.1"}]


def test_a_failing_logger_or_plot_does_not_end_training(tmp_path, monkeypatch, capsys):
    class Flaky:
        def __init__(self, run, settings, frames):
            pass

        def log(self, rows):
            raise ConnectionError("cannot log")

        def close(self, status):
            raise ValueError("cannot close")

    def unopenable(run, settings, frames):
        raise OSError("cannot open")

    monkeypatch.setattr(loggers, "check_installed", lambda kinds: None)
    monkeypatch.setattr(reporter, "LOGGERS", {"wandb": unopenable, "tensorboard": Flaky})
    monkeypatch.setattr(reporter, "plot_curve", lambda *_: 1 / 0)
    run = train(tmp_path / "run", extra=["loggers=[wandb,tensorboard]"])
    assert len(rows(run)) == 4
    shown = capsys.readouterr().err
    assert [shown.count(text) for text in ("cannot open", "cannot log", "curve failed")] == [1] * 3


def test_a_logger_that_is_not_installed_is_refused(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert cli.main(["train", *settings(tmp_path / "run", extra=["loggers=tensorboard"])]) == 2
    assert "trl-marl[tensorboard]" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", ["tensorboard", "wandb", "mlflow"])
def test_external_loggers_write_local_files(tmp_path, kind):
    if importlib.util.find_spec(kind) is None:
        pytest.skip(f"needs {kind}")
    run = tmp_path / "run"
    local = {"WANDB_MODE": "offline", "MLFLOW_TRACKING_URI": "", "HOME": str(tmp_path)}
    argv = ["train", *settings(run, task="game/truncation", extra=[f"loggers={kind}"])]
    with Command(argv, tmp_path / "log", environment=local) as command:
        assert command.wait() == 0
    assert "failed" not in command.output
    if kind == "tensorboard":
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(run / kind)).Reload().Scalars("eval/return")
        assert [(event.step, event.value) for event in events] == [(2 * BATCH, 5), (4 * BATCH, 5)]
    elif kind == "mlflow":
        lines = next((run / kind).rglob("metrics/eval/episode_length")).read_text().splitlines()
        assert [line.split()[1:3] for line in lines] == [["5.0", "48"], ["5.0", "96"]]
    else:
        assert b"episode_length" in next((run / kind).rglob("*.wandb")).read_bytes()
    assert support.rows(run)[-1]["eval/return"] == "5.0"


def test_the_first_curve_comes_with_an_early_evaluation(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(reporter, "SECONDS_TO_FIRST_PLOT", 0.0)
    monkeypatch.setattr(reporter, "plot_curve", lambda run, *_: drawn.append(len(rows(run))))
    train(tmp_path / "run", iterations=6)
    assert drawn == [2, 6]
