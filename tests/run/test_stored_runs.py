"""Runs that earlier versions wrote must always evaluate and resume."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import yaml

from tests.fixtures.make_runs import FURTHER, STORED
from tests.run.support import BATCH, FAMILIES, assert_same_run, rows, signal_at_row
from trl_marl import cli
from trl_marl.config import load_config, read_config
from trl_marl.config.text import flatten
from trl_marl.run import folder

RUNS = [f"format{n}/{family}" for n in range(1, folder.FORMAT + 1) for family in FAMILIES]


def copies_of_code(run):
    """Overrides that name the run's own copies, since the files that it trained with are gone."""
    sources = folder.read_record(run).get("sources", {})
    return [f"{key}={run / x['copy'] / Path(x['reference']).name}" for key, x in sources.items()]


@pytest.mark.parametrize("name", [*RUNS, *(f"format2/{x}" for x in ("own_code", *FURTHER))])
def test_a_stored_run_evaluates_and_resumes(tmp_path, capsys, name):
    run = shutil.copytree(STORED / name, tmp_path / "run")
    code = copies_of_code(run)
    before = rows(run)
    assert cli.main(["evaluate", str(run), "--episodes", "4", "--json", *code]) == 0
    found = json.loads(capsys.readouterr().out)["return"]
    assert found == pytest.approx(float(before[-1]["eval/return"]), abs=1e-4)

    assert cli.main(["resume", str(run), f"frames={4 * BATCH}", *code]) == 0
    said = capsys.readouterr().err
    assert f"Resuming at {2 * BATCH} frames" in said and "restart" not in said
    after = rows(run)
    assert [int(row["frames"]) for row in after] == [BATCH * i for i in range(1, 5)]
    assert all(old.items() <= new.items() for old, new in zip(before, after, strict=False))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_of_format_1_keeps_its_settings_and_state_as_it_moves_to_format_2(tmp_path, family):
    old = STORED / "format1" / family
    run, unbroken = (shutil.copytree(old, tmp_path / name) for name in ("run", "unbroken"))
    assert cli.main(["resume", str(unbroken), f"frames={4 * BATCH}"]) == 0
    with pytest.MonkeyPatch.context() as patch:
        signal_at_row(3, signal.SIGTERM, patch.setattr)
        assert cli.main(["resume", str(run), f"frames={4 * BATCH}"]) == 128 + signal.SIGTERM
    assert folder.read_record(run)["format"] == 2
    assert cli.main(["resume", str(run)]) == 0
    assert_same_run(run, unbroken)
    before, after = (flatten(yaml.safe_load((x / "config.yaml").read_text())) for x in (old, run))
    assert (before | {"frames": 4 * BATCH}).items() <= after.items()


@pytest.mark.parametrize("family", FAMILIES)
def test_an_old_config_still_launches_what_it_meant(family):
    file = STORED / "format1" / family / "config.yaml"
    meant = {"scale_free_values": False, "saturation_penalty": 0, "reward_scaling": "scale"}
    meant |= {"critic_head_start": 0, "n_step": None if family == "on_policy" else 1}
    for algo in (read_config(file).algo, load_config([], file).algo):
        found = {key: value for key, value in vars(algo).items() if key in meant}
        assert found and found.items() <= meant.items()
