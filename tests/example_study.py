"""Take ``examples/attention_ppo.py`` through every command. ``test_wheel.py`` runs this script."""

import contextlib
import io
import json
import multiprocessing
import os
import signal
from pathlib import Path

import onnxruntime
import torch

import trl_marl
from trl_marl.cli import main
from trl_marl.errors import UsageError
from trl_marl.experiments import load_runs

SMALL = "--config-dir examples/conf task=vmas/navigation task.max_steps=10 task.compile=false"
SMALL += " preset=none num_envs=4 algo.steps=10 frames=240 eval.final_episodes=4 threads=1"
OURS = f"{SMALL} algo=attention_ppo compile=true checkpoint.interval=0"


def command(text):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(text.split()) == 0, text
    return printed.getvalue()


def stored_weights(run):
    return torch.load(Path(run, "policy.pt"), weights_only=True)["weights"]


def same_weights(left, right):
    left, right = stored_weights(left), stored_weights(right)
    return left.keys() == right.keys() and all(torch.equal(left[k], right[k]) for k in left)


def train_until_killed():
    def kill(row):
        if row["frames"] == 160:
            os.kill(os.getpid(), signal.SIGKILL)

    trl_marl.train([*OURS.split(), "out=killed"], kill)


def study():
    assert Path(trl_marl.__file__).parent.parent.name == "installed"
    command(f"sweep {SMALL} algo=attention_ppo,mappo,qmix out=study --workers 1")
    command(
        f"sweep {SMALL} algo=attention_ppo options.smoothness=100 out=study/smoother --workers 1"
    )
    page = Path(command("report study").strip()).read_text()
    assert len(load_runs("study")) == 4
    assert all(name in page for name in ("attention_ppo", "mappo", "qmix", "smoothness=100"))

    command(f"train {OURS} out=whole")
    assert "agents/loss_smooth" in Path("whole/metrics.csv").read_text()
    command(f"train {OURS} options.smoothness=0 out=rough")
    assert not same_weights("whole", "rough")
    process = multiprocessing.get_context("fork").Process(target=train_until_killed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and not same_weights("whole", "killed")
    command("resume killed")
    assert same_weights("whole", "killed")

    result = json.loads(command("evaluate whole --episodes 4 --json"))
    assert abs(result["return"] - load_runs("whole")[0].returns[-1]) < 1e-4
    command("render whole --out whole.gif")
    assert Path("whole.gif").read_bytes().startswith(b"GIF")

    try:
        trl_marl.load_policy("whole")
        raise AssertionError("The user's file was imported without trust.")
    except UsageError as error:
        assert "attention_ppo.py" in str(error) and "trust=True" in str(error)
    policy = trl_marl.load_policy("whole", trust=True)
    steps = trl_marl.make_env("vmas/navigation", num_envs=5, compile=False).rollout(1, policy)[:, 0]
    command("export whole --format onnx")
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession("whole/export/agents.onnx")
    (action,) = session.run(None, {"observation": steps["agents", "observation"].numpy()})
    assert torch.allclose(torch.from_numpy(action), steps["agents", "action"], atol=1e-4)

    command(f"train {OURS} init_from=whole seed=1 frames=40 algo.lr=1e-9 out=continued")
    before, after = stored_weights("whole"), stored_weights("continued")
    assert all(torch.allclose(before[k], after[k], atol=1e-6) for k in before if "replicas" in k)


if __name__ == "__main__":
    study()
