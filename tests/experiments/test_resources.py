import pytest

from trl_marl.config import Config
from trl_marl.config.task import TaskConfig
from trl_marl.errors import UsageError
from trl_marl.experiments.resources import allot


def share(device="auto", threads="auto", **options):
    config = Config(algo=None, task=TaskConfig(), device=device, threads=threads)
    defaults = {"workers": None, "cpus": None, "gpus": None, "cores": 8, "gpu_names": []}
    return allot([config], **defaults | options), config


@pytest.mark.parametrize(
    ("options", "workers", "threads"),
    [
        ({}, 8, 1),
        ({"threads": 3}, 2, 3),
        ({"cpus": 4}, 2, 4),
        ({"cpus": 16}, 1, 16),
        ({"workers": 3}, 3, 1),
        ({"device": "cpu", "gpu_names": ["0"]}, 8, 1),
        ({"gpus": 0, "gpu_names": ["0"]}, 8, 1),
    ],
)
def test_runs_fill_the_cores(options, workers, threads):
    resources, config = share(**options)
    assert (resources.slots, config.threads, config.device) == ([{}] * workers, threads, "cpu")


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "57"), ({"gpus": 0.5}, "5757"), ({"workers": 3}, "575"), ({"gpus": 0.1}, "57" * 4)],
)
def test_runs_are_spread_over_the_visible_gpus(options, expected):
    resources, config = share(gpu_names=["5", "7"], **options)
    assert "".join(slot["CUDA_VISIBLE_DEVICES"] for slot in resources.slots) == expected
    assert config.device == "cuda"


def test_a_cluster_is_asked_for_gpus_only_on_request():
    assert share(gpu_names=None)[0].gpus == 0
    assert share(gpu_names=None, device="cuda")[0].gpus == 1
    assert share(gpu_names=None, gpus=0.5)[1].device == "cuda"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "--workers must"),
        ({"cpus": -1}, "--cpus-per-run must"),
        ({"gpus": float("nan")}, "from 0 to 1"),
        ({"device": "cuda"}, "no GPU"),
        ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
        ({"device": "cuda", "gpus": 0}, "above 0"),
        ({"device": "cpu", "gpus": 1}, "would not use"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        share(**options)
