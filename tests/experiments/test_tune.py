"""``trl-marl tune``: its search on scripted runs, and whole studies on a small game."""

import csv
import json
import shlex
import statistics
import sys
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.experiments.processes import kill_tree, until
from trl_marl.cli import build_parser, main
from trl_marl.config import load_config
from trl_marl.errors import UsageError
from trl_marl.experiments import load_runs, plan
from trl_marl.experiments.search import Search
from trl_marl.experiments.settings import differing, read_settings
from trl_marl.experiments.space import parse_space
from trl_marl.experiments.study import Study, Trial
from trl_marl.experiments.worker import Outcome
from trl_marl.run import folder

pytest.importorskip("optuna")

SMALL = ["algo=ippo", "task=game/match", "num_envs=16", "algo.steps=8", "algo.minibatches=2"]
SMALL += ["frames=1280", "eval.interval=128", "eval.final_episodes=32", "checkpoint.interval=0"]
SEARCHED = ["algo.lr=log(1e-6,1e-1)", "algo.epochs=1,2"]


def space_of(**axes):
    return parse_space({key: text.split("|") for key, text in axes.items()})[1]


class ScriptedPool:
    """Each run gains ``rows`` rows at a poll, of 10 in all; ``curve(x, seed, row)`` scores them."""

    def __init__(self, curve, rows):
        self.curve, self.rows, self.jobs, self.done = curve, rows, [], {}

    def submit(self, job):
        self.jobs.append(job)

    def poll(self, timeout):
        ended = []
        for job in list(self.jobs):
            logs = job.run.parent / "sweep-logs"
            if not (stopped := (logs / f"{job.run.name}.stop").exists()):
                self._advance(job.run, read_settings(logs / f"{job.run.name}.yaml"))
            if stopped or self.done[job.run.name] == 10:
                self.jobs.remove(job)
                ended.append((job, Outcome("stopped", lost=True) if stopped else Outcome()))
        return ended

    def _advance(self, run, settings):
        x, seed = settings["options.x"], settings["seed"]
        count = self.done[run.name] = min(self.done.get(run.name, 0) + self.rows, 10)
        record = folder.RunFolder(run)
        record.reopen() if run.exists() else record.create("")
        rows = [f"{i},{self.curve(x, seed, i)}\n" for i in range(1, 11)]
        (run / "metrics.csv").write_text("".join(["frames,score\n", *rows[:count]]))
        record.set_status("finished" if count == 10 else "unfinished")
        record.release()


def search(out, curve, points=(), *, x="uniform(0,1)", rows=1, minimise=False, **options):
    def configure(point, seed):
        return load_config([*SMALL[:2], "frames=10", f"seed={seed}", f"options.x={point['x']}"])

    options = {"metric": "score", "prune": True, "trials": len(points), "workers": 1, **options}
    study = Study(out, space_of(x=x), {"--metric": options["metric"]}, minimise)
    study.trials = study.trials or [Trial(i, {"x": x}) for i, x in enumerate(points)]
    pool = ScriptedPool(curve, rows)
    running = Search(study, configure, start=None, seeds=[0, 1], retries=0, **options)
    running.run(pool, SimpleNamespace(number=0))
    return study, pool.done


@pytest.mark.parametrize(("rows", "sign"), [(1, 1), (4, -1), (10, 1)])
def test_a_trial_below_the_median_is_pruned_at_the_third_mark(tmp_path, rows, sign):
    def curve(x, seed, row):
        return sign * (x * row + seed)

    study, done = search(tmp_path, curve, [0.2, 0.6, 0.4, 0.3, 0.5], rows=rows, minimise=sign < 0)
    assert [trial.state for trial in study.trials] == [*["complete"] * 3, "pruned", "complete"]
    # A complete trial's score is the mean of 10 x and 10 x + 1.
    assert [sign * x.score for x in study.trials] == pytest.approx([2.5, 6.5, 4.5, 0.9, 5.5])
    assert study.best().number == 1
    assert done["trial003_seed0"] == max(rows, 3)
    assert "trial003_seed1" not in done


def test_without_pruning_every_seed_of_every_trial_ends(tmp_path):
    points = [0.9, 0.8, 0.7, 0.1]
    _, done = search(tmp_path, lambda x, *_: x, points, rows=4, prune=False, workers=3)
    assert list(done.values()) == [10] * 8


def test_choices_are_each_tried_once(tmp_path):
    study, _ = search(tmp_path, lambda x, *_: x, x="1|2|3", rows=10, trials=9)
    assert sorted(trial.point["x"] for trial in study.trials) == ["1", "2", "3"]


def test_a_missing_metric_stops_the_study_once_and_can_be_put_right(tmp_path):
    with pytest.raises(UsageError, match="Did you mean 'score'"):
        search(tmp_path, lambda x, *_: x, [0.1, 0.2], rows=10, metric="scor")
    study, done = search(tmp_path, lambda x, *_: x, rows=10)
    assert [trial.score for trial in study.trials] == [0.1, 0.2]
    assert "trial000_seed0" not in done


def test_a_trial_without_a_finite_score_fails_alone(tmp_path):
    study, _ = search(tmp_path, lambda x, *_: x or "nan", [0.0, 0.2], rows=10)
    assert [trial.state for trial in study.trials] == ["failed", "complete"]


@pytest.mark.parametrize("minimise", [False, True])
def test_proposals_close_in_on_the_optimum(tmp_path, minimise):
    study = Study(tmp_path, space_of(x="uniform(0,1)"), {}, minimise)
    for number in range(30):
        point = study.propose()
        score = abs(point["x"] - 0.8) * (1 if minimise else -1)
        study.trials.append(Trial(number, point, "complete", [score], score))
    # Half of all random points are further away than 0.3.
    assert statistics.median(abs(trial.score) for trial in study.trials[10:]) < 0.15


