import csv
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.experiments.processes import kill_tree, until
from tests.run.support import checkpoints
from trl_marl.cli import main
from trl_marl.errors import RunError
from trl_marl.experiments import load_runs
from trl_marl.experiments.records import beside, planned_runs
from trl_marl.experiments.resources import Workers
from trl_marl.experiments.sweep import sweep as run_sweep
from trl_marl.run import folder
from trl_marl.run.metrics import read_metrics

TINY = ["num_envs=8", "algo.steps=8", "checkpoint.interval=0", "eval.final_episodes=8"]
TINY += ["algo.epochs=1", "algo.minibatches=2"]
ONE_PAIR = ["algo=ippo", "task=game/match", *TINY]
GRID = ["algo=ippo,mappo", "task=game/match,game/xor", "seed=0,1,2", "frames=640", *TINY]


@contextmanager
def sweep_process(*arguments):
    command = [sys.executable, "-m", "trl_marl", "sweep", *arguments]
    process = psutil.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        yield process
    finally:
        kill_tree(process)
        process.stderr.close()


def having(status, out):
    return [run for run in planned_runs(out) if folder.status(run) == status]


def freeze_a_run(sweep, out, among=None, last=8):
    """Suspend a run that has a checkpoint and is not done; returns it and its process."""

    def midway(run):
        return 2 <= len(read_metrics(run / folder.METRICS)) <= last

    def attempt():
        assert sweep.poll() is None, sweep.stderr.read()
        for run in filter(midway, among or having("unfinished", out)):
            for process in sweep.children(recursive=True):
                with suppress(psutil.Error):
                    if str(beside(run, ".lock")) in [file.path for file in process.open_files()]:
                        process.suspend()
                        if midway(run):
                            return run, process
                        process.resume()
        return None

    return until(attempt)


def attempts(run):
    lines = beside(run, ".log").read_text().splitlines()
    return [line.split()[2] for line in lines if line.startswith("=== ")]


def snapshot(runs):
    files = [path for run in runs for path in [*run.rglob("*"), beside(run, ".log")]]
    return {path: path.stat().st_mtime_ns for path in files}


def losses(run):
    rows = read_metrics(run / folder.METRICS)
    return [{k: v for k, v in row.items() if "loss" in k or k == "frames"} for row in rows]


@pytest.mark.parametrize("options", [[], ["--ray"]], ids=["local", "ray"])
def test_a_killed_sweep_completes_without_repeating_a_finished_run(tmp_path, options):
    pytest.importorskip("ray" if options else "scipy")
    out = tmp_path / "a,b"
    arguments = [*GRID, f"out={out}", *options]
    with sweep_process(*arguments, "--workers", "2") as sweep:
        until(lambda: len(having("finished", out)) >= 3 or sweep.poll() is not None)
        cut, _ = freeze_a_run(sweep, out)
        if options:
            members = sweep.children(recursive=True)
            sockets = [s for member in members if member.is_running() for s in listening(member)]
            assert sockets and all(ip.endswith("127.0.0.1") or ip == "::1" for ip in sockets)
    finished = having("finished", out)
    before = snapshot(finished)
    assert 3 <= len(finished) < 12

    with sweep_process(*arguments, "--workers", "1") as sweep:
        # This time lose one worker, whose run the sweep must bring to its end by itself.
        lost, process = freeze_a_run(sweep, out, among=having("absent", out))
        if options:
            process.parent().parent().kill()  # The Ray worker, above its fork server.
        process.kill()
        messages = sweep.communicate()[1]
    assert sweep.returncode == 0, messages
    assert f"{len(finished)} already finished" in messages
    assert len(having("finished", out)) == 12
    assert snapshot(finished) == before
    for run in (lost, cut):
        assert attempts(run)[-2:] == ["train", "resume"]
        alone = tmp_path / run.name
        assert main(["train", "--config", str(run / folder.CONFIG), f"out={alone}"]) == 0
        assert losses(run) == losses(alone)

    if not options:
        assert main(["report", str(out)]) == 0
        with (out / "report" / "returns.csv").open() as file:
            rows = [(row["Task"], row["Method"], row["Seeds"]) for row in csv.DictReader(file)]
        assert rows == [(t, a, "3") for t in ("game/match", "game/xor") for a in ("ippo", "mappo")]


