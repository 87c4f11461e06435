"""Whole runs on the CUDA route: the default batch, resuming, and the report of ``check``."""

import pytest
import torch

import trl_marl
from tests.run.support import assert_identical
from trl_marl import build, cli
from trl_marl.config import load_config
from trl_marl.config.compose import read_config
from trl_marl.config.convert import to_data
from trl_marl.config.gpu_batch import enlarge
from trl_marl.config.support import check_settings
from trl_marl.config.text import dump_yaml
from trl_marl.cuda import hardware

NAVIGATION = "task=vmas/navigation"


@pytest.mark.parametrize(
    ("settings", "envs", "frames"),
    [
        ("algo=mappo", 4096, 32e6),
        ("algo=mappo frames=1e9", 4096, 1e9),
        ("algo=mappo frames=5e6", 512, 5e6),
        ("algo=mappo frames=1e6", 128, 1e6),
        ("algo=mappo task=vmas/simple_spread", 4096, 96e6),
        ("algo=qmix", 1024, 8e6),
        ("algo=mappo num_envs=128", 128, 1e6),
        ("algo=mappo algo.minibatches=8", 128, 1e6),
        ("algo=qmix algo.batch_size=64", 128, 1e6),
        ("algo=mappo preset=vmas/navigation/mappo", 128, 1e6),
        ("algo=mappo task=game/match", 128, 1e6),
    ],
)
def test_only_a_default_batch_is_enlarged(settings, envs, frames):
    config = load_config([NAVIGATION, *settings.split()])
    enlarge(config, most_envs=1e9)
    assert (config.num_envs, config.frames) == (envs, frames)


@pytest.mark.parametrize("model", ["mlp", "gru"])
def test_replay_grows_with_it_and_the_stored_config_is_the_same_run(model, tmp_path):
    config = load_config(["algo=qmix", "task=vmas/simple_spread", f"model={model}"])
    assert enlarge(config, most_envs=1e9) == 8
    algo, minibatch = config.algo, {"mlp": (2048, 32), "gru": (256, 256)}[model]
    assert (algo.batch_size, algo.batch_sequences) == minibatch
    assert (algo.warm_up, algo.epsilon_frames, algo.buffer_size) == (80_000, 8e6, 800_000)
    check_settings(config)
    (file := tmp_path / "config.yaml").write_text(dump_yaml(to_data(config)))
    for stored in (read_config(file), load_config([], file)):
        assert enlarge(stored, most_envs=1e9) == 1 and stored == config


def test_what_a_program_or_a_users_file_sets_is_kept(tmp_path):
    config = load_config(["algo=mappo", NAVIGATION])
    config.num_envs = 64
    assert enlarge(config, most_envs=1e9) == 1
    (tmp_path / "algo").mkdir()
    (tmp_path / "algo/mine.yaml").write_text(
        "# @package _global_\ndefaults: [mappo, _self_]\nnum_envs: 64\n"
    )
    assert enlarge(load_config(["algo=mine", NAVIGATION, f"config_dir=[{tmp_path}]"]), 1e9) == 1


@pytest.mark.parametrize(("gigabytes", "envs"), [(80, 4096), (1, 512), (0.01, 128)])
def test_the_batch_suits_the_gpus_memory(gigabytes, envs, cuda_route, monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "total_memory", lambda device: gigabytes * 2**30)
    settings = ["algo=mappo", "task=vmas/simple_spread", "task.compile=false", "task.resets=vmas"]
    env, _ = build.task(load_config([*settings, "device=cpu", "threads=1", f"out={tmp_path}"]))
    assert env.batch_size == (envs,)


@pytest.mark.parametrize("algo", ["mappo", "qmix algo.warm_up=0 algo.updates=3 model=gru"])
def test_a_resumed_run_is_the_uninterrupted_one(algo, device, tmp_path):
    settings = f"algo={algo} task=vmas/simple task.max_steps=7 num_envs=4 algo.steps=20 frames=480"
    settings = [*settings.split(), f"device={device}", "threads=1", "eval.final_episodes=4"]
    trl_marl.train([*settings, f"out={tmp_path / 'whole'}"])
    trl_marl.train([*settings, f"out={tmp_path / 'cut'}"], callback=lambda x: x["frames"] == 240)
    assert cli.main(["resume", str(tmp_path / "cut")]) == 0
    saved = (torch.load(tmp_path / x / "policy.pt", weights_only=True) for x in ("whole", "cut"))
    assert_identical(*saved)


def test_check_reports_each_route_and_the_speed(device, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small = ["num_envs=4", "algo.steps=5", "algo.epochs=1", "algo.minibatches=1", "threads=1"]
    assert cli.main(["check", f"device={device}", *small]) == 0
    lines = dict(line.partition(":")[::2] for line in capsys.readouterr().out.splitlines())
    assert all(f"{name} " in lines["versions"] for name in ("python", "torch", "cuda-bindings"))
    assert "mappo on vmas/navigation, 12 iterations" in lines["trial"]
    assert "compiled whole" in lines["simulator"] and "one CUDA graph" in lines["rollout"]
    assert "as CUDA graphs" in lines["update"] and "frames/s" in lines["training"]
    assert not list(tmp_path.iterdir())
