"""A family that a user defines gets what ours get."""

import json
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pytest
import torch

from tests.run.support import BATCH, TINY, assert_same_run, rows, signal_at_row
from trl_marl import build, cli, modules
from trl_marl.config import AlgoConfig, Family
from trl_marl.errors import UsageError
from trl_marl.experiments import Comparison, load_runs
from trl_marl.run import reporter


@dataclass
class ImitationConfig(AlgoConfig):
    lr: float = 0.1
    above: float = 0.5
    weights: Literal["equal", "reward"] = "equal"


def imitate_successes(config):
    algo = config.algo
    env, roster = build.task(config)
    policy = build.policy(config, roster)
    optimiser = torch.optim.Adam(policy.parameters(), algo.lr)
    collector = build.collector(config, env, policy)
    with build.run(config, policy=policy, collector=collector, optimiser=optimiser) as run:
        for batch in run:
            logits = policy["agents"].outputs(batch)["logits"]
            taken = logits.log_softmax(-1).gather(-1, batch["agents", "action"].unsqueeze(-1))
            loss = -(taken * (batch["next", "agents", "reward"] > algo.above)).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            run.log({"loss": loss})


IMITATION = Family(
    config=ImitationConfig,
    recipe=imitate_successes,
    actor=lambda algo, group: ("logits", modules.CategoricalHead(group)),
    action_kinds=lambda algo: ["discrete"],
    misfits=lambda algo, roster: ["it needs one group"] * (len(roster) > 1),
    rules=lambda config: ["No reward is above 1."] * (config.algo.above >= 1),
    task_rules=lambda config, roster: ["Too many agents."] * (roster.n_agents > 5),
    critic=lambda algo: "none at all",
)
NO_ACTOR = Family(config=ImitationConfig, recipe=imitate_successes)
TOY = [*TINY, "--config-dir", "conf", "algo=toy", "task=game/match"]


@pytest.fixture(autouse=True)
def config_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(reporter, "plot_curve", lambda run, title: None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("toy.py").write_text(Path(__file__).read_text().partition("\n@pytest")[0])
    Path("conf/algo").mkdir(parents=True)
    Path("conf/algo/toy.yaml").write_text("recipe: toy.py:IMITATION")


def test_it_learns_resumes_exactly_and_is_evaluated_and_reported(monkeypatch, capsys):
    command = ["train", *TOY, f"frames={30 * BATCH}", "eval.interval=1e9"]
    assert cli.main([*command, "out=runs/unbroken"]) == 0
    assert float(rows("runs/unbroken")[0]["train/return"]) < 0.6
    with monkeypatch.context() as patch:
        signal_at_row(3, signal.SIGTERM, patch.setattr)
        assert cli.main([*command, "out=resumed"]) == 143
    assert cli.main(["resume", "resumed"]) == 0
    assert_same_run("resumed", "runs/unbroken")

    assert cli.main([*command, f"frames={BATCH}", "algo.above=0.1", "out=runs/other"]) == 0
    assert len(Comparison(load_runs("runs")).methods) == 2
    Path("toy.py").rename("moved.py")
    assert cli.main(["evaluate", "resumed"]) == 2
    assert "algo.recipe=FILE.py:IMITATION" in capsys.readouterr().err
    assert cli.main(["evaluate", "resumed", "--json", "algo.recipe=moved.py:IMITATION"]) == 0
    assert json.loads(capsys.readouterr().out)["return"] > 0.9


def test_it_is_in_the_table_and_among_the_algorithms_that_fit(capsys):
    assert cli.main(["check", *TOY]) == cli.main(["list", "--config-dir", "conf"]) == 0
    fitting, _, table = capsys.readouterr().out.partition("Algorithms (algo=)")
    assert "toy" in fitting.partition("that fit")[2]
    [row] = [line for line in table.splitlines() if line.startswith("| toy ")]
    cells = [cell.strip() for cell in row.split("|")]
    assert cells[2:8] == ["toy.py:IMITATION", "none at all", "simultaneous", "no", "yes", "no"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("algo.abov=1", "Did you mean 'algo.above'"),
        ("algo.weights=none", "one of equal, reward"),
        ("algo.above=1", "No reward is above 1."),
        ("task.kwargs.n_agents=6", "Too many agents."),
        ("actions=continuous", "takes no continuous actions"),
        ("task=game/unlike", "it needs one group"),
        ("algo.recipe=imitation", "Unknown algo.recipe 'imitation'"),
        ("algo.recipe=toy.py", "has the families IMITATION, NO_ACTOR"),
        ("algo.recipe=toy.py:IMITATOIN", "Did you mean 'IMITATION'"),
        ("algo.recipe=json:loads", "has no trl_marl.config.Family"),
        ("algo.recipe=toy.py:NO_ACTOR", "the argument `actor`"),
    ],
)
def test_its_mistakes_are_refused(capsys, override, message):
    assert cli.main(["train", *TOY, override, "out=run"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


def test_a_record_that_cannot_work_is_refused():
    class Undecorated(AlgoConfig):
        lost: int = 1

    with pytest.raises(UsageError, match="must be a @dataclass"):
        Family(config=Undecorated, recipe=imitate_successes)
    with pytest.raises(UsageError, match="action_kinds must be a function"):
        Family(config=ImitationConfig, recipe=imitate_successes, action_kinds=("discrete",))
