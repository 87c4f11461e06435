"""Images keep their shape and their bytes from any library's env to the policy."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torchrl.envs.utils import check_env_specs

import trl_marl
from tests.envs.external.family import Echo
from trl_marl.envs.external import make_external_env
from trl_marl.errors import RunError, UsageError
from trl_marl.team import Roster

PIXELS = spaces.Box(0, 255, (6, 6, 3), np.uint8)
custom = partial(make_external_env, "pettingzoo", "custom")


def showing(space):
    echoes = []
    env = custom(factory=lambda: echoes.append(Echo(space)) or echoes[-1])
    assert dict(Roster.from_env(env)) == env.groups
    check_env_specs(env, seed=None)
    return env, env.reset()["solo", "observation"][0, 0], echoes[-1].shown


@pytest.mark.parametrize(
    ("space", "dtype"),
    [
        (PIXELS, torch.uint8),
        (spaces.Box(0, 255, (4, 5), np.uint8), torch.uint8),
        (spaces.Box(0, 1, (2, 4, 4), np.uint8), torch.uint8),
        (spaces.Box(0, 30, (7, 7, 3)), torch.float32),
    ],
)
def test_an_image_arrives_as_the_env_gave_it(space, dtype):
    env, seen, shown = showing(space)
    assert seen.dtype == dtype and np.array_equal(seen, shown)
    assert env.groups["solo"].observation_images == ("observation",)


def test_a_table_stays_flat_and_a_dicts_image_stays_bytes():
    env, seen, shown = showing(spaces.Box(0, 1, (4, 5)))
    assert np.array_equal(seen, shown.ravel()) and env.groups["solo"].observation_shape == (4, 5)
    _, seen, shown = showing(spaces.Dict(eye=PIXELS, ear=spaces.Box(0, 255, (2,), np.uint8)))
    assert (seen["eye"].dtype, seen["ear"].dtype) == (torch.uint8, torch.float32)
    assert np.array_equal(seen["eye"], shown["eye"])


class Grey(Echo):
    """Says that it gives bytes, and gives shares of white."""

    def reset(self, seed=None, options=None):
        return {"solo": super().reset()[0]["solo"] / 255}, {}


def test_fractions_in_a_space_of_bytes_are_a_fault_and_not_rounded():
    with pytest.raises((RunError, UsageError), match="not whole numbers from 0 to 255"):
        custom(factory=lambda: Grey(PIXELS)).reset()


def camera(side=6, steers=False):
    seen = spaces.Dict(eye=spaces.Box(0, 255, (side, side, 3), np.uint8), ear=spaces.Discrete(2))
    return Echo(seen, spaces.Box(-9, 9, (2,)) if steers else None)


CAMERA = ["task=pettingzoo/custom", f"task.factory={__file__}:camera", "task.max_steps=3"]
SHORT = ["num_envs=2", "algo.steps=6", "frames=1", "eval.enabled=false"]


def test_a_cnn_trains_on_an_external_env_and_then_plays_it_in_a_plain_loop(tmp_path):
    settings = ["algo=mappo", "model=cnn", *CAMERA, "task.kwargs.steers=true", *SHORT]
    run = trl_marl.train([*settings, f"out={tmp_path / 'run'}"])
    echo = camera(steers=True)
    expected = run.policy(custom(factory=lambda: echo).reset())["solo", "action"][0, 0]
    action = trl_marl.load_numpy_policy(run.path)({"solo": echo.shown})["solo"]
    assert action == pytest.approx(expected.numpy(force=True), abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("algo=mappo", r"image of shape \[84, 84, 3\].*Use model=cnn"),
        ("algo=qmix model=cnn model.critic_encoder_type=mlp", "leave out model.critic_encoder"),
        ("algo=qmix model=cnn algo.buffer_size=1e9", r"A replay buffer of 1,000,000,000 frames"),
        ("algo=mappo model=cnn algo.steps=1e7", "A rollout of 2 envs"),
    ],
)
def test_large_images_that_cannot_work_are_refused_before_training(overrides, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        large = [*CAMERA, "task.kwargs.side=84", *SHORT, f"out={tmp_path / 'run'}"]
        trl_marl.train([*large, *overrides.split()])
    assert not (tmp_path / "run").exists()
