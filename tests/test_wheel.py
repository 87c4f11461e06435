"""The built wheel holds everything, and trains from a folder that is not the clone."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHIPPED = {"trl_marl": "trl_marl", "conf": "trl_marl/conf", "recipes": "trl_marl/recipes"}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs Python with the wheel installed, and without the clone."""
    tmp_path = tmp_path_factory.mktemp("wheel")
    source, target = tmp_path / "source", tmp_path / "installed"
    for folder in SHIPPED:
        shutil.copytree(
            ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__")
        )
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    expected = {
        Path(home, path.relative_to(source / folder))
        for folder, home in SHIPPED.items()
        for path in (source / folder).rglob("*")
        if path.is_file()
    }
    pip, plain = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.run(
        [*pip, "wheel", *plain, "--no-build-isolation", "-w", tmp_path, source], check=True
    )
    subprocess.run(
        [*pip, "install", *plain, "--target", target, *tmp_path.glob("*.whl")], check=True
    )
    assert not [path for path in expected if not (target / path).exists()]

    # -S leaves out the .pth files, and with them the editable install of the clone.
    paths = os.pathsep.join([str(target), *site.getsitepackages()])

    def run(folder, *arguments):
        environment = {**os.environ, "PYTHONPATH": paths}
        subprocess.run([sys.executable, "-S", *arguments], cwd=folder, env=environment, check=True)

    run.script = target / "bin" / "trl-marl"
    return run


def test_the_wheel_trains_from_any_folder(python, tmp_path):
    command = [python.script, "train", "algo=happo"]
    command += [
        "task=vmas/navigation",
        "task.max_steps=10",
        "task.kwargs.n_agents=2",
        "frames=400",
        "num_envs=4",
        "eval.final_episodes=4",
        "out=run",
    ]
    python(tmp_path, *command)
    assert "eval/return" in (tmp_path / "run" / "metrics.csv").read_text()


def test_the_example_gets_every_command(python, tmp_path):
    assert len((ROOT / "examples" / "attention_ppo.py").read_text().splitlines()) < 80
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    python(tmp_path, shutil.copy(ROOT / "tests" / "example_study.py", tmp_path))
    assert (tmp_path / "study" / "report").is_dir()
