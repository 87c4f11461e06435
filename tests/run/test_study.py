"""The study in the docs: its commands run, and its figures are those of plain VMAS."""

import pytest

from tests.test_docs import ROOT, save_named_blocks

PAGE = ROOT / "docs" / "study.md"
TASK = ["task.scenario=couriers.py", "task.max_steps=5"]


@pytest.fixture(autouse=True)
def beside_the_scenario(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_named_blocks(PAGE)
