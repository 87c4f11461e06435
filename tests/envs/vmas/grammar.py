"""Write small scenarios from parts, and play each beside VMAS's own env.

A scenario shows all that is random about it in its observation. After a reset the oracle takes
those numbers over, so everything else must agree exactly; the numbers themselves are compared in
distribution.
"""

import importlib
import itertools
import random
import sys
from dataclasses import dataclass

import torch
import vmas
from hypothesis import strategies as st
from scipy.stats import ks_2samp

from trl_marl.envs.vmas import make_vmas_env

HELPER = """
BONUS, LEVEL, COUNT = 1.0, 2, 0
TABLE = {"gain": 0.5, "log": []}
def tick():
    global COUNT
    COUNT += 1
    return COUNT
"""
SCENARIO = """
import math, random
import numpy as np
import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import ScenarioUtils
import {helper} as helper
from {helper} import TABLE

SCALE = 1.0

class Scenario(BaseScenario):
    weight = 1.0

    def make_world(self, B, device, **kwargs):
        world = World(B, device)
        for i in range({agents}):
            world.add_agent(Agent(f"agent_{{i}}"))
        self.B, self.level, self.calls, self.mode, self.knobs = B, 0.0, 0, "easy", np.ones(2)
        self.shared, self.gain = torch.ones(2), torch.ones(B)
        self.x, self.r, self.y, self.t, self.used, self.total = (torch.zeros(B) for _ in range(6))
        return world

    def set_progress(self, progress):
        self.level = {level}

    def reset_world_at(self, i=None):
        B, n = self.B, self.B if i is None else 1
        at = slice(None) if i is None else i
        {place}
        {draw}
        {first}
        {second}
        self.t[at] = 0
        self.derive(at)

    def derive(self, at):
        self.y[at] = 2 * self.r[at] + self.world.agents[0].state.pos[at, 0]

    def post_step(self):
        self.t += 1
        self.used += 1
        self.total = self.total + self.world.agents[0].action.u[:, 1].abs()
        {step}

    def reward(self, agent):
        a, b, pay = self.world.agents[0], self.world.agents[-1], self.y + self.used / 4
        {pay}
        {more}
        return pay

    def observation(self, agent):
        noise = {noise}
        own = torch.stack([self.r, noise, self.x, {seen}], 1)
        return torch.cat([agent.state.pos, agent.state.vel, own], 1)

    def picky(self):
        x = torch.rand(self.B)
        while (x < 0.6).any():
            x[x < 0.6] = torch.rand((x < 0.6).sum())
        return x

    def info(self, agent):
        level = torch.full((self.B,), 1.0 * self.level)
        return {{"total": self.total, "nested": {{"flag": self.t > 1, "level": level}}}}

    def done(self):
        return self.world.agents[0].action.u[:, 0] > 0.3
"""
NEXT = "\n        "
PARTS = {
    "agents": [2, 1],
    "level": ["progress", "np.interp(progress, [0, 1], [0, 3])", "int(3 * progress)"],
    "place": [
        "for a in self.world.agents: a.set_pos(0.2 * torch.rand(n, 2), i)",
        "ScenarioUtils.spawn_entities_randomly("
        "self.world.agents, self.world, i, 0.11, (0, 0.3), (0, 0.3))",
    ],
    "draw": [
        "self.r[at] = torch.rand(n)",
        "self.r[at] = torch.randn(B)[at]",
        "self.r[at] = torch.empty(n).uniform_(20 * self.level, 1 + 20 * self.level)",
        "self.r[at] = torch.rand(n) + 5 * helper.BONUS * self.gain[at]",
        "self.r[at] = torch.rand(n) + 5 * (i is None)",
        "self.r[at] = torch.rand(n) + 5 * (torch.arange(B)[at] % 2)",
        "self.r[at] = torch.rand(n) + 5 * (self.t[at] > 1)",
        "self.r[at] = torch.rand(())",
        "self.r[at] = torch.rand((B,) if i is None else ())",
        "self.r[at] = random.random()",
        "self.r[at] = torch.tensor(np.random.rand(n)).float()",
        f"r = torch.rand(n){NEXT}while (r < 0.7).any(): r = torch.where(r < 0.7, torch.rand(n), r)"
        f"{NEXT}self.r[at] = r",
        "if i is None: self.r = torch.rand(B)",
        f"self.r[at] = 0{NEXT}for _ in range(3):{NEXT}    low = self.r[at] < 0.6"
        f"{NEXT}    if not low.any(): break"
        f"{NEXT}    self.r[at] = torch.where(low, torch.rand_like(self.r[at]), self.r[at])",
        "low = 0 if i is None else self.t[i]; self.r[at] = torch.empty(n).uniform_(low, low + 1)",
        f"r = torch.rand(n){NEXT}while i is not None and r < 0.5: r = torch.rand(1)"
        f"{NEXT}self.r[at] = r",
    ],
    "first": [
        "self.used[at] = 0",
        "pass",
        "if i is None: self.used = torch.zeros(B)",
        "if i is not None: self.used[i] = 0",
        "if i is not None: self.used[i : i + 1] = 1",
        "self.used[torch.arange(B) if i is None else torch.tensor([i])] = 0",
        "self.used[at] *= 0.5",
        "self.used[:] = 0",
        "self.used = torch.zeros(B)",
    ],
    "second": [
        "pass",
        "self.x[at] = self.level + SCALE",
        "self.x[at] = helper.LEVEL * self.weight + TABLE['gain']",
        "self.x[at] = self.gain[at] + self.shared[1] + self.knobs[0]",
        "self.x[at] = 3 if self.level > 0.4 or self.mode == 'hard' else math.sin(self.level)",
        "self.x[at] += 1",
        "self.x[at] = 0 if i is None else self.x[at] + 1",
        "self.x[at] = (self.t[at] >= 3).float()",
        "self.x[at] = (self.total[at] > 4).float()",
        "if i is not None and self.t[i] >= 3: self.x[i] += 1",
        "self.x[at] = torch.arange(B)[at] >= 4",
        "self.x[at] = 7 * (torch.arange(B)[at] >= 70)",
        "self.x[at] = 0 if i is None else i == 2",
        "self.x[at] = 0 if i is None else torch.tensor([float(k == 3) for k in range(B)])[i]",
        "self.x[at] = 0 if i is None else 1e-3",
        "self.x[at] = B",
        "self.x[at] = self.total.mean()",
        "self.x[at] = helper.tick()",
        f"self.calls += 1{NEXT}self.x[at] = self.calls",
        f"TABLE['log'].append(1){NEXT}self.x[at] = len(TABLE['log'])",
        "self.x[0] = 0 if i is None else self.x[0] + 1",
        "self.x[at] = 0 if i is None else min(self.total[i].item() / 3, 2) + i % 2",
        "self.x = self.t + self.used",
        f"won = self.total > 3{NEXT}if won.any(): self.x[won] = 1",
        "if i is not None and self.t[i] > 1: self.gain += 1",
    ],
    "step": [
        "pass",
        "self.x += 0.25 * (self.total > 3)",
        "self.gain += self.t > 2",
        "if (self.total > 4).any(): self.level = 0.9",
        "if (self.total > 4).any(): self.gain[-1] = 2",
        "self.calls += 1",
        "helper.tick()",
        f"rich = self.total > 3{NEXT}if rich.any(): self.x[rich] += self.used[rich] / 8",
        f"rich = self.total > 3{NEXT}if rich.any(): self.x[self.t > 1] += 1",
        f"if (self.t < 2).all(): return{NEXT}self.x = torch.where(self.t < 2, self.x, self.used)",
        f"if (self.t < 2).all(): return{NEXT}self.x = self.x + 1",
        "while (self.used > 2.5).any(): self.used[self.used > 2.5] -= 0.75",
        "while (self.used > 4.5).any(): self.used -= 0.75",
        f"self.calls += 1{NEXT}if self.calls % 3 == 0: self.x += 1",
    ],
    "pay": [
        "pass",
        "pay = pay + SCALE * helper.BONUS + TABLE['gain'] * self.weight",
        "pay = pay * (1 + self.level) - torch.full_like(pay, self.level**2).clamp(max=self.level)",
        "pay = pay + self.gain * self.shared[0] + self.knobs[1] + (self.mode == 'hard')",
        "pay = pay + (min(self.level, 0.5) if self.level < 0.7 else math.cos(self.level))",
        "pay = pay + self.calls + helper.COUNT",
        "pay = pay + sum(range(helper.LEVEL))",
        "if (self.t > 4).any(): pay = pay + 1",
        "pay = pay + (2.0 * (self.t > 2) if (self.t > 2).any() else torch.zeros_like(pay))",
        "pay = pay + (2.0 * (self.t > 2) if (self.t > 2).any() else torch.ones_like(pay))",
        "pay = pay + torch.erf(self.total - 2) + self.total.log1p() * torch.tensor(np.pi)[None]",
        "pay = pay + torch.distributions.MultivariateNormal(a.state.pos, torch.eye(2) + 0.5)"
        ".log_prob(b.state.vel)",
        "pay = pay + torch.linalg.solve(torch.eye(2) + a.state.pos[:, None].sin() ** 2, "
        "b.state.vel[..., None]).sum((1, 2))",
        f"grid = (a.state.pos[..., None] + torch.arange(20.0)){NEXT}at = self.t.long() % 20"
        f"{NEXT}grid[torch.arange(self.B), 0, at] = 9"
        f"{NEXT}pay = pay + grid[torch.arange(self.B), :, at // 2 * 2].sum(1)",
        f"part = pay[self.t > 1]{NEXT}part[part > 1] *= 2"
        f"{NEXT}pay[self.t > 1] = part + torch.ones(part.shape)",
        "pay[self.t > 1] += (self.t > 1).sum()",
    ],
    "more": [
        "pass",
        "if self.world.collides(a, b): pay[self.world.get_distance(a, b) < 0.1] -= 1",
        "if self.world.collides(a, b): pay = pay - 1",
        "pay = pay + (2 if self.world.collides(a, b) else 3)",
        "pay = pay + torch.stack([self.t, self.used, self.x, 0 * pay + 2, 0 * pay + 2], 1)"
        ".topk(3).indices.float() @ torch.tensor([25.0, 5, 1])",
    ],
    "noise": ["0 * self.t", "torch.rand_like(self.t)", "self.picky()"],
    "seen": ["self.t", "self.total", "self.gain * self.level", "self.used"],
}
CHANGES = [
    "helper.BONUS += 2",
    "helper.LEVEL += 1",
    "helper.TABLE['gain'] -= 1",
    "type(scenario).reward.__globals__['SCALE'] *= 3",
    "type(scenario).weight += 1",
    "scenario.level += 0.3",
    "scenario.mode = 'hard'",
    "scenario.knobs += 1",
    "scenario.shared.data.mul_(2)",
    "scenario.shared = scenario.shared + 1",
    "scenario.gain.add_(1)",
    "scenario.gain[-1] = 4",
    "scenario.total = torch.full_like(scenario.total, 9)",
    "progress(step / 12)",
    "evaluate()",
]
STEPS = 14
_NAMES = itertools.count()


