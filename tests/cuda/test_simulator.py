"""The simulator's CUDA source, against VMAS."""

import sys
from pathlib import Path

import pytest
import torch

from tests.cuda import standin
from tests.envs.vmas.helpers import advance, assert_near, assert_parity, play, through_disk
from trl_marl.cuda import kernels
from trl_marl.envs.vmas import make_vmas_env
from trl_marl.envs.vmas.compiler.cuda_kernel import CudaKernel
from trl_marl.errors import RunError, UsageError

CURRICULUM = Path(__file__).parents[2] / "examples" / "curriculum.py"
SMALL = {"n_agents": 2, "n_targets": 2, "agents_per_target": 1, "n_lidar_rays_entities": 3}
SUBSTEPS = "def new_world(self, batch_dim, device): return World(batch_dim, device, substeps=4)"


@pytest.fixture
def sources(monkeypatch):
    """Of all kernels that are loaded."""
    found, load = [], kernels.load
    monkeypatch.setattr(kernels, "load", lambda *args: (found.append(args[0]), load(*args))[1])
    return found


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("simple_spread", {}),
        ("simple_reference", {"actions": "multidiscrete"}),
        ("balance", {"kwargs": {"n_agents": 2}}),
        ("navigation", {"kwargs": {"n_agents": 2}}),
    ],
)
def test_a_step_equals_vmass_and_nvrtc_builds_it(name, settings, device, sources):
    settings = {"device": device, "max_steps": 9, **settings}
    env = make_vmas_env(name, num_envs=70, compile=True, **settings)
    assert "compiled whole" in env.route
    assert_parity(env, name, **settings)
    env.raise_faults()
    assert kernels.cubin(sources[0], "sm_90").startswith(b"\x7fELF")


def test_substeps_and_discrete_actions(scenario, device):
    path = scenario(SUBSTEPS)
    settings = {"device": device, "actions": "discrete", "kwargs": {"spread": 0.2}}
    assert_parity(make_vmas_env(path, num_envs=7, compile=True, **settings), path, **settings)


def test_rolled_loops_give_the_same_bits(device, monkeypatch, sources):
    def episodes():
        env = make_vmas_env("discovery", num_envs=37, max_steps=4, kwargs=SMALL, device=device)
        assert "compiled whole" in env.route
        return play(env, 6)

    expected, unrolled = episodes(), len(sources)
    monkeypatch.setattr(CudaKernel, "most_unrolled", 1)
    assert_near(episodes(), expected, tolerance=0)
    assert len(sources[unrolled]) < len(sources[0])
    assert kernels.cubin(sources[unrolled], "sm_90").startswith(b"\x7fELF")


def test_a_reset_kernel_and_rejection_loops_give_the_cpus_episodes(request, sources):
    def episodes():
        env = make_vmas_env(CURRICULUM, num_envs=9, max_steps=5, compile=True)
        assert "compiled whole" in env.route and "resets compiled" in env.route
        return play(env, 14)

    expected = episodes()
    request.getfixturevalue("cuda_route")
    assert_near(episodes(), expected)
    assert all(kernels.cubin(x, "sm_90").startswith(b"\x7fELF") for x in sources) and sources


def test_a_step_reads_nothing_from_the_device_and_faults_wait_there(cuda_route):
    env = make_vmas_env("dropout", num_envs=4, max_steps=3, compile=True)
    step, actions = advance(env, 4), [env.rand_action() for _ in range(3)]
    actions[2]["agents", "action"][1] = torch.nan
    env._ready_to_replay(3, True)
    with standin.NoConversions(), standin.Capture([]):
        for action in actions:
            _, step = env.step_and_maybe_reset(step.update(action))
    with pytest.raises(RunError, match="action is NaN"):
        env.raise_faults()
    env.raise_faults()


def test_each_start_state_is_used_once_and_a_restored_env_goes_on(scenario, device):
    path = scenario("""
        names = ("agent_0",)
        def done(self): return self.world.agents[0].action.u[:, 0] > -0.6
    """)
    settings = {"num_envs": 3, "compile": True, "device": device}
    env, resumed = (make_vmas_env(path, seed=seed, **settings) for seed in (0, 1))
    start = advance(env, 30)
    resumed.restore(through_disk(env.snapshot()))
    rollout = play(env, 200, start)  # several turns of the ring
    assert_near(play(resumed, 200, start), rollout, tolerance=0)
    goals = rollout["agents", "observation"][:, :, 0, -2:]
    assert torch.equal(goals, rollout["next", "agents", "observation"][:, :, 0, -2:])
    assert len(goals.flatten(0, 1).unique(dim=0)) == 3 + rollout["next", "done"][:, :-1].sum()


def test_a_kernel_that_computes_wrongly_is_not_used(scenario, cuda_route, monkeypatch):
    def wrong(source, name, device):
        return standin.launcher(source.replace("sqrtf(", "fabsf("), name, device)

    monkeypatch.setattr(kernels, "launcher", wrong)
    monkeypatch.setattr(kernels, "load", kernels.load.__wrapped__)
    env = make_vmas_env(scenario("apart = 0.01"), num_envs=4)
    assert "plain VMAS, because its kernel and VMAS disagree" in env.route


def test_without_nvrtc_vmas_runs_and_the_extra_is_named(scenario, monkeypatch):
    monkeypatch.setattr(standin.route, "back_end_for", lambda device_type: CudaKernel)
    monkeypatch.setitem(sys.modules, "cuda.bindings.driver", None)
    monkeypatch.setattr(kernels, "load", kernels.load.__wrapped__)
    route = make_vmas_env(scenario(), num_envs=2).route
    assert "plain VMAS" in route and "[cuda]" in route
    with pytest.raises(UsageError, match=r"\[cuda\]"):
        make_vmas_env(scenario(), num_envs=2, compile=True)


def test_nvrtcs_own_message_is_passed_on():
    with pytest.raises(RuntimeError, match=r"nothing.* is undefined"):
        kernels.cubin("__global__ void f() { nothing(); }", "sm_90")
