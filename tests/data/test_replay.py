"""Replay against slow loops. Each frame holds its env and time, so a sample tells its origin."""

import io
from collections import Counter
from itertools import takewhile

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close

from tests.modules.support import BIT, one_group
from trl_marl import keys
from trl_marl.data import replay as replay_module
from trl_marl.data.replay import Replay
from trl_marl.errors import UsageError
from trl_marl.losses.base import ReturnLoss
from trl_marl.modules import RewardScaler

ENVS, GAMMA = 3, 0.5
REWARD, DONE = (keys.NEXT, "agents", keys.REWARD), (keys.NEXT, keys.DONE)
TERMINATED = (keys.NEXT, keys.TERMINATED)
STORED = ["place", (keys.NEXT, "place"), REWARD, TERMINATED]


def history(steps, ends=0.25):
    place = torch.cartesian_prod(torch.arange(ENVS), torch.arange(steps)).view(ENVS, steps, 2)
    done = torch.rand(ENVS, steps, 1) < ends
    entries = {"place": place, (keys.NEXT, "place"): place, "unread": place, DONE: done}
    entries |= {
        REWARD: torch.randn(ENVS, steps, 2, 1),
        TERMINATED: done & (place[..., 1:] % 2 == 0),
    }
    return TensorDict(entries, [ENVS, steps])


def empty(rows, **options):
    options = {"batch_size": 60, "gamma": GAMMA} | options
    return Replay(STORED, capacity=rows * ENVS, num_envs=ENVS, **options)


def filled(data, rows, piece=3, **options):
    replay = empty(rows, **options)
    for part in data.split(piece, 1):
        replay.extend(part)
    return replay


def walk(data, env, start, length):
    """The times from ``start`` on, to the episode's end or to the newest step."""
    times = []
    for time in range(start, min(start + length, data.shape[1])):
        times.append(time)
        if data[DONE][env, time]:
            break
    return times


def episode_start(data, env, time):
    while time and not data[DONE][env, time - 1]:
        time -= 1
    return time


@given(st.integers(1, 25), st.integers(4, 9), st.integers(1, 4), st.integers(1, 6))
def test_n_step_transitions(steps, rows, piece, n_step):
    torch.manual_seed(steps)
    data = history(steps)
    replay = filled(data, rows, piece, n_step=n_step, batch_size=25)
    (batch,) = replay.sample()
    assert len(replay) == min(steps, rows) * ENVS and "unread" not in batch
    for sample in batch[:, 0]:
        env, start = sample["place"].tolist()
        times = walk(data, env, start, n_step)
        assert start >= steps - rows
        assert sample[keys.NEXT, "place"].tolist() == [env, times[-1]]
        assert sample[TERMINATED] == data[TERMINATED][env, times[-1]]
        assert sample.get(keys.DISCOUNT, GAMMA) == GAMMA ** len(times)
        assert_close(
            sample[REWARD], sum(GAMMA ** (t - start) * data[REWARD][env, t] for t in times)
        )


@pytest.mark.parametrize(
    ("steps", "ends", "expected"),
    [(3, False, (3, 0.125)), (3, True, (2, 0.25)), (2, False, (2, 0.25))],
)
def test_n_step_known_answers(steps, ends, expected):
    data = history(3, ends=0)
    data[REWARD][:] = torch.tensor([1.0, 2, 4]).view(3, 1, 1)
    data[DONE][:, 1] = ends
    (batch,) = filled(data[:, :steps], 9, n_step=3).sample()
    first = batch[batch["place"][..., 1] == 0][0]
    assert (first[REWARD][0], first[keys.DISCOUNT]) == expected


@given(st.integers(1, 30), st.integers(5, 12), st.integers(1, 5), st.integers(0, 4))
def test_windows_with_burn_in_and_padding(steps, rows, length, burn_in):
    torch.manual_seed(steps)
    data, oldest = history(steps, ends=0.15), max(steps - rows, 0)
    (batch,) = filled(data, rows, sequence_length=length, burn_in=burn_in, batch_size=25).sample()
    assert batch.shape == (25, burn_in + length)
    for window in batch:
        (env, *_), places = window["place"].T.tolist()
        start, valid = places[burn_in], window[keys.VALID].flatten().tolist()
        first, times = episode_start(data, env, start), walk(data, env, start, length)
        assert (window["place"][:, 0] == env).all() and start >= oldest
        assert (start - first) % length == 0
        assert valid == [False] * burn_in + [t < len(times) for t in range(length)]
        # The memory is built from here on: from the last reset, or from the sequence's start.
        resets = window[keys.IS_INIT].flatten().nonzero().flatten().tolist()
        remembered = places[max(resets, default=0) : burn_in + len(times)]
        assert remembered == list(range(max(first, oldest, start - burn_in), times[-1] + 1))


@pytest.mark.parametrize("length", [None, 3])
def test_every_stored_step_is_drawn_equally_often(length, monkeypatch):
    monkeypatch.setattr(replay_module, "FRAMES_PER_GATHER", 30_000)
    replay, counts = filled(history(12), 20, sequence_length=length, batch_size=4000), Counter()
    batches = list(replay.sample(9))
    for batch in batches:
        real = batch.get(keys.VALID, torch.ones_like(batch[DONE]))[..., 0]
        counts.update(map(tuple, batch["place"][real].tolist()))
    assert len(batches) == 9 and len(counts) == 12 * ENVS
    assert max(counts.values()) < 1.3 * min(counts.values())


