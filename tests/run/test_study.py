"""The study in the docs: its commands run as written, on a smaller budget."""

import csv
import glob
import shlex
import statistics
from pathlib import Path

import pytest

from tests.run.support import rows
from tests.test_docs import ROOT, blocks, save_named_blocks
from trl_marl.cli import main

PAGE = ROOT / "docs" / "study.md"
SMALL = ["num_envs=4", "algo.steps=10", "algo.epochs=1", "algo.minibatches=1", "compile=false"]
SMALL += ["task.compile=false", "eval.final_episodes=50", "eval.interval=1000"]
SHORTER = {"frames=300000": "frames=80", "task.max_steps=50": "task.max_steps=5"}


def table(path):
    with open(path) as file:
        return list(csv.DictReader(file))


def test_the_study_reports_success_rates_and_transfers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_named_blocks(PAGE)
    for line in "".join(blocks(PAGE, "bash")).replace("\\\n", " ").splitlines():
        words = [SHORTER.get(word, word) for word in shlex.split(line)[1:]]
        words = [x for word in words for x in (glob.glob(word) if "*" in word else [word])]
        assert main(words + SMALL * (words[0] == "sweep")) == 0

    ranking = table("study/report/returns.csv")
    assert [(row["Method"], row["Seeds"]) for row in ranking] == [("ippo", "3"), ("mappo", "3")]
    for row in ranking:
        runs = Path("study").glob(f"*_{row['Method']}_*")
        rates = [float(rows(run)[-1]["eval/info/success"]) for run in runs if run.is_dir()]
        assert 0 < float(row["eval/info/success"]) == pytest.approx(statistics.mean(rates))
    sizes = [row["task.kwargs.n_agents"] for row in table("episodes.csv")]
    assert sizes == [size for size in ("2", "3", "6", "12") for _ in range(200)]
    assert Path("transfer.png").exists()
