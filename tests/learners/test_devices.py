"""Readiness for a GPU: what can be checked without one, and what runs only on one."""

import csv

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.learners.recipes import run_recipe
from trl_marl import cli
from trl_marl.learners import compiler

GRU = "model=gru model.previous_action=true model.normalise_observations=true"
CASES = [
    ("mappo", ""),
    ("happo", GRU),
    ("matd3", "algo.estimator=tags algo.n_step=2 algo.target_period=2"),
    ("facmac", "algo.estimator=grmck"),
    ("hasac", GRU),
    ("had3qn", ""),
    ("qplex", f"{GRU} algo.td_lambda=0.5"),
]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


class OneDevice(TorchDispatchMode):
    """Meta tensors have no values to read. Like a GPU's, they must not meet the CPU's."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.ndim]
        assert len({x.device for x in tensors}) <= 1, f"{func} mixes devices"
        return func(*args, **(kwargs or {}))


def move_to_meta(learner):
    """In place, as a move to a GPU would be, so that the optimisers still hold the weights."""
    indices = [block.agents for block in learner.turns.blocks] if hasattr(learner, "turns") else []
    tensors = [*learner.parameters(), *learner.buffers(), *(x for x in indices if x is not None)]
    for x in tensors:
        moved = x.detach().to("meta")
        if isinstance(x, torch.nn.Parameter):
            moved = torch.nn.Parameter(moved, x.requires_grad)
        torch.utils.swap_tensors(x, moved)


@pytest.mark.parametrize(("algo", "settings"), CASES)
def test_acting_and_updating_stay_on_the_device_and_read_nothing(algo, settings):
    run = run_recipe(algo, f"{settings} compile=false", iterations=0)
    batch = run.collector.rollout()
    if hasattr(run, "replay"):
        run.replay.extend(batch)
    batch = batch.to("meta")
    data = [part.to("meta") for part in run.replay.sample(2)] if hasattr(run, "replay") else batch
    step = run.collector.current_step.to("meta")
    move_to_meta(run.learner)
    with OneDevice():
        metrics = run.learner.update(data)
        run.learner.observe(batch)
        for policy in run.policy.policies.values():
            policy.act(step, explore=True)
    assert metrics
    assert {x.device.type for x in (*metrics.values(), *step.values(True, True))} == {"meta"}


@needs_gpu
@pytest.mark.parametrize("algo", ["mappo", "happo", "masac", "qmix"])
def test_a_graphed_run_learns_like_an_eager_one(algo, tmp_path):
    returns = []
    for compile in ("false", "true"):
        settings = [f"algo={algo}", "task=vmas/navigation", "frames=5e5", "device=cuda"]
        settings += [f"compile={compile}", f"task.compile={compile}", f"out={tmp_path / compile}"]
        assert cli.main(["train", *settings]) == 0
        with open(tmp_path / compile / "metrics.csv") as file:
            returns.append(float(list(csv.DictReader(file))[-1]["eval/return"]))
    assert min(returns) > 0.7
    assert returns[1] == pytest.approx(returns[0], abs=0.2)


@needs_gpu
def test_graphs_draw_fresh_random_numbers():
    run = run_recipe("masac", "task=game/truncation device=cuda compile=true", iterations=3)
    actions = run.collector.rollout()["agents", "action"]
    assert len(actions[0].unique(dim=0)) == actions.shape[1]
    x = torch.zeros(8, device="cuda")
    draw = compiler.compile_function(lambda x: [x + torch.rand_like(x)], [x])
    assert len(torch.stack([draw(x)[0] for _ in range(6)]).unique(dim=0)) == 6


@needs_gpu
@pytest.mark.parametrize(("algo", "settings"), CASES)
def test_an_update_never_waits_for_the_gpu(algo, settings):
    run = run_recipe(algo, f"{settings} device=cuda compile=false", iterations=1)
    batch = run.collector.rollout()
    torch.cuda.set_sync_debug_mode("error")
    try:
        metrics = run.learner.update(run.replay.sample(2) if hasattr(run, "replay") else batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.is_cuda and x.isfinite() for x in metrics.values())
