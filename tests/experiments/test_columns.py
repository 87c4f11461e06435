"""Reports by any column, and what keeps runs from being pooled."""

import csv

import pytest

from tests.experiments.fake_runs import write_run
from trl_marl.cli import main
from trl_marl.experiments import Comparison, load_runs

pytest.importorskip("scipy")

CRASHES, SUCCESS = "eval/info_sum/crashes", "eval/info/success"


@pytest.fixture
def root(tmp_path):
    """`bold` has the better return, `careful` fewer crashes, and `old` no info."""
    for seed in (0, 1):
        bold = {CRASHES: [10, None, 6 + 2 * seed], SUCCESS: [None, None, 1]}
        write_run(tmp_path, "bold", "x", seed, [0, None, 9], columns=bold)
        careful = {CRASHES: [8, None, 2 * seed], "loss": [3, 2, None]}
        write_run(tmp_path, "careful", "x", seed, [0, None, 5], columns=careful)
        write_run(tmp_path, "old", "x", seed, [0, None, 7])
    return tmp_path


def table(root, name, column):
    with (root / "report" / f"{name}.csv").open(newline="") as file:
        return {row["Method"]: row[column] for row in csv.DictReader(file)}


def test_hand_worked_ranking_by_a_column(root):
    runs = load_runs(root)
    assert Comparison(runs).ranking("x") == {"bold": 1, "old": 2, "careful": 3}
    assert Comparison(runs, metric=CRASHES).ranking("x") == {"bold": 1, "careful": 2}
    fewest = Comparison(runs, metric=CRASHES, minimise=True)
    assert list(fewest.ranking("x")) == ["careful", "bold"]
    assert fewest.final_return("bold", "x") == (7, 6, 8)
    # 10 crashes score 0, and none score 1.
    assert fewest.aggregate("careful").value == pytest.approx(0.9)
    assert fewest.improvement("careful", "bold").value == 1
    frames, curve = fewest.curve("careful", "x")
    assert (frames.tolist(), curve.value.tolist()) == ([100, 300], [8, 1])
    assert list(fewest.left_out.values()) == [f"It has no {CRASHES}."] * 2
    assert Comparison(runs, metric="loss").final_returns("careful", "x").tolist() == [2, 2]


def test_info_is_shown_unasked_and_runs_without_it_still_count(root):
    assert main(["report", str(root)]) == 0
    assert table(root, "returns", "Rank") == {"bold": "1", "careful": "3", "old": "2"}
    assert table(root, "metrics", CRASHES) == {"bold": "7.0", "careful": "1.0", "old": ""}
    assert table(root, "metrics", SUCCESS) == {"bold": "1.0", "careful": "", "old": ""}
    assert (root / "report" / "metrics-curves-1.png").exists()


def test_the_command_ranks_and_plots_by_the_columns_given(root):
    assert main(["report", str(root), "--metric", CRASHES, "--minimise", "--plot", "loss"]) == 0
    assert table(root, "returns", "Rank") == {"bold": "2", "careful": "1", "old": ""}
    assert table(root, "metrics", "loss") == {"bold": "", "careful": "2.0"}
    assert set(table(root, "left-out", "Reason")) == {"old"}


@pytest.mark.parametrize("option", ["--metric", "--plot"])
def test_an_unknown_column_is_refused_with_the_nearest(root, option, capsys):
    assert main(["report", str(root), option, "success"]) == 2
    assert f"Did you mean {SUCCESS}?" in capsys.readouterr().err
    assert not (root / "report").exists()


def cells(root, *variants):
    for seed, (task, settings) in enumerate(variants):
        write_run(root, "a", task, seed, [1], settings=settings)
    return sorted(Comparison(load_runs(root)).cells)


def test_other_evaluation_arguments_make_another_task(tmp_path):
    variants = [("x", {}), ("x", {"eval.kwargs.n": 8}), ("x", {"eval.episodes": 5})]
    assert cells(tmp_path, *variants) == [
        ("a", "x (eval.kwargs.n=(unset))"),
        ("a", "x (eval.kwargs.n=8)"),
    ]


@pytest.mark.parametrize(
    ("key", "values", "shown"),
    [
        ("options.beta", [0, 0.5], ["0", "0.5"]),
        ("recipe", ["/me/mine.py", None], ["mine.py", "null"]),
        ("recipe", ["/me/mine.py", "/you/mine.py"], ["/me/mine.py", "/you/mine.py"]),
        ("model.network", ["/me/nets.py:A", "/me/nets.py:B"], ["nets.py:A", "nets.py:B"]),
        ("model.critic_kwargs.heads", [2, 4], ["2", "4"]),
    ],
)
def test_the_users_own_settings_tell_methods_apart(tmp_path, key, values, shown):
    found = cells(tmp_path, *(("x", {key: value}) for value in values))
    assert found == [(f"a ({key}={value})", "x") for value in shown]


def test_other_code_is_another_method_on_another_task_too(tmp_path):
    assert cells(tmp_path, ("x", {"recipe": "/me/mine.py"}), ("y", {"algo.lr": 1})) == [
        ("a (recipe=mine.py)", "x"),
        ("a (recipe=null)", "y"),
    ]
