"""The built wheel holds everything, and trains from a folder that is not the clone."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
SHIPPED = {"trl_marl": "trl_marl", "conf": "trl_marl/conf", "recipes": "trl_marl/recipes"}


def test_the_wheel_trains_from_any_folder(tmp_path):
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
    command = [sys.executable, "-S", target / "bin" / "trl-marl", "train", "algo=happo"]
    command += [
        "task=vmas/navigation",
        "frames=400",
        "num_envs=4",
        "eval.final_episodes=4",
        "out=run",
    ]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "PYTHONPATH": paths}, check=True)
    assert "eval/return" in (tmp_path / "run" / "metrics.csv").read_text()
