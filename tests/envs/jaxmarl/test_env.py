import json
import os
import signal
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import torch
from torchrl.envs.utils import check_env_specs

import trl_marl
from tests.run.support import assert_same_run, rows, settings, signal_at_row, train
from trl_marl import cli
from trl_marl.config import groups
from trl_marl.envs.check import check_env
from trl_marl.envs.jaxmarl import import_jaxmarl, names
from trl_marl.errors import UsageError

OFFICE = f"{Path(__file__).with_name('office.py')}:Office"
ENVS, SEED = 3, 7


@pytest.fixture(autouse=True)
def jaxmarl():
    import_jaxmarl()


def office(num_envs=2, max_steps=None, **kwargs):
    options = {"num_envs": num_envs, "max_steps": max_steps, "kwargs": kwargs}
    return trl_marl.make_env("jaxmarl/custom", factory=OFFICE, **options)


def random_legal(env, step):
    env.rand_action(step)
    for name, group in env.groups.items():
        if group.has_action_mask and group.action.kind == "discrete":
            mask = step[name, "action_mask"]
            step[name, "action"] = (torch.rand(mask.shape) + mask).argmax(-1)
    return step


def play(env, steps, act=random_legal):
    return env.rollout(steps, partial(act, env), break_when_any_done=False, trust_policy=True)


@cache
def smax():
    """Its episodes are short enough that some run out of time."""
    kwargs = {"max_steps": 12, "map_width": 16, "map_height": 16}
    return trl_marl.make_env("jaxmarl/smax_3m", num_envs=ENVS, kwargs=kwargs), kwargs


def assert_equals_raw(env, raw, played):
    """Replays each copy's actions in JaxMARL's own env, one copy at a time; yields each step."""
    import jax

    seats = {agent: (name, i) for name, row in env.group_map.items() for i, agent in enumerate(row)}

    def assert_seen(step, observations):
        for agent, (name, i) in seats.items():
            seen = step[name, "observation"][i]
            np.testing.assert_allclose(seen, observations[agent].reshape(seen.shape), atol=1e-4)
        if "world_state" in observations:
            np.testing.assert_allclose(step["state"], observations["world_state"], atol=1e-4)

    reset, step_env = jax.jit(raw.reset), jax.jit(raw.step_env)
    first_keys = np.random.SeedSequence(SEED).generate_state(2 * ENVS).reshape(ENVS, 2)
    for key, steps in zip(first_keys, played, strict=True):
        done = True
        for step in steps:
            if done:
                key, used = jax.random.split(key)
                observations, state = reset(used)
            assert_seen(step, observations)
            key, used = jax.random.split(key)
            actions = {agent: step[g, "action"][i].numpy() for agent, (g, i) in seats.items()}
            observations, state, rewards, dones, info = step_env(used, state, actions)
            state = jax.tree.map(np.asarray, state)
            outcome, done = step["next"], bool(dones["__all__"])
            assert_seen(outcome, observations)  # At an episode's end, its own last one.
            for agent, (name, i) in seats.items():
                assert outcome[name, "reward"][i].item() == pytest.approx(
                    float(rewards[agent]), abs=1e-4
                )
            assert outcome["done"].item() == done
            yield outcome, state, dones, info


def focus_fire(env, step):
    """Copy 0 shoots the first enemy in range and else waits, copy 1 hides, copy 2 is random."""
    random_legal(env, step)
    mask, action = step["ally", "action_mask"], step["ally", "action"]
    action[0] = (mask[0] * torch.tensor([0, 0, 0, 0, 1, 4, 3, 2])).argmax(-1)
    action[1] = torch.where(mask[1, :, 0], torch.randint(2, (3,)) * 2 + 1, 4)
    return step


def test_smax_equals_the_raw_env():
    from jaxmarl import make
    from jaxmarl.environments.smax import map_name_to_scenario

    env, kwargs = smax()
    raw = make("HeuristicEnemySMAX", scenario=map_name_to_scenario("3m"), **kwargs)
    env.set_seed(SEED)
    ends = set()
    for outcome, state, dones, _ in assert_equals_raw(env, raw, play(env, 120, focus_fire)):
        masks, units = raw.get_avail_actions(state), state.state.unit_alive
        assert outcome["ally", "action_mask"].tolist() == [masks[a].tolist() for a in raw.agents]
        assert outcome["ally", "alive"].view(-1).tolist() == [not dones[a] for a in raw.agents]
        won = outcome["ally", "reward"][0].item() >= 1  # JaxMARL's own baselines count wins so.
        assert outcome["ally", "info", "won"].view(-1).tolist() == [won] * 3
        decided = not (units[:3].any() and units[3:].any())
        assert outcome["terminated"].item() == decided
        assert outcome["truncated"].item() == (dones["__all__"] and not decided)
        if dones["__all__"]:
            ends.add("won" if won else "lost" if decided else "timed out")
    assert ends == {"won", "lost", "timed out"}


