from functools import partial

import pytest
import torch
from mpe2 import simple_spread_v4
from torchrl.envs import (
    GymEnv,
    MarlGroupMapType,
    PettingZooWrapper,
    RenameTransform,
    StepCounter,
    TransformedEnv,
    VmasEnv,
)
from torchrl.envs.utils import check_env_specs

from tests.envs.external.family import Relay
from tests.envs.external.test_pettingzoo import expert
from trl_marl.envs.external import make_external_env
from trl_marl.envs.games import make_game
from trl_marl.errors import UsageError

custom = partial(make_external_env, "torchrl", "custom")
pytestmark = pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")


class QuietRelay(Relay):
    def show(self, agents):
        return super().show(agents)[0], {agent: {} for agent in agents}


def wrapped_relay(categorical=True, **traits):
    relay = QuietRelay(**traits)
    relay.reset(seed=0)
    return PettingZooWrapper(
        relay, use_mask=True, done_on_any=False, categorical_actions=categorical
    )


@pytest.mark.parametrize("categorical", [True, False])
def test_an_unbatched_env_runs_in_copies(categorical):
    traits = {"n_agents": 3, "categorical": categorical}
    env = custom(factory=wrapped_relay, num_envs=3, kwargs=traits)
    assert env.group_map == {"runner": ["runner_0", "runner_1", "runner_2"]}
    data = env.rollout(6, expert(env), break_when_any_done=False)
    for name in env.groups:
        assert data["next", name, "reward"].sum(1).flatten().tolist() == pytest.approx(
            [2.0] * 3 * env.groups[name].size
        )
        assert data["next", name, "alive"].all()
    assert data["next", "truncated"][0].flatten().tolist() == [False, False, True] * 2


def test_the_wrappers_mask_becomes_alive():
    class Lenient(QuietRelay):
        def step(self, actions):  # the wrapper also sends the actions of agents that have left
            return super().step({agent: actions[agent] for agent in self.agents})

    def factory():
        relay = Lenient(leaves=True)
        relay.reset(seed=0)
        return PettingZooWrapper(relay, use_mask=True, done_on_any=False)

    data = custom(factory=factory).rollout(9)["next"][0]
    assert data["runner", "alive"][..., 0].int().tolist() == [[1, 1], [0, 1], [0, 1]]
    assert (data["terminated"][-1], data["truncated"][-1]) == (False, True)


def test_a_batched_env_passes_through_unchanged():
    def factory(num_envs, seed):
        return make_game("mixed", num_envs=num_envs, seed=seed, actions="multidiscrete")

    env = custom(factory=factory, num_envs=4)
    bare = make_game("mixed", num_envs=4, actions="multidiscrete")
    bare.stream.set_state(env.batch.env.stream.get_state())
    assert env.groups == bare.groups

    def first_legal(td):
        for name, group in env.groups.items():
            masks = td[name, "action_mask"].split(group.action.choices, -1)
            td[name, "action"] = torch.stack([mask.int().argmax(-1) for mask in masks], -1)
        return td

    ours, theirs = (each.rollout(5, first_legal, break_when_any_done=False) for each in (env, bare))
    assert (ours == theirs).all()


def test_torchrls_vmas_env_with_unlike_agents_in_one_group_and_partial_resets():
    def factory(num_envs):
        all_in_one = MarlGroupMapType.ALL_IN_ONE_GROUP
        return VmasEnv("simple_tag", num_envs=num_envs, group_map=all_in_one)

    env = custom(factory=factory, num_envs=2, max_steps=3)
    assert [group.size for group in env.groups.values()] == [3, 1]
    check_env_specs(env, seed=None)
    _, data = env.step_and_maybe_reset(env.rand_action(env.reset()))
    before = data.clone()
    data = env.reset(data.set("_reset", torch.tensor([[True], [False]])))
    seen = [each["agents_group1", "observation"] for each in (before, data)]
    assert (seen[0] == seen[1]).all(-1).flatten().tolist() == [False, True]
    data = env.rollout(3, auto_reset=False, tensordict=data, break_when_any_done=False)
    assert data["next", "truncated"][..., 0].int().tolist() == [[0, 0, 1], [0, 1, 0]]


def test_a_single_agent_at_the_root():
    env = custom(factory=lambda: TransformedEnv(GymEnv("Pendulum-v1"), StepCounter(4)), num_envs=2)
    data = env.rollout(9)
    assert data["next", "agent", "reward"].shape == (2, 4, 1, 1)
    assert (data["next", "agent", "reward"] < 0).all()
    assert data["next", "truncated"][:, -1].all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factory": lambda: make_game("match", num_envs=3)}, "take an argument `num_envs`"),
        ({"factory": lambda num_envs: make_game("match"), "workers": 1}, "task.workers=0"),
        ({"factory": lambda num_envs: 0, "kwargs": {"num_envs": 2}}, "not task.kwargs.num_envs"),
        (
            {"factory": lambda: PettingZooWrapper(simple_spread_v4.env(), use_mask=True)},
            "turn-based",
        ),
        (
            {
                "factory": lambda: TransformedEnv(
                    GymEnv("Pendulum-v1"), RenameTransform(["observation"], ["angle"])
                )
            },
            "no 'observation'",
        ),
    ],
)
def test_mistakes_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        custom(**options)
