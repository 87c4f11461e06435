"""Replay that stores each image once gives the very minibatches of one that stores it twice."""

import io

import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close

from trl_marl.data.replay import Replay

ENVS = 3
IMAGES = [("agents", "observation", name) for name in ("left", "right")]
STORED = [
    ("agents", "observation"),
    ("next", "agents", "observation"),
    ("next", "agents", "reward"),
]


def history(steps, done, side=2):
    data = TensorDict({("next", "done"): done}, [ENVS, steps])
    data["next", "agents", "reward"] = torch.randn(ENVS, steps, 2, 1)
    for key in IMAGES:
        seen, last = torch.randint(256, (2, ENVS, steps + 1, 2, side, side, 3), dtype=torch.uint8)
        data[key] = seen[:, :-1]
        data["next", *key] = last[:, 1:].where(done[..., None, None, None], seen[:, 1:])
    return data


def drawn(replay):
    torch.manual_seed(0)
    return torch.cat(list(replay.sample(2))).to_dict()


@given(
    st.sampled_from([{}, {"n_step": 3}, {"sequence_length": 3, "burn_in": 2}, {"storage": "disk"}]),
    st.integers(1, 5),
    st.integers(5, 9),
    st.integers(0, 3),
)
def test_minibatches_are_the_same_through_wraps_cuts_and_checkpoints(options, piece, rows, cut):
    def empty(images):
        sizes = {"capacity": rows * ENVS, "num_envs": ENVS, "batch_size": 40}
        return Replay(STORED, **sizes, **options, image_keys=images)

    data = history(4 * piece, torch.rand(ENVS, 4 * piece, 1) < 0.25)
    data[IMAGES[1]][:, cut * piece] += 1  # The envs start afresh, though no step said so.
    once, twice = empty(IMAGES), empty(())
    for index, part in enumerate(data.split(piece, 1)):
        for replay in (once, twice):
            if index == cut:
                replay.mark_cut()
            replay.extend(part)
        assert_close(drawn(once), drawn(twice))
        torch.save(once.state_dict(), file := io.BytesIO())
        once = empty(IMAGES)
        once.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert_close(drawn(once), drawn(twice))
    once = empty(IMAGES)
    once.load_state_dict(twice.state_dict())  # As an earlier release stored it.
    assert_close(drawn(once), drawn(twice))


def test_replay_takes_the_images_bytes_and_one_more_image_for_each_episode():
    done = (torch.arange(200) % 10 == 9).expand(ENVS, -1)[..., None]
    data = history(200, done, side=16)
    replay = Replay(STORED, capacity=100 * ENVS, num_envs=ENVS, batch_size=4, image_keys=IMAGES)
    for part in data.split(25, 1):
        replay.extend(part)
    state, images = replay.state_dict(), data[:, :100].select(*IMAGES).bytes()
    held = sum(x.nbytes for x in (*state["frames"].values(), *state["next_images"]["images"]))
    assert 1.1 * images < held < 1.11 * images
    assert next(replay.sample())["next", *IMAGES[0]].dtype == torch.uint8
