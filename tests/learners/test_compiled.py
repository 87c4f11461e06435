"""A compiled update is the eager update: the same metrics, weights and random draws."""

import pytest
import torch

from tests.learners.recipes import run_recipe
from trl_marl.learners import compiler, proof

# With a large epsilon Adam does not turn a rounding error in a tiny gradient into a whole step.
SMOOTH = "algo.adam_eps=1e-3"
GRU = "model=gru model.previous_action=true"
CASES = [
    ("mappo", "algo.value_clip=0.2 algo.huber=1 model.activation=tanh"),
    ("ippo", f"{GRU} algo.chunk_length=5 actions=multidiscrete model.share_params=false"),
    ("happo", f"{GRU} algo.aggregation=mean model.normalise_observations=true"),
    ("hatrpo", "model.activation=elu algo.max_kl=1e-9"),
    ("maddpg", "algo.estimator=tags algo.n_step=2 model.agent_ids=true"),
    ("iddpg", "algo.estimator=grmck model.activation=silu"),
    ("matd3", f"{GRU} algo.target_period=2 model.critic_share_params=false"),
    ("facmac", "algo.estimator=stgs"),
    ("masac", "task.kwargs.teams=true"),
    ("hasac", GRU),
    ("had3qn", ""),
    ("qmix", f"{GRU} algo.td_lambda=0.6"),
    ("qplex", "actions=multidiscrete algo.duelling=true"),
    ("iql", "model.share_params=false algo.huber=0.5"),
]


def assert_same_run(algo, settings):
    runs = []
    for compile in ("false", "true"):
        run = run_recipe(algo, f"{SMOOTH} {settings} compile={compile}")
        weights = {k: v for k, v in run.learner.state_dict().items() if torch.is_tensor(v)}
        runs.append((run.metrics, weights, torch.get_rng_state()))
    assert any(step.graphs for step in run.learner._steps)
    torch.testing.assert_close(runs[1], runs[0], rtol=2e-3, atol=2e-5)


@pytest.mark.parametrize(("algo", "settings"), CASES)
def test_the_recorded_update_equals_the_eager_one(algo, settings):
    assert_same_run(algo, settings)


def test_the_gpus_route_equals_the_eager_update_on_the_cpu(monkeypatch):
    """One algorithm, since this is slow to build; test_devices.py traces the other families."""
    monkeypatch.setattr(compiler, "compile_function", compiler.torch_compile)
    assert_same_run("masac", "task=game/match model.hidden=[8]")


@pytest.mark.parametrize("algo", ["happo", "hatd3", "qmix"])
def test_nothing_is_compiled_again_in_the_steady_state(algo, monkeypatch):
    compiled, original = [], compiler.compile_function
    monkeypatch.setattr(compiler, "compile_function", lambda *a: compiled.append(1) or original(*a))
    monkeypatch.delattr(proof.Proved, "catch_up")  # No guard fails, either.
    run_recipe(algo, "compile=true", iterations=1)
    at_first = len(compiled)
    run_recipe(algo, "compile=true", iterations=4)
    assert len(compiled) == 2 * at_first > 0


@pytest.mark.parametrize("compile", ["false", "true"])
def test_bfloat16_stays_close_to_float32(compile):
    exact, rough = (
        run_recipe("qmix", f"compile={compile} bfloat16={low}", 1)
        .metrics[0]["scouts/loss_q"]
        .item()
        for low in (False, True)
    )
    assert exact != rough
    assert rough == pytest.approx(exact, rel=0.05)
