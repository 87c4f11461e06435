import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.data.test_replay import DONE, ENVS, empty, episode_start, filled, history
from tests.learners.support import GRU, train, weights
from tests.losses.support import free_policy, steps
from tests.modules.support import BIT, one_group
from trl_marl import keys
from trl_marl.data import Priorities
from trl_marl.errors import UsageError
from trl_marl.functional.priorities import window_priority
from trl_marl.losses import QLoss
from trl_marl.modules import GreedyHead

CPU, SLOTS = torch.device("cpu"), torch.tensor([0, 31, 32, 99])


def four_items(alpha, beta):
    priorities = Priorities(alpha, (beta, beta))
    priorities.allocate(100, 1, CPU, CPU)
    priorities.update(SLOTS, torch.tensor([1.0, 2, 3, 4]))
    slots, weights = priorities.draw(1, 200_000)
    assert torch.isin(slots, SLOTS).all()
    return torch.searchsorted(SLOTS, slots), weights


@pytest.mark.parametrize(
    ("alpha", "chances", "weights"),
    [
        (0.6, [0.14823, 0.22467, 0.28655, 0.34054], [1, 0.84675, 0.76823, 0.71698]),
        (0.0, [0.25] * 4, [1] * 4),
    ],
)
def test_chances_and_weights(alpha, chances, weights):
    items, found = four_items(alpha, 0.4)
    assert (items.bincount() / len(items)).tolist() == pytest.approx(chances, abs=0.004)
    assert_close(found, torch.tensor(weights).float()[items], atol=1e-5, rtol=0)


def test_full_weights_undo_the_bias():
    items, weights = four_items(1.0, 1.0)
    assert (items + 1.0).mean().item() == pytest.approx(3, abs=0.01)
    assert ((items + 1) * weights).sum() / weights.sum() == pytest.approx(2.5, abs=0.01)


def test_a_windows_priority_leaves_out_padding_and_the_dead():
    errors = torch.tensor([[[1.0, 1], [2, 77], [2, 4], [77, 77]]])
    assert window_priority(errors, errors != 77).item() == pytest.approx(2.9)


def test_new_items_get_the_largest_priority_and_one_drawn_twice_its_larger_error():
    replay = filled(history(3), 3, priorities=(priorities := Priorities(1.0)))
    assert priorities.mass[:10].tolist() == [1] * 9 + [0]
    priorities.update(torch.tensor([4, 0, 4, 5, 5]), torch.tensor([0.5, 7, 0.25, 2, 3]))
    priorities.update(torch.tensor([0]), torch.tensor([0.0]))
    replay.extend(history(1))
    assert priorities.mass[:9].tolist() == pytest.approx([7, 7, 7, 1, 0.5, 3, 1, 1, 1], abs=1e-5)


@given(st.integers(1, 20), st.integers(1, 4), st.integers(1, 5), st.integers(0, 99))
def test_only_whole_windows_that_are_still_stored_can_be_drawn(count, length, piece, seed):
    torch.manual_seed(seed)
    data, rows, priorities = history(count), 8, Priorities()
    replay = filled(data, rows, piece, sequence_length=length, priorities=priorities)
    expected = {
        (env, time)
        for env in range(ENVS)
        for time in range(max(count - rows, 0), count)
        if (time - episode_start(data, env, time)) % length == 0
        and (time + length <= count or data[DONE][env, time:].any())
    }
    places = replay.buffer[:]["place"][priorities.mass[: len(replay)] > 0]
    assert set(map(tuple, places.tolist())) == expected
    batch = next(replay.sample(), None)
    assert (batch is None) == (not expected)
    if expected:
        assert set(map(tuple, batch["place"][:, 0].tolist())) <= expected


def test_a_weight_scales_its_squared_error_and_not_the_count():
    roster = one_group(BIT, 1)
    loss = QLoss([free_policy(GreedyHead(roster["agents"]), [[0.0, 0.0]])], roster)
    data = steps(roster, 2, [1.0, 2.0]).set(keys.IMPORTANCE, torch.tensor([1, 0.5]).view(2, 1, 1))
    assert loss(data)["loss_q"].item() == 1.5


def test_draws_whose_errors_nobody_reports_are_refused():
    with pytest.raises(UsageError, match="got no errors"):
        list(filled(history(3), 3, priorities=Priorities()).sample(2))
    with pytest.raises(UsageError, match="only one"):
        empty(3, priorities=Priorities(), sampler=object())


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("algo", ["iql", "qtran", "matd3", "hasac"])
def test_learners_report_their_errors_compiled_and_not(algo, recurrent):
    settings = {"prioritised": True, "num_envs": 4, "updates": 4, "batch_size": 8, "adam_eps": 1e-3}
    settings |= GRU | {"batch_sequences": 4, "burn_in": 1} if recurrent else {"n_step": 2}
    events = []

    def watch(trial):
        trial.learner.add_hook("step", lambda event: events.append(event))

    eager = train(algo, before=watch, **settings, priority_period=1, iterations=2)
    last = [event for event in events if "td_error" in event.outputs][-2:]  # one for each group
    alive = [x.batch[keys.VALID][..., None] if recurrent else True for x in last]
    if algo in ("iql", "matd3"):
        alive = [valid & x.batch[x.group, keys.ALIVE] for valid, x in zip(alive, last, strict=True)]
    errors = [x.outputs["td_error"] for x in last]
    counted = [
        (torch.ones_like(x).bool() & y).flatten(2) for x, y in zip(errors, alive, strict=True)
    ]
    expected = window_priority(
        torch.cat([x.abs().flatten(2) for x in errors], 2), torch.cat(counted, 2)
    )
    assert_close(eager.replay.priorities.reported[: len(expected)], expected)
    assert last[0].batch[keys.IMPORTANCE].min() < 1 == last[0].batch[keys.IMPORTANCE].max()

    eager, compiled = (train(algo, compile=x, iterations=2, **settings) for x in (False, True))
    assert compiled.learner.compiled and any(step.graphs for step in compiled.learner._steps)
    assert_close(*(x.replay.priorities.mass for x in (compiled, eager)), atol=1e-3, rtol=1e-3)
    assert_close(weights(compiled.learner), weights(eager.learner), atol=1e-3, rtol=1e-3)
