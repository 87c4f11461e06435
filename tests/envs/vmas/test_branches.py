"""Tests of the state in Python: those that keep envs apart compile, and the rest are refused."""

import re
import sys
import textwrap

import pytest
from scipy.stats import kstest

from tests.envs.vmas.helpers import assert_follows, raw_env
from trl_marl.envs.vmas import make_vmas_env
from trl_marl.errors import RunError


def rewarding(code):
    """``hit`` is off in all three envs on many steps, and ``low`` is another such mask."""
    return f"""
def setup(self, batch_dim): self.score = torch.zeros(batch_dim)
def done(self): return self.world.agents[0].action.u[:, 0] > 0.8
def reward(self, agent):
    u, pay = agent.action.u, self.score + agent.state.vel[:, 0]
    hit, low = u[:, 0] > 0.6, u[:, 1] < -0.6
{textwrap.indent(textwrap.dedent(code), "    ")}
    return pay
"""


HARMLESS = {
    "masked writes": "if hit.any(): self.score[hit] += 1; pay[hit] = u[hit, 1]",
    "continue": """
        for k in range(3):
            fine = u[:, 1] < 0.3 * k
            if fine.all():
                continue
            extra = k + u[~fine, 0]
            pay[~fine] -= extra
    """,
    "early return": "if not torch.any(hit): return pay\npay = torch.where(hit, 5, pay)",
    "a product with the mask": "if hit.any().item(): pay = pay + hit * u[:, 1]",
    "nested": """
        if bool(hit.any()):
            both = hit & low
            if both.any():
                pay[both] = 9
            pay[hit] *= 2
    """,
    "else": """
        if hit.any():
            bonus = torch.where(hit, u[:, 1], pay)
        else:
            bonus = pay.clone()
        pay = pay + 2 * bonus
    """,
    "either of two": "if hit.any() or low.any(): pay[hit | low] += 1",
    "an expression": "pay = pay + (2.0 * hit if hit.any() else torch.zeros_like(pay))",
    "a count": "if hit.sum() > 0: pay[hit] += torch.ones(hit.sum())",
    "numbered rows": """
        rows = hit.nonzero().squeeze(-1)
        if rows.numel():
            self.score[rows] = u[rows, 1]
    """,
    "a mask of several columns": "if (u > 0.8).any(): pay[u[:, 1] > 0.8] = 4",
    "an index that is right only under the mask": """
        if hit.any():
            pay[hit] += torch.tensor([1.0, 2])[torch.where(hit, low.long(), 7)[hit]]
    """,
    "a loop that steps down": """
        left = 4 * u[:, 1].abs()
        while (left > 1).any():
            pay = pay + (left > 1)
            left = torch.where(left > 1, left - 1, left)
    """,
    "a loop that gives up": """
        left, tries = 6 * u[:, 1].abs(), 0
        while (left > 1).any() and tries < 3:
            left[left > 1] -= 1
            tries += 1
        pay = pay + left
    """,
    "a for loop with a break": """
        left = 6 * u[:, 1].abs()
        for _ in range(4):
            high = left > 1
            if not high.any():
                break
            left[high] -= 1
        pay = pay + left
    """,
    "a counter of steps": """
        self.steps = getattr(self, "steps", 0) + 1
        pay = pay + self.steps / 8 + (self.steps % 5 == 0)
    """,
}
COUPLING = {
    "a write to all": ("if hit.any(): pay += 1", "changes pay in envs whose test is false"),
    "a write under another mask": ("if hit.any(): pay[low] = 1", "changes pay"),
    "a write to the state": ("if hit.any(): self.score += 1", r"changes scenario\.score"),
    "a Python number": ("k = 1\nif hit.any(): k = 2\npay = k * pay", "changes k"),
    "a list": ("log = []\nif hit.any(): log.append(1)\npay += len(log)", r"changes log\[0\]"),
    "the other side": ("if hit.any(): pay[hit] = 1\nelse: pay += 1", "changes pay"),
    "the second of two": (
        "if hit.any() or low.any(): pay[hit] += 1; pay[~hit & ~low] += 0.5",
        "pay",
    ),
    "the rest of a loop": (
        "for k in (0.8, 0.2):\n    if (u[:, 0] < k).all(): break\n    pay[u[:, 0] >= k] += 1",
        "changes pay in envs that are finished",
    ),
    "a loop that draws for all": (
        "while (torch.rand(len(u)) < 0.1).any(): pass",
        "can be busy again",
    ),
    "a caller's tensor": (
        "def add(x):\n    if hit.any(): x += 1\nadd(pay)",
        "branches on the state",
    ),
    "a second name on one side": (
        "old = pay\nif hit.any(): pay = torch.where(hit, 1, pay)\npay += 1\npay = pay + old",
        "second name",
    ),
    "a flag kept for later": ("some = bool(hit.any())\npay = pay + some", "branches on the state"),
    "a count of two": ("if hit.sum() > 1: pay[hit] += 1", "shape that depends"),
    "a loop over a count": ("for _ in range(hit.sum()): pay += 1", "shape that depends"),
    "a loop that goes on for all": (
        "left = 4 * u[:, 1].abs()\nwhile (left > 1).any(): left = left - 1\npay = pay + left",
        "changes left in envs that are finished",
    ),
    "a loop whose rounds are used": (
        "left, n = 4 * u[:, 1].abs(), 0\n"
        "while (left > 1).any(): left[left > 1] -= 1; n += 1\npay = pay + n",
        "changes n in envs that are finished",
    ),
}


