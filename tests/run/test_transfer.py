"""Evaluation under other arguments, sampled and by episode; and videos during training."""

import csv
import json
import re
import statistics

import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.envs.external import idioms
from tests.run.support import BATCH, NO_POOL, assert_same_run, rows, settings, train
from trl_marl.cli import main


class Crew(idioms.Plain):
    """Agent ``i`` gets ``pay * (i + 1)`` on each of three steps, and a little for action 1."""

    def __init__(self, n=2, pay=1.0, bonus=0.0, wide=False):
        super().__init__([f"a_{i}" for i in range(n)])
        self.rate, self.bonus, self.wide = pay, bonus, wide

    def observation_space(self, agent):
        return idioms.spaces.Box(0, 9, (2 + self.wide,))

    def see(self, agent):
        return [self.t, 1.0, 0.0][: 2 + self.wide]

    def pay(self, actions):
        return {a: self.rate * (i + 1) + self.bonus * actions[a] for i, a in enumerate(actions)}

    def render(self):
        return idioms.np.full((8, 4 * len(self.possible_agents), 3), 60 * self.t, "uint8")


CREW = [f"task.factory={__name__}:Crew"]
SHARED = [*CREW, "algo=ippo", "model.share_params=true", "model.agent_ids=false"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    extra = [*SHARED, "model=gru", "eval.kwargs.pay=2"]
    return train(tmp_path_factory.mktemp("crew"), "on_policy", "pettingzoo/custom", 2, extra)


def evaluate(capsys, run, *words):
    assert main(["evaluate", str(run), "--json", "--episodes", "6", *words]) == 0
    return json.loads(capsys.readouterr().out)


def test_eval_kwargs_change_only_the_evaluation_and_an_override_beats_them(run, capsys):
    last = rows(run)[-1]
    assert (last["train/return"], last["eval/return"]) == ("4.5", "9.0")
    assert evaluate(capsys, run)["return"] == 9
    assert evaluate(capsys, run, "task.kwargs.pay=10")["return"] == 45


def test_lists_give_a_table_a_plot_and_every_episode(run, tmp_path, capsys):
    lists = ["task.kwargs.n=1,2,5", "task.kwargs.pay=1,2"]
    results = evaluate(capsys, run, *lists, "--csv", str(tmp_path / "all.csv"))["results"]
    found = {tuple(result["settings"].values()): result["return"] for result in results}
    assert found == {(n, pay): 1.5 * pay * (n + 1) for n in (1, 2, 5) for pay in (1, 2)}
    assert Image.open(run / "transfer" / "n.png").width > 100
    with open(tmp_path / "all.csv") as file:
        episodes = list(csv.DictReader(file))
    assert len(episodes) == 36
    assert [episodes[-1][k] for k in ("task.kwargs.n", "episode", "return")] == ["5", "5", "18.0"]
    assert main(["evaluate", str(run), "--episodes", "2", lists[0]]) == 0
    table = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert table == [["n", "return"], ["1", "6"], ["2", "9"], ["5", "18"]]


def test_sampled_episodes_vary_and_repeat_with_their_seed(run, tmp_path, capsys):
    words = ["task.kwargs.bonus=1", "--csv", str(tmp_path / "episodes.csv")]
    assert evaluate(capsys, run, *words)["std"] == 0
    sampled = evaluate(capsys, run, *words, "--sample")
    with open(tmp_path / "episodes.csv") as file:
        returns = [float(row["return"]) for row in csv.DictReader(file)]
    assert sampled["std"] == pytest.approx(statistics.pstdev(returns))
    assert sampled["std"] > 0
    assert evaluate(capsys, run, *words, "--sample") == sampled


def test_render_takes_other_arguments(run, tmp_path):
    assert main(["render", str(run), "task.kwargs.n=5", "--out", str(tmp_path / "five.gif")]) == 0
    assert Image.open(tmp_path / "five.gif").size == (20, 8)


def test_render_refuses_a_list_of_values(run, capsys):
    assert main(["render", str(run), "task.kwargs.pay=1,2"]) == 2
    assert "lists 2 values" in capsys.readouterr().err


def test_another_team_size_is_evaluated_with_the_current_weights(tmp_path, capsys):
    extra = [*SHARED, "eval.kwargs.n=4", "task.kwargs.bonus=1", "algo.lr=0.05", "algo.epochs=4"]
    trained = train(tmp_path, "on_policy", "pettingzoo/custom", 6, extra)
    assert rows(trained)[-1]["eval/return"] == "10.5"
    assert evaluate(capsys, trained)["return"] == 10.5


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["task.kwargs.wide=false,true"], "With task.kwargs.wide=true: .*observ"),
        (["task.kwargs.size=3"], "no argument 'size'"),
        (["task.kwargs.n=2,"], "empty value"),
        (["algo.lr=1"], "fixed by the run"),
        (["--plot", "x.png"], "needs a list"),
        (["--csv", "."], "is a folder"),
    ],
)
def test_evaluate_refuses(run, words, message, capsys):
    assert main(["evaluate", str(run), "--episodes", "1", *words]) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize(
    ("task", "extra", "message"),
    [
        ("pettingzoo/custom", [*CREW, "eval.kwargs.n=3"], "model.share_params"),
        ("pettingzoo/custom", [*SHARED, "model.agent_ids=true", "eval.kwargs.n=3"], "agent_ids"),
        ("pettingzoo/custom", [*CREW, "eval.kwargs.size=3"], "no argument 'size'"),
        ("pettingzoo/custom", [*CREW, "eval.kwargs.pay=3", "eval.enabled=false"], "no effect"),
        ("game/mixed", ["video.interval=10"], "no picture"),
        ("pettingzoo/custom", [*CREW, "video.fps=5"], "without video.interval"),
    ],
)
def test_training_refuses_before_it_writes(task, extra, message, tmp_path, capsys):
    assert main(["train", *settings(tmp_path / "run", task=task, extra=extra)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_videos_are_written_at_their_interval_and_change_nothing(tmp_path):
    task = ["on_policy", "vmas/navigation", 3]
    plain = train(tmp_path / "plain", *task, ["task.max_steps=4", NO_POOL])
    extra = ["task.max_steps=4", f"video.interval={2 * BATCH}", "loggers=[tensorboard]", NO_POOL]
    filmed = train(tmp_path / "filmed", *task, extra)
    assert_same_run(plain, filmed)
    files = sorted((filmed / "videos").iterdir())
    assert [int(file.stem) for file in files] == [2 * BATCH, 3 * BATCH]
    assert Image.open(files[0]).size == (480, 480)
    events = EventAccumulator(str(filmed / "tensorboard"), {"images": 0}).Reload()
    shown = [event.encoded_image_string for event in events.Images("eval/video")]
    assert shown == [file.read_bytes() for file in files]
