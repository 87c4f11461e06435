"""One run on two CPU ranks, as real processes on loopback."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import torch

from tests.run import support
from tests.run.support import BATCH, FAMILIES, Command, assert_identical, rows, settings
from trl_marl import cli
from trl_marl.run import folder


@contextmanager
def two_ranks(argv, logs, prepare=(None, None)):
    """What torchrun starts, less its habit of ending the other ranks when one dies."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                Command(argv, logs / f"rank{i}.log", prepare[i], shared | {"RANK": str(i)})
            )
            for i in range(2)
        ]


def run_ranks(argv, logs, status=0, prepare=(None, None)):
    with two_ranks(argv, logs, prepare) as ranks:
        assert [rank.wait() for rank in ranks] == [status] * 2, [rank.output for rank in ranks]
    return ranks


@pytest.mark.parametrize("family", FAMILIES)
def test_ranks_keep_equal_weights_and_resume_exactly(tmp_path, family):
    whole, run = tmp_path / "whole", tmp_path / "run"
    options = {"family": family, "iterations": 8, "extra": ["model=gru"]}
    ranks = run_ranks(["train", *settings(whole, **options)], tmp_path)
    assert "frames/s" in ranks[0].output
    assert ranks[1].output == ""
    assert [int(row["frames"]) for row in rows(whole)] == [2 * BATCH * i for i in range(1, 5)]
    first, second = (support.final_state(whole, rank) for rank in range(2))
    assert_identical(first["policy"], second["policy"])
    with pytest.raises(AssertionError):
        assert_identical(first["collector"], second["collector"])
    assert not torch.equal(*(x["run.generators"]["torch_cpu"] for x in (first, second)))

    # A signal to one rank stops both, after the same iteration.
    stop = partial(support.signal_at_row, 2, signal.SIGTERM)
    run_ranks(["train", *settings(run, **options)], tmp_path, 143, prepare=(stop, None))
    run_ranks(["resume", run], tmp_path)
    support.assert_same_run(whole, run)
    assert_identical(second, support.final_state(run, rank=1))


@pytest.mark.parametrize(("victim", "fate"), [(0, "SIGKILL"), (1, "SIGKILL"), (1, "SIGSTOP")])
def test_a_dead_or_hung_rank_ends_the_job(tmp_path, victim, fate):
    run = tmp_path / "run"
    with two_ranks(
        ["train", *settings(run, iterations=10**6, extra=["rank_timeout=8"])], tmp_path
    ) as ranks:
        ranks[0].wait_until(lambda: support.count_rows(run) >= 1)
        ranks[victim].send(signal.Signals[fate])
        survivor = ranks[1 - victim]
        assert survivor.wait() == 1
    assert "Lost contact with another rank" in survivor.output
    assert "Traceback" not in survivor.output


def test_one_damaged_rank_file_sends_both_back(tmp_path, capsys):
    run = tmp_path / "run"
    argv = ["train", *settings(run, iterations=6, extra=["checkpoint.interval=0"])]
    run_ranks(argv, tmp_path)
    expected = support.final_state(run, rank=1)
    os.truncate(support.checkpoints(run)[0] / "rank1.pt", 100)
    assert "rank1.pt is wrong" in run_ranks(["resume", run], tmp_path)[0].output
    assert_identical(expected, support.final_state(run, rank=1))

    assert all("already holds a run" in rank.output for rank in run_ranks(argv, tmp_path, 2))
    assert cli.main(["resume", str(run)]) == 2
    assert "torchrun --nproc-per-node 2" in capsys.readouterr().err


def test_torchrun(tmp_path):
    # A file for the rendezvous, and rank 0's own store, keep every listener on loopback.
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"]
    launcher += [f"--rdzv-endpoint={tmp_path / 'rendezvous'}"]
    subprocess.run(
        [*launcher, "-m", "trl_marl", "train", *settings(tmp_path / "run")],
        env=os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        check=True,
        timeout=300,
    )
    assert folder.status(tmp_path / "run") == "finished"
    assert_identical(*(support.final_state(tmp_path / "run", rank)["policy"] for rank in (0, 1)))
