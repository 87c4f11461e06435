"""Runs that earlier versions wrote must always evaluate and resume."""

import json
import shutil

import pytest

from tests.fixtures.make_runs import STORED
from tests.run.support import BATCH, FAMILIES, rows
from trl_marl import cli
from trl_marl.run import folder


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("number", range(1, folder.FORMAT + 1))
def test_a_stored_run_evaluates_and_resumes(tmp_path, capsys, number, family):
    run = shutil.copytree(STORED / f"format{number}" / family, tmp_path / "run")
    before = rows(run)
    assert cli.main(["evaluate", str(run), "--episodes", "4", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["return"]
    assert found == pytest.approx(float(before[-1]["eval/return"]), abs=1e-4)

    assert cli.main(["resume", str(run), f"frames={4 * BATCH}"]) == 0
    assert f"Resuming at {2 * BATCH} frames" in capsys.readouterr().err
    after = rows(run)
    assert [int(row["frames"]) for row in after] == [BATCH * i for i in range(1, 5)]
    assert all(old.items() <= new.items() for old, new in zip(before, after, strict=False))