def listening(process):
    with suppress(psutil.NoSuchProcess):
        return [c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    return []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_runs_stop_and_save_when_the_sweep_alone_is_signalled(tmp_path, number):
    arguments = [*ONE_PAIR, "seed=0,1", "frames=1e9", f"out={tmp_path}", "--workers", "1"]
    with sweep_process(*arguments) as sweep:
        run, process = freeze_a_run(sweep, tmp_path, last=1e6)
        try:
            sweep.send_signal(number)
            process.resume()
            assert sweep.wait() == (143 if number == signal.SIGTERM else -number)
            until(lambda: "Stopped and saved" in beside(run, ".log").read_text())
        finally:
            kill_tree(process)
    assert [run.status for run in load_runs(tmp_path)] == ["unfinished", "not started"]


def test_a_failed_run_is_listed_and_tried_again(tmp_path, capsys):
    source, out = tmp_path / "source", tmp_path / "sweep"
    arguments = ["sweep", *ONE_PAIR, "frames=64", f"init_from={source},null", f"out={out}"]
    assert main([*arguments, "--workers", "1"]) == 1
    [good], [bad] = having("finished", out), having("absent", out)
    failures = capsys.readouterr().err.partition("1 of 2 runs failed")[2]
    assert bad.name in failures and "not a run folder" in failures and good.name not in failures
    assert {run.path: run.status for run in load_runs(out)} == {good: "finished", bad: "failed"}

    assert main(["train", *ONE_PAIR, "frames=64", f"out={source}"]) == 0
    assert main(arguments) == 0
    assert (attempts(good), attempts(bad)) == (["train"], ["train", "train"])


def test_an_unfinished_run_is_resumed_and_a_finished_one_is_left(tmp_path):
    arguments = ["sweep", *ONE_PAIR, "seed=0,1", "frames=192", f"out={tmp_path}", "--workers", "1"]
    assert main(arguments) == 0
    cut, whole = planned_runs(tmp_path)
    expected, before = losses(cut), snapshot([whole])
    shutil.rmtree(checkpoints(cut)[0])  # As if it had been killed before its last checkpoint.
    record = folder.RunFolder(cut)
    record.reopen()
    record.set_status("unfinished")
    record.release()
    assert main(arguments) == 0
    assert attempts(cut) == ["train", "resume"]
    assert "Resuming at 128 frames" in beside(cut, ".log").read_text()
    assert losses(cut) == expected and snapshot([whole]) == before


def test_a_run_that_keeps_dying_is_given_up(tmp_path):
    with pytest.raises(RunError, match="ended early"):
        # `len` stands for a command that exits without finishing the run.
        run_sweep([*ONE_PAIR, f"out={tmp_path}"], command=len, workers=Workers(retries=1))
    assert [attempts(run) for run in planned_runs(tmp_path)] == [["train", "train"]]


def test_changed_settings_behind_the_same_overrides_are_refused(tmp_path, capsys):
    file = tmp_path / "base.yaml"
    arguments = ["sweep", "--config", str(file), *ONE_PAIR, f"out={tmp_path}"]
    file.write_text("frames: 64")
    assert main(arguments) == 0
    assert main([*arguments, "threads=2"]) == 0
    assert [attempts(run) for run in planned_runs(tmp_path)] == [["train"]]
    assert main([*arguments, "frames=6.4e1", "algo.name=IPPO", "model=mlp", "threads=auto"]) == 0
    assert [attempts(run) for run in planned_runs(tmp_path)] == [["train"]]
    file.write_text("frames: 128")
    assert main(arguments) == 2
    assert "was run with frames=64, but would now have frames=128" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["algo=ippo,mapo", "task=game/match"], "With algo=mapo:"),
        ([*ONE_PAIR, "seed=0,-1"], "With seed=-1:"),
        ([*ONE_PAIR, "seed=1,01"], "the same run"),
        ([*ONE_PAIR, "task.kwargs.n_agent=2"], "n_agent"),
        ([*ONE_PAIR, "--retries", "-1"], "--retries"),
        ([*ONE_PAIR, "--workers", "2", "--ray-address", "auto"], "not --workers"),
    ],
)
def test_a_mistake_in_any_run_stops_the_sweep_before_it_writes(
    tmp_path, capsys, arguments, message
):
    assert main(["sweep", *arguments, f"out={tmp_path / 'out'}"]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