@pytest.mark.parametrize(
    ("name", "actions", "registered", "arguments"),
    [
        ("mpe_simple_spread", "continuous", "MPE_simple_spread_v3", {"action_type": "Continuous"}),
        ("mpe_simple_speaker_listener", "discrete", "MPE_simple_speaker_listener_v4", {}),
        ("overcooked", "auto", "overcooked", {}),
        ("overcooked_v2", "auto", "overcooked_v2", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:OvercookedV2 is now released")
def test_a_task_that_only_time_ends_equals_the_raw_env(name, actions, registered, arguments):
    from jaxmarl import make

    options = {"num_envs": ENVS, "seed": SEED, "actions": actions, "kwargs": {"max_steps": 4}}
    env = trl_marl.make_env(f"jaxmarl/{name}", **options)
    played = play(env, 11)
    steps = assert_equals_raw(env, make(registered, max_steps=4, **arguments), played)
    for outcome, _, _, info in steps:
        for i, shaped in enumerate(info.get("shaped_reward", {}).values()):
            assert outcome["agent", "info", "shaped_reward"][i].item() == shaped
    assert played["next", "truncated"].sum() == 2 * ENVS
    assert not played["next", "terminated"].any()
    assert all(played["next", group, "alive"].all() for group in env.groups)


def test_an_env_of_the_users_has_groups_masks_deaths_a_state_and_info():
    env = office()
    check_env_specs(env)
    assert env.group_map == {"clerk": ["clerk_0", "clerk_1"], "boss": ["boss"]}
    assert env.groups["boss"].action.choices == (2, 2)
    outcome = play(env, 6)["next"][0]
    assert outcome["state"][:, -1].tolist() == [1, 2, 3, 4, 5, 1]
    assert outcome["clerk", "alive"][..., 0].T.tolist() == [[1] * 6, [1, 0, 0, 0, 0, 1]]
    assert outcome["clerk", "action_mask"][1:5, 1].tolist() == [[True, False, False]] * 4
    assert outcome["clerk", "info", "time"][:, 1, 0].tolist() == [1, 2, 3, 4, 5, 1]
    assert outcome["clerk", "info", "paid"].equal(outcome["clerk", "reward"])
    assert set(outcome["boss", "info"].keys()) == {"time", "paid", "mood"}
    assert set(outcome["clerk", "info"].keys()) == {"time", "paid"}


@pytest.mark.parametrize(
    ("options", "flag", "length"),
    [({}, "truncated", 5), ({"closes_at": 3}, "terminated", 3), ({"max_steps": 4}, "truncated", 4)],
)
def test_a_time_limit_is_told_from_a_real_end(options, flag, length):
    outcome = play(office(**options), length)["next"][0]
    assert outcome[flag].view(-1).tolist() == [False] * (length - 1) + [True]
    assert outcome["done"].equal(outcome[flag])
    assert outcome["boss", "alive"][-1].item() == (flag == "truncated")


def test_the_fused_restart_equals_a_step_and_a_partial_reset():
    env, _ = smax()
    env.set_seed(1)
    step, ended = env.reset(), 0
    for _ in range(30):
        before, step = env.snapshot(), random_legal(env, step)
        _, fused = env.step_and_maybe_reset(step.clone())
        env.restore(before)
        apart = env.step_mdp(env.step(step))
        ended += 0 < apart["done"].sum() < ENVS
        step = env.maybe_reset(apart)
        for key in ("state", ("ally", "observation"), ("ally", "alive"), ("ally", "action_mask")):
            torch.testing.assert_close(fused[key], step[key])
    assert ended


def test_steps_compile_once():
    env = office()
    play(env, 12)
    env.restore(env.snapshot())
    env.set_progress(0.5)
    env.set_seed(3)
    play(env, 2)
    assert env.simulator.step_and_restart._cache_size() == 1


def test_the_shaped_reward_fades_out():
    import jax.numpy as jnp

    from trl_marl.envs.jaxmarl.tasks import build_task

    task = build_task("overcooked_v2", None, {"shaping": 0.5}, "auto", "discrete", None)
    info = {"shaped_reward": {"agent_0": 4.0}}
    paid = [task.rewards({"agent_0": 20}, info, jnp.array(x))["agent_0"] for x in (0, 0.25, 0.9)]
    assert paid == [24, 22, 20]


def test_a_living_agent_with_no_legal_action_is_a_fault():
    with pytest.raises(UsageError, match="left a living agent no legal action"):
        check_env(office(stuck=True), steps=4)


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("smax_3n", {}, "Did you mean 'jaxmarl/smax_3m'"),
        ("smax_3m", {"kwargs": {"num_allies": 2}}, "fixes task.kwargs.num_allies"),
        ("smax_3m", {"kwargs": {"wall_death": True}}, "no argument 'wall_death'"),
        ("smax_3m", {"kwargs": {"max_steps": 9}, "max_steps": 8}, "Set only one"),
        ("overcooked", {"kwargs": {"layout": "cramped"}}, "Did you mean 'cramped_room'"),
        ("overcooked", {"kwargs": {"shaping": 2}}, "from 0 to 1"),
        ("custom", {"factory": OFFICE, "actions": "continuous"}, "has discrete actions"),
        ("custom", {"factory": "collections:Counter"}, "must return a jaxmarl MultiAgentEnv"),
        ("custom", {}, "needs task.factory"),
    ],
)
def test_a_mistake_is_named(task, options, message):
    with pytest.raises(UsageError, match=message):
        trl_marl.make_env(f"jaxmarl/{task}", **options)


def test_our_names_cover_jaxmarls_maps_and_particle_tasks():
    from jaxmarl import environments, registered_envs
    from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO

    assert set(names.SMAX_MAPS) == set(MAP_NAME_TO_SCENARIO)
    theirs = {name[4:-3] for name in registered_envs if name.startswith("MPE_")}
    assert theirs - set(names.MPE_CLASSES) == {"simple_facmac"}  # It is the same as its 3a.
    assert all(hasattr(environments, name) for name in names.MPE_CLASSES.values())


@pytest.mark.parametrize("task", groups.task_names("jaxmarl"))
def test_every_named_jaxmarl_task_passes_the_check(task):
    if not task.endswith("custom"):
        assert "speed" in check_env(trl_marl.make_env(task, num_envs=2, max_steps=3), steps=5)


@pytest.mark.parametrize("family", ["on_policy", "q_learning"])
def test_a_resumed_run_is_the_unbroken_one(family, tmp_path):
    options = (family, "jaxmarl/custom", 4, [f"task.factory={OFFICE}", "model=gru"])
    unbroken = train(tmp_path / "unbroken", *options)
    with pytest.MonkeyPatch.context() as patch:
        signal_at_row(2, signal.SIGTERM, patch.setattr)
        assert cli.main(["train", *settings(tmp_path / "run", *options)]) == 128 + signal.SIGTERM
    assert cli.main(["resume", str(tmp_path / "run")]) == 0
    assert_same_run(tmp_path / "run", unbroken)
    assert float(rows(unbroken)[-1]["eval/info/time"]) == 5


def test_a_new_process_prints_only_json_and_leaves_a_gpus_memory_free(tmp_path):
    run = train(tmp_path / "run", task="jaxmarl/custom", extra=[f"task.factory={OFFICE}"])
    program = (
        "import os, sys; from trl_marl import cli; cli.main(sys.argv[1:]); "
        "assert os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] == 'false'"
    )
    clean = {k: v for k, v in os.environ.items() if not k.startswith("XLA")}
    command = [sys.executable, "-c", program, "evaluate", run, "--json", "--episodes=2"]
    assert json.loads(subprocess.check_output(command, env=clean))["info"]["time"] == 5


def test_a_battle_is_drawn():
    env, _ = smax()
    env.reset()
    colours = {tuple(pixel) for pixel in env.draw(1).reshape(-1, 3).tolist()}
    assert colours == {(255, 255, 255), (31, 119, 180), (214, 39, 40)}
