import io
import math
import runpy
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import vmas
from vmas.simulator import core

from trl_marl.envs.vmas import make_vmas_env


def play(env, steps, start=None, seed=0):
    """A rollout with random actions that are the same for every env of equal specs."""
    torch.manual_seed(seed)
    start = env.reset() if start is None else start.clone()
    return env.rollout(steps, break_when_any_done=False, auto_reset=False, tensordict=start)


def advance(env, steps):
    tensordict = env.reset()
    for _ in range(steps):
        _, tensordict = env.step_and_maybe_reset(env.rand_action(tensordict))
    return tensordict


def through_disk(snapshot):
    file = io.BytesIO()
    torch.save(snapshot, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_near(found, expected, tolerance=1e-4):
    assert set(found.keys(True, True)) == set(expected.keys(True, True))
    for key, value in expected.items(True, True):
        torch.testing.assert_close(
            found[key], value, atol=tolerance, rtol=tolerance, msg=lambda m, key=key: f"{key}: {m}"
        )


@contextmanager
def every_pair():
    """VMAS's physics without its shortcut for far pairs, by other means than the compiler's."""
    step = core.World.step

    def step_with_endless_shapes(world):
        with ExitStack() as patches:
            for shape in (core.Sphere, core.Box, core.Line):
                patches.enter_context(
                    mock.patch.object(shape, "circumscribed_radius", lambda _: math.inf)
                )
            step(world)

    with mock.patch.object(core.World, "step", step_with_endless_shapes):
        yield


def assert_parity(env, name, checks=5, apart=4, **settings):
    """Along a trajectory of ``env``, plain VMAS takes the same steps from the same states."""
    plain = make_vmas_env(name, num_envs=env.num_envs, compile=False, **settings)
    tensordict = advance(env, 1)
    for step in range(checks * apart):
        tensordict = env.rand_action(tensordict)
        if step % apart:
            _, tensordict = env.step_and_maybe_reset(tensordict)
            continue
        plain.restore(env.snapshot())
        with every_pair():
            expected = plain.step(tensordict.clone())["next"]
        found, tensordict = env.step_and_maybe_reset(tensordict)
        assert_near(found["next"], expected)


def raw_env(path, num_envs, max_steps=None, **kwargs):
    """VMAS's own env for a file's ``Scenario``, with the seed that ours has by default."""
    scenario = runpy.run_path(str(path))["Scenario"]()
    settings = {"seed": 0, "max_steps": max_steps, "terminated_truncated": True}
    return vmas.make_env(scenario, num_envs, **settings, **kwargs)


def assert_follows(env, raw, steps=12, before_step=lambda step: None):
    """``env`` and VMAS's own give the same episodes; returns what ``env`` gave after each step.

    Pooled start states are other draws than VMAS's, so with a pool they must have no spread.
    """
    names = [agent.name for agent in raw.agents]
    places = {
        a: (group, i) for group, agents in env.group_map.items() for i, a in enumerate(agents)
    }

    def compare(tensordict, key, values, rows=slice(None)):
        for name, value in zip(names, values, strict=True):
            group, i = places[name]
            found, expected = tensordict[group][key][rows, i], value[rows].float()
            torch.testing.assert_close(found, expected.view_as(found), atol=1e-3, rtol=1e-3)

    outcomes, generator = [], torch.Generator().manual_seed(0)
    tensordict = env.reset()
    compare(tensordict, "observation", raw.reset())
    for step in range(steps):
        before_step(step)
        for key in env.action_keys:
            space = env.full_action_spec[key].space
            share = torch.rand(space.low.shape, generator=generator)
            tensordict[key] = torch.lerp(space.low, space.high, share)
        actions = [tensordict[group, "action"][:, i].clone() for group, i in map(places.get, names)]
        outcome, tensordict = env.step_and_maybe_reset(tensordict)
        outcomes.append(outcome := outcome["next"])
        seen, rewards, terminated, truncated, infos = raw.step(actions)
        compare(outcome, "observation", seen)
        compare(outcome, "reward", rewards)
        for key, value in infos[0].items():
            if isinstance(value, torch.Tensor) and value.shape[:1] == (raw.num_envs,):
                compare(outcome, ("info", key), [info[key] for info in infos])
        assert torch.equal(outcome["terminated"][:, 0], terminated)
        assert torch.equal(outcome["truncated"][:, 0], truncated)
        if ended := (terminated | truncated).nonzero().view(-1).tolist():
            if len(ended) == raw.num_envs:
                seen = raw.reset()
            else:
                seen = [raw.reset_at(i, return_observations=i == ended[-1]) for i in ended][-1]
            compare(tensordict, "observation", seen, ended)
    return outcomes
