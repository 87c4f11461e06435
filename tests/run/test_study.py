"""The study in the docs: its commands run, and its figures are those of plain VMAS."""

import json
import runpy
import shlex

import pytest
import torch
import vmas

from tests.run.support import BATCH, assert_same_run, rows, settings, train
from tests.test_docs import ROOT, blocks, save_named_blocks
from trl_marl.cli import main

PAGE = ROOT / "docs" / "study.md"
TASK = ["task.scenario=couriers.py", "task.max_steps=5"]


@pytest.fixture(autouse=True)
def beside_the_scenario(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_named_blocks(PAGE)
