"""The tasks of other libraries that we know by name, against those libraries' own envs."""

import importlib
import sys

import numpy as np
import pytest
import torch

import trl_marl
from trl_marl import cli
from trl_marl.config import groups
from trl_marl.envs.check import check_env
from trl_marl.envs.external import factories
from trl_marl.errors import UsageError

SEED = 5
OWN_SEED = int(np.random.SeedSequence(SEED).generate_state(1)[0] >> 1)  # of the first copy


def assert_equals_raw(env, raw, steps, act=None):
    """Plays one episode, or so many steps, in both. Gives the last outcome."""
    seats = {agent: (name, i) for name, row in env.group_map.items() for i, agent in enumerate(row)}

    def assert_seen(step, observations):
        for agent in raw.agents:
            seen = step[seats[agent][0], "observation"][0, seats[agent][1]]
            np.testing.assert_allclose(seen.ravel(), observations[agent].ravel(), rtol=1e-6)
        if "state" in step and raw.agents:
            np.testing.assert_allclose(step["state"][0], raw.state().ravel(), rtol=1e-6)

    step = env.reset()
    assert_seen(step, raw.reset(seed=OWN_SEED)[0])
    for _ in range(steps):
        step = (act or env.rand_action)(step)
        actions = {a: step[seats[a][0], "action"][0, seats[a][1]].numpy() for a in raw.agents}
        actions = {agent: x if x.ndim else int(x) for agent, x in actions.items()}
        observations, rewards, terminated, truncated, infos = raw.step(actions)
        outcome = env.step(step)["next"]
        assert_seen(outcome, observations)
        for agent in actions:
            name, i = seats[agent]
            assert outcome[name, "reward"][0, i].item() == pytest.approx(rewards[agent], rel=1e-6)
            assert outcome[name, "alive"][0, i].item() == (not terminated[agent])
            for key, value in infos[agent].items():
                np.testing.assert_allclose(outcome[name, "info", key][0, i], value, rtol=1e-6)
        assert outcome["done"].item() == (not raw.agents)
        if not raw.agents:
            timed_out = any(truncated[a] and not terminated[a] for a in actions)
            assert outcome["truncated"].item() == timed_out
            break
        step = env.step_mdp(step)
    return outcome


@pytest.mark.parametrize(
    ("name", "robot", "split", "end"),
    [
        ("HalfCheetah_2x3", "HalfCheetah", "2x3", "truncated"),
        ("hopper_3x1", "Hopper", "3x1", "terminated"),
        ("Humanoid_9_8", "Humanoid", "9|8", "terminated"),
    ],
)
def test_a_robot_equals_the_raw_env(name, robot, split, end, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    env = trl_marl.make_env(f"mamujoco/{name}", seed=SEED, max_steps=60)
    robots = importlib.import_module("gymnasium_robotics").mamujoco_v1
    outcome = assert_equals_raw(env, robots.parallel_env(robot, split, max_episode_steps=60), 60)
    assert outcome[end].item() and "state" in outcome
    assert not list(tmp_path.iterdir()) and not capfd.readouterr().out


@pytest.mark.parametrize(
    ("name", "module", "kwargs", "has_state"),
    [
        ("pursuit", "pettingzoo.sisl.pursuit_v6", {}, True),
        ("multiwalker", "pettingzoo.sisl.multiwalker_v10", {}, True),
        ("knights_archers_zombies", "pettingzoo.butterfly.knights_archers_zombies_v11", {}, True),
        ("pistonball", "pettingzoo.butterfly.pistonball_v6", {"n_pistons": 10}, False),
        ("cooperative_pong", "pettingzoo.butterfly.cooperative_pong_v6", {}, False),
        ("battle", "magent2.environments.battle_v4", {"map_size": 12}, True),
    ],
)
def test_a_pettingzoo_task_equals_the_raw_env(name, module, kwargs, has_state):
    env = trl_marl.make_env(f"pettingzoo/{name}", seed=SEED, max_steps=6, kwargs=kwargs)
    raw = importlib.import_module(module).parallel_env(max_cycles=6, **kwargs)
    outcome = assert_equals_raw(env, raw, 6)
    assert outcome["truncated"].item() and ("state" in outcome) == has_state


def test_units_die_in_a_battle_as_in_the_raw_env():
    kwargs = {"map_size": 12, "max_cycles": 500}
    env = trl_marl.make_env("pettingzoo/battle", seed=SEED, kwargs=kwargs)
    raw = importlib.import_module("magent2.environments.battle_v4").parallel_env(**kwargs)
    attacks = {(-1, -1): 13, (-1, 0): 14, (-1, 1): 15, (0, -1): 16}
    attacks |= {(0, 1): 17, (1, -1): 18, (1, 0): 19, (1, 1): 20}

    def red_hunts(step):
        env.rand_action(step)
        for i, enemies in enumerate(step["red", "observation"][0, ..., 3]):
            for (row, column), attack in attacks.items():
                if enemies[6 + row, 6 + column]:
                    step["red", "action"][0, i] = attack
        step["blue", "action"] = torch.full_like(step["blue", "action"], 6)  # stay
        return step

    outcome = assert_equals_raw(env, raw, 500, red_hunts)
    assert env.teams == [["red"], ["blue"]] and not outcome["blue", "alive"].all()


@pytest.mark.parametrize(
    "task", [*groups.task_names("mamujoco"), *(f"pettingzoo/{x}" for x in factories.MAGENT_TASKS)]
)
def test_every_named_task_passes_the_check(task):
    assert "speed" in check_env(trl_marl.make_env(task, max_steps=2), steps=3)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("mamujoco/HalfCheetah_3x2", {}, "Also near: HalfCheetah_2x3"),
        ("HalfCheetah_2x3", {}, "Did you mean 'mamujoco/HalfCheetah_2x3'"),
        ("mamujoco/custom", {}, "no task 'mamujoco/custom'"),
        ("mamujoco/Ant_2x4", {"kwargs": {"agent_conf": "4x2"}}, "fixes task.kwargs.agent_conf"),
        ("mamujoco/Ant_2x4", {"kwargs": {"obsk": 2}}, "no argument 'obsk'"),
        ("mamujoco/Ant_2x4", {"actions": "discrete"}, "has continuous actions"),
        ("pettingzoo/batle", {}, "Did you mean 'battle'"),
    ],
)
def test_a_mistake_is_named(task, options, message):
    with pytest.raises(UsageError, match=message):
        trl_marl.make_env(task, **options)


@pytest.mark.parametrize(
    ("task", "package", "extra"),
    [
        ("jaxmarl/smax_3m", "jaxmarl", "jaxmarl"),
        ("mamujoco/HalfCheetah_2x3", "gymnasium_robotics", "mamujoco"),
        ("pettingzoo/battle", "magent2", "magent"),
        ("pettingzoo/multiwalker", "Box2D", "sisl"),
        ("pettingzoo/pistonball", "pymunk", "butterfly"),
    ],
)
def test_a_missing_extra_is_named_but_its_tasks_are_listed(
    task, package, extra, monkeypatch, capsys
):
    for name in list(sys.modules):
        if name.startswith(f"{package}.") or f".{task.partition('/')[2]}" in name:
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    assert cli.main(["list"]) == 0 and task in capsys.readouterr().out
    assert cli.main(["check", f"task={task}"]) == 2
    assert f"pip install 'trl-marl[{extra}]'" in capsys.readouterr().err