def play(scenario, code):
    path = scenario(rewarding(code))
    env = make_vmas_env(path, num_envs=3, max_steps=7, resets="vmas", compile=True)
    assert_follows(env, raw_env(path, 3, 7), steps=20)
    return env


@pytest.mark.parametrize("name", HARMLESS)
def test_a_test_that_keeps_envs_apart_compiles(scenario, name):
    env = play(scenario, HARMLESS[name])
    assert "compiled whole" in env.route and env._engine.resident


@pytest.mark.parametrize("name", COUPLING)
def test_a_test_that_couples_envs_is_refused_by_the_proof(scenario, name):
    code, reason = COUPLING[name]
    route = play(scenario, code).route
    # Python 3.12 copies a short last statement into both sides, which then meet only in the result.
    if name in ("a list", "the other side") and sys.version_info >= (3, 12):
        reason = "changes its result"
    assert re.search(f"the rest in VMAS.*{reason}.*my scenario.py:\\d+", route), route


def test_draws_under_a_mask_and_in_a_loop_have_their_distribution(scenario):
    code = """
        pay = torch.rand(len(u))
        while (pay < 0.75).any():
            pay = torch.where(pay < 0.75, torch.rand(len(u)), pay)
        if hit.any():
            pay[hit] = 10 + torch.randn(hit.sum())
        pay[low & ~hit] = torch.empty_like(pay[low & ~hit]).exponential_(2.0).neg()
    """
    env = make_vmas_env(scenario(rewarding(code)), num_envs=500)
    assert "compiled whole" in env.route
    pay = env.rollout(8, break_when_any_done=False)["next", "agents", "reward"][:, 1:].flatten()
    parts = pay[(pay >= 0) & (pay < 1)], pay[pay > 1], -pay[pay < 0]
    for part, law in zip(
        parts, [("uniform", (0.75, 0.25)), ("norm", (10, 1)), ("expon", (0, 0.5))], strict=True
    ):
        assert len(part) > 500 and kstest(part, *law).pvalue > 1e-4
    assert len(pay.unique()) > 0.99 * len(pay)


def test_a_loop_that_never_ends_is_an_error(scenario):
    code = """
        pay, least = torch.rand(len(u)), (self.score > 40).float()
        while (pay < least).any():
            pay = torch.where(pay < least, torch.rand(len(u)), pay)
        self.score += 1
    """
    env = make_vmas_env(scenario(rewarding(code)), num_envs=2)
    with pytest.raises(RunError, match=r"had not ended after 50,000 rounds.*scenario\.py, line"):
        env.rollout(30, break_when_any_done=False)