OPTIONS = [{"n_step": 3}, {"sequence_length": 4, "burn_in": 2}]


def seeded_sample(replay):
    torch.manual_seed(7)
    return [batch.to_dict() for batch in replay.sample(2)]


@pytest.mark.parametrize("storage", ["device", "disk"])
@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("saved_at", [0, 4, 8, 13, 16])
def test_a_restored_replay_goes_on_as_if_never_stopped(saved_at, options, storage):
    data = history(saved_at + 3)

    def new(storage):
        scaler = RewardScaler(one_group(BIT), "standardise")
        return empty(8, storage=storage, reward_scaler=scaler, **options)

    unbroken, saved, restored = new("cpu"), new(storage), new(storage)
    for time in range(saved_at):
        unbroken.extend(data[:, time : time + 1])
        saved.extend(data[:, time : time + 1])
    torch.save(saved.state_dict(), file := io.BytesIO())
    file.seek(0)
    restored.load_state_dict(torch.load(file, weights_only=True))
    for replay in (unbroken, restored):
        replay.extend(data[:, saved_at:])
    assert_close(seeded_sample(restored), seeded_sample(unbroken), atol=0, rtol=0)


@pytest.mark.parametrize("storage", ["device", "disk"])
@pytest.mark.parametrize("options", OPTIONS)
def test_a_cut_is_a_time_limit(options, storage):
    data = history(12, ends=0)
    cut = filled(data[:, :9], 8, storage=storage, **options)
    cut.mark_cut()
    cut.extend(data[:, 9:])
    data[DONE][:, 8] = True
    assert_close(seeded_sample(cut), seeded_sample(filled(data, 8, **options)))


def test_disk_storage_lives_in_its_folder_and_has_no_name_to_leave_behind(tmp_path):
    replay = filled(history(4), 8, storage="disk", folder=tmp_path)
    mapped = [x.path for x in psutil.Process().memory_maps() if x.path.startswith(str(tmp_path))]
    assert len(mapped) == len(list(replay.buffer[:].keys(True, True)))
    assert not list(tmp_path.iterdir())


def test_rewards_are_stored_raw_and_each_step_is_scaled_before_the_sum():
    data, scaler = history(6, ends=0), RewardScaler(one_group(BIT), "standardise")
    data[REWARD] = 4 * data[REWARD] + 3
    replay = filled(data, 8, n_step=2, reward_scaler=scaler)
    *_, batch = replay.sample(3)
    scaled = (data[REWARD] - data[REWARD].mean()) / data[REWARD].std(correction=0)
    scaled[:, :-1] += GAMMA * scaled[:, 1:].clone()
    assert_close(batch[REWARD], scaled[batch["place"].unbind(-1)], atol=1e-3, rtol=1e-3)
    assert_close(replay.buffer[:][REWARD], data[REWARD].transpose(0, 1).flatten(0, 1))


def test_refusals():
    data = history(10)
    for options, message in [
        ({"burn_in": 2}, "needs a sequence_length"),
        ({"sequence_length": 2, "n_step": 2}, "to the loss instead"),
        ({"sequence_length": 9}, "cannot hold 9 steps"),
        ({"piece": 9}, "at most 8"),
    ]:
        with pytest.raises(UsageError, match=message):
            filled(data, 8, **options)
    with pytest.raises(UsageError, match="lacks the keys"):
        filled(data.exclude("place"), 8)
    for options in ({"n_step": 2}, {"reward_scaler": RewardScaler(one_group(BIT))}):
        with pytest.raises(UsageError, match="which the losses do not read"):
            Replay([("next", "agents", "pay")], capacity=9, num_envs=3, batch_size=1, **options)
    with pytest.raises(UsageError, match="empty"):
        next(empty(3).sample())
    with pytest.raises(UsageError, match="holds 24 frames, not 18"):
        filled(data, 6).load_state_dict(filled(data, 8).state_dict())


@given(st.integers(2, 5), st.booleans(), st.integers(0, 99))
def test_a_sum_of_rewards_stops_before_a_living_agent_explores(length, in_windows, seed):
    torch.manual_seed(seed)
    data = history(8, ends=0.1)
    for key, chance in ((keys.EXPLORED, 0.2), (keys.ALIVE, 0.7)):
        data["agents", key] = torch.rand(ENVS, 8, 2, 1) < chance
    explored = (data["agents", keys.EXPLORED] & data["agents", keys.ALIVE]).any(2)
    if in_windows:
        batch = next(filled(data, 8, sequence_length=8).sample())
        loss = ReturnLoss(one_group(BIT), ["agents"], "agent", GAMMA, length)
        found = loss.returns(batch, torch.zeros(60, 8, 2, 1))[batch[keys.VALID][..., 0]]
        places = batch["place"][batch[keys.VALID][..., 0]]
    else:
        batch = next(filled(data, 8, n_step=length).sample())
        found, places = batch[REWARD][:, 0], batch["place"][:, 0]
    for total, (env, start) in zip(found, places.tolist(), strict=True):
        first, *later = walk(data, env, start, length)
        times = [first, *takewhile(lambda time: not explored[env, time], later)]  # noqa: B023
        assert_close(total, sum(GAMMA**i * data[REWARD][env, t] for i, t in enumerate(times)))
