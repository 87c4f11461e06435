"""What only a real GPU can show: every algorithm, network and option, with its libraries."""

import pytest
import torch

import trl_marl
from tests.cuda.conftest import needs_gpu
from tests.learners.test_compiled import CASES, assert_same_run
from trl_marl.config import groups

pytestmark = needs_gpu

MODELS = ["attention", "commnet", "deepsets", "gnn", "gru", "lstm", "tarmac"]
OPTIONS = [
    ("qmix", "algo.prioritised=true"),
    ("masac", "algo.prioritised=true model=gru"),
    ("mappo", "algo.popart=true"),
    ("mappo", "model=cnn task=game/picture"),
]


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        *((algo, "") for algo in groups.names("algo")),
        *(("mappo", f"model={model} task=game/match") for model in MODELS),
        *CASES,
        *OPTIONS,
    ],
)
def test_the_graphed_update_equals_the_eager_one(algo, settings):
    assert_same_run(algo, f"{settings} device=cuda")


def test_jaxmarl_plays_on_the_gpu_as_on_the_cpu():
    played = []
    for device in ("cpu", "cuda"):
        env = trl_marl.make_env("jaxmarl/mpe_simple_spread", num_envs=5, seed=1, device=device)

        def act(step, env=env):
            for name in env.groups:
                step[name, "action"] = (step[name, "observation"][..., 2] > 0).long() + 1
            return step

        played.append(env.rollout(40, act, break_when_any_done=False, trust_policy=True))
    assert env.place.platform == "gpu" and played[1]["next", "done"].any()
    torch.testing.assert_close(played[1].cpu().to_dict(), played[0].to_dict(), atol=1e-3, rtol=0)
