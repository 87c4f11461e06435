import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from PIL import Image

import trl_marl
from tests.envs.external.family import Echo
from tests.run.support import train
from trl_marl.cli import main

ROOT = Path(__file__).parents[2]
SPREAD = "mpe2.simple_spread_v4:parallel_env", {"continuous_actions": True}
RELAY = "tests.envs.external.family:Relay", {"masks": "info", "dicts": True, "n_agents": 3}


def train_on(out, family, factory, kwargs, *extra):
    arguments = [f"task.kwargs.{key}={value}" for key, value in kwargs.items()]
    return train(
        out, family, "pettingzoo/custom", 3, [f"task.factory={factory}", *arguments, *extra]
    )


def played_alike(tmp_path, cases):
    """Each case's actions in one episode, which onnxruntime must repeat."""
    jobs, expected = [], []
    for family, model, (factory, kwargs) in cases:
        # Large steps take the actors far from their start, where all actions are nearly equal.
        run = train_on(
            tmp_path / family / model, family, factory, kwargs, f"model={model}", "algo.lr=0.05"
        )
        assert main(["export", str(run), "--format", "onnx"]) == 0
        env = trl_marl.make_env("pettingzoo/custom", factory=factory, kwargs=kwargs)
        seed = env.batch.next_seeds[0]
        jobs.append(
            {"folder": str(run / "export"), "factory": factory, "kwargs": kwargs, "seed": seed}
        )
        policy = trl_marl.load_policy(run)
        episode = trl_marl.prepare_env(env, policy).rollout(99, policy)
        expected.append(episode[next(iter(env.groups)), "action"][0])
    player = [sys.executable, str(ROOT / "tests/build/onnx_player.py"), json.dumps(jobs)]
    output = subprocess.check_output(player, env={**os.environ, "PYTHONPATH": str(ROOT)}, text=True)
    for found, actions in zip(json.loads(output.splitlines()[-1]), expected, strict=True):
        torch.testing.assert_close(torch.tensor(found), actions, atol=1e-4, rtol=0)
    return expected


def test_onnxruntime_plays_an_episode_with_memory_as_load_policy_does(tmp_path):
    [actions] = played_alike(tmp_path, [("on_policy", "gru", SPREAD)])
    assert len(actions) == 25 and len(actions.unique()) > 1


def test_onnxruntime_plays_whole_episodes_as_load_policy_does(tmp_path):
    cases = [
        ("on_policy", "mlp", RELAY),
        ("on_policy", "gru", SPREAD),
        ("off_policy", "mlp", SPREAD),
        ("off_policy", "gru", RELAY),
        ("q_learning", "mlp", RELAY),
        ("q_learning", "gru", (SPREAD[0], {})),
    ]
    expected = played_alike(tmp_path, cases)
    assert [len(actions) for actions in expected] == [3, 25, 25, 3, 3, 25]
    assert sum(len(actions.unique()) > 1 for actions in expected) >= 3


def shifted():
    return Echo(spaces.Discrete(3, start=5), spaces.Discrete(2, start=10))


def test_a_moved_run_folder_knows_the_envs_own_formats(tmp_path):
    run = train_on(tmp_path / "run", "on_policy", f"{__file__}:shifted", {}, "task.max_steps=2")
    policy = trl_marl.load_numpy_policy(shutil.move(run, tmp_path / "moved"))
    assert policy({"solo": 7})["solo"] in (10, 11)


@pytest.mark.parametrize("task", ["vmas/navigation", "pettingzoo/simple_spread"])
def test_render_films_an_episode(task, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    run = train(tmp_path / "run", task=task, iterations=1, extra=["model=gru", "task.max_steps=3"])
    assert main(["render", str(run), "--episodes", "2"]) == 0
    with Image.open(capsys.readouterr().out.splitlines()[-1]) as gif:
        assert gif.n_frames >= 2
        assert np.asarray(gif.convert("L")).std() > 0


def test_mistakes_exit_with_status_two(tmp_path, capsys):
    run = str(train(tmp_path / "run", iterations=1))
    for argv, message in [
        (["render", run], "game/mixed has no picture"),
        (["render", run, "--fps", "0"], "--fps"),
        (["export", run, "--format", "onx"], "Did you mean 'onnx'"),
        (["export", run, "--out", f"{run}/config.yaml"], "Cannot write"),
        (["export", str(tmp_path)], "not a run folder"),
    ]:
        assert main(argv) == 2
        assert message in capsys.readouterr().err
