"""What schedulers do to a run: signal all its processes, requeue it, limit it, move it."""

import errno
import fcntl
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.experiments.processes import kill_tree, until
from tests.run import support
from tests.run.support import BATCH, Command, assert_same_run, rows, settings, train
from tests.run.test_ranks import two_ranks
from tests.run.test_resume import stop_at_row
from trl_marl import cli, signals
from trl_marl.errors import UsageError
from trl_marl.learners import OnPolicyLearner
from trl_marl.run import folder, limits, locks, timing
from trl_marl.run.evaluation import Evaluator

ENDLESS = {"iterations": 10**6}


def signal_all(pids, number):
    job = [x for pid in pids for x in (psutil.Process(pid), *psutil.Process(pid).children(True))]
    for process in job:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    return job


def assert_all_is_saved(run):
    assert int(support.checkpoints(run)[0].name) == int(rows(run)[-1]["frames"])
    assert folder.status(run) == "unfinished"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_workers_outlast_a_signal_to_all(number, tmp_path):
    task = {"task": "pettingzoo/simple_spread", "extra": ["task.workers=1", "eval.enabled=false"]}
    with Command(
        ["train", *settings(run := tmp_path / "run", **task, **ENDLESS)], tmp_path / "log"
    ) as job:
        job.wait_until(lambda: support.count_rows(run) >= 2)
        assert len(signal_all([job.process.pid], number)) == 2
        assert job.wait() == 128 + number
    assert_all_is_saved(run)


def test_ranks_take_a_forwarded_signal_for_the_same_one(tmp_path):
    with two_ranks(["train", *settings(run := tmp_path / "run", **ENDLESS)], tmp_path) as ranks:
        ranks[0].wait_until(lambda: support.count_rows(run) >= 2)
        for _ in range(3):
            signal_all([rank.process.pid for rank in ranks], signal.SIGTERM)
            time.sleep(0.002)
        assert {rank.wait() for rank in ranks} <= {143, -signal.SIGTERM}
    assert_all_is_saved(run)


def test_only_a_second_ctrl_c_stops_at_once():
    with signals.StopRequest() as stop:
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGTERM, signal.SIGINT):
            signal.raise_signal(number)
        assert stop.status == 138
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def hang_in_call(owner, name, call, monkeypatch):
    """That call gets a SIGTERM, and would then take a minute."""
    original, calls = getattr(owner, name), []

    def slow(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(1)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
            pytest.fail("It was not left.")
        return result

    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.05)
    monkeypatch.setattr(owner, name, slow)


@pytest.mark.parametrize(
    ("owner", "name", "call", "kept"),
    [
        (OnPolicyLearner, "update", 4, 3),
        (Evaluator, "__call__", 2, 4),
        (Evaluator, "__call__", 3, 6),
    ],
    ids=["an update", "an evaluation", "the last evaluation"],
)
def test_work_that_takes_too_long_is_left_and_the_run_stays_exact(
    owner, name, call, kept, tmp_path, monkeypatch
):
    whole, run = train(tmp_path / "whole", iterations=6), tmp_path / "run"
    with monkeypatch.context() as patch:
        hang_in_call(owner, name, call, patch)
        if name == "update":
            patch.setattr(timing, "_LONG_ITERATION", 0)
            patch.setattr(timing, "_SHARE_OF_A_LONG_ONE", 1e9)
        assert cli.main(["train", *settings(run, iterations=6)]) == 143
    assert int(support.checkpoints(run)[0].name) == kept * BATCH
    assert folder.status(run) == "unfinished"
    assert cli.main(["resume", str(run)]) == 0
    assert_same_run(whole, run)
    assert folder.status(run) == "finished"


