"""A rollout as one CUDA graph, against the same policy played in turns."""

import io

import pytest
import torch

import trl_marl
from tests.cuda import standin
from tests.cuda.test_simulator import CURRICULUM
from tests.data.test_recorded import CASES, Own, assert_alike, batches, branch, make, own, steer
from tests.run.support import assert_identical
from trl_marl.cuda import graphs
from trl_marl.data.collector import TeamCollector
from trl_marl.envs.vmas import make_vmas_env
from trl_marl.run.evaluation import Evaluator

ONE_GRAPH = "one CUDA graph"


@torch.no_grad()
def learn(policy):
    for weight in policy.parameters():
        weight.mul_(1.3)
    policy.set_epsilon(0.6)


@pytest.mark.parametrize(("algo", "task", "model"), CASES)
def test_batches_equal_the_plain_ones(algo, task, model, device, caplog):
    routes = []
    done = assert_alike(lambda: make(algo, task, model, device), learn, routes=routes)[1]
    assert done["next", "done"].any() and not done["next", "done"].all()
    assert (ONE_GRAPH if task == "vmas/custom" else "policy as a CUDA graph") in routes[0]
    assert "rollout" not in caplog.text


@pytest.mark.parametrize(
    ("name", "route"),
    [("simple_spread", ONE_GRAPH), ("navigation", ONE_GRAPH), (CURRICULUM, "come from a pool")],
)
def test_restarts_equal_the_plain_ones(name, route, device):
    def parts():
        env = make_vmas_env(name, num_envs=5, max_steps=3, compile=True, device=device)
        return env, Own(steer)

    routes = []
    assert_alike(parts, count=12, routes=routes)  # more restarts than a block of start states
    assert route in routes[0]


def test_a_snapshot_a_restore_and_a_reset_keep_the_graph(cuda_route):
    first, second = (
        TeamCollector(*make("mappo", "vmas/custom", "gru"), steps=4, compile=True) for _ in "ab"
    )
    batches(first, 3), batches(second, 2)
    captured = standin.Captures.count
    torch.save(first.state_dict(), saved := io.BytesIO())
    second.restart(7)
    second.load_state_dict(torch.load(io.BytesIO(saved.getvalue()), weights_only=True))
    assert_identical(*([x.to_dict() for x in batches(each)[0]] for each in (first, second)))
    assert first.route == second.route == ONE_GRAPH and standin.Captures.count == captured


def test_a_curriculum_reaches_the_graph(scenario, cuda_route):
    path = scenario("""
        gain = 1.0
        def set_progress(self, progress): self.gain = 1 + progress
        def reward(self, agent): return self.gain * torch.ones(self.world.batch_dim)
    """)
    env = trl_marl.make_env("vmas/custom", scenario=path, num_envs=3, max_steps=3, compile=True)
    collector = TeamCollector(env, Own(steer), steps=4, compile=True, progress=0.0)
    for i in range(16):
        collector.set_progress(i / 16)
        assert collector.rollout()["next", "agents", "reward"].unique().tolist() == [1 + i / 16]
    assert collector.route == ONE_GRAPH


@pytest.mark.parametrize("sample", [False, True])
def test_an_evaluation_is_the_plain_one(sample, device):
    results = []
    for compile in (True, False):
        env, policy = make("mappo", "vmas/custom", "gru", device)
        settings = {"must_restart": False, "sample": sample, "compile": compile}
        judge = Evaluator(lambda _, env=env: env.base_env, policy, seed=3, max_steps=20, **settings)
        results.append(judge(12))
        assert judge(12) == results[-1]
        assert [x.route == ONE_GRAPH for x in judge._rollouts.values()] == [compile]
    for name, column in results[1].by_episode.items():
        assert results[0].by_episode[name] == pytest.approx(column, abs=1e-4)


def test_a_policy_that_reads_a_value_falls_back_with_one_line(cuda_route, caplog):
    assert_alike(lambda: own(branch))
    (line,) = [x.message for x in caplog.records if "rollout" in x.message]
    assert "reads a tensor's values" in line


@pytest.mark.parametrize("flaw", ["replay differs", "capturing it raised"])
def test_a_graph_that_fails_its_check_is_not_used(flaw, cuda_route, monkeypatch, caplog):
    class Flawed(standin.Captures):
        def add(self, function):
            replay = super().add(function)
            if function.func.__name__ != "play":
                return replay
            if flaw == "capturing it raised":
                raise RuntimeError("out of memory")
            return lambda: (replay(), replay())

    monkeypatch.setattr(graphs, "Captures", Flawed)
    assert_alike(lambda: make("mappo", "vmas/custom", "mlp"))
    (line,) = [x.message for x in caplog.records if "rollout" in x.message]
    assert flaw in line
