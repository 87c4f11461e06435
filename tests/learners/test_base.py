"""What all learners share: diagnostics, hooks, state, frozen groups and the keys to store."""

import io
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from tests.learners.support import GRU, moved, train, weights
from trl_marl import keys
from trl_marl.errors import UsageError

ACTOR, CRITIC = "actor_grad_norm actor_lr", "loss_critic critic_grad_norm critic_lr"
POLICY_GRADIENT = "loss_objective loss_entropy entropy ratio kl value"
DIAGNOSTICS = {
    "mappo": f"{POLICY_GRADIENT} {ACTOR} {CRITIC}",
    "hatrpo": f"{POLICY_GRADIENT} actor_grad_norm step_size {CRITIC}",
    "hasac": f"loss_actor loss_regulariser entropy q epsilon {ACTOR} {CRITIC} temperature "
    "loss_temperature temperature_lr joint_temperature loss_joint_temperature",
    "had3qn": f"loss_actor q epsilon {ACTOR} {CRITIC}",
    "iql": "loss_q q grad_norm lr epsilon",
    "qmix": "loss_q q_total grad_norm lr epsilon",
}
FAMILIES = ["happo", "hasac", "qmix"]


def batch_for(trial):
    return next(trial.replay.sample()) if hasattr(trial, "replay") else trial.collector.rollout()


@pytest.mark.parametrize("algo", DIAGNOSTICS)
def test_every_group_reports_its_diagnostics(algo):
    trial = train(algo, iterations=2, actions="discrete", final_lr=0.5, max_grad_norm=None)
    names = {
        f"{group}/{name}" for group in trial.policy.groups for name in DIAGNOSTICS[algo].split()
    }
    metrics = trial.metrics[-1]
    assert set(metrics) == names
    assert all(x.shape == () and x.isfinite() and not x.requires_grad for x in metrics.values())
    assert all(metrics[name] > 0 for name in names if "grad_norm" in name)
    assert metrics["scouts/lr" if "q" in algo[:2] else "scouts/critic_lr"] == pytest.approx(0.0075)


@pytest.mark.parametrize("algo", FAMILIES)
def test_hooks_see_targets_and_errors_add_metrics_and_change_no_weight(algo):
    moments = []

    def step(event):
        moments.append("step")
        if "td_error" in event.outputs:
            assert event.outputs["target"].shape[:2] == event.batch.shape
            return {f"{event.group}/squared": event.outputs["td_error"].square().mean()}

    def before(trial):
        trial.learner.add_hook("start", lambda event: moments.append("start"))
        trial.learner.add_hook("step", step)
        trial.learner.add_hook("end", lambda event: moments.append("end"))
        trial.learner.add_hook("end", lambda event: {"seen": "scouts/squared" in event.outputs})

    options = {"updates": 1, "minibatches": 2, "normalise_values": False}
    hooked, plain = train(algo, before=before, **options), train(algo, **options)
    (metrics,) = hooked.metrics
    assert moments == ["start", *["step"] * (len(moments) - 2), "end"] and metrics["seen"] == 1
    loss = metrics.get("carriers/loss_q", metrics.get("carriers/loss_critic"))
    per_square = {"happo": 0.5, "hasac": 2, "qmix": 1}[algo]  # Halved; summed over twins; plain.
    assert_close(metrics["carriers/squared"] * per_square, loss)
    assert_close(weights(hooked.learner), weights(plain.learner), atol=0, rtol=0)
    with pytest.raises(UsageError, match="Did you mean 'step'"):
        plain.learner.add_hook("steps", step)


@pytest.mark.parametrize("algo", FAMILIES)
def test_the_state_holds_all_that_the_next_update_needs(algo):
    options = GRU | {"normalise_observations": True, "updates": 3, "target_period": 2}
    options |= {"policy_delay": 2} if algo == "hasac" else {}
    trained, fresh = train(algo, **options), train(algo, iterations=0, seed=5, **options)
    torch.save(trained.learner.state_dict(), file := io.BytesIO())
    file.seek(0)
    fresh.learner.load_state_dict(torch.load(file, weights_only=True))
    batch, results = batch_for(trained), []
    for learner in (trained.learner, fresh.learner):
        torch.manual_seed(3)
        results.append((learner.update(batch), weights(learner)))
    assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("algo", "teams"),
    [("happo", False), ("masac", True), ("hasac", False), ("iql", True), ("qmix", False)],
)
def test_a_frozen_group_acts_but_keeps_its_weights_and_normaliser(algo, teams):
    options = {"frozen": ["carriers"], "init_from": "a run", "reward_scaling": "standardise"}
    start = {}
    with mock.patch("trl_marl.config.starting.warm_start"):
        trial = train(
            algo,
            "mixed",
            before=lambda trial: start.update(
                {g: weights(trial.policy[g]) for g in trial.policy.groups}
            ),
            kwargs={"teams": teams},
            normalise_observations=True,
            **options,
        )
    for name, policy in trial.policy.policies.items():
        assert (
            moved(policy, start[name]) == (policy.actor.normaliser.count > 1) == (name == "scouts")
        )


@pytest.mark.parametrize("algo", ["happo", "hatd3", "facmac", "qmix"])
def test_one_teams_rewards_never_reach_the_others_weights(algo):
    results = []
    for shift in (0.0, 3.0):
        trial = train(algo, kwargs={"teams": True}, **{"order": "fixed"} if "ha" in algo else {})
        batch = batch_for(trial)
        batch[keys.NEXT, "carriers", keys.REWARD] += shift * batch[keys.NEXT, keys.DONE][..., None]
        trial.learner.update([batch] * 2 if algo == "hatd3" else batch)
        results.append(trial.policy)
    assert not moved(results[0]["scouts"], weights(results[1]["scouts"]))
    assert moved(results[0]["carriers"], weights(results[1]["carriers"]))


@pytest.mark.parametrize(
    ("algo", "extra"), [("iddpg", set()), ("iql", set()), ("maddpg", {"state", ("next", "state")})]
)
def test_replay_stores_only_what_the_losses_read(algo, extra):
    ends = {("next", "done"), ("next", "terminated"), ("next", "agents", "reward")}
    own = {("agents", "observation"), ("next", "agents", "observation"), ("agents", "action")}
    assert set(train(algo, "memory", iterations=0, **GRU).replay.stored_keys) == ends | own | extra


@pytest.mark.parametrize("algo", ["maddpg", "qmix"])
def test_warm_up_is_uniform_takes_no_update_and_counts_each_reward_once(algo):
    options = {"reward_scaling": "scale", "epsilon_start": 0.0, "epsilon_end": 0.0, "num_envs": 64}
    trial = train(algo, "match", iterations=3, warm_up=3 * 640, actions="discrete", **options)
    assert len(trial.metrics) == 1 and trial.metrics[0]["agents/epsilon"] == 1
    assert trial.policy["agents"].head.epsilon == 0
    shares = trial.replay.buffer[:]["agents", keys.ACTION].flatten().bincount() / (3 * 640 * 2)
    assert_close(shares, torch.full((3,), 1 / 3), atol=0.04, rtol=0)
    assert trial.replay.reward_scaler.moments[0].count == pytest.approx(3 * 640 * 2)
