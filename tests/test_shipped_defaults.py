"""Each family learns through the public command, with nothing but the shipped defaults."""

import json

import pytest

from trl_marl.cli import main


@pytest.mark.parametrize(
    ("algo", "frames"), [("mappo", 64_000), ("masac", 50_000), ("qmix", 30_000)]
)
def test_the_defaults_solve_a_game_of_unlike_groups_with_masks_and_deaths(
    algo, frames, tmp_path, capsys
):
    run = str(tmp_path / "run")
    assert main(["train", f"algo={algo}", "task=game/mixed", f"frames={frames}", f"out={run}"]) == 0
    capsys.readouterr()
    assert main(["evaluate", run, "--seed", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["return"] > 0.9
