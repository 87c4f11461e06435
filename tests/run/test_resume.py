"""A run that is stopped and resumed ends as one that never stopped."""

import json
import shutil
import signal

import pytest
import torch
import yaml

from tests.run import support
from tests.run.support import BATCH, FAMILIES, assert_same_run, rows, settings, train
from trl_marl import cli
from trl_marl.run import folder

SMALL_NAVIGATION = ["task.max_steps=7", "task.kwargs.n_agents=2"]
SMALL_TAG = ["task.kwargs.num_adversaries=2", "task.kwargs.num_landmarks=1"]
# Six steps a batch: episodes, and memory, are in progress at a checkpoint.
TASKS = {
    "vmas/navigation": [*SMALL_NAVIGATION, "task.compile=true", "compile=true"],
    "game/memory": ["compile=true"],
    "game/mixed": [],
    "vmas/simple_tag": ["task.max_steps=7", *SMALL_TAG],
}


def stop_at_row(row, argv, monkeypatch):
    with monkeypatch.context() as patch:
        support.signal_at_row(row, signal.SIGTERM, patch.setattr)
        assert cli.main(argv) == 128 + signal.SIGTERM


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("task", "model"),
    [
        ("vmas/navigation", "mlp"),
        ("vmas/simple_tag", "gru"),
        ("game/memory", "gru"),
        ("game/mixed", "mlp"),
    ],
)
def test_resume_is_exact(tmp_path, monkeypatch, family, task, model):
    options = {"family": family, "task": task, "iterations": 6}
    options["extra"] = [f"model={model}", *TASKS[task]]
    if task == "game/mixed" and family != "on_policy":
        options["extra"] += ["algo.buffer_storage=disk", "algo.n_step=2"]
    whole = train(tmp_path / "whole", **options)
    run = tmp_path / "stopped"
    stop_at_row(1, ["train", *settings(run, **options)], monkeypatch)
    stop_at_row(4, ["resume", str(run)], monkeypatch)
    assert len(rows(run)) == 4
    assert folder.status(run) == "unfinished"
    moved = shutil.move(run, tmp_path / "déplacé, a=b")
    assert cli.main(["resume", str(moved)]) == 0
    assert folder.status(moved) == "finished"
    assert_same_run(whole, moved)
    assert any(value for name, value in rows(whole)[2].items() if "loss" in name)
    seconds = [float(row["seconds"]) for row in rows(moved, timings=True)]
    assert seconds == sorted(seconds)


def test_a_checkpoint_holds_only_the_filled_part_of_replay(tmp_path):
    run = train(tmp_path / "run", "q_learning", iterations=1, extra=["algo.buffer_size=1e5"])
    assert (support.checkpoints(run)[0] / "rank0.pt").stat().st_size < 200_000


@pytest.mark.parametrize("family", FAMILIES)
def test_evaluating_and_checkpointing_do_not_change_training(tmp_path, family):
    common = {"family": family, "task": "vmas/navigation"}
    quiet = train(tmp_path / "a", **common, extra=[*SMALL_NAVIGATION, "eval.enabled=false"])
    often = [*SMALL_NAVIGATION, "eval.interval=1", "checkpoint.interval=0"]
    busy = train(tmp_path / "b", **common, extra=often)
    assert [bool(row["eval/return"]) for row in rows(quiet) + rows(busy)] == [0] * 4 + [1] * 4
    states = [support.final_state(run) for run in (quiet, busy)]
    for state in states:
        del state["run.policies"]  # The best policy is chosen by evaluation.
    support.assert_identical(*states)


def test_the_stored_config_launches_the_same_run_and_a_seed_changes_it(tmp_path):
    first = train(tmp_path / "first")
    again = ["train", "--config", str(first / "config.yaml")]
    assert cli.main([*again, f"out={tmp_path / 'again'}"]) == 0
    assert_same_run(first, tmp_path / "again")
    assert cli.main([*again, "seed=1", f"out={tmp_path / 'other'}"]) == 0
    assert rows(first) != rows(tmp_path / "other")


def test_more_frames_stretch_the_schedules(tmp_path):
    run = train(tmp_path / "run", iterations=2, extra=["algo.final_lr=0"])
    assert cli.main(["resume", str(run), f"frames={8 * BATCH - 1}"]) == 0
    assert [int(row["frames"]) for row in rows(run)] == [BATCH * i for i in range(1, 9)]
    assert yaml.safe_load((run / "config.yaml").read_text())["frames"] == 8 * BATCH - 1
    column = next(name for name in rows(run)[0] if name.endswith("actor_lr"))
    rates = [float(row[column]) for row in rows(run)]
    assert [rate / rates[0] for rate in rates[:4]] == pytest.approx([1, 1 / 2, 6 / 8, 5 / 8])


