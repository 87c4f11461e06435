"""A VMAS scenario's info and curriculum through whole runs, on every route, against plain VMAS."""

import json
import signal
from collections import defaultdict
from functools import partial

import pytest
import torch
import vmas

from tests.run import harvest
from tests.run.support import (
    STEPS,
    Command,
    assert_same_run,
    rows,
    settings,
    signal_at_row,
    train,
)
from tests.run.test_info import expected_columns, givers_of, numbers
from trl_marl.cli import main
from trl_marl.data import collector
from trl_marl.data.rollouts import Rollouts
from trl_marl.run import evaluation

ITERATIONS, LIMIT = 4, 5
TASK = [f"task.scenario={harvest.__file__}", f"task.max_steps={LIMIT}", "checkpoint.interval=0"]
ROUTES = {
    "compiled whole": ["task.compile=true"],
    "physics": ["task.compile=true", "task.kwargs.numpy_in=reward"],
    "task.info=false": ["task.compile=true", "task.kwargs.numpy_in=info"],
    "plain": ["task.compile=false", "task.resets=vmas"],
}


def record(monkeypatch, module):
    """The steps of each loop that ``module`` plays."""
    loops = []

    class Recording(Rollouts):
        def play(self, start, steps, ends=None, wanted=None, may_overrun=False):
            batch, following = super().play(start, steps, ends)
            if (ends and steps == 1) or not loops:  # So an evaluation starts.
                loops.append([])
            loops[-1] += batch.clone().unbind(1)
            return batch, following

    monkeypatch.setattr(module, "Rollouts", Recording)
    return loops


class Silent(harvest.Scenario):
    """VMAS's own step takes nothing but tensors as info, so ``replay`` asks for it afterwards."""

    def info(self, agent):
        return {}


def replay(steps, index, levels):
    """The episodes of one env in plain VMAS: the last step of each, and what its agents gave."""
    env = vmas.make_env(Silent(), num_envs=1)
    agents, length = env.world.agents, 0
    for time, (step, level) in enumerate(zip(steps, levels, strict=False)):
        seen, actions = (
            torch.cat([step[group, key][index] for group in ("picker", "cart")])
            for key in ("observation", "action")
        )
        if not length:
            given = defaultdict(lambda: defaultdict(list))
            env.scenario.days = seen[:1, 4]
            for agent, own in zip(agents, seen, strict=True):
                agent.state.pos, agent.state.vel = own[None, :2], own[None, 2:4]
        env.scenario.set_progress(level)
        _, _, done, _ = env.step(list(actions[:, None]))
        for agent in agents:
            info = harvest.Scenario.info(env.scenario, agent)
            for name, value in numbers(of_one_env(info)):
                given[name][agent.name].append(value)
        length += 1
        if done or length == LIMIT:
            yield time, given
            length = 0


def of_one_env(info):
    if isinstance(info, dict):
        return {key: of_one_env(value) for key, value in info.items()}
    if not isinstance(info, torch.Tensor):
        return info
    return info[0].numpy() if info.ndim > 1 else info.item()


def columns(row, prefix):
    return {k.removeprefix(prefix): float(x) for k, x in row.items() if prefix + "info" in k}


def expect(episodes):
    return pytest.approx(expected_columns(episodes, givers_of(episodes)), abs=1e-4)


def first_episodes(steps, level):
    return [next(replay(steps, i, [level] * LIMIT))[1] for i in range(len(steps[0]))]


@pytest.mark.parametrize("route", ROUTES)
def test_every_figure_equals_plain_vmas_and_a_killed_run_resumes_exactly(
    route, tmp_path, monkeypatch, capsys
):
    trained, evaluated = record(monkeypatch, collector), record(monkeypatch, evaluation)
    choices = ("on_policy", "vmas/custom", ITERATIONS, [*TASK, *ROUTES[route]])
    run = train(tmp_path / "whole", *choices)
    said = capsys.readouterr().err
    assert route in said
    assert said.count("'weather' is left out") == 1

    levels = [i / ITERATIONS for i in range(ITERATIONS) for _ in range(STEPS)]
    ended = [x for i in range(len(trained[0][0])) for x in replay(trained[0], i, levels)]
    assert len({len(given["ripe"]["cart_0"]) for _, given in ended}) > 3
    for iteration, row in enumerate(rows(run)):
        episodes = [given for time, given in ended if time // STEPS == iteration]
        assert columns(row, "train/") == expect(episodes)
    assert columns(rows(run)[-1], "eval/") == expect(first_episodes(evaluated[-1], levels[-1]))

    assert main(["evaluate", str(run), "--json", "--episodes", "6"]) == 0
    result = json.loads(capsys.readouterr().out)
    found = {f"{kind}/{k}": x for kind in ("info", "info_sum") for k, x in result[kind].items()}
    for group, kinds in result["group_info"].items():
        found |= {f"{kind}/{k}/{group}": x for kind in kinds for k, x in kinds[kind].items()}
    assert found == expect(first_episodes(evaluated[-1], 1.0))

    killed, kill = tmp_path / "killed", partial(signal_at_row, 3, signal.SIGKILL)
    with Command(["train", *settings(killed, *choices)], tmp_path / "log", kill) as command:
        assert command.wait() == -signal.SIGKILL
    assert main(["resume", str(killed)]) == 0
    assert "Resuming at" in capsys.readouterr().err
    assert_same_run(run, killed)
