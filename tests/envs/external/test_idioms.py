from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.utils import BaseParallelWrapper

import trl_marl
from tests.envs.external import idioms
from tests.run.support import rows, settings, train
from trl_marl.cli import main
from trl_marl.envs.check import check_env
from trl_marl.envs.external import make_external_env
from trl_marl.errors import UsageError

custom = partial(make_external_env, "pettingzoo", "custom")


def ones(env):
    return lambda td: td.update(env.full_action_spec.zero().apply(lambda x: x + 1))


def task(name, kind="pettingzoo"):
    return [f"task={kind}/custom", f"task.factory={idioms.__file__}:{name}"]


ACCEPTED = {
    "state fails at the end": idioms.StateOfTheLiving,
    "state is data": idioms.StateIsData,
    "state is data, in a wrapper": lambda: BaseParallelWrapper(idioms.StateIsData()),
    "state needs an agent": idioms.StateNeedsAnAgent,
    "state has text": idioms.StateHasText,
    "last observation is NaN": partial(idioms.Wreckage, np.full(2, np.nan)),
    "last observation is empty": partial(idioms.Wreckage, []),
    "last observation is text": partial(idioms.Wreckage, "crashed"),
    "undeclared mask": idioms.UndeclaredMask,
    "undeclared mask beside obs": partial(idioms.UndeclaredMask, "obs"),
    "spaces in dicts": idioms.SpacesInDicts,
    "dict attributes": partial(idioms.SpacesInAttributes, dict.fromkeys),
    "Dict attributes": partial(
        idioms.SpacesInAttributes, lambda ids, x: spaces.Dict(dict.fromkeys(ids, x))
    ),
    "list attributes": partial(idioms.SpacesInAttributes, lambda ids, x: [x] * len(ids)),
    "gym's spaces": idioms.OldGymSpaces,
    "old reset": idioms.OldReset,
    "__all__": idioms.EndsForAll,
    "no possible_agents": idioms.ListsNoAgents,
    "extra axes": idioms.ExtraAxes,
    "Box of integers": idioms.IntegerBox,
    "no dicts after termination": idioms.EmptiesTooSoon,
    "agents that never leave": idioms.NeverEmpties,
    "spaces only after a reset": idioms.SpacesAfterReset,
    "flat spaces": idioms.FlatSpaces,
}


@pytest.mark.parametrize("habit", [*ACCEPTED, "spaces in lists"])
def test_an_env_plays_as_written(habit):
    if habit in ACCEPTED:
        env = custom(factory=lambda: ACCEPTED[habit](), num_envs=2)
    else:
        env = make_external_env("gymnasium", "custom", factory=idioms.SpacesInLists, num_envs=2)
    data = env.rollout(6, ones(env), break_when_any_done=False)
    (group,) = env.groups
    assert data["next", group, "reward"].sum(1).flatten().tolist() == [6] * 4
    assert data["next", "terminated"][0].flatten().tolist() == [False, False, True] * 2
    assert all(x.isfinite().all() for x in data.values(True, True))


@pytest.mark.parametrize("factory", [idioms.UndeclaredMask, idioms.SignedMask])
def test_an_undeclared_mask_is_applied(factory):
    start = custom(factory=factory).reset()
    assert start["a", "action_mask"].tolist() == [[[False, True]] * 2]
    assert start["a", "observation"].tolist() == [[[0, 1]] * 2]


def test_a_close_that_fails_does_not_fail_the_run(tmp_path, capsys):
    train(tmp_path, "on_policy", "pettingzoo/custom", 1, task("ClosesNoWindow")[1:])
    assert "close() raised AttributeError" in capsys.readouterr().err


def test_an_old_reset_is_seeded():
    env = custom(factory=idioms.OldReset)
    seed = env.batch.next_seeds[0]
    env.reset()
    assert env.batch.copies[0].env.seeded == seed


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (partial(idioms.SpacesInAttributes, lambda ids, x: x), "method that takes the agent"),
        (idioms.OldStep, "four values"),
        (partial(idioms.EmptiesTooSoon, end="truncated"), "before emptying `agents`"),
        (partial(idioms.Wreckage, np.full(2, np.nan), end="truncated"), "'observation' .* is NaN"),
        (partial(idioms.StateOfTheLiving, leaver=True), "had 4 on reset.*task.state=false"),
        (partial(idioms.Plain, [1, "1"]), "print differently"),
    ],
)
def test_what_is_ambiguous_or_needed_is_refused_with_its_remedy(factory, message):
    with pytest.raises(UsageError, match=message):
        check_env(custom(factory=lambda: factory()), steps=4)


def test_a_state_that_fails_at_a_time_limit_is_that_of_the_step_before(caplog):
    env = custom(factory=idioms.StateOfTheLiving, num_envs=2, kwargs={"end": "truncated"})
    states = env.rollout(6, break_when_any_done=False)["next", "state"]
    assert states[0, :, 0].tolist() == [1, 2, 2] * 2
    assert caplog.text.count("one step earlier") == 1


@pytest.mark.parametrize(
    ("extra", "status"),
    [([], 1), (["task.state=false"], 0), (["algo.critic_input=joined"], 0), (["algo=ippo"], 0)],
)
def test_a_broken_state_stops_only_a_run_that_reads_it(extra, status, tmp_path):
    name, factory = task("StateOfTheLiving")
    extra = [factory, "task.kwargs.leaver=true", *extra]
    words = settings(tmp_path, task=name.removeprefix("task="), iterations=1, extra=extra)
    assert main(["train", *words]) == status


IDS = {
    "tuples": ([("car", 0), ("car", 1)], ["car"]),
    "numbers": ([0, 1], ["agent"]),
    "pairs of numbers": ([(0, 0), (0, 1)], ["agent"]),
    "signs": (["-gneJ1", "#2"], ["gneJ", "agent"]),
    "private": (["_x0", "train_0"], ["x", "train"]),
    "our keys": (
        ["action_0", "reward_0", "info_0", "observation_0", "next_0", "memory"],
        ["action", "reward", "info", "observation", "next_group0", "memory"],
    ),
}


def named(kind):
    return idioms.Plain(IDS[kind][0])


@pytest.mark.parametrize("kind", IDS)
def test_any_agent_ids_train_and_deploy(kind, tmp_path):
    extra = [f"task.factory={__name__}:named", f"task.kwargs.kind={kind}"]
    family = "q_learning" if len(kind) % 2 else "on_policy"
    run = train(tmp_path, family, "pettingzoo/custom", 2, extra)
    columns = [name for name in rows(run)[-1] if name.startswith("eval/return/")]
    assert columns == [f"eval/return/{group}" for group in IDS[kind][1]]
    observations, _ = named(kind).reset()
    assert set(trl_marl.load_numpy_policy(run)(observations)) == set(IDS[kind][0])


@pytest.mark.parametrize("name", ["rps", "knights_archers_zombies", "multiwalker"])
def test_pettingzoos_own_envs_train(name, tmp_path):
    if name == "multiwalker":
        pytest.importorskip("Box2D")
    extra = ["task.max_steps=150", "num_envs=1", "eval.episodes=1", "eval.final_episodes=1"]
    last = rows(train(tmp_path, "on_policy", f"pettingzoo/{name}", 1, extra))[-1]
    assert torch.tensor(float(last["eval/return"])).isfinite()
    assert any(value for column, value in last.items() if "loss" in column)