@dataclass(frozen=True)
class Case:
    parts: dict
    changes: list  # (step, statement)
    num_envs: int
    max_steps: int | None


def _part(options):
    """The first option, which is harmless, is drawn often, so that fast routes get their turn."""
    return st.one_of(st.just(options[0]), st.sampled_from(options))


cases = st.builds(
    Case,
    parts=st.fixed_dictionaries({name: _part(options) for name, options in PARTS.items()}),
    changes=st.lists(st.tuples(st.integers(0, 11), st.sampled_from(CHANGES)), max_size=3),
    num_envs=st.sampled_from([6, 2, 9, 1]),
    max_steps=st.sampled_from([None, 3]),
)


def _write(case, folder):
    helper = f"helper_{next(_NAMES)}_{folder.name}"
    (folder / f"{helper}.py").write_text(HELPER)
    path = folder / f"scenario_{helper}.py"
    path.write_text(SCENARIO.format(helper=helper, **case.parts))
    importlib.invalidate_caches()
    return path, helper


def compare(case, folder, compile):
    """Raise ``AssertionError`` at a difference that the route does not declare; give the route."""
    count, settings = case.num_envs, {"max_steps": case.max_steps, "compile": compile}
    path, our_helper = _write(case, folder)
    ours = make_vmas_env(path, num_envs=count, **settings)
    raw_path, raw_helper = _write(case, folder)
    scenario = importlib.import_module(raw_path.stem).Scenario()
    raw = vmas.make_env(
        scenario, count, seed=1, max_steps=case.max_steps, terminated_truncated=True
    )

    def evaluate():
        other = make_vmas_env(path, num_envs=3, compile=False, resets="vmas", isolated=True)
        other.set_progress(1.0)
        other.rollout(3)

    # The scenario as a user's own code would hold it, without telling the env.
    sides = [
        (ours._engine.simulator.env.scenario, our_helper, ours.set_progress, evaluate),
        (scenario, raw_helper, scenario.set_progress, lambda: None),
    ]
    drawn = {}

    def take_over(step, envs):
        """Give VMAS's env our random start, and compare all that follows from it."""
        seen = step["agents", "observation"]
        for i in envs:
            # Apart by the kind of reset, and by the parity of the env.
            for column, own in ((4, scenario.r[i]), (0, raw.agents[0].state.pos[i, 0])):
                pair = drawn.setdefault((column, len(envs) == count, i % 2), ([], []))
                pair[0].append(float(seen[i, 0, column]))
                pair[1].append(float(own))
            if "randn" not in case.parts["draw"]:
                assert abs(seen[i, 0, 4] - scenario.r[i]) < 1.001, "a draw has other bounds"
            scenario.r[i] = seen[i, 0, 4]
            for agent, row in zip(raw.agents, seen[i], strict=True):
                agent.state.pos[i] = row[:2]
            scenario.derive(i)
        expected = torch.stack([scenario.observation(agent) for agent in raw.agents], 1)
        _close(seen[envs][..., 6:], expected[envs][..., 6:], "a start state", 1e-6)
        _close(seen[envs][..., 2:4], expected[envs][..., 2:4], "a start velocity", 0)
        _close(step["agents", "info", "total"][envs, 0, 0], scenario.total[envs], "first info")

    generator = random.Random(0)
    step = ours.reset()
    raw.reset()
    take_over(step, list(range(count)))
    for number in range(STEPS):
        for statement in (text for when, text in case.changes if when == number):
            for held, helper, progress, evaluation in sides:
                names = {"scenario": held, "helper": sys.modules[helper], "step": number}
                exec(
                    statement,
                    names | {"progress": progress, "evaluate": evaluation, "torch": torch},
                )
        actions = torch.tensor(
            [[[generator.uniform(-1, 1) for _ in "xy"] for _ in raw.agents] for _ in range(count)]
        )
        outcome, step = ours.step_and_maybe_reset(step.set(("agents", "action"), actions))
        found = outcome["next"]
        seen, rewards, terminated, truncated, infos = raw.step(list(actions.unbind(1)))
        seen, columns = torch.stack(seen, 1), [0, 1, 2, 3, 4, 6, 7]
        _close(found["agents", "observation"][..., columns], seen[..., columns], "an observation")
        if "rewards can differ" not in ours.route:
            _close(found["agents", "reward"][..., 0], torch.stack(rewards, 1), "a reward")
        _close(found["agents", "info", "total"][:, 0, 0], infos[0]["total"], "info")
        _close(found["agents", "info", "nested", "level"], infos[0]["nested"]["level"][0], "info")
        assert torch.equal(found["terminated"][:, 0], terminated)
        assert torch.equal(found["truncated"][:, 0], truncated)
        pair = drawn.setdefault("noise", ([], []))
        pair[0].extend(found["agents", "observation"][..., 5].flatten().tolist())
        pair[1].extend(seen[..., 5].flatten().tolist())
        for agent, rows in zip(raw.agents, found["agents", "observation"].unbind(1), strict=True):
            agent.state.pos, agent.state.vel = rows[:, :2].clone(), rows[:, 2:4].clone()
        if ended := (terminated | truncated).nonzero().view(-1).tolist():
            raw.reset() if len(ended) == count else [raw.reset_at(i) for i in ended]
            take_over(step, ended)
    for name, (found, expected) in drawn.items():
        _same_distribution(found, expected, name)
    assert sys.modules[our_helper].COUNT == sys.modules[raw_helper].COUNT
    del sys.modules[our_helper], sys.modules[raw_helper], sys.modules[raw_path.stem]
    return ours.route


def _close(found, expected, what, tolerance=1e-4):
    expected = torch.as_tensor(expected, dtype=found.dtype).expand_as(found)
    torch.testing.assert_close(
        found, expected, atol=tolerance, rtol=tolerance, msg=lambda text: f"{what}: {text}"
    )


def _same_distribution(found, expected, name):
    assert abs(len(set(found)) - len(set(expected))) <= 1, f"{name} has other repeats"
    if len(set(found)) == len(found):
        assert ks_2samp(found, expected).pvalue > 1e-7, f"{name} has another distribution"
