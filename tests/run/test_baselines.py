"""MAT, PQN, COMA, A2C, weighted QMIX, QTRAN, prioritised replay and PopArt, as whole runs."""

import json

import pytest
import torch

import trl_marl
from tests.run import support
from tests.run.support import BATCH, TINY, assert_identical, assert_same_run, rows
from tests.run.test_ranks import run_ranks
from tests.run.test_resume import stop_at_row
from trl_marl import cli

ROLLOUT = "algo.epochs=1 algo.minibatches=2"
REPLAY = f"algo.updates=3 algo.warm_up={BATCH} algo.buffer_size={3 * BATCH + 4}"
MEMORY = "model.memory=4 model.previous_action=true"
WINDOWS = f"{MEMORY} algo.batch_sequences=4 algo.sequence_length=3 algo.burn_in=1"
RUNS = {
    "mat": f"algo=mat {ROLLOUT} algo.width=8 algo.popart=true",
    "mat_dec": f"algo=mat_dec {ROLLOUT} algo.width=8 {MEMORY} algo.chunk_length=3",
    "pqn": f"algo=pqn {ROLLOUT} actions=multidiscrete",
    "pqn_vdn": f"algo=pqn_vdn {ROLLOUT} {MEMORY}",
    "coma": f"algo=coma {MEMORY} algo.chunk_length=3 algo.popart=true actions=multidiscrete",
    "maa2c": "algo=maa2c algo.n_step=3 algo.critic_tau=0.1 algo.popart=true",
    "ia2c": "algo=ia2c algo.optimiser=rmsprop algo.bootstrap_time_limits=false",
    "ow_qmix": f"algo=ow_qmix {REPLAY} {WINDOWS} algo.prioritised=true",
    "cw_qmix": f"algo=cw_qmix {REPLAY} algo.batch_size=8 actions=multidiscrete",
    "qtran": f"algo=qtran {REPLAY} {WINDOWS}",
    "masac": f"algo=masac {REPLAY} algo.batch_size=8 algo.prioritised=true algo.priority_period=2",
}


def command(name, out, *extra):
    own = RUNS[name].split()
    return ["train", *TINY, "task=game/mixed", f"frames={8 * BATCH}", *own, f"out={out}", *extra]


@pytest.mark.parametrize("name", RUNS)
def test_a_compiled_run_of_two_teams_resumes_exactly(name, tmp_path, monkeypatch):
    whole, run, extra = (
        tmp_path / "whole",
        tmp_path / "run",
        ["compile=true", "task.kwargs.teams=true"],
    )
    assert cli.main(command(name, whole, *extra)) == 0
    stop_at_row(5, command(name, run, *extra), monkeypatch)
    assert cli.main(["resume", str(run)]) == 0
    assert_same_run(whole, run)
    assert any(float(value) for key, value in rows(run)[-1].items() if "loss" in key)


@pytest.mark.parametrize("name", RUNS)
def test_two_ranks_keep_equal_weights_for(name, tmp_path):
    run_ranks(command(name, tmp_path / "run"), tmp_path)
    first, second = (support.final_state(tmp_path / "run", rank) for rank in range(2))
    tensors = [
        {k: x for k, x in state["learner"].items() if "_extra_state" not in k}
        for state in (first, second)
    ]
    assert_identical(*tensors)


@pytest.mark.parametrize(
    ("name", "format", "extra"),
    [
        ("mat", "pt2", []),
        ("mat", "onnx", ["actions=discrete"]),
        ("mat_dec", "pt2", []),
        ("pqn_vdn", "onnx", []),
    ],
)
def test_the_exported_and_the_plain_policy_act_as_the_loaded_one(name, format, extra, tmp_path):
    run = tmp_path / "run"
    assert cli.main(command(name, run, "algo.lr=0.05", *extra)) == 0
    assert cli.main(["export", str(run), "--format", format]) == 0  # It compares the two itself.
    policy, plain = trl_marl.load_policy(run), trl_marl.load_numpy_policy(run)
    first, second = policy.groups
    described = json.loads((run / "export/policy.json").read_text())["groups"][second]
    assert (f"{first}.action" in [x["name"] for x in described["inputs"]]) == (name == "mat")

    kind = policy.groups[first].action.kind
    env = trl_marl.make_env("game/mixed", actions=kind if extra or name == "pqn_vdn" else "auto")
    step = policy(trl_marl.prepare_env(env, policy).reset())[0]
    seats = {a: (g, i) for g, group in policy.groups.items() for i, a in enumerate(group.agents)}
    seen = {agent: step[g, "observation"][i].numpy() for agent, (g, i) in seats.items()}
    masks = {
        a: {"action_mask": step[g].get("action_mask", torch.ones(9, 1))[i].numpy()}
        for a, (g, i) in seats.items()
    }
    for agent, action in plain(seen, masks).items():
        expected = step[seats[agent][0], "action"][seats[agent][1]]
        torch.testing.assert_close(torch.as_tensor(action), expected)


def test_mat_starts_from_a_run_and_plays_with_another_number_of_agents(tmp_path, capsys):
    task = ["task=game/match", "model.normalise_observations=true"]
    assert cli.main(command("mat", tmp_path / "a", *task)) == 0
    frozen = ["algo.lr=1e-12", f"init_from={tmp_path / 'a'}", "algo.popart=false"]
    assert cli.main(command("mat", tmp_path / "b", *task, *frozen)) == 0
    weights = [dict(trl_marl.load_policy(tmp_path / x).named_parameters()) for x in "ab"]
    torch.testing.assert_close(*weights)
    capsys.readouterr()
    assert cli.main(["evaluate", str(tmp_path / "a"), "task.kwargs.n_agents=5", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["episodes"] == 200


def test_with_shipped_defaults_mat_solves_xor_where_shared_mat_dec_cannot(tmp_path):
    def earned(algo):
        sizes = ["num_envs=16", "frames=12000", "threads=1", f"out={tmp_path / algo}"]
        metrics = trl_marl.train([f"algo={algo}", "task=game/xor", *sizes]).metrics
        return metrics["train/return"][-1], metrics["eval/return"][-1]

    assert min(earned("mat")) > 0.95 and max(earned("mat_dec")) < 0.56


def test_a_time_limit_can_count_as_the_end(tmp_path):
    """Five steps of reward 1 have a mean value of 2.63 at gamma 0.9; bootstrapping gives 10."""
    settings = ["algo=maa2c", "task=game/truncation", "algo.gamma=0.9", "algo.gae_lambda=1"]
    settings += ["algo.bootstrap_time_limits=false", "frames=25600", f"out={tmp_path / 'run'}"]
    assert trl_marl.train(settings).metrics["agents/value"][-1] == pytest.approx(2.63, abs=0.1)
