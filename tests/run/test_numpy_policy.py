import numpy as np
import pytest
import torch
from gymnasium import spaces

from tests.envs.external.family import Echo, Relay
from tests.run.policies_for_deployment import lively_policy
from trl_marl.envs.external import make_external_env
from trl_marl.envs.games import make_game
from trl_marl.errors import UsageError
from trl_marl.modules import prepare_env
from trl_marl.run.numpy_policy import NumpyPolicy


def both_sides(factory, **kwargs):
    env = make_external_env("pettingzoo", "custom", factory=factory, kwargs=kwargs)
    policy = lively_policy(env)
    return env, policy, NumpyPolicy(policy, env.codecs)


@pytest.mark.parametrize(
    "traits",
    [
        {"masks": "info", "unlike": True, "n_agents": 3, "dicts": True, "leaves": True},
        {"masks": "observation", "joins": True},
        {"bounds": [-0.1, 3.3], "joins": True, "leaves": True, "dtype": "float64"},
    ],
    ids=str,
)
def test_a_plain_loop_plays_as_the_rollout_does(traits):
    env, policy, wrapper = both_sides(Relay, **traits)
    seed = env.batch.next_seeds[0]
    steps = iter(prepare_env(env, policy).rollout(24, policy, break_when_any_done=False)[0])
    bare = Relay(**traits)
    for episode in range(8):
        observations, infos = bare.reset(seed=None if episode else seed)
        wrapper.reset()
        while bare.agents:
            actions, step = wrapper(observations, infos, bare.agents), next(steps)
            for name, agents in env.group_map.items():
                for agent, expected in zip(agents, step[name, "action"], strict=True):
                    if agent in bare.agents:
                        np.testing.assert_allclose(actions[agent], expected, atol=1e-6)
            observations, _, _, _, infos = bare.step(actions)
    assert next(steps, None) is None


def test_actions_come_in_the_envs_own_form():
    echo = Echo(spaces.Discrete(3, start=5), spaces.Discrete(2, start=10))
    _, _, wrapper = both_sides(lambda: echo)
    assert wrapper({"solo": 7})["solo"] in (10, 11)


def test_it_needs_no_codecs_for_our_own_envs():
    env = make_game("mixed", prefer=("multidiscrete", "continuous"))
    policy = lively_policy(env)
    step = policy(prepare_env(env, policy).reset())[0]
    observations, infos = {}, {}
    for name, agents in env.group_map.items():
        for agent, own in zip(agents, step[name], strict=True):
            observations[agent], infos[agent] = own["observation"].numpy(), own.numpy()
    actions = NumpyPolicy(policy)(observations, infos)
    assert actions["scout_1"].tolist() == step["scouts", "action"][1].tolist()
    torch.testing.assert_close(torch.tensor(actions["carrier_0"]), step["carriers", "action"][0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"runer_0": np.zeros(3)},), "Did you mean 'runner_0'"),
        (({"runner_0": np.zeros(1)},), r"has shape \[1\], but its space says \[3\]"),
        (({"runner_0": np.full(3, np.nan)},), "is not finite"),
        (({"runner_0": np.zeros(3)},), "pass its info too"),
        (({"runner_0": np.zeros(3)}, {"runner_0": {"action_mask": [0] * 3}}), "no legal action"),
        (({}, {}, ["runner_0"]), "has no observation"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        both_sides(Relay, masks="info")[2](*arguments)
