"""Evaluation's share of a run, against schedules that are worked out by hand."""

import shutil
import signal

import pytest
import yaml

from tests.fixtures.make_runs import STORED
from tests.run.support import BATCH, assert_same_run, rows, signal_at_row
from tests.run.test_evaluation import Countdown, evaluate
from trl_marl import build, cli
from trl_marl.config import load_config
from trl_marl.run.budget import EvaluationBudget
from trl_marl.run.evaluation import Evaluation

# Episodes of 2 steps, so a round costs 3. An iteration is 10 steps, which pay for 1.
GAME = ["algo=mappo", "task=game/mixed", "num_envs=4", "algo.steps=10", "algo.epochs=1"]
GAME += ["algo.minibatches=1", "model.hidden=[8]", "device=cpu", "threads=1", "compile=false"]
ITERATION = 40


def schedule(steps, lengths, batch, episodes=32, limit=1000, may_shorten=True):
    """Episodes by twentieth of a run of 8 envs. Training's last ``lengths[0]`` steps, and those
    of successive evaluations last ``lengths``. Also gives the work that was charged."""
    budget = EvaluationBudget(
        frames_per_step=8,
        step_limit=limit,
        batch=lambda count: min(count, batch),
        episodes=episodes,
        final_episodes=200,
        may_skip=True,
        may_shorten=may_shorten,
    )
    played = {}
    for part in range(1, 21):
        budget.count_training(8 * steps // 20 // lengths[0])
        if count := budget.episodes(8 * steps * part // 20, 8 * steps):
            rounds, length = -(-count // batch), lengths[min(len(played), len(lengths) - 1)]
            budget.charge(Evaluation(0, 0, {}, count, length, rounds, rounds * min(length, limit)))
            played[part] = count
    return played, budget.state_dict()["spent"]


def test_one_batch_is_played_whenever_training_has_paid_for_it():
    # Of 800, 100 are kept back, and 700 come in at 35 a twentieth.
    played = dict.fromkeys([3, 6, 9, 12, 15, 18, 20], 200)
    assert schedule(8000, [99], batch=200, episodes=200, limit=99) == (played, 700)


def test_the_last_evaluation_has_the_rounds_that_are_left():
    # Of 2,000, half is kept back. The rest comes in at 50 a twentieth, and 4 rounds cost 400.
    assert schedule(20_000, [99], batch=8, limit=99) == ({8: 32, 16: 32, 20: 12 * 8}, 2000)


def test_a_long_run_has_every_evaluation_in_full():
    played = dict.fromkeys(range(1, 20), 32) | {20: 200}
    assert schedule(200_000, [99], batch=8) == (played, (19 * 4 + 25) * 100)


@pytest.mark.parametrize(("may_shorten", "episodes"), [(True, 32), (False, 200)])
def test_a_run_that_can_pay_for_nothing_still_ends_with_an_evaluation(may_shorten, episodes):
    assert schedule(100, [99], batch=8, may_shorten=may_shorten)[0] == {20: episodes}


def test_episodes_that_get_longer_delay_the_next_evaluation():
    # Of 400, 10 are kept back, so 19 have come in at 1 and 39 at 2. The round at 2 costs 100, not
    # 10. Then 100 are kept back, 15 come in at each twentieth, and 110 + 100 is reached at 14.
    played = dict.fromkeys([1, 2, 14, 20], 200)
    assert schedule(4000, [9, 99], batch=200, episodes=200) == (played, 310)


@pytest.mark.parametrize("steps", [4000, 7000, 30_000, 10**6])
@pytest.mark.parametrize(("length", "batch"), [(1, 200), (25, 8), (99, 10), (399, 32)])
def test_the_share_is_a_tenth_at_most(steps, length, batch):
    assert schedule(steps, [length], batch, limit=length)[1] <= steps / 10


def test_a_round_counts_the_steps_of_its_longest_episode():
    result = evaluate(Countdown([2, 7]), episodes=5)  # The third round counts one episode only.
    assert (result.rounds, result.steps) == (3, 21)


def train(out, *extra, status=0):
    assert cli.main(["train", *GAME, f"frames={20 * ITERATION}", f"out={out}", *extra]) == status
    return out


def evaluated(run, iteration=ITERATION):
    return [int(row["frames"]) // iteration for row in rows(run) if row["eval/return"]]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("budget") / "run")


def test_a_run_is_bounded_by_default(whole):
    # Of 20, 3 are kept back. 17 i // 20 reaches 3, 6, 9, 12 and 15 at these iterations.
    assert evaluated(whole) == [4, 8, 11, 15, 18, 20]
    assert "eval/episodes" not in rows(whole)[-1]


@pytest.mark.parametrize("stop", [3, 9])
def test_a_resumed_run_evaluates_at_the_same_frames(whole, tmp_path, stop):
    with pytest.MonkeyPatch.context() as patch:
        signal_at_row(stop, signal.SIGTERM, patch.setattr)
        run = train(tmp_path / "run", status=128 + signal.SIGTERM)
    assert cli.main(["resume", str(run)]) == 0
    assert_same_run(run, whole)


def test_an_interval_is_obeyed_also_when_it_is_given_on_resume(whole, tmp_path):
    assert evaluated(train(tmp_path / "run", "eval.interval=1")) == list(range(1, 21))
    run = shutil.copytree(whole, tmp_path / "longer")
    assert cli.main(["resume", str(run), f"frames={24 * ITERATION}", "eval.interval=1"]) == 0
    assert evaluated(run)[-5:] == [20, 21, 22, 23, 24]


@pytest.mark.parametrize("stored", ["format1", "format2"])
def test_a_stored_run_keeps_its_interval(tmp_path, stored):
    run = shutil.copytree(STORED / stored / "on_policy", tmp_path / "run")
    assert cli.main(["resume", str(run), f"frames={7 * BATCH}"]) == 0
    assert evaluated(run, BATCH) == [2, 4, 6, 7]  # Its 42 steps would pay for none.


@pytest.mark.parametrize(
    ("extra", "episodes"),
    [([], "40"), (["eval.final_episodes=200"], None), (["eval.interval=1e6"], None)],
)
def test_only_a_default_last_evaluation_is_shortened_and_says_so(tmp_path, capsys, extra, episodes):
    # One reset draws a goal for its whole batch, of ten, so the least of 32 episodes is 4 rounds.
    task = ["task=vmas/simple_speaker_listener", "task.compile=false", "task.max_steps=2"]
    run = train(tmp_path / "run", *task, "preset=none", f"frames={ITERATION}", *extra)
    assert rows(run)[-1].get("eval/episodes") == episodes
    assert ("has 40 episodes" in capsys.readouterr().err) == bool(episodes)


def test_a_recipe_reads_numbers_where_the_run_stores_auto(whole, tmp_path):
    config = load_config([*GAME, "frames=800", f"out={tmp_path}"])
    build.task(config)
    assert (config.eval.interval, config.eval.final_episodes) == (40, 200)
    stored = yaml.safe_load((whole / "config.yaml").read_text())["eval"]
    assert (stored["interval"], stored["final_episodes"]) == ("auto", "auto")
