"""The stand-in must fail where a GPU would, or the tests that use it show nothing."""

import pytest
import torch

from tests.cuda.standin import Captures, GraphError


def test_a_capture_does_no_work_and_a_replay_runs_no_python():
    x, calls = torch.zeros(3), []
    replay = Captures(None, []).add(lambda: calls.append(x.add_(torch.rand(3) + 1)))
    assert not x.any()
    replay(), replay()
    torch.manual_seed(0)
    assert torch.equal(x, torch.rand(3) + 1 + (torch.rand(3) + 1)) and len(calls) == 1


def test_memory_that_has_moved_is_an_error():
    held = {"x": torch.zeros(3)}
    replay = Captures(None, []).add(lambda: held["x"].add_(1))
    held["x"] = held["x"].clone()
    with pytest.raises(GraphError, match="freed"):
        replay()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: bool(x.any()), "host reads"),
        (lambda x: x.tolist(), "host reads"),
        (lambda x: x[x > 0], "host reads"),
        (lambda x: x + torch.tensor([1.0, 2.0, 3.0]), "host's memory"),
        (lambda x: x.uniform_(generator=torch.Generator()), "not registered"),
    ],
)
def test_what_a_capture_cannot_hold_is_an_error(function, message):
    x = torch.ones(3)
    with pytest.raises(GraphError, match=message):
        Captures(None, []).add(lambda: function(x))
