"""Kills, signals, full disks and damaged files, with real processes."""

import os
import random
import resource
import shutil
import signal
import time
from functools import partial

import pytest
import torch

from tests.run import support
from tests.run.support import BATCH, FAMILIES, Command, assert_same_run, rows, settings, train
from trl_marl import cli
from trl_marl.run import folder

EVERY_ITERATION = ["checkpoint.interval=0"]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """Four iterations that nothing disturbed."""
    return train(tmp_path_factory.mktemp("whole") / "run", extra=EVERY_ITERATION)


@pytest.mark.parametrize("family", FAMILIES)
def test_kill_9_at_random_moments(tmp_path, family):
    options = {"family": family, "task": "game/memory", "iterations": 24}
    expected = train(tmp_path / "whole", **options, extra=["model=gru"])
    run, moments = tmp_path / "run", random.Random(family)
    argv = ["train", *settings(run, **options, extra=["model=gru", *EVERY_ITERATION])]
    for row in (2, 7, 12):
        with Command(argv, tmp_path / "log") as command:
            command.wait_until(lambda row=row: support.count_rows(run) >= row)
            time.sleep(moments.uniform(0, 0.04))
        argv = ["resume", str(run)]
    assert cli.main(argv) == 0
    assert_same_run(expected, run)


def die_before_rename(number):
    """Die when a file or folder is about to get its final name, for the given time."""
    calls = iter(range(1, 10**6))
    for name in ("replace", "rename"):

        def rename(*args, real=getattr(os, name)):  # noqa: B008
            if next(calls) == number:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args)

        setattr(os, name, rename)


# From the folder's creation, through a first checkpoint, to the removal of an old one.
@pytest.mark.parametrize("number", [1, 2, 3, 4, 5, 6, 7, 8, 10, 13, 19, 20])
def test_kill_9_in_the_middle_of_a_write(tmp_path, whole, number):
    run = tmp_path / "run"
    argv = ["train", *settings(run, extra=EVERY_ITERATION)]
    with Command(argv, tmp_path / "log", partial(die_before_rename, number)) as command:
        assert command.wait() == -signal.SIGKILL
    assert cli.main(argv if folder.status(run) == "absent" else ["resume", str(run)]) == 0
    assert_same_run(whole, run)
    assert not list(run.rglob("*.partial"))


def test_a_run_killed_before_its_first_checkpoint_starts_again(tmp_path, whole, capsys):
    run = tmp_path / "run"
    kill = partial(support.signal_at_row, 3, signal.SIGKILL)
    with Command(["train", *settings(run)], tmp_path / "log", kill) as command:
        assert command.wait() == -signal.SIGKILL
    with open(run / "metrics.csv", "a") as file:
        file.write("72,0.1")  # A torn row, as a power cut can leave.
    assert cli.main(["resume", str(run)]) == 0
    assert "starting again" in capsys.readouterr().err
    assert_same_run(whole, run)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_run_and_a_second_user_is_refused(tmp_path, capsys, number):
    run = tmp_path / "run"
    argv = ["train", *settings(run, iterations=10**6)]
    with Command(argv, tmp_path / "log") as command:
        command.wait_until(lambda: support.count_rows(run) >= 1)
        for second in (argv, ["resume", str(run)]):
            assert cli.main(second) == 2
            assert "Another process is using" in capsys.readouterr().err
        command.send(number)
        assert command.wait() == 128 + number
    assert "trl-marl resume" in command.output
    assert "Traceback" not in command.output
    assert int(support.checkpoints(run)[0].name) == int(rows(run)[-1]["frames"])
    assert (run / "curve.png").exists()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGES = {
    "flipped bit": lambda checkpoint: flip_a_bit(checkpoint / "rank0.pt"),
    "cut short": lambda checkpoint: os.truncate(checkpoint / "rank0.pt", 1000),
    "missing file": lambda checkpoint: (checkpoint / "rank0.pt").unlink(),
    "empty manifest": lambda checkpoint: (checkpoint / "manifest.json").write_text(""),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, whole, capsys, damage):
    run = shutil.copytree(whole, tmp_path / "run")
    DAMAGES[damage](support.checkpoints(run)[0])
    assert cli.main(["resume", str(run)]) == 0
    said = capsys.readouterr().err
    assert "is damaged" in said
    assert f"Resuming at {3 * BATCH} frames" in said
    assert_same_run(whole, run)


def test_with_every_checkpoint_damaged_nothing_is_overwritten(tmp_path, whole, capsys):
    run = shutil.copytree(whole, tmp_path / "run")
    for checkpoint in support.checkpoints(run):
        flip_a_bit(checkpoint / "rank0.pt")
    before = support.contents(run)
    assert cli.main(["resume", str(run)]) == 2
    assert "Every checkpoint" in capsys.readouterr().err
    assert support.contents(run) == before


def test_a_damaged_policy_is_refused_and_resume_mends_it(tmp_path, whole, capsys):
    run = shutil.copytree(whole, tmp_path / "run")
    content = (run / "policy.pt").read_bytes()
    weight = max(torch.load(run / "policy.pt")["weights"].values(), key=torch.numel)
    (run / "policy.pt").write_bytes(content.replace(weight.numpy().tobytes()[:8], b"12345678"))
    assert cli.main(["evaluate", str(run)]) == 2
    assert "damaged" in capsys.readouterr().err
    assert cli.main(["resume", str(run)]) == 0
    assert_same_run(whole, run)


class Tripwire:
    """Unpickling one makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_loading_a_policy_runs_none_of_its_code(tmp_path, whole, capsys):
    run = shutil.copytree(whole, tmp_path / "run")
    content = torch.load(run / "policy.pt") | {"frames": Tripwire(tmp_path / "tripped")}
    torch.save(content, run / "policy.pt")
    assert cli.main(["evaluate", str(run)]) == 2
    assert "more than tensors" in capsys.readouterr().err
    assert not (tmp_path / "tripped").exists()


def limit_file_size(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_full_disk_is_a_clear_error_and_earlier_checkpoints_stay_whole(tmp_path, whole):
    run = shutil.copytree(whole, tmp_path / "run")
    before = support.contents(run / "checkpoints")
    size = (support.checkpoints(run)[0] / "rank0.pt").stat().st_size
    argv = ["resume", str(run), f"frames={6 * BATCH}"]
    with Command(argv, tmp_path / "log", partial(limit_file_size, size - 2000)) as command:
        assert command.wait() == 1
    assert "error: Cannot write" in command.output
    assert "Traceback" not in command.output
    assert support.contents(run / "checkpoints") == before
    assert folder.status(run) == "failed"
    assert cli.main(argv) == 0
    assert [int(row["frames"]) for row in rows(run)] == [BATCH * i for i in range(1, 7)]


def test_out_is_never_overwritten(tmp_path, whole, capsys):
    (tmp_path / "metrics.csv").write_text("mine")
    for out, message in ((whole, "already holds a run"), (tmp_path, "would overwrite")):
        before = support.contents(out)
        assert cli.main(["train", *settings(out)]) == 2
        assert message in capsys.readouterr().err
        assert support.contents(out) == before