def test_resuming_a_finished_run_changes_no_result(tmp_path, capsys):
    run = train(tmp_path / "run")
    before = shutil.copytree(run, tmp_path / "before")
    assert cli.main(["resume", str(run), "eval.final_episodes=9"]) == 0
    assert "has finished" in capsys.readouterr().err
    assert (run / folder.CONFIG).read_text() == (before / folder.CONFIG).read_text()
    assert_same_run(before, run)
    assert folder.status(run) == "finished"


@pytest.mark.parametrize(
    ("override", "message"),
    [("seed=3", "fixed by the run"), ("frames=1", "more frames"), ("device=cuda:99", "not there")],
)
def test_a_refused_resume_changes_nothing(tmp_path, capsys, override, message):
    run = train(tmp_path / "run", iterations=2)
    before = support.contents(run)
    assert cli.main(["resume", str(run), override]) == 2
    assert message in capsys.readouterr().err
    assert support.contents(run) == before


def test_replay_can_move_to_the_disk_on_resume(tmp_path):
    stays = train(tmp_path / "stays", "q_learning", iterations=2)
    moves, more = shutil.copytree(stays, tmp_path / "moves"), f"frames={4 * BATCH}"
    to_disk = ["algo.buffer_storage=disk", f"algo.buffer_folder={tmp_path}"]
    assert cli.main(["resume", str(stays), more]) == 0
    assert cli.main(["resume", str(moves), more, *to_disk]) == 0
    assert rows(moves) == rows(stays)


@pytest.mark.parametrize("status", ["finished", "unfinished", "failed"])
def test_a_run_without_its_checkpoints_is_not_trained_over(tmp_path, status):
    run = train(tmp_path / "run", iterations=1)
    (run / folder.RECORD).write_text(json.dumps(folder.read_record(run) | {"status": status}))
    shutil.rmtree(run / "checkpoints")
    before = support.contents(run)
    assert cli.main(["resume", str(run), "frames=1000"]) == 2
    assert support.contents(run) == before


def test_an_env_that_cannot_be_saved_restarts_and_marks_the_cut(tmp_path, monkeypatch, capsys):
    from trl_marl.envs.games import GAMES

    monkeypatch.setattr(GAMES["truncation"], "snapshot", lambda env: None)
    run = tmp_path / "run"
    options = {"family": "off_policy", "task": "game/truncation"}
    options["extra"] = ["task.max_steps=10", "algo.buffer_size=1000"]
    stop_at_row(1, ["train", *settings(run, **options)], monkeypatch)
    assert cli.main(["resume", str(run)]) == 0
    assert "episodes restart" in capsys.readouterr().err
    # Every step pays 1: the six steps before the cut count towards no later episode.
    assert [row["train/return"] for row in rows(run)] == ["", "", "10.0", ""]
    replayed = support.final_state(run)["replay"]["frames"]
    done = replayed["next/done"].view(-1, support.NUM_ENVS).all(1)
    assert done.nonzero().flatten().tolist() == [5, 15]
    assert not replayed["next/terminated"].any()


@pytest.mark.parametrize("where", ["run.json", "manifest.json", "policy.pt"])
def test_a_newer_format_is_refused(tmp_path, capsys, where):
    run = train(tmp_path / "run", iterations=1)
    path = next(run.rglob(where))
    if where == "policy.pt":
        torch.save({"format": folder.FORMAT + 1}, path)
    else:
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": folder.FORMAT + 1}))
    before = support.contents(run)
    assert cli.main(["evaluate" if where == "policy.pt" else "resume", str(run)]) == 2
    assert "Upgrade trl-marl" in capsys.readouterr().err
    assert support.contents(run) == before


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_moves_between_devices(tmp_path, family):
    run = train(tmp_path / "run", family, "vmas/navigation", 2, ["task.max_steps=7"])
    for iterations, device in ((4, "cuda"), (6, "cpu")):
        assert (
            cli.main(["resume", str(run), f"frames={iterations * BATCH}", f"device={device}"]) == 0
        )
    assert len(rows(run)) == 6
