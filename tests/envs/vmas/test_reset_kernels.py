"""Resets that no pool can stand for run as kernels, and give what VMAS's own would."""

import re
import textwrap
from pathlib import Path

import pytest
import torch
from scipy.stats import ks_2samp, kstest

from tests.envs.vmas.helpers import (
    advance,
    assert_follows,
    assert_near,
    play,
    raw_env,
    through_disk,
)
from trl_marl.envs.vmas import make_vmas_env, placements
from trl_marl.envs.vmas.simulator import Simulator
from trl_marl.errors import RunError, UsageError

EXAMPLE = Path(__file__).parents[3] / "examples" / "curriculum.py"


def restarting(alone, together="self.level += 1"):
    return f"""
apart = 0.3
def setup(self, batch_dim): self.level, self.score = torch.zeros(batch_dim), torch.zeros(batch_dim)
def post_step(self): self.score += self.world.agents[0].action.u[:, 1]
def done(self): return self.world.agents[0].action.u[:, 0] > 0.4
def observation(self, agent): return torch.cat([self.goal.state.pos, self.level[:, None]], -1)
def restart(self, i):
    if i is None:
{textwrap.indent(textwrap.dedent(together), " " * 8)}
        return
{textwrap.indent(textwrap.dedent(alone), " " * 4)}
"""


COMPILED = {
    "the episode before": "self.level[i] += self.score[i] > 0",
    "tests of one env": """
        if self.score[i] > 0.5:
            self.level[i] += 1
        elif self.score[i] < 0 and self.level[i] > 0:
            self.level[i] -= 1
    """,
    "numbers": """
        size = min(self.level[i].item() + 0.5, 3) / 2
        self.level[i] = 2 * size
        self.goal.set_pos(torch.tensor([size, -self.score[i]]), i)
    """,
    "the index": "self.level[i] += i % 3 + (7 if i == 2 else 0)",
    "a table": "self.level[i] += torch.tensor([5.0, 7])[self.score[i].abs().clamp(max=1).long()]",
    "a slice": "self.level[i : i + 1] += self.goal.state.pos[[i], 0] + 1",
    "a loop": """
        left = 9 * self.score[i].abs()
        while left > 1:
            left = left / 2
        self.level[i] = left
    """,
    "a loop that gives up": """
        left = 9 * self.score[i].abs()
        for _ in range(3):
            left = left - 1
            if left < 1:
                break
        self.level[i] = left
    """,
    "a value that all envs work out anew": """
        self.score[i] = 1
        self.level = 2 * self.score
    """,
    "a value that only the last keeps": """
        self.level = 2 * self.score
        self.level[i] = -1
    """,
}
REFUSED = {
    "another env": ("self.level[i] = self.score[0]", "mixes values|unlike another"),
    "the next env": ("self.level[(i + 1) % len(self.level)] = 1", "reads the state"),
    "a count in all envs": ("self.level += 1", r"scenario\.level in the other envs too"),
    "a list by index": ("self.level[i] += [0, 1, 2, 3][i % 4]", "needs the env's index in Python"),
    "a float": ("self.level[i] += float(self.score[i])", "reads the state into Python"),
    "the batch size": ("self.level[i] += i / len(self.level)", "kernel and VMAS disagree"),
    "many tests": (
        "for k in range(5):\n    if self.score[i] > k / 9: self.level[i] += k",
        "over 16 paths",
    ),
}


def follow(scenario, code):
    path = scenario(restarting(code))
    env = make_vmas_env(path, num_envs=4, max_steps=3, kwargs={"spread": 0})
    assert_follows(env, raw_env(path, 4, 3, spread=0), steps=16)
    return env


@pytest.mark.parametrize("name", COMPILED)
def test_a_reset_that_reads_the_past_or_the_index_compiles(scenario, name, monkeypatch):
    env = follow(scenario, COMPILED[name])
    assert env.route.endswith("resets compiled")
    start = advance(env, 1)
    monkeypatch.delattr(Simulator, "reset")
    assert play(env, 8, start)["next", "done"].any()


