"""What is particular to a step that is replayed as a CUDA graph."""

import pytest
import torch

from tests.cuda import standin
from tests.learners.recipes import run_recipe
from trl_marl.cuda import graphs
from trl_marl.errors import UsageError
from trl_marl.learners.capture.graphed import Graphed

CALLS = []


@torch.library.custom_op("test_cuda::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(1)
    return x * x.sum().item()


def test_a_custom_operator_cuts_the_graph_and_runs_at_every_call(device):
    graph = Graphed(lambda x: [counted(x + 1) - 1], [torch.zeros(2, device=device)])
    CALLS.clear()
    results = [graph(torch.tensor([x, 0.0], device=device))[0].tolist() for x in (1.0, 2.0)]
    assert results == [[5, 2], [11, 3]] and len(CALLS) == 2 and not graph.is_one_graph


def test_a_long_sum_is_split_and_keeps_its_value(device):
    x, y = torch.randn(2, 3, 4096, device=device), torch.randn(2, 4096, 5, device=device)
    graph = Graphed(lambda x, y: [x @ y], [x, y])
    assert torch.ops.aten.sum.dim_IntList in [call.op for call in graph._calls]
    torch.testing.assert_close(graph(x, y)[0], x @ y, atol=1e-3, rtol=1e-4)


def test_repeats_draw_anew_and_build_on_each_other(device):
    total, steps = torch.zeros(2, device=device), torch.arange(6.0, device=device).view(3, 2)
    graph = Graphed(lambda x, gain: [total.add_(gain * x) + 0, torch.rand_like(x)], [*steps[:2]])
    assert not total.any()
    totals, draws = graph.repeat(3, [steps, torch.full_like(total, 2)], [True, False])
    assert torch.equal(totals, 2 * steps.cumsum(0)) and len(draws.unique()) == 6


def test_a_graph_that_fails_its_check_is_not_used(cuda_route, monkeypatch, caplog):
    class Twice(standin.Captures):
        def add(self, function):
            replay = super().add(function)
            return lambda: (replay(), replay())

    expected = run_recipe("qmix", "compile=false").metrics
    monkeypatch.setattr(graphs, "Captures", Twice)
    with pytest.raises(UsageError, match="cannot be compiled"):
        run_recipe("qmix", "compile=true")
    monkeypatch.setattr("trl_marl.data.rollouts._steps_as_a_team_env", lambda env: False)
    caplog.clear()
    torch.testing.assert_close(run_recipe("qmix", "compile=auto").metrics, expected)
    assert caplog.text.count("The update is not compiled") == 1
