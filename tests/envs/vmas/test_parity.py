import pytest
import torch
import vmas
from torchrl.envs import VmasEnv

from tests.envs.vmas.helpers import advance, assert_parity, play
from trl_marl.envs.vmas import make_vmas_env
from trl_marl.envs.vmas.compiler import instructions, parity
from trl_marl.errors import UsageError

CROWDED = {"n_agents": 3, "world_spawning_x": 0.4, "world_spawning_y": 0.4}


@pytest.mark.parametrize(
    ("name", "num_envs", "actions", "kwargs"),
    [
        ("navigation", 1, "continuous", CROWDED),
        ("navigation", 3, "multidiscrete", CROWDED),
        ("navigation", 256, "discrete", CROWDED),
        ("balance", 17, "continuous", {}),  # lines, boxes, gravity
        ("simple_tag", 17, "continuous", {"respawn_at_catch": True, "bound": 0.5}),  # substeps
        ("simple_reference", 3, "discrete", {}),  # communication, a kernel for each goal
        ("simple_world_comm", 3, "continuous", {}),  # boolean indexing
        ("flocking", 3, "continuous", {"n_agents": 2, "n_obstacles": 2}),  # a scripted agent
        ("ball_trajectory", 3, "continuous", {}),  # joints
        ("reverse_transport", 17, "discrete", {}),
        ("dispersion", 256, "continuous", {}),  # integers, an assertion
        ("drone", 3, "continuous", {}),  # other dynamics
    ],
)
def test_a_compiled_step_equals_vmass(name, num_envs, actions, kwargs):
    settings = {"actions": actions, "kwargs": kwargs, "max_steps": 9}
    env = make_vmas_env(name, num_envs=num_envs, compile=True, **settings)
    assert env.compiled and "compiled whole" in env.route
    assert_parity(env, name, **settings)
    assert env._engine.resident is not None
    assert len(env._engine._variants) == 1 or env.shares_episode_state


def test_compiled_parts_equal_vmass():
    env = make_vmas_env("joint_passage_size", num_envs=17, compile=True, max_steps=9)
    assert "actions, physics, rewards, observations and info compiled" in env.route
    assert "mixes values of different envs" in env.route and "joint_passage_size.py:" in env.route
    assert_parity(env, "joint_passage_size", checks=3, max_steps=9)


@pytest.mark.parametrize("actions", ["continuous", "discrete"])
def test_noise_is_the_noise_that_vmas_would_draw(scenario, actions):
    path = scenario("""
        options = {"u_noise": 0.3, "c_noise": 0.2, "silent": False}
        def new_world(self, batch_dim, device):
            return World(batch_dim, device, dim_c=2, substeps=3, linear_friction=0.1)
        def observation(self, agent):
            x = agent.state.pos
            noisy = [x + torch.rand_like(x), torch.normal(x, 0.5), torch.randint(3, 9, x.shape)]
            return torch.cat([*noisy, agent.state.c, torch.empty_like(x).uniform_(-2, 5)], -1)
    """)
    env = make_vmas_env(path, num_envs=17, actions=actions)
    assert "compiled whole" in env.route
    assert_parity(env, path, actions=actions)


def test_a_controller_scores_the_same_in_torchrls_env():
    def steer(tensordict):
        seen = tensordict["agents", "observation"]
        return tensordict.set(
            ("agents", "action"), (-3 * seen[..., 4:6] - seen[..., 2:4]).clamp(-1, 1)
        )

    def returns(env):
        outcome = env.rollout(30, steer, break_when_any_done=False)["next"]
        in_first_episode = outcome["done"].cumsum(1) - outcome["done"].long() == 0
        return (outcome["agents", "reward"].mean(2) * in_first_episode).sum(1)

    kwargs = {"n_agents": 2, "agent_collision_penalty": -0.05}
    ours = returns(make_vmas_env("navigation", num_envs=200, compile=True, kwargs=kwargs))
    theirs = returns(VmasEnv("navigation", num_envs=200, seed=1, **kwargs))
    assert theirs.mean() > 1
    assert abs(ours.mean() - theirs.mean()) < 4 * ((ours.var() + theirs.var()) / 200).sqrt()


def test_a_kernel_that_is_wrong_only_in_contacts_is_refused(scenario, monkeypatch):
    monkeypatch.setitem(instructions._INSTRUCTIONS, "softplus_tail", "fneg")
    with pytest.raises(UsageError, match="kernel and VMAS disagree"):
        make_vmas_env(scenario(), num_envs=2, compile=True, kwargs={"spread": 50})


def test_a_tie_at_a_threshold_is_left_aside_and_an_error_is_not(scenario):
    path = scenario("""
        def restart(self, i): self.goal.set_pos(torch.zeros(2), i)
        def reward(self, agent): return (self.goal.state.pos[:, 0] > 0).float()
    """)
    env = make_vmas_env(path, num_envs=4, compile=False)
    engine, generator = env._engine, torch.Generator().manual_seed(0)
    advance(env, 1)
    for offset, wrong in ((1.0, False), (5.0, True)):

        def step(actions, offset=offset):
            leaves = engine.simulator.step(actions)
            leaves["agents", "reward"][2] += offset
            return leaves

        engine.step = step
        found = parity.compare_step(engine, engine.simulator.random_actions(generator), generator)
        assert found.error.tolist() == [0, 0, offset, 0]
        assert found.wrong.tolist() == [False, False, wrong, False]


def test_compiling_changes_nothing_in_vmas():
    def episode():
        env = vmas.make_env("simple_tag", 3, seed=0)
        yield
        yield torch.cat([env.step(env.get_random_actions())[0][0] for _ in range(3)])

    *_, expected = episode()
    members = dict(vars(vmas.simulator.core.World))
    interrupted = episode()
    next(interrupted)
    play(make_vmas_env("simple_tag", num_envs=2, compile=True), 3)
    assert torch.equal(next(interrupted), expected)
    assert dict(vars(vmas.simulator.core.World)) == members
