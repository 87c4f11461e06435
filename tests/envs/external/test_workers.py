import gc
import subprocess
import sys

import pytest
import torch

from tests.envs.external import family
from trl_marl.envs.external import make_external_env
from trl_marl.errors import RunError, UsageError


def relay(workers, num_envs=3, **kwargs):
    factory = f"{family.__file__}:Relay"
    return make_external_env(
        "pettingzoo", "custom", factory=factory, num_envs=num_envs, workers=workers, kwargs=kwargs
    )


def test_workers_give_the_same_data_as_one_process_and_stop_with_the_env():
    runs = []
    for workers in (0, 2):
        env = relay(workers, unlike=True, dicts=True, state=True, leaves=True)
        torch.manual_seed(0)
        runs.append(env.rollout(8, break_when_any_done=False))
        assert env.draw(2).shape == (17, 23, 3)
    assert (runs[0] == runs[1]).all()
    env.close()
    assert [worker.process.returncode for worker in env.batch.workers] == [0, 0]


def test_a_forgotten_env_stops_its_worker():
    process = relay(workers=1).batch.workers[0].process
    gc.collect()
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raises", "(?s)worker of envs 0 to 0 raised.*in misbehave.*lost a wheel"),
        ("dies", "worker of envs 0 to 0 was killed by signal 9"),
        ("shape", "At step 2 of env 0, 'observation.cue' of agent 'runner_1' has shape"),
    ],
)
def test_a_failing_worker_ends_the_rollout_with_its_own_error(fault, message):
    env = relay(workers=2, dicts=True, fault=fault)
    with pytest.raises(RunError, match=message):
        env.rollout(3)
    assert all(worker.process.returncode is not None for worker in env.batch.workers)


def test_a_worker_killed_between_steps_is_reported():
    env = relay(workers=2)
    data = env.reset()
    env.batch.workers[1].process.kill()
    with pytest.raises(RunError, match="worker of envs 1 to 2 was killed"):
        env.rand_step(data)


def test_a_mistake_in_a_worker_is_still_a_usage_error():
    with pytest.raises(UsageError, match="Did you mean 'unlike'"):
        relay(workers=1, unlik=True)


def test_workers_do_not_import_torch():
    modules = "trl_marl.envs.external.parallel, trl_marl.envs.external.tuples"
    program = f"import sys, {modules}; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)
