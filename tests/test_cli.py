"""The command line: its commands, and one message for each mistake."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trl_marl
from tests.run.support import BATCH, assert_same_run, rows, settings, train
from trl_marl import cli
from trl_marl.errors import UsageError
from trl_marl.run import reporter

RECIPES = Path(__file__).parent.parent / "recipes"
NAVIGATION = "train algo=mappo task=vmas/navigation task.compile=false compile=false"

MISTAKES = {
    "": "required",
    "trian": "Did you mean 'train'",
    "train": "No algo",
    "train algo=mappo": "No task",
    "train algo=mapo task=game/match": "Did you mean 'mappo'",
    "train algo=mappo task=vmas/navigaton": "Did you mean 'vmas/navigation'",
    "train algo=mappo task=navigation": "Did you mean 'vmas/navigation'",
    "train --config missing.yaml": "missing.yaml",
    f"{NAVIGATION} preset=nothing": "Unknown preset",
    f"{NAVIGATION} model=resnet": "Unknown model",
    f"{NAVIGATION} --frames 5": "key=value",
    f"{NAVIGATION} frames": "key=value",
    f"{NAVIGATION} out=": "has no value",
    f"{NAVIGATION} frams=5": "Did you mean 'frames'",
    f"{NAVIGATION} gamma=0.9": "Did you mean 'algo.gamma'",
    f"{NAVIGATION} algo.gama=0.9": "Did you mean 'algo.gamma'",
    f"{NAVIGATION} algo.gamma=1.5": "algo.gamma must be a finite number, between 0 and 1",
    f"{NAVIGATION} algo.gamma=nan": "algo.gamma must be",
    f"{NAVIGATION} num_envs=0": "num_envs must be a whole number, at least 1",
    f"{NAVIGATION} frames=1.5": "frames must be a whole number",
    f"{NAVIGATION} frames=1e999999999": "frames must be a whole number",
    f"{NAVIGATION} frames.x=1": "frames must be a whole number",
    f"{NAVIGATION} seed=true": "seed must be a whole number",
    f"{NAVIGATION} eval=5": "eval must be a section",
    f"{NAVIGATION} compile=maybe": "auto, or true or false",
    f"{NAVIGATION} actions=discret": "Did you mean 'discrete'",
    f"{NAVIGATION} resuming=true": "Unknown setting",
    f"{NAVIGATION} device=gpu": "device must be",
    f"{NAVIGATION} device=cuda:99": "is not there",
    f"{NAVIGATION} device=cpu tf32=true": "needs a CUDA device",
    f"{NAVIGATION} num_envs=1 algo.minibatches=101": "minibatch",
    f"{NAVIGATION} num_envs=1e10": "GB is free. Lower num_envs",
    f"{NAVIGATION} algo.steps=1e10": "GB is free. Lower num_envs or algo.steps",
    f"{NAVIGATION} task.kwargs.n_agent=3": "n_agents",
    f"{NAVIGATION} task.scenario=broken.py": "needs task=vmas/custom",
    f"{NAVIGATION} task.workers=2": "task.workers",
    f"{NAVIGATION} task.teams=[[nobody]]": "nobody",
    f"{NAVIGATION} out=broken.py": "is a file",
    f"{NAVIGATION} out=broken.py/run": "Cannot make the folder",
    f"{NAVIGATION} task=vmas/custom": "needs task.scenario",
    f"{NAVIGATION} task=vmas/custom task.scenario=missing.py": "missing.py",
    f"{NAVIGATION} task=vmas/custom task.scenario=broken.py": "line 2",
    f"{NAVIGATION} task=game/match task.compile=true": "for VMAS tasks",
    "train algo=qmix task=vmas/navigation actions=continuous": "continuous",
    "train algo=masac task=vmas/navigation task.compile=false algo.buffer_size=1e12": "GB is free",
    f"{NAVIGATION} algo.lr=1e300": "algo.lr must be",
    f"{NAVIGATION} model.hidden=[1e6,1e6]": "Lower the widths",
    "train algo=qmix task=game/match model=gru algo.batch_sequences=1e12": "exceeds",
    "check task=pettingzoo/custom task.factory=broken.py:make": "broken.py, line 2): SyntaxError",
    "check task=pettingzoo/simple_spread task.kwargs.local_ratio=2": "check it and task.kwargs",
    "check task=gymnasium/rware-tiny-2ag-v2 task.kwargs.n_agents=x": "check it and task.kwargs",
    "resume nowhere": "not a run folder",
    "evaluate .": "not a run folder",
    "evaluate . --episodes 0": "--episodes must be",
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reporter, "plot_curve", lambda run, title: None)


@pytest.mark.parametrize("command", MISTAKES, ids=lambda text: text.removeprefix(NAVIGATION))
def test_a_mistake_gets_one_message_and_leaves_nothing(tmp_path, capsys, command):
    (tmp_path / "broken.py").write_text("import torch\nclass Scenario(\n")
    assert cli.main(command.split()) == 2
    _, *messages = capsys.readouterr().err.split("error: ")
    assert len(messages) == 1
    assert MISTAKES[command] in messages[0]
    assert {path.name for path in tmp_path.iterdir()} <= {"broken.py", "__pycache__"}


def test_help_and_the_run_folder_module_need_no_heavy_imports():
    code = (
        "import sys, trl_marl.cli, trl_marl.run.folder; trl_marl.cli.build_parser().format_help();"
        "sys.exit(sorted({'torch', 'vmas', 'matplotlib', 'ray'} & set(sys.modules)) or None)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_list(capsys):
    assert cli.main(["list"]) == 0
    shown = capsys.readouterr().out
    for name in ("happo", "qmix", "vmas/give_way", "game/memory", "pettingzoo/custom", "gru"):
        assert name in shown


def test_check_shows_which_algorithms_fit(capsys):
    fitting = {}
    for actions in ("continuous", "discrete"):
        assert cli.main(["check", "task=game/match", f"actions={actions}"]) == 0
        fitting[actions] = capsys.readouterr().out.partition("Algorithms that fit")[2]
    assert "qmix" in fitting["discrete"]
    assert "qmix" not in fitting["continuous"]


def test_runs_without_out_get_folders_of_their_own(tmp_path):
    for _ in range(2):
        assert cli.main(["train", *settings("null", iterations=1)]) == 0
    assert len(list(tmp_path.glob("runs/*/metrics.csv"))) == 2


def run_script(path, argv, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(path), *argv])
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(path), run_name="__main__")
    return stop.value.code


def test_a_recipe_script_is_the_same_as_the_command(monkeypatch, capsys):
    assert run_script(RECIPES / "on_policy.py", settings("script"), monkeypatch) == 0
    assert_same_run("script", train("command"))
    assert run_script(RECIPES / "on_policy.py", settings("x", "q_learning"), monkeypatch) == 2
    assert "q_learning.py" in capsys.readouterr().err


def test_a_copied_recipe_resumes_its_own_runs(tmp_path, monkeypatch, capsys):
    mine = shutil.copy(RECIPES / "on_policy.py", tmp_path / "mine.py")
    assert run_script(mine, settings("run", iterations=1), monkeypatch) == 0
    assert cli.main(["resume", "run"]) == 2
    assert "mine.py --resume run" in capsys.readouterr().err
    assert cli.main(["train", "--config", "run/config.yaml"]) == 2
    assert "mine.py --config run/config.yaml" in capsys.readouterr().err
    assert run_script(mine, ["--resume", "run", f"frames={2 * BATCH}"], monkeypatch) == 0
    assert len(rows("run")) == 2


def test_a_mistake_found_in_the_first_update_leaves_no_folder(tmp_path, monkeypatch):
    from trl_marl.run.context import Run

    log = Run.log
    monkeypatch.setattr(Run, "log", lambda run, metrics: log(run, {"frames": 1.0}))
    assert cli.main(["train", *settings("deep/run")]) == 2
    assert not list(tmp_path.iterdir())


def test_make_env_applies_the_tasks_defaults_and_checks_its_arguments():
    env = trl_marl.make_env("vmas/navigation", num_envs=2, actions="discrete", max_steps=3)
    steps = env.rollout(10)
    assert steps["agents", "action"].shape == (2, 3, 3)
    assert steps["next", "truncated"][:, -1].all()
    for wrong in ({"num_envs": 0}, {"actions": "some"}, {"device": "tpu"}, {"scenario": "a.py"}):
        with pytest.raises(UsageError, match=next(iter(wrong))):
            trl_marl.make_env("vmas/navigation", **wrong)
