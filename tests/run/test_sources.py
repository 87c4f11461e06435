"""A run records the user's code, and never mixes its old and new versions."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.run.support import (
    BATCH,
    assert_same_run,
    checkpoints,
    contents,
    final_state,
    rows,
    settings,
    signal_at_row,
)
from trl_marl import cli, user_code
from trl_marl.run import reporter
from trl_marl.run.context import Run
from trl_marl.run.tensor_files import save_tensors
from trl_marl.user_code import Reference

SCENARIO = """
import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario

from payroll import rates

WAGE = 1.0

class Scenario(BaseScenario):
    def make_world(self, batch_dim, device):
        self.tip = 0.0
        world = World(batch_dim, device)
        world.add_agent(Agent("agent_0"))
        return world

    def reset_world_at(self, env_index=None):
        pass

    def observation(self, agent):
        return agent.state.pos

    def reward(self, agent):
        return torch.zeros(self.world.batch_dim) + WAGE * rates.RATE + self.tip
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reporter, "plot_curve", lambda run, title: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("project/payroll").mkdir(parents=True)
    Path("project/wages.py").write_text(SCENARIO)
    Path("project/payroll/rates.py").write_text("RATE = 1.0\n")


def arguments(out="run", family="on_policy", iterations=1):
    """Episodes last four steps, so the first of a later batch is always one that was under way."""
    extra = ["task.scenario=project/wages.py", "task.max_steps=4", f"eval.interval={BATCH}"]
    return settings(out, family, "vmas/custom", iterations, extra)


def start(out="run", **choices):
    assert cli.main(["train", *arguments(out, **choices)]) == 0
    return out


def resume(iterations, *overrides):
    return cli.main(["resume", "run", f"frames={iterations * BATCH}", *overrides])


def edit(file, old, new):
    path = Path("project", file)
    path.write_text(path.read_text().replace(old, new))


def returns(kind):
    return [float(row[f"{kind}/return"]) for row in rows("run")]


@pytest.mark.parametrize(
    "change",
    [
        ("wages.py", "WAGE = 1.0", "WAGE = 5.0"),
        ("wages.py", "self.tip = 0.0", "self.tip = 4.0"),
        ("payroll/rates.py", "1.0", "5.0"),
    ],
)
def test_after_an_edit_only_the_new_code_runs_and_replay_is_kept(capsys, change):
    start(family="q_learning")
    edit(*change)
    assert resume(2) == 0
    assert f"changed since the checkpoint: {Path('project', change[0]).absolute()}." in (
        capsys.readouterr().err
    )
    assert returns("train") == returns("eval") == [4, 20]
    replay = final_state("run")["replay"]
    rewards = [value for key, value in leaves(replay) if "reward" in key]
    assert rewards[0].flatten().tolist() == [1] * BATCH + [5] * BATCH
    assert len(list(Path("run/sources").iterdir())) == 2


@pytest.mark.parametrize(
    ("old", "new"), [("agent_0", "robot_0"), ("agent.state.pos\n", "agent.state.pos[:, :1]\n")]
)
def test_an_edit_that_changes_the_agents_is_refused_and_changes_nothing(capsys, old, new):
    before = contents(start(family="q_learning"))
    edit("wages.py", old, new)
    assert resume(2) == 2
    assert "the env's ('agents', 'observation') is" in capsys.readouterr().err
    assert contents("run") == before


def test_an_edit_may_reshape_the_info():
    method = "\n    def info(self, agent):\n        return {'x': 3 + 0 * agent.state.pos[:, :1]}\n"
    Path("project/wages.py").write_text(SCENARIO + method)
    start()
    edit("wages.py", "pos[:, :1]", "pos")
    assert resume(2) == 0
    columns = [[row[f"train/info_sum/{name}"] for name in ("x", "x.1")] for row in rows("run")]
    assert columns == [["12.0", ""], ["", "12.0"]]


def leaves(tree, path=""):
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from leaves(value, f"{path}/{key}")
        else:
            yield f"{path}/{key}", value


def test_the_best_policy_is_chosen_anew_on_an_edited_task_and_the_old_one_is_kept():
    start()
    edit("wages.py", "WAGE = 1.0", "WAGE = 0.5")
    assert resume(2) == 0
    assert torch.load("run/best_policy.pt")["return"] == 2
    assert torch.load(f"run/best_policy_until_{BATCH}.pt")["return"] == 4


