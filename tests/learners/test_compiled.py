"""A compiled update is the eager update: the same metrics, weights and random draws."""

import pytest
import torch

from tests.learners.recipes import run_recipe
from trl_marl.learners import compiler, proof
from trl_marl.learners.capture import Program
from trl_marl.learners.steps import Compilers, Step
from trl_marl.losses import ValueLoss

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


@pytest.mark.parametrize(("algo", "settings"), CASES)
def test_the_graphed_update_equals_the_eager_one(algo, settings, cuda_route):
    assert_same_run(algo, settings)


@pytest.mark.parametrize("case", ["happo", "hatd3", "qmix", "maddpg algo.estimator=tags"])
def test_nothing_is_compiled_again_in_the_steady_state(case, monkeypatch):
    algo, _, settings = case.partition(" ")
    compiled, original = [], compiler.compile_function
    monkeypatch.setattr(compiler, "compile_function", lambda *a: compiled.append(1) or original(*a))
    monkeypatch.delattr(proof.Proved, "catch_up")  # No guard fails, either.
    run_recipe(algo, f"{settings} compile=true", iterations=1)
    at_first = len(compiled)
    run_recipe(algo, f"{settings} compile=true", iterations=4)
    assert len(compiled) == 2 * at_first > 0


@pytest.mark.parametrize(
    ("algo", "settings", "steps"),
    [
        ("masac", "algo.updates=5 algo.critic_head_start=0", [5]),
        ("matd3", "algo.updates=5 algo.critic_head_start=10", [5]),
        ("qmix", f"algo.updates=3 {GRU}", [3]),
        ("mappo", "algo.minibatches=3", [2, 1] * 3),  # 80 frames; two actors and a critic
    ],
)
def test_an_updates_steps_are_one_call_with_the_same_bits(algo, settings, steps, monkeypatch):
    def outcome():
        run = run_recipe(algo, f"{settings} compile=true")
        calls = [step.history.calls for step in run.learner._steps]
        state = run.learner.state_dict()
        return run.metrics, state, calls, torch.get_rng_state()

    repeats, repeat = [], Program.repeat
    monkeypatch.setattr(Program, "repeat", lambda p, n, *a: repeats.append(n) or repeat(p, n, *a))
    together = outcome()
    assert repeats[-len(steps) :] == steps
    monkeypatch.setattr(Step, "repeat", lambda *_: None)
    torch.testing.assert_close(together, outcome(), rtol=0, atol=0)


def test_minibatches_that_were_drawn_by_hand_are_not_used_again():
    run = run_recipe("maddpg", "compile=true")
    minibatches, before = run.replay.sample(4), run.learner.updates
    next(minibatches)
    run.learner.update(minibatches)
    assert run.learner.updates == before + 3
    assert next(minibatches, None) is None


def test_a_hook_sees_every_minibatch():
    run, seen = run_recipe("qmix", "compile=true"), []
    run.learner.add_hook("end", lambda event: seen.append(event.batch.shape))
    run.learner.update(run.replay.sample(3))
    assert [len(shape) for shape in seen] == [2, 2, 2]


def test_the_estimate_of_advantages_is_recorded_and_follows_its_settings():
    found = []
    for compile in ("false", "true"):
        run, seen = run_recipe("mappo", f"{SMOOTH} compile={compile}", 1), []
        run.learner.add_hook("start", lambda event, seen=seen: seen.append(event.batch.to_dict()))
        for gamma in (0.9, 0.5):
            for loss in run.learner.value_losses:
                loss.gamma = gamma
            run.learner.update(run.collector.rollout())
        found.append(seen)
    assert run.learner.estimates.step.history.calls == 3
    torch.testing.assert_close(*found, rtol=2e-3, atol=2e-4)


def test_an_estimate_that_cannot_be_recorded_is_no_error(monkeypatch, caplog):
    estimate = ValueLoss.estimate

    def reading_values(loss, batch):
        assert batch["next", "done"].sum().item() >= 0
        return estimate(loss, batch)

    monkeypatch.setattr(ValueLoss, "estimate", reading_values)
    learner = run_recipe("mappo", "compile=true").learner
    assert all(step.graphs for step in learner.critic_steps)
    assert caplog.text.count("The estimate of advantages is not compiled, because it reads") == 1
    saved = Compilers({"learner": learner}).state_dict()  # A resumed run must decide the same.
    assert "reads" in saved["learner: estimate of advantages"][0]["refusal"]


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
