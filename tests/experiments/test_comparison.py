import json
import shutil

import numpy as np
import pytest

from tests.experiments.fake_runs import write_run
from trl_marl.errors import UsageError
from trl_marl.experiments import Comparison, load_runs
from trl_marl.experiments.report import panels

pytest.importorskip("scipy")


def compare(root, **options):
    return Comparison(load_runs(root), **options)


def test_hand_worked_comparison(tmp_path):
    finals = {("a", "x"): [6, 10], ("b", "x"): [2, 6], ("a", "y"): [-50, 0], ("b", "y"): [-25, -75]}
    for (algo, task), returns in finals.items():
        for seed, final in enumerate(returns):
            write_run(tmp_path, algo, task, seed, [0 if task == "x" else -100, None, final])
    comparison = compare(tmp_path)
    assert comparison.bounds == {"x": (0, 10), "y": (-100, 0)}
    assert comparison.final_return("a", "x") == (8, 6, 10)
    # The scores of a are 0.6, 1, 0.5, 1, and those of b are 0.2, 0.6, 0.75, 0.25.
    assert comparison.aggregate("a").value == pytest.approx(0.8)
    assert comparison.aggregate("a", statistic="mean").value == pytest.approx(0.775)
    assert comparison.aggregate("b", ["y"]).value == pytest.approx(0.5)
    assert comparison.profile("b", [0.2, 0.7]).value.tolist() == [0.75, 0.25]
    assert comparison.improvement("a", "b").value == pytest.approx((3.5 / 4 + 3 / 4) / 2)
    bounded = compare(tmp_path, bounds={"x": (4, 20)})
    assert bounded.aggregate("a", ["x"]).value == pytest.approx(0.25)


def test_curves_interpolate_and_hold_the_last_return(tmp_path):
    write_run(tmp_path, "a", "x", 0, [0, None, 4], seconds=1)
    write_run(tmp_path, "a", "x", 1, [0, None, 8], seconds=2)
    comparison = compare(tmp_path)
    frames, curve = comparison.curve("a", "x")
    assert (frames.tolist(), curve.value.tolist()) == ([100, 300], [0, 6])
    seconds, curve = comparison.curve("a", "x", "seconds")
    assert (seconds.tolist(), curve.value.tolist()) == ([2, 3, 6], [1, 3, 6])


def test_a_setting_that_differs_on_one_task_makes_two_methods(tmp_path):
    for task, width in [("x", 32), ("y", 64)]:
        for seed in (0, 1):
            write_run(tmp_path, "b", task, seed, [1], settings={"model.width": width})
            for name, scale in [("mlp", 1), ("gru", 3)]:
                model = {"model.depth": width * scale, "model.name": name}
                write_run(tmp_path, "a", task, seed, [1], settings=model)
    comparison = compare(tmp_path)
    assert comparison.methods == ["a (model.name=gru)", "a (model.name=mlp)", "b"]
    assert [len(runs) for runs in comparison.cells.values()] == [2] * 6


def test_seeds_with_other_settings_are_not_pooled(tmp_path):
    write_run(tmp_path, "a", "x", 0, [1])
    write_run(tmp_path, "a", "x", 1, [1], settings={"algo.lr": 0.1})
    write_run(tmp_path, "a", "x", 2, [1], settings={"algo.new": True})
    assert len(compare(tmp_path).methods) == 3


def test_task_arguments_make_two_tasks_even_across_algorithms(tmp_path):
    write_run(tmp_path, "a", "x", 0, [1], settings={"task.kwargs.n": 2})
    write_run(tmp_path, "b", "x", 0, [1], settings={"task.kwargs.n": 3})
    assert list(compare(tmp_path).cells) == [
        ("a", "x (task.kwargs.n=2)"),
        ("b", "x (task.kwargs.n=3)"),
    ]


def test_an_operational_setting_splits_only_when_it_was_swept(tmp_path):
    write_run(tmp_path, "a", "x", 0, [1])
    write_run(tmp_path, "a", "x", 1, [1], settings={"threads": 2})
    assert compare(tmp_path).methods == ["a"]
    write_run(tmp_path, "a", "x", 0, [1], settings={"threads": 2})
    assert compare(tmp_path).methods == ["a (threads=1)", "a (threads=2)"]


def test_runs_without_a_final_return_are_listed_and_do_not_count(tmp_path):
    good = write_run(tmp_path, "a", "x", 0, [0, 1])
    write_run(tmp_path, "a", "x", 1, [50], status="failed")
    cut = write_run(tmp_path, "a", "x", 2, [50], status="unfinished")
    with (cut / "metrics.csv").open("a") as file:
        file.write("200,2,-")
    write_run(tmp_path, "a", "x", 3, [50, None])
    write_run(tmp_path, "a", "x", 4, [float("nan")])
    (write_run(tmp_path, "a", "x", 5, [50]) / "config.yaml").write_text("[")
    shutil.copytree(good, tmp_path / "sub" / "copy")
    logs = tmp_path / "sweep-logs"
    logs.mkdir()
    for name in ("todo", "unbuilt"):
        (logs / f"{name}.yaml").write_text("{algo: {name: a}, task: {name: x}, seed: 6}")
    (logs / "unbuilt.error").write_text("no scenario")

    comparison = compare(tmp_path)
    assert {pair: len(runs) for pair, runs in comparison.cells.items()} == {("a", "x"): 1}
    assert comparison.bounds == {"x": (0, 1)}
    expected = [
        ("failed", "diverged"),
        ("unfinished", "100 frames"),
        ("finished", "not evaluated"),
        ("finished", "not finite"),
        ("unreadable", "ParserError"),
        ("not started", "No sweep has reached"),
        ("failed", "no scenario"),
        ("finished", "repeats run000"),
    ]
    for (run, reason), (status, words) in zip(comparison.left_out.items(), expected, strict=True):
        assert run.status == status
        assert words in reason


def test_methods_are_compared_only_on_tasks_that_they_share(tmp_path):
    for algo, tasks in [("a", "xyz"), ("b", "xyz"), ("c", "xy"), ("d", "yz")]:
        for task in tasks:
            write_run(tmp_path, algo, task, 0, [1])
    comparison = compare(tmp_path)
    assert [("".join(tasks), "".join(methods)) for tasks, methods in panels(comparison)] == [
        ("xyz", "ab"),
        ("xy", "abc"),
        ("yz", "abd"),
        ("y", "abcd"),
    ]
    assert np.isfinite(comparison.aggregate("a").value)
    with pytest.raises(UsageError, match="no finished run of 'c' on 'z'"):
        comparison.aggregate("c")


def test_mistakes_are_named(tmp_path):
    with pytest.raises(UsageError, match="not a folder"):
        load_runs(tmp_path / "missing")
    with pytest.raises(UsageError, match="no runs"):
        load_runs(tmp_path)
    write_run(tmp_path, "a", "x", 0, [1])
    with pytest.raises(UsageError, match="no task 'y'"):
        compare(tmp_path, bounds={"y": (0, 1)})
    with pytest.raises(UsageError, match="lower one first"):
        compare(tmp_path, bounds={"x": (1, 0)})


@pytest.mark.parametrize("fact", [{"script": "/mine.py"}, {"ranks": 4}])
def test_another_recipe_or_number_of_ranks_is_another_method(tmp_path, fact):
    write_run(tmp_path, "mappo", "task", 0, [1.0])
    record = write_run(tmp_path, "mappo", "task", 1, [2.0]) / "run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | fact))
    assert [len(runs) for runs in Comparison(load_runs(tmp_path)).cells.values()] == [1, 1]