@pytest.mark.parametrize("name", REFUSED)
def test_a_reset_that_no_kernel_can_make_is_left_to_vmas(scenario, name):
    code, reason = REFUSED[name]
    route = follow(scenario, code).route
    assert re.search(f"own resets unless all envs end together.*({reason})", route), route


def test_a_kernels_draws_have_their_distributions(scenario):
    code = """
        size = 1 + self.level[i].item()
        while True:
            spot = torch.empty(2).uniform_(-size, size)
            if spot.norm() < size:
                break
        self.goal.set_pos(spot / size, i)
        self.level[i] = torch.multinomial(torch.tensor([1.0, 0, 3]), 1)[0]
        self.level[i] += torch.randperm(3)[0] / 4
    """
    env = make_vmas_env(scenario(restarting(code, "pass")), num_envs=300)
    assert env.route.endswith("resets compiled")
    steps = play(env, 20)
    starts = steps["agents", "observation"][:, 1:, 0][steps["next", "done"][:, :-1, 0]]
    x, y, level = starts.T
    assert len(x) > 1000 and len(x.unique()) > 0.99 * len(x)
    assert kstest(x**2 + y**2, "uniform").pvalue > 1e-4
    assert kstest(torch.atan2(y, x), "uniform", (-torch.pi, 2 * torch.pi)).pvalue > 1e-4
    values, counts = level.unique(return_counts=True)
    assert values.tolist() == [0, 0.25, 0.5, 2, 2.25, 2.5]
    assert (counts / len(x)).tolist() == pytest.approx([1 / 12] * 3 + [1 / 4] * 3, abs=0.04)


def test_the_example_compiles_whole_places_as_vmas_does_and_resumes():
    settings = {"num_envs": 64, "max_steps": 4, "kwargs": {"n_agents": 2, "gap": 0.3}}
    env = make_vmas_env(EXAMPLE, **settings)
    assert re.search(r"compiled whole.*; resets compiled$", env.route)
    plain = make_vmas_env(EXAMPLE, compile=False, seed=1, **settings)
    found, expected = (play(x, 40)["agents", "observation"][:, 4::4, 1, 2:4] for x in (env, plain))
    assert found.norm(dim=-1).min() >= 0.3
    assert ks_2samp(found.norm(dim=-1).flatten(), expected.norm(dim=-1).flatten()).pvalue > 1e-4

    start, saved = advance(env, 3), through_disk(env.snapshot())
    first = play(env, 9, start)
    env.restore(saved)
    assert_near(play(env, 9, start), first, tolerance=0)


@pytest.mark.parametrize("compile", [True, False])
def test_a_placement_that_becomes_impossible_is_an_error(scenario, compile):
    path = scenario("""
        gap = 0.1
        def setup(self, batch_dim): self.level = torch.zeros(batch_dim)
        def restart(self, i):
            from vmas.simulator.utils import ScenarioUtils
            self.level += 1
            ScenarioUtils.spawn_entities_randomly(
                self.world.agents, self.world, i, self.gap, (0, 1), (0, 1)
            )
    """)
    env = make_vmas_env(path, num_envs=1, max_steps=2, compile=compile)
    start = advance(env, 1)
    env.scenario.gap = 2
    with pytest.raises(RunError, match=r"not ended after [\d,]+ rounds \(.*my scenario\.py, line"):
        play(env, 2, start)


def test_a_loop_of_its_own_that_never_ends_is_an_error_at_the_start(scenario, monkeypatch):
    monkeypatch.setattr(placements, "MOST_TRIES", 50)
    path = scenario("def restart(self, i):\n    while (torch.rand(2) < 1).any(): pass")
    with pytest.raises(UsageError, match=r"not ended after.*my scenario\.py, line"):
        make_vmas_env(path, num_envs=2)


def test_watching_its_loop_puts_no_mode_on_a_plain_reset(scenario):
    path = scenario("""
        def restart(self, i):
            while (torch.rand(1) < 0.5).any(): pass
            self.modes = torch._C._len_torch_function_stack()
    """)
    env = make_vmas_env(path, num_envs=2, compile=False, resets="vmas")
    env.reset()
    assert env.scenario.modes == 0
    assert "__bool__" not in vars(torch.Tensor)
