import pytest

from tests.envs.external import family
from tests.run.support import FAMILIES, rows, settings, train
from trl_marl.cli import main
from trl_marl.run import folder

SMALL = [
    *("model=gru", "model.encoder=[]", "model.memory=16", "model.hidden=[]", "preset=none"),
    *("num_envs=16", "algo.steps=6", "algo.lr=0.01", "algo.final_lr=1", "algo.gamma=0.5"),
    *("device=cpu", "threads=1", "compile=false", "eval.final_episodes=64", "eval.interval=1e6"),
]
REPLAY = ["algo.warm_up=192", "algo.buffer_size=2000", "algo.sequence_length=null", "algo.tau=0.1"]
LEARNERS = {
    "happo": ["frames=1900", "algo.chunk_length=3", "algo.minibatches=1", "algo.critic_lr=0.01"],
    "masac": [
        *("frames=1300", *REPLAY, "algo.updates=12", "algo.critic_lr=0.02"),
        *("model.critic_hidden=[64]", "algo.temperature=0.3", "algo.learn_temperature=false"),
    ],
    "qmix": ["frames=1000", *REPLAY, "algo.updates=10"],
}


@pytest.mark.parametrize("algo", LEARNERS)
def test_a_gru_solves_the_env_that_combines_the_traits(algo, tmp_path):
    task = [
        "task=pettingzoo/custom",
        f"task.factory={family.__file__}:combined",
        "task.max_steps=3",
    ]
    assert main(["train", f"algo={algo}", *task, *SMALL, *LEARNERS[algo], f"out={tmp_path}"]) == 0
    assert float(rows(tmp_path)[-1]["eval/return"]) > 0.95  # 0.5 without memory


@pytest.mark.parametrize("learner", FAMILIES)
@pytest.mark.parametrize(
    ("task", "extra"),
    [
        ("pettingzoo/simple_speaker_listener", []),
        ("pettingzoo/simple_tag", []),
        ("pettingzoo/custom", [f"task.factory={family.__file__}:Relay", "task.kwargs.n_agents=1"]),
        ("gymnasium/Foraging-8x8-2p-2f-coop-v3", []),
        ("gymnasium/rware-tiny-2ag-v2", []),
        ("torchrl/custom", ["task.factory=tests.envs.external.test_torchrl:wrapped_relay"]),
    ],
)
@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")
def test_every_family_trains_on_every_library(learner, task, extra, tmp_path):
    last = rows(train(tmp_path, learner, task, 2, [*extra, "task.max_steps=3"]))[-1]
    assert float(last["eval/episode_length"]) == 3
    assert any(value for column, value in last.items() if "loss" in column)


def test_a_worker_that_raises_ends_the_run_with_its_error(tmp_path, capsys):
    extra = [f"task.factory={family.__file__}:Relay", "task.kwargs.fault=raises", "task.workers=1"]
    assert main(["train", *settings(tmp_path, task="pettingzoo/custom", extra=extra)]) == 1
    assert "the simulator lost a wheel" in capsys.readouterr().err
    assert folder.status(tmp_path) == "failed"
