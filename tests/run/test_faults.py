"""NaN and infinity stop a run and are traced to their source."""

import math
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.run import support
from tests.run.support import BATCH, FAMILIES, Command, rows, settings, train
from trl_marl import cli
from trl_marl.run import context, faults, folder

SCENARIO = """
import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario


class Scenario(BaseScenario):
    def make_world(self, batch_dim, device, broken="nothing", scale=1.0):
        self.broken, self.scale = broken, scale
        self.age = torch.zeros(batch_dim, device=device)
        world = World(batch_dim, device)
        for i in range(2):
            world.add_agent(Agent(name=f"agent_{i}", collide=False))
        return world

    def reset_world_at(self, env_index=None):
        for agent in self.world.agents:
            agent.set_pos(torch.rand(2), batch_index=env_index)

    def post_step(self):
        self.age = self.age + 1

    def fault(self, where, value):
        return torch.where(self.age > 14, value if self.broken == where else 0.0, 0.0)

    def reward(self, agent):
        return self.scale * agent.action.u.sum(-1) + self.fault("reward", torch.inf)

    def observation(self, agent):
        return agent.state.pos + self.fault("observation", torch.nan)[:, None]
"""


@pytest.fixture
def scenario(tmp_path):
    (tmp_path / "faulty.py").write_text(SCENARIO)
    return [f"task.scenario={tmp_path / 'faulty.py'}", "task.max_steps=5"]


def assert_last_good_checkpoint_is_kept(run):
    assert folder.status(run) == "failed"
    assert [int(path.name) for path in support.checkpoints(run)] == [2 * BATCH, BATCH]
    assert len(rows(run)) == 2
    assert all(x.isfinite().all() for x in support.final_state(run)["policy"].values())


@pytest.mark.parametrize(
    ("family", "broken", "compile"),
    [
        ("on_policy", "reward", False),
        ("on_policy", "observation", False),
        ("on_policy", "observation", True),
        ("q_learning", "observation", False),
    ],
)
def test_a_nan_from_the_env_is_named(tmp_path, scenario, family, broken, compile):
    run = tmp_path / "run"
    extra = [*scenario, f"task.kwargs.broken={broken}", "checkpoint.interval=0"]
    extra += [f"compile={compile}", f"task.compile={compile}"]
    argv = ["train", *settings(run, family, "vmas/custom", extra=extra)]
    with Command(argv, tmp_path / "log") as command:
        assert command.wait() == 1
    assert "error: The environment gave a non-finite" in command.output
    assert f"agents/{broken}" in command.output
    assert "Traceback" not in command.output
    assert "faulty.py" in command.output
    assert broken in folder.read_record(run)["error"]
    assert_last_good_checkpoint_is_kept(run)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("source", ["loss", "gradient"])
def test_a_nan_in_an_update_is_named(tmp_path, monkeypatch, capsys, family, source):
    end_iteration = context.Run._end_iteration

    def end_and_break_the_policy(run):
        end_iteration(run)
        if run.frames == 2 * BATCH and source == "gradient":
            for weight in run._policy.parameters():
                weight.register_hook(lambda gradient: gradient * math.nan)
        elif run.frames == 2 * BATCH:
            acting = set(run._policy.parameters())
            for weight in set(run._parts["learner"].parameters()) - acting:
                weight.data.fill_(math.nan)

    monkeypatch.setattr(context.Run, "_end_iteration", end_and_break_the_policy)
    run = tmp_path / "run"
    assert cli.main(["train", *settings(run, family, extra=["checkpoint.interval=0"])]) == 1
    message = capsys.readouterr().err.splitlines()[-1]
    assert "The update gave a non-finite" in message
    assert re.search(rf"{source} \(\w+/\w*{source[:4]}", message)
    assert_last_good_checkpoint_is_kept(run)


@pytest.mark.parametrize("family", FAMILIES)
def test_huge_rewards_that_saturate_the_actions_stay_finite(tmp_path, scenario, family):
    extra = [*scenario, "task.kwargs.scale=1e4", "algo.lr=0.3"]
    run = train(tmp_path / "run", family, "vmas/custom", iterations=12, extra=extra)
    values = [float(value) for row in rows(run) for value in row.values() if value]
    assert all(map(math.isfinite, values))
    assert max(abs(float(row["eval/return"] or 0)) for row in rows(run)) > 4e4


@given(st.lists(st.floats(width=32), min_size=1, max_size=40))
def test_the_probe_is_finite_exactly_when_its_input_is(values):
    probe = faults.probe([torch.ones(3), torch.tensor(values)])
    assert bool(probe.isfinite()) == all(map(math.isfinite, values))


def test_only_losses_and_gradients_are_blamed_among_metrics():
    metrics = {"loss/kl": math.nan, "a/loss_q": 1.0, "a/grad_norm": 2.0}
    assert faults.explain_metrics(metrics) is None
    blamed = faults.explain_metrics(metrics | {"a/grad_norm": math.inf})
    assert blamed.endswith("(NaN or inf) gradient (a/grad_norm)")


def test_the_earliest_bad_entry_is_blamed():
    observation, action, reward = (torch.zeros(2, 4, 1) for _ in range(3))
    entries = {("g", "observation"): observation, ("g", "action"): action}
    entries["next", "g", "reward"] = reward
    assert faults.explain_entries(entries) is None
    observation[0, 2:] = action[1, 1:] = reward[1, 1:] = math.nan
    assert faults.explain_entries(entries).startswith("The policy")
    assert faults.explain_entries(entries).endswith("g/action in env 1")