def test_the_same_command_starts_goes_on_and_finds_the_run_finished(tmp_path, monkeypatch, capsys):
    whole, run = train(tmp_path / "whole"), tmp_path / "run"
    (file := tmp_path / "mine.yaml").write_text("preset: auto\nalgo: {gamma: 0.95}\n")
    argv = ["train", "--continue", "--config", str(file), *settings(run), "actions=auto"]
    stop_at_row(2, argv, monkeypatch)
    assert cli.main([*argv, "checkpoint.keep=3"]) == 0
    assert_same_run(whole, run)
    assert cli.main(argv) == 0 and "has finished" in capsys.readouterr().err
    assert cli.main([*argv, f"frames={5 * BATCH}"]) == 0 and len(rows(run)) == 5

    before = support.contents(run)
    file.write_text("preset: auto\nalgo: {gamma: 0.9}\n")
    for words, message in [
        (argv, "'algo.gamma' is fixed by the run"),
        (argv[:2] + argv[4:], "algo.gamma=0.95, which this command lacks"),
        (["train", "--continue", "algo=mappo", "task=game/match"], "needs out=DIR"),
    ]:
        assert cli.main(words) == 2 and message in capsys.readouterr().err
    assert support.contents(run) == before


@pytest.mark.parametrize("index", [0, 1], ids=["run", "sweep"])
def test_the_manuals_sbatch_script(index, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "cluster.md").read_text()
    script = re.findall(r"^```sh\n(.*?)^```", page, re.M | re.S)[index]
    small = "task=game/match num_envs=2 algo.steps=4 eval.enabled=false compile=false device=cpu"
    (tmp_path / "job").write_text(script.replace("task=vmas/balance", small))
    for name, text in {"srun": 'exec "$@"', "scontrol": 'echo "$@" > requeued'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    environment, frames = os.environ | {"PATH": path, "SLURM_JOB_ID": "7"}, 0

    def started():
        return [file.parent for file in tmp_path.rglob(folder.METRICS)]

    def has_gone_on(job, before):
        return sum(map(support.count_rows, started())) > before + 3 or job.poll() is not None

    for number in (signal.SIGUSR1, signal.SIGTERM):
        with ExitStack() as exits:
            job = psutil.Popen(
                ["bash", "job"], cwd=tmp_path, env=environment, stderr=subprocess.PIPE
            )
            exits.callback(kill_tree, job)
            until(partial(has_gone_on, job, frames))
            # The early warning is for the job's steps, and not for its script.
            reached = signal_all(
                [job.children()[0].pid if number == signal.SIGUSR1 else job.pid], number
            )
            assert job.wait(60) == 128 + number, job.stderr.read()
            training = [run for run in started() if rows(run)]
            for run in training:  # at once, since the scheduler now kills all that is left
                assert_all_is_saved(run)
            assert training and reached
            frames = sum(map(support.count_rows, training))
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"


@pytest.mark.parametrize(
    "files",
    [
        {
            "self": "0::/slurm/job/step",
            "slurm/job/cpu.max": "150000 100000",
            "slurm/job/step/cpu.max": "max 100000",
            "slurm/job/memory.max": "5000",
            "slurm/job/memory.stat": "anon 1500\nfile 3000\nshmem 500",
            "slurm/job/step/memory.max": "max",
        },
        {
            "self": "5:memory:/job\n4:cpu,cpuacct:/job\n3:cpuset:/other",
            "cpu,cpuacct/cpu.cfs_quota_us": "-1",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "cpu,cpuacct/job/cpu.cfs_quota_us": "200000",
            "cpu,cpuacct/job/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "9223372036854771712",
            "memory/job/memory.limit_in_bytes": "5000",
            "memory/job/memory.stat": "rss 1\ntotal_cache 3000\ntotal_rss 2000",
        },
    ],
    ids=["version 2", "version 1"],
)
def test_cores_and_memory_are_the_jobs(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(limits, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(limits, "CGROUPS", tmp_path)
    for affinity, cores in ((64, 2), (1, 1)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid, count=affinity: set(range(count)))
        assert limits.usable_cores() == cores
    assert limits.free_memory() == 3000


def without_flock(node, patch=setattr):
    def flock(*_):
        raise OSError(errno.ENOSYS, "no flock")

    patch(fcntl, "flock", flock)
    patch(socket, "gethostname", lambda: node)
    patch(locks, "LEASE_SECONDS", 2.0)


@contextmanager
def on_node_a(tmp_path, monkeypatch):
    argv = ["train", *settings(run := tmp_path / "run", **ENDLESS), "checkpoint.interval=0"]
    with Command(argv, tmp_path / "log", partial(without_flock, "a")) as job:
        job.wait_until(lambda: support.count_rows(run) >= 2)
        without_flock("b", monkeypatch.setattr)
        yield run, job


def test_without_flock_a_living_writer_is_refused_and_a_killed_one_replaced(tmp_path, monkeypatch):
    with on_node_a(tmp_path, monkeypatch) as (run, _), pytest.raises(UsageError, match="is using"):
        folder.check_unlocked(run)
    frames = (support.count_rows(run) + 1) * BATCH
    assert cli.main(["resume", str(run), f"frames={frames}"]) == 0
    assert folder.status(run) == "finished"


def test_without_flock_a_suspended_writer_finds_itself_replaced(tmp_path, monkeypatch):
    with on_node_a(tmp_path, monkeypatch) as (run, job):
        job.send(signal.SIGSTOP)
        lock = folder.acquire(run)
        job.send(signal.SIGCONT)
        assert job.wait() == 1 and "has taken" in job.output
        lock.release()
    assert folder.status(run) == "unfinished"


def test_a_logger_that_hangs_holds_nothing_up(tmp_path, monkeypatch, caplog):
    from trl_marl.run import loggers, relay

    let_go, calls = threading.Event(), []

    class Stuck:
        def __init__(self, *_):
            pass

        def log(self, rows):
            let_go.wait()
            calls.append([row["frames"] for row in rows])

        def close(self, status):
            calls.append(status)

    monkeypatch.setitem(loggers.LOGGERS, "tensorboard", Stuck)
    monkeypatch.setattr(relay, "FINISHING_SECONDS", 0.01)
    run = train(tmp_path / "run", extra=["loggers=tensorboard"])
    assert folder.status(run) == "finished" and not calls and "has not caught up" in caplog.text
    let_go.set()
    until(lambda: "finished" in calls)
    assert [x for call in calls[:-1] for x in call] == [BATCH * i for i in range(1, 5)]


def wandb_records(file):
    """Its log is in blocks of 32 KiB, and a record may be in pieces."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, body = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        body, at = body + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 32768 if -at % 32768 < 7 else 0
        if kind in (1, 4):
            yield Record.FromString(body)
            body = b""


def test_loggers_show_how_a_run_ended_and_go_on_in_the_same_run(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run, local = (
        tmp_path / "run",
        {"WANDB_MODE": "offline", "MLFLOW_TRACKING_URI": "", "HOME": str(tmp_path)},
    )

    def ends(status, *argv, prepare=None):
        with Command(argv, tmp_path / "log", prepare, local) as command:
            assert command.wait() == status and " logger " not in command.output, command.output
        (meta,) = run.glob("mlflow/*/*/meta.yaml")
        newest = max(run.glob("wandb/offline-run*/*.wandb"), key=os.path.getmtime)
        records = list(wandb_records(newest))
        assert newest.name == f"run-{(run / 'wandb.id').read_text()}.wandb"
        (code,) = [x.exit.exit_code for x in records if x.HasField("exit")]
        preempted = any(x.HasField("preempting") for x in records)
        return re.search(r"^status: (\d)", meta.read_text(), re.M)[1], code, preempted

    killed, failed, finished = "543"  # as MLflow's file store numbers them
    argv = ["train", *settings(run, iterations=6), "loggers=[tensorboard,wandb,mlflow]"]
    assert ends(143, *argv, prepare=partial(support.signal_at_row, 2, signal.SIGTERM)) == (
        killed,
        1,
        True,
    )
    assert ends(1, "resume", run, prepare=fail_in_row_5) == (failed, 1, False)
    assert ends(0, "resume", run) == (finished, 0, False)  # It makes rows 3 and 4 again.
    steps = [BATCH * i for i in range(1, 7)]
    assert [
        x.step for x in EventAccumulator(str(run / "tensorboard")).Reload().Scalars("seconds")
    ] == steps
    lines = next(run.glob("mlflow/*/*/metrics/seconds")).read_text().splitlines()
    assert [int(line.split()[2]) for line in lines] == steps


def fail_in_row_5():
    update, calls = OnPolicyLearner.update, []

    def failing(learner, batch):
        calls.append(1)
        return update(learner, batch) | ({"loss": float("nan")} if len(calls) == 3 else {})

    OnPolicyLearner.update = failing
