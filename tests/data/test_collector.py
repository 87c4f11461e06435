"""Our collector against TorchRL's own, and across a save."""

import io

import pytest
import torch
from torchrl.collectors import Collector
from torchrl.envs import RewardScaling

import trl_marl
from tests.run.support import assert_identical
from trl_marl import build
from trl_marl.config import load_config
from trl_marl.data.collector import TeamCollector
from trl_marl.team import Roster

TASKS = {
    "game/mixed": {},
    "game/memory": {},
    "vmas/navigation": {"max_steps": 4, "kwargs": {"n_agents": 2}},
}


def make(task, model, scaled=False, device="cpu"):
    torch.manual_seed(0)
    overrides = ["algo=mappo", f"task={task}", f"model={model}", f"device={device}"]
    config = load_config(overrides + ["model.previous_action=true"] * (model == "gru"))
    env = trl_marl.make_env(task, num_envs=3, device=device, **TASKS[task])
    policy = build.policy(config, Roster.from_env(env))
    env = trl_marl.prepare_env(env, policy)
    if scaled:
        env = env.append_transform(RewardScaling(1.0, 2.0, in_keys=env.reward_keys))
    return env, policy


def batches(collector, count):
    torch.manual_seed(1)
    iterator = iter(collector)
    return [next(iterator).to_dict() for _ in range(count)]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(("model", "scaled"), [("mlp", False), ("gru", False), ("gru", True)])
def test_batches_equal_torchrls(task, model, scaled):
    options = {"track_traj_ids": False, "auto_register_policy_transforms": False}
    theirs = Collector(
        *make(task, model, scaled), frames_per_batch=3 * 7, use_buffers=False, **options
    )
    ours = TeamCollector(*make(task, model, scaled), steps=7)
    assert_identical(batches(theirs, 3), batches(ours, 3))


@pytest.mark.parametrize("task", TASKS)
def test_a_restored_collector_continues_its_episodes(task):
    first, second = (TeamCollector(*make(task, "gru"), steps=3) for _ in range(2))
    batches(first, 1)
    saved = io.BytesIO()
    torch.save(first.state_dict(), saved)
    second.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert_identical(batches(first, 3), batches(second, 3))


def test_total_frames_ends_the_iteration():
    collector = TeamCollector(*make("game/mixed", "mlp"), steps=2, total_frames=12)
    assert [batch.shape for batch in collector] == [(3, 2)] * 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("model", ["mlp", "gru"])
def test_a_graphed_policy_draws_fresh_actions_for_fresh_observations(model):
    env, policy = make("vmas/navigation", model, device="cuda")
    batch = batches(TeamCollector(env, policy, steps=20, cudagraph=True), 2)[-1]["agents"]
    for key in ("observation", "action_log_prob"):
        assert len(batch[key][0].flatten(1).unique(dim=0)) == 20
