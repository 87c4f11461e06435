"""``trl-marl crossplay``, and what evaluations, reports and studies say of opposed teams."""

import csv
import json
import shutil

import numpy as np
import pytest

import trl_marl
from tests.build.lineups import DUEL, DUEL_FILE, TEAMS, command, method, refusal, train
from tests.run.support import rows
from trl_marl import cli
from trl_marl.errors import UsageError
from trl_marl.experiments import Comparison, load_runs

MAPPO = method("mappo")
FORMAT_1 = DUEL_FILE.parents[1] / "fixtures" / "format1"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def printed(capsys, *argv):
    capsys.readouterr()
    assert cli.main([*map(str, argv), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_rock_paper_and_scissors_beat_each_other_in_turn(tmp_path, capsys):
    run = train(tmp_path / "run", "task=game/rps", MAPPO, iterations=1)
    scripts = [f"{DUEL_FILE}:{name}" for name in ("rock", "paper", "scissors")]
    result = printed(capsys, "crossplay", *scripts, "random", run, "--episodes", "900")
    assert [row[:3] for row in result["returns"][:3]] == [[0, -1, 1], [1, 0, -1], [-1, 1, 0]]
    assert result["win_rates"][1][0] == result["loss_rates"][0][1] == 1
    assert result["standard_errors"][0][1] == 0
    assert result["standard_errors"][0][3] == pytest.approx((2 / 3 / 900) ** 0.5, rel=0.05)
    assert result["runs"][-1] == str(run) and sum(result["ratings"]) == pytest.approx(0, abs=1e-6)
    assert (tmp_path / "crossplay.png").read_bytes().startswith(b"\x89PNG")
    assert cli.main(["crossplay", str(run), "--episodes", "9", scripts[0]]) == 0
    assert "Elo rating" in capsys.readouterr().out


def test_the_diagonal_is_the_evaluation_and_rows_are_the_first_teams(tmp_path, capsys):
    runs = [
        train(tmp_path / "a=1", DUEL, method("maddpg", model="gru")),
        train(tmp_path / "b", DUEL, method("mappo", model="lstm"), "seed=1"),
    ]
    result = printed(capsys, "crossplay", *runs, "task.max_steps=4", "--episodes", "30")
    for i, run in enumerate(runs):
        alone = printed(capsys, "evaluate", run, "task.max_steps=4", "--episodes=30", "--seed=0")
        blue = alone["teams"]["blue"]
        assert (result["returns"][i][i], result["win_rates"][i][i]) == pytest.approx(
            (blue["return"], blue["win_rate"])
        )
    # In this game a team's return does not depend on its opponent, but only on the start states.
    assert [len(set(row)) for row in result["returns"]] == [1, 1]
    assert result["returns"][0] != result["returns"][1]


# A reset draws the return. The longer a round is, the further it moves the env's random stream.
LOTTERY = """
import torch
from duel import Scenario as Duel, homeward

class Scenario(Duel):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.prize, self.left = torch.rand(self.world.batch_dim), self.left * 0 + 9

    def post_step(self):
        self.left = self.world.agents[0].action.u[:, 0] + 0 * torch.rand(1)

    def reward(self, agent):
        paid, self.prize = self.prize, self.prize * (agent.name != "red_1")
        return paid
"""


def test_every_pair_starts_from_the_same_states_in_every_round(tmp_path, capsys):
    (file := tmp_path / "lottery.py").write_text(LOTTERY)
    shutil.copy(DUEL_FILE, tmp_path)
    run = train(tmp_path / "run", DUEL, MAPPO, f"task.scenario={file}:Scenario task.max_steps=3")
    result = printed(capsys, "crossplay", run, "random", f"{file}:homeward", "--episodes", "1100")
    assert len({x for row in result["returns"] for x in row}) == 1


@pytest.mark.parametrize("model", ["mlp", "gru"])
def test_seeds_of_a_coordination_game_fall_into_two_blocks(model, tmp_path, capsys):
    settings = f"task=game/conventions {method('mappo', None, 'lr=0.03', model=model)}"
    runs = [train(tmp_path / str(x), settings, f"seed={x}", iterations=8) for x in range(3, 8)]
    choices = []
    for policy in map(trl_marl.load_policy, runs):
        env = trl_marl.prepare_env(trl_marl.make_env("game/conventions"), policy)
        choices.append(int(policy(env.reset())["agents", "action"][0, 0]))
    result = printed(capsys, "crossplay", *runs, "--episodes", "4")
    assert result["returns"] == [[float(a == b) for b in choices] for a in choices]
    assert len(set(choices)) == 2 and "ratings" not in result
    assert (result["first"], result["rest"]) == (["agent_0"], ["agent_1"])


@pytest.mark.parametrize("name", ["on_policy", "off_policy", "q_learning"])
def test_it_takes_runs_of_format_1(name, tmp_path, capsys):
    run = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    alone = printed(capsys, "evaluate", run, "--episodes=20", "--seed=0")["return"]
    returns = printed(capsys, "crossplay", run, run, "random", "--episodes=20")["returns"]
    assert [row[:2] for row in returns[:2]] == [[pytest.approx(alone)] * 2] * 2
    assert returns[2][2] != pytest.approx(alone)


def test_runs_that_do_not_fit_are_refused(tmp_path, capsys):
    run = train(tmp_path / "run", DUEL, MAPPO, iterations=1)
    for name, settings, message in [
        ("discrete", f"{DUEL} actions=discrete", "does not fit this task"),
        ("other", TEAMS, "Give runs of one task"),
    ]:
        other = train(tmp_path / name, settings, MAPPO, iterations=1)
        assert message in refusal(["crossplay", run, other], capsys)
    assert "two players or more" in refusal(["crossplay", run], capsys)
    assert "is not a run folder" in refusal(["crossplay", run, "nowhere"], capsys)
    assert not (tmp_path / "crossplay.png").exists()


def test_progress_is_against_fixed_opponents_by_team(tmp_path, capsys):
    opponents = f"eval.opponents=[heuristic,{DUEL_FILE}:homeward] task.score=height"
    run = train(tmp_path / "run", DUEL, MAPPO, opponents)
    last = {key: float(x) for key, x in rows(run)[-1].items() if x}
    games = printed(capsys, "crossplay", run, "heuristic", "--episodes", "4")
    assert last["eval/versus_heuristic/return/blue"] == pytest.approx(games["returns"][0][1])
    assert last["eval/versus_heuristic/win_rate/red"] == games["loss_rates"][1][0]
    assert last["eval/win_rate/red"] == last["eval/loss_rate/blue"] == games["loss_rates"][0][0]
    assert "eval/versus_homeward/return/red" in last


def test_a_team_of_two_groups_has_the_mean_over_its_agents(tmp_path):
    task = "task=vmas/simple_crypto task.max_steps=3 task.resets=vmas"
    row = trl_marl.train(command(tmp_path / "run", task, MAPPO, iterations=1)[1:]).metrics
    teams = json.loads((tmp_path / "run/run.json").read_text())["teams"]
    (pair,) = [team for team in teams if len(team) == 2]
    for kind in ("train", "eval"):
        mean = np.mean([row[f"{kind}/return/{name}"] for name in pair])
        assert row[f"{kind}/return/{'+'.join(pair)}"] == pytest.approx(mean)


def test_a_report_ranks_each_team_against_its_fixed_opponent(tmp_path, caplog):
    runs = {
        x: train(tmp_path / "runs" / x, DUEL, method(x), "actions=discrete")
        for x in ("mappo", "iql")
    }

    def table():
        assert cli.main(["report", str(tmp_path / "runs")]) == 0
        with open(tmp_path / "runs/report/returns.csv", newline="") as file:
            return {(x["Task"], x["Method"]): float(x["Median"]) for x in csv.DictReader(file)}

    def expected(against, column):
        return {
            (f"vmas/custom as {team} against {against}", algo): pytest.approx(
                float(rows(run)[-1][column + team])
            )
            for team in ("blue", "red")
            for algo, run in runs.items()
        }

    assert table() == expected("random", "eval/versus_random/return/")
    for metric in ("eval/return", "train/return", "eval/info/height"):
        with pytest.raises(UsageError, match="opposed"):
            Comparison(load_runs(tmp_path / "runs"), metric=metric).ranking("vmas/custom")
    for run in runs.values():  # as format 1 has it
        record = json.loads((run / "run.json").read_text())
        del record["teams"], record["progress"]
        (run / "run.json").write_text(json.dumps(record))
    assert table() == expected("its own opponents", "eval/return/")
    assert "may only mean a weaker one" in caplog.text
    assert list(trl_marl.load_policy(run, trust=True, team="red").groups) == ["red"]


def test_a_study_is_not_scored_by_the_mean_over_opposed_teams(tmp_path, capsys):
    argv = ["tune", "algo=mappo", "task=game/rps", "algo.lr=0.1,0.2", f"out={tmp_path / 'study'}"]
    assert "--metric eval/versus_random/return/first" in refusal(argv, capsys)


def test_a_sweep_over_one_teams_algorithm(tmp_path):
    fixed = ["task=game/rps", "algo=mappo", "frames=400", "num_envs=4", "eval.final_episodes=4"]
    assert (
        cli.main(["sweep", *fixed, "groups.second.algo=ippo,pqn", "out=runs", "--workers=1"]) == 0
    )
    methods = Comparison([x for run in load_runs("runs") for x in run.by_team()]).methods
    assert methods == [f"mappo (groups.second.algo.name={name})" for name in ("ippo", "pqn")]


def test_opponents_of_one_name_are_told_apart_and_outlive_their_runs(tmp_path):
    for name in "ab":
        opponent = train(tmp_path / name / "rival", "task=game/rps", MAPPO, iterations=1)
        run = train(
            tmp_path / "runs" / name, "task=game/rps", MAPPO, f"eval.opponents=[{opponent}]"
        )
        shutil.rmtree(opponent)
        assert cli.main(["resume", str(run), "frames=200"]) == 0
    assert len(Comparison([x for run in load_runs("runs") for x in run.by_team()]).tasks) == 4


def test_sampling_keeps_a_q_learners_epsilon(tmp_path, capsys):
    run = train(tmp_path / "run", "task=game/conventions", method("iql", None, "epsilon_end=1"))
    returns = printed(capsys, "crossplay", run, run, "--sample", "--episodes=400")["returns"]
    assert returns[0][1] == pytest.approx(0.5, abs=0.08)
