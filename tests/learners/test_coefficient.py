"""Numbers that change during a run: a ``Coefficient``, and a float of the user's."""

import numpy as np
import pytest
import torch

import trl_marl
from tests.learners.support import train
from trl_marl.cli import main
from trl_marl.errors import UsageError
from trl_marl.learners import Coefficient
from trl_marl.learners.capture.guards import Guards
from trl_marl.run.metrics import as_columns, read_metrics


@pytest.mark.parametrize(
    ("arguments", "values"),
    [
        ((1.0, 3.0), [1, 1.5, 2, 3]),
        ((4.0, 0.0, (0.25, 0.75)), [4, 4, 2, 0]),
        ((lambda progress: 16**-progress,), [1, 0.5, 0.25, 0.0625]),
    ],
)
def test_hand_worked_schedules(arguments, values):
    coefficient, found = Coefficient(*arguments), []
    assert coefficient() == values[0]
    for progress in (0, 0.25, 0.5, 1):
        coefficient.set_progress(progress)
        found.append(coefficient().item())
    assert found == values


@pytest.mark.parametrize("arguments", [(1.0,), (abs, 1.0), (0, 1, (0.5, 0.5)), (0, 1, (0, 2))])
def test_a_schedule_that_is_none_is_refused(arguments):
    with pytest.raises(UsageError):
        Coefficient(*arguments)


RECIPE = """
from trl_marl import build, learners, losses

class Decayed(losses.PolicyGradientLoss):
    number = 1.0

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.scheduled = learners.Coefficient(0.0, 0.8)

    def forward(self, data, agents=None):
        terms = super().forward(data, agents)
        terms["weight"] = self.scheduled() * self.number
        terms["loss_decay"] = terms["weight"] * sum(p.square().sum() for p in self.parameters())
        return terms

def train(config):
    anneals = config.options["anneals"]
    env, roster = build.task(config)
    policy = build.policy(config, roster)
    (loss,) = build.policy_gradient_losses(config, policy, Decayed)
    learner = learners.OnPolicyLearner(
        [loss],
        build.value_losses(config, roster, build.value_critics(config, roster, policy)),
        actor=build.actor_step(config),
        critic=build.descent(config, 1e-3),
        epochs=1,
        minibatches=2,
        compile="auto",
    )
    collector = build.collector(config, env, policy)
    with build.run(config, policy=policy, collector=collector, learner=learner) as run:
        for batch in run:
            loss.number = 1 - run.progress * anneals
            learner.set_progress(run.progress)
            run.log(learner.update(batch))
"""


@pytest.mark.parametrize("anneals", [0, 1])
def test_a_schedule_survives_compiling_and_a_resume(anneals, tmp_path, caplog):
    (tmp_path / "recipe.py").write_text(RECIPE)
    settings = {"algo": "mappo", "task": "game/match", "num_envs": 8, "algo.steps": 8}
    settings |= {"frames": 512, "recipe": tmp_path / "recipe.py", "options.anneals": anneals}
    whole = trl_marl.train({**settings, "out": tmp_path / "whole"}).metrics
    progress = np.arange(8) / 8
    assert whole["agents/weight"] == pytest.approx(0.8 * progress * (1 - progress * anneals))
    # Only the float costs recordings, and at last the compiled route.
    said = ["recorded again" in caplog.text, "keeps changing" in caplog.text]
    assert said == [bool(anneals)] * 2

    cut = trl_marl.train({**settings, "out": tmp_path / "cut"}, lambda row: row["frames"] == 192)
    assert main(["resume", str(cut.path)]) == 0
    for name, column in as_columns(read_metrics(cut.path / "metrics.csv")).items():
        if not name.endswith("seconds"):
            np.testing.assert_equal(column, whole[name], name)


def from_a_generator(trial, change):
    return (change() or batch for batch in trial.replay.sample(3))


def from_a_transform(trial, change):
    trial.replay.transform = lambda batch: change() or batch
    return trial.replay.sample(3)


def from_a_hook(trial, change):
    trial.learner.add_hook("start", lambda event: change())
    return trial.replay.sample(3)


@pytest.mark.parametrize("source", [from_a_generator, from_a_transform, from_a_hook])
def test_a_change_between_the_minibatches_of_one_update_is_seen(source):
    def losses(compile):
        torch.manual_seed(0)
        trial = train("iql", "match", compile=compile)
        (loss,) = trial.learner.losses

        def change():
            loss.huber = (loss.huber or 1.0) / 10

        return trial.learner.update(source(trial, change))["agents/loss_q"]

    torch.testing.assert_close(losses(True), losses(False), rtol=1e-4, atol=0)


def test_an_update_that_runs_no_code_of_the_users_checks_its_guards_once(monkeypatch):
    trial, checks, hold = train("iql", "match", compile=True), [], Guards.hold
    monkeypatch.setattr(Guards, "hold", lambda guards: checks.append(1) or hold(guards))
    for _ in range(2):
        trial.learner.update(trial.replay.sample(5))
    assert len(checks) == 2