@given(st.sampled_from(["uniform", "log", "int", "logint"]), st.integers(1, 999), st.data())
def test_a_proposal_lies_in_its_range(tmp_path_factory, form, low, data):
    high = low + data.draw(st.integers(1, 999))
    scale = 1 if "int" in form else data.draw(st.sampled_from([1e-9, 1e-3, 1e6]))
    space = space_of(x=f"{form}({low * scale},{high * scale})")
    x = Study(tmp_path_factory.getbasetemp(), space, {}, False).propose()["x"]
    assert low * scale <= x <= high * scale
    assert isinstance(x, int) == ("int" in form)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "nothing to tune"),
        (["algo.lr=log(0,1)"], "above 0"),
        (["algo.lr=uniform(2,1)"], "lower one first"),
        (["algo.lr=uniform(1)"], "two numbers"),
        (["algo.lr=normal(0,1)"], "log(LOW,HIGH)"),
        (["algo.lr=log(1,2),3"], "not both"),
        (["algo.lrr=log(1,2)"], "algo.lr"),
        (["algo.gamma=uniform(0.5,2)"], "algo.gamma"),
        (["algo.epochs=uniform(1,4)"], "int(LOW,HIGH)"),
        (["algo.epochs=1,1"], "twice"),
        (["num_envs=1,16", "algo.minibatches=16"], "algo.minibatches=16 is more"),
        (["options.unread=1,2"], "unread"),
        (["task=game/match,game/xor"], "cannot be tuned"),
        ([*SEARCHED, "seed=1,1"], "twice"),
        ([*SEARCHED, "eval.enabled=false"], "eval.enabled"),
        ([*SEARCHED, "--metric", "eval/retrun"], "eval/return"),
        ([*SEARCHED, "--trials", "0"], "at least 1"),
        ([*SEARCHED, "--name", "../x"], "--name"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(words, message, tmp_path, capsys):
    keys = {word.partition("=")[0] for word in words}
    rest = [word for word in SMALL if word.partition("=")[0] not in keys]
    assert main(["tune", *rest, *words, f"out={tmp_path}/study"]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_missing_optuna_is_named_with_its_install_command(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert main(["tune", *SMALL, *SEARCHED, f"out={tmp_path}"]) == 2
    assert "pip install 'trl-marl[tune]'" in capsys.readouterr().err


def command(out):
    poor = out.with_name("poor.yaml")
    poor.write_text("algo.lr: 1e-6\nalgo.epochs: 1\nalgo.entropy: 1e-5\n")
    options = ["--config", str(poor), "--trials", "5", "--test-seeds", "1", "--workers", "1"]
    longer = [word.replace("frames=1280", "frames=1920") for word in SMALL]
    # With continuous actions, the high rate that wins so short a study fails on some seeds.
    return ["tune", *longer, "actions=discrete", *SEARCHED, "seed=4,7", f"out={out}", *options]


def trials_of(out):
    with (out / "trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    out = tmp_path_factory.mktemp("tune") / "my study"
    assert main(command(out)) == 0
    return out


def test_the_study_improves_on_poor_settings_and_tests_them_on_a_new_seed(study):
    trials, result = trials_of(study), json.loads((study / "result.json").read_text())
    assert (trials[0]["algo.lr"], trials[0]["algo.epochs"]) == ("1e-06", "1")
    assert float(trials[0]["score"]) < 0.6
    runs = [x for x in load_runs(study / "trials") if f"{result['trial']:03}" in x.path.name]
    assert [run.settings["seed"] for run in runs] == [4, 7]
    assert result["tuning"]["mean"] == pytest.approx(sum(run.returns[-1] for run in runs) / 2)
    (tested,) = load_runs(study / "test")
    assert tested.settings["seed"] == 8
    assert result["test"]["mean"] == tested.returns[-1] > 0.9


def test_the_printed_command_has_the_best_trials_settings(study):
    result = json.loads((study / "result.json").read_text())
    overrides = build_parser().parse_args(shlex.split(result["command"])[1:]).overrides
    best = load_config(
        [], study / "trials" / "sweep-logs" / f"trial{result['trial']:03}_seed4.yaml"
    )
    keys = differing([plan.settings_of(best), plan.settings_of(load_config(overrides))])
    assert {key.partition(".")[0] for key in keys} == {
        *("seed", "preset", "config_dir", "device", "threads", "eval", "checkpoint")
    }


def test_the_same_command_trains_nothing_and_another_is_refused(study, capsys):
    logs = {log: log.read_text() for log in study.rglob("*.log")}
    assert main(command(study)) == 0
    assert "preset=tuned" in capsys.readouterr().out
    assert main([*command(study), "algo.gamma=0.5"]) == 2
    assert "would now have algo.gamma=0.5" in capsys.readouterr().err
    assert {log: log.read_text() for log in study.rglob("*.log")} == logs


def test_a_killed_study_goes_on_to_the_same_result(study, tmp_path):
    out = tmp_path / "study"
    process = psutil.Popen([sys.executable, "-m", "trl_marl", *command(out)])
    try:
        until(lambda: process.poll() is not None or list(out.glob("trials/trial002*/policy*")))
    finally:
        kill_tree(process)
    assert [trial["state"] for trial in trials_of(out)] == ["complete", "complete", "running"]
    assert main(command(out)) == 0
    assert trials_of(out) == trials_of(study)
    assert (out / "trials/sweep-logs/trial000_seed4.log").read_text().count("=== ") == 1
