"""A pool is used only where data flow shows that it gives what VMAS's own resets would."""

import re

import pytest

from tests.envs.vmas.helpers import assert_follows, play, raw_env
from trl_marl.envs.vmas import make_vmas_env
from trl_marl.errors import UsageError

COUNTERS = """
apart = 0.3
def setup(self, batch_dim): self.x, self.time = torch.zeros(batch_dim), torch.zeros(batch_dim)
def post_step(self): self.time += 1
def reward(self, agent): return self.x + self.time / 10
def done(self): return self.world.agents[0].action.u[:, 0] > 0.5
def restart(self, i):
    B, at = self.world.batch_dim, slice(None) if i is None else i
    {}
    self.time[at] = 0
"""
OWN, UNLESS = "own resets, because a reset ", "unless all envs end together, because a reset "
#: A statement of the reset, and what the route must say; no probe of a few values finds most.
RESETS = {
    "self.x[at] += 1": OWN + "makes scenario.x depend on the episode before",
    "self.x[at] = (self.time[at] == 4).float()": OWN + "makes scenario.x depend on the episode",
    "self.x[at] = (self.time[at] > 1e6).float()": OWN + "makes scenario.x depend on the episode",
    "if i is not None and self.time[i] == 3: self.x[i] += 1": UNLESS + "branches on the state",
    "self.x[at] = torch.arange(B)[at] == 3": OWN + "makes scenario.x depend on the env's index",
    "self.x[at] = torch.arange(B)[at] > 99": OWN + "makes scenario.x depend on the env's index",
    "self.x[at] = i == 3": UNLESS + "depends on the env's index",
    "self.x[at] = 0 if i is None else torch.rand(()) > 1": UNLESS + "sets scenario.x otherwise",
    "self.x[at] = B == 6": OWN + "makes scenario.x depend on the number of envs",
    "if i is not None: self.x[i] = 2": UNLESS + "sets scenario.x, which a first reset",
    "self.x[at] = 1e-3 * (i is None)": UNLESS + "sets scenario.x otherwise for one env",
    "self.time = torch.zeros(B)": UNLESS + "changes scenario.time in the other envs too",
    "self.x[at] = self.time.sum()": OWN + "makes scenario.x depend on the episode before",
    "self.x[at] = np.random.default_rng().random() > 1": OWN + "makes a random generator",
}


@pytest.mark.parametrize("statement", RESETS)
def test_a_reset_that_a_pool_would_change_is_left_to_vmas(scenario, statement):
    path = scenario(COUNTERS.format(statement))
    env = make_vmas_env(path, num_envs=6, max_steps=5, compile=False, kwargs={"spread": 0})
    assert RESETS[statement] in env.route
    assert_follows(env, raw_env(path, 6, 5, spread=0))


@pytest.mark.parametrize(
    "statement",
    [
        "self.x[at] = 3",
        "self.x[at] = 2 + self.spread * torch.rand((B,) if i is None else ())",
        "if i is None: self.x = torch.zeros(B)",
        "self.x[at] = self.distance(self.world.agents[0])[at]",
        "self.x[torch.arange(B) if i is None else torch.tensor([i])] = 1",
    ],
)
def test_an_ordinary_reset_is_pooled(scenario, statement):
    path = scenario(COUNTERS.format(statement))
    env = make_vmas_env(path, num_envs=6, max_steps=5, compile=False, kwargs={"spread": 0})
    assert "resets" not in env.route
    assert_follows(env, raw_env(path, 6, 5, spread=0))
    assert env.snapshot()["starts"]["used"] > 6


@pytest.mark.parametrize("compile", [False, True])
def test_vmass_own_resets_can_be_asked_for_and_give_its_very_draws(scenario, compile):
    path = scenario(COUNTERS.format("pass"))
    env = make_vmas_env(path, num_envs=6, max_steps=5, compile=compile, resets="vmas")
    assert env.route.endswith("VMAS's own resets, as asked")
    assert_follows(env, raw_env(path, 6, 5))


def test_an_unknown_kind_of_resets_is_refused():
    with pytest.raises(UsageError, match="auto or vmas"):
        make_vmas_env("simple", num_envs=2, resets="pool")


def test_spawning_without_overlaps_is_pooled_and_has_none():
    kwargs = {"n_agents": 2, "world_spawning_x": 0.4, "world_spawning_y": 0.4}
    env = make_vmas_env("navigation", num_envs=50, max_steps=1, compile=False, kwargs=kwargs)
    assert "resets" not in env.route
    starts = play(env, 4)["agents", "observation"][..., :2]
    assert (starts[:, :, 0] - starts[:, :, 1]).norm(dim=-1).min() >= 0.25


def test_a_joint_that_one_envs_reset_moves_in_all_keeps_the_pool_from_single_envs():
    route = make_vmas_env("buzz_wire", num_envs=3, compile=False).route
    assert re.search(UNLESS + "changes landmarks.* in the other envs too", route)
