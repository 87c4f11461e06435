import io
import math
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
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