def test_an_edit_is_still_known_after_a_resume_that_saved_nothing(monkeypatch):
    start()
    edit("wages.py", "WAGE = 1.0", "WAGE = 5.0")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "log", lambda run, metrics: 1 / 0)
        resume(2)
    assert resume(2) == 0
    assert returns("train") == [4, 20]


def test_an_edit_while_a_run_trains_does_not_reach_its_evaluation(monkeypatch):
    monkeypatch.setattr(Run, "log", lambda *_: edit("wages.py", "WAGE = 1.0", "WAGE = 5.0"))
    start()
    assert returns("eval") == [4]


@pytest.mark.parametrize("place", ["moved/renamed.py", "run/sources/*/wages.py"])
def test_moved_code_is_asked_for_and_then_resumes_exactly(capsys, monkeypatch, place):
    start("unbroken", iterations=2)
    with monkeypatch.context() as patch:
        signal_at_row(1, signal.SIGTERM, patch.setattr)
        assert cli.main(["train", *arguments(iterations=2)]) == 128 + signal.SIGTERM
    Path("project").rename("moved")
    Path("moved/wages.py").rename("moved/renamed.py")
    assert resume(2) == cli.main(["evaluate", "run"]) == 2
    message = capsys.readouterr().err
    assert "task.scenario=FILE.py" in message and "copy in run/sources/task.scenario-" in message
    [file] = Path().glob(place)
    assert resume(2, f"task.scenario={file}") == 0
    assert cli.main(["evaluate", "run", "--episodes", "1"]) == 0
    assert "changed" not in capsys.readouterr().err
    assert_same_run("run", "unbroken")
    assert cli.main(["resume", "unbroken", f"frames={3 * BATCH}", f"task.scenario={file}"]) == 0


def test_evaluation_says_that_the_code_has_changed(capsys):
    start()
    edit("payroll/rates.py", "1.0", "2.0")
    assert cli.main(["evaluate", "run", "--episodes", "1", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["return"] == 8
    assert "has changed since the run trained" in err and "rates.py" in err


@pytest.mark.parametrize("wage", [1, 5])
def test_a_checkpoint_without_a_hash_goes_by_the_time_of_the_files(capsys, wage):
    [checkpoint] = checkpoints(start())
    state = torch.load(checkpoint / "rank0.pt")
    del state["sources"]
    sha256 = {"rank0.pt": save_tensors(state, checkpoint / "rank0.pt")}
    (checkpoint / "manifest.json").write_text(json.dumps({"format": 1, "sha256": sha256}))
    shutil.rmtree("run/sources")
    if wage != 1:
        edit("wages.py", "WAGE = 1.0", f"WAGE = {wage}")
        os.utime("project/wages.py", (time.time() + 5,) * 2)
    assert resume(2) == 0
    assert ("Episodes restart" in capsys.readouterr().err) == (wage != 1)
    assert returns("train") == [4, 4 * wage]


def test_the_users_modules_are_found_without_running_them():
    files = {
        "main.py": "import json, torch, numpy.linalg\ndef f():\n import kit.a\nraise SystemExit",
        "kit/__init__.py": "from . import b",
        "kit/a.py": "from .deep.c import thing\nimport importlib\nimportlib.import_module('late')",
        "kit/b.py": "import kit.a, not_installed",
        "kit/deep/c.py": "from ..d import *",
        "kit/d.py": "",
        "late.py": "",
        "kit/unused.py": "",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    found = user_code.source_files(Reference.parse("main.py"))
    assert set(found.values()) == {Path(name).absolute() for name in files if "unused" not in name}
    assert user_code.source_files(Reference.parse("pytest:main")) == {}


def test_two_projects_in_one_process_each_get_their_own_modules():
    for name in "ab":
        Path(name).mkdir()
        Path(name, "entry.py").write_text("from shared_name import VALUE\ndef get(): return VALUE")
        Path(name, "shared_name.py").write_text(f"VALUE = '{name}'")
    assert [user_code.load(f"{name}/entry.py:get", "recipe")() for name in "aba"] == list("aba")
