"""An update on two ranks equals one process's update on the joined batch."""

import os
import warnings

import torch
import torch.distributed as dist

from tests.learners.recipes import run_recipe
from tests.run.support import PROCESSES

# Updates that draw no noise, so that the two ways can agree.
WHOLE = "algo.minibatches=1"
CASES = [
    ("mappo", f"{WHOLE} compile=true"),
    ("happo", f"{WHOLE} algo.order=fixed model=gru"),
    ("hatrpo", f"{WHOLE} algo.order=fixed"),
    ("haddpg", "actions=continuous algo.order=fixed compile=true"),
    ("facmac", "actions=continuous"),
    ("mat", f"{WHOLE} algo.width=8 algo.popart=true"),
    ("pqn_vdn", WHOLE),
    ("cw_qmix", ""),
    ("qtran", ""),
    ("qmix", "compile=true model.share_params=false"),
]


def prepare(algo, settings):
    run = run_recipe(algo, f"algo.adam_eps=1e-3 {settings}", iterations=0)
    batch = run.collector.rollout()
    batch["scouts", "alive"][:2] = False  # The ranks' counts of living agents differ.
    return run.learner, batch


def weights_after_update(learner, batch):
    learner.observe(batch)
    learner.update(batch)
    return {key: x for key, x in learner.state_dict().items() if torch.is_tensor(x)}


def update_on_rank(rank, folder):
    warnings.simplefilter("ignore")
    prepared = [prepare(*case) for case in CASES]
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    results = [weights_after_update(learner, batch.chunk(2)[rank]) for learner, batch in prepared]
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()


def test_two_ranks_equal_one_process_on_the_joined_batch(tmp_path):
    ranks = [
        PROCESSES.Process(target=update_on_rank, args=(r, tmp_path), daemon=True) for r in (0, 1)
    ]
    for process in ranks:
        process.start()
    joined = [weights_after_update(*prepare(*case)) for case in CASES]
    for process in ranks:
        process.join(300)
        assert process.exitcode == 0
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, joined, rtol=2e-3, atol=1e-4)
