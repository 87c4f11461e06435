import pytest
import torch
import vmas

from tests.envs.vmas.helpers import advance, play
from trl_marl.envs.vmas import make_vmas_env

both_routes = pytest.mark.parametrize("compile", [False, True])
ENDS_AT_RANDOM = """
        def done(self):
            return self.world.agents[0].action.u[:, 0] > 0.5
"""


def reset_some(env, tensordict, mask):
    return env.reset(tensordict.clone().set("_reset", mask.unsqueeze(-1)))


@both_routes
def test_start_states_have_vmass_distribution_and_are_used_once(compile):
    env = make_vmas_env("balance", num_envs=1000, compile=compile)
    tensordict, mask = advance(env, 2), torch.arange(1000) % 4 > 0
    starts = []
    for _ in range(4):  # more than one pool
        after = reset_some(env, tensordict, mask)["agents", "observation"]
        assert torch.equal(after[~mask], tensordict["agents", "observation"][~mask])
        starts.append(after[mask, 0])
    found = torch.cat(starts)
    assert len(found.unique(dim=0)) == 3000
    expected = vmas.make_env("balance", 3000, seed=1).reset()[0]
    levels = torch.linspace(0.05, 0.95, 10)
    gap = (found.quantile(levels, 0) - expected.quantile(levels, 0)).abs()
    assert (gap <= 0.15 * expected.std(0) + 1e-6).all()


@both_routes
def test_a_restart_covers_the_scenarios_own_state(compile):
    env = make_vmas_env(
        "navigation", num_envs=4, compile=compile, kwargs={"n_agents": 2, "shared_rew": False}
    )
    start = reset_some(env, advance(env, 5), torch.tensor([True, False, True, False]))
    step = env.rand_step(start)
    before, after = (
        x["agents", "observation"][..., 4:6].norm(dim=-1) for x in (step, step["next"])
    )
    # The reward is the progress made, which needs the distance that the reset noted.
    torch.testing.assert_close(step["next", "agents", "reward"][..., 0], before - after)


def test_both_routes_start_the_same_episodes():
    plain, compiled = (
        play(make_vmas_env("navigation", num_envs=9, max_steps=2, compile=compile), 5)
        for compile in (False, True)
    )
    torch.testing.assert_close(compiled["agents", "observation"], plain["agents", "observation"])


@both_routes
@pytest.mark.parametrize(
    "counting",
    [
        "def restart(self, i): self.count[slice(None) if i is None else i] += 1",
        "def post_step(self): self.count += self.done()",
    ],
)
def test_what_outlasts_an_episode_is_kept(scenario, compile, counting):
    body = f"""
        def setup(self, batch_dim): self.count = torch.zeros(batch_dim)
        def reward(self, agent): return self.count
        {counting}
    """
    env = make_vmas_env(scenario(body + ENDS_AT_RANDOM), num_envs=6, compile=compile)
    outcome = play(env, 12)["next"]
    counts, ended = outcome["agents", "reward"][:, :, 0, 0], outcome["done"][..., 0].float()
    assert 0 < ended.mean() < 1
    assert torch.equal(counts.diff(), ended[:, :-1] if "restart" in counting else ended[:, 1:])


@both_routes
def test_a_reset_in_place_reaches_every_name_of_a_tensor(scenario, compile):
    body = """
        def setup(self, batch_dim):
            self.codes = torch.zeros(batch_dim, 2)
            self.first = self.codes[:, 0]
        def restart(self, i):
            self.codes[slice(None) if i is None else i].uniform_()
        def observation(self, agent):
            return torch.stack([self.first, self.codes[:, 0]], -1)
    """
    env = make_vmas_env(scenario(body + ENDS_AT_RANDOM), num_envs=6, compile=compile)
    for _ in range(2):
        seen = play(env, 8)["next", "agents", "observation"]
        assert torch.equal(seen[..., 0], seen[..., 1]) and len(seen.unique()) > 6


@both_routes
def test_a_start_that_depends_on_the_envs_index_stays_with_that_env(scenario, compile):
    body = """
        def restart(self, i):
            lane = torch.arange(self.world.batch_dim)[:, None].repeat(1, 2).float()
            self.goal.set_pos(lane if i is None else lane[i], i)
    """
    env = make_vmas_env(scenario(body + ENDS_AT_RANDOM), num_envs=5, compile=compile)
    goals = play(env, 9)["agents", "observation"][:, :, 0, -1]
    assert torch.equal(goals, torch.arange(5.0)[:, None].expand(5, 9))


@both_routes
@pytest.mark.parametrize("draw", ["torch.rand(1)", "random.random()"])
def test_one_draw_for_the_batch_is_made_again_for_each_restart(scenario, compile, draw):
    body = f"""
        def restart(self, i): self.goal.set_pos(torch.zeros(2) + {draw}, i)
    """
    env = make_vmas_env(scenario(body), num_envs=8, compile=compile)
    assert env.shares_episode_state
    after = reset_some(env, advance(env, 2), torch.arange(8) < 6)
    assert len(after["agents", "observation"][:, 0, -1].unique()) == 7


@both_routes
def test_a_shared_goal_changes_when_all_envs_end_together(compile):
    env = make_vmas_env("simple_speaker_listener", num_envs=3, max_steps=2, compile=compile)
    assert env.shares_episode_state
    outcome = play(env, 24)["next"]
    goal = outcome["speaker", "observation"][:, :, 0].argmax(-1)
    assert goal.unique().tolist() == [0, 1, 2]
    landmarks = outcome["listener", "observation"][:, :, 0, 2:8].unflatten(-1, (3, 2))
    distance = landmarks.norm(dim=-1).gather(-1, goal.unsqueeze(-1))
    torch.testing.assert_close(outcome["listener", "reward"][:, :, 0], -2 * distance)


def test_independent_episodes_are_reported_as_such():
    assert not make_vmas_env("simple_spread", num_envs=2, compile=False).shares_episode_state


@both_routes
@pytest.mark.parametrize(
    ("level", "promotion"),
    [
        ("0", "if (self.time > 5).all(): self.level = 1"),
        ("torch.zeros(batch_dim)", "if (self.time > 5).all(): self.level[:] = 1"),
        ("torch.zeros(batch_dim)", "self.level += 0.1 * (self.time > 5)"),
    ],
)
def test_resets_follow_a_curriculum_that_starts_late(scenario, compile, level, promotion):
    path = scenario(f"""
        def setup(self, batch_dim): self.time, self.level = torch.zeros(batch_dim), {level}
        def post_step(self):
            self.time += 1
            {promotion}
        def restart(self, i):
            if torch.as_tensor(self.level).max() > 0.9:
                self.goal.set_pos(torch.full((2,), 7.0), i)
    """)
    env = make_vmas_env(path, num_envs=3, max_steps=2, compile=compile)
    goals = play(env, 18)["agents", "observation"][..., -1]
    assert (goals[:, :6] < 7).all() and (goals[:, -1] == 7).all()
