"""A user's loss finds the env's info in its minibatches, from a rollout and from replay."""

import importlib

import pytest
import torch

from tests.envs.external import idioms
from tests.run.support import settings
from trl_marl import build
from trl_marl.config import load_config

CLOCK, LATE = (("next", "tank", "info", name) for name in ("clock", "late"))
HAS_LATE = ("next", "tank", "has_info", "late")
SEEN = ("next", "tank", "observation")


def reading_info(loss, minibatches):
    class Reader(type(loss)):
        @property
        def in_keys(self):
            return [*super().in_keys, CLOCK, LATE, HAS_LATE, SEEN]

        def forward(self, data, *args, **kwargs):
            minibatches.append(data.select(CLOCK, LATE, HAS_LATE, SEEN).reshape(-1))
            return super().forward(data, *args, **kwargs)

    loss.__class__ = Reader
    return loss


@pytest.mark.parametrize(
    ("family", "builder"),
    [("on_policy", "value_losses"), ("off_policy", "critic_losses"), ("q_learning", "q_losses")],
)
def test_a_loss_reads_info_and_a_declared_late_key(family, builder, tmp_path, monkeypatch):
    minibatches, make_losses, make_task = [], getattr(build, builder), build.task

    def task(config):
        env, roster = make_task(config)
        env.declare_info("tank", "late")
        return env, roster

    def losses(*args):
        return [reading_info(loss, minibatches) for loss in make_losses(*args)]

    monkeypatch.setattr(build, "task", task)
    monkeypatch.setattr(build, builder, losses)
    extra = [f"task.factory={idioms.__file__}:Reporter", "task.kwargs.late=3"]
    config = load_config(settings(tmp_path, family, "pettingzoo/custom", 5, extra))
    importlib.import_module(f"trl_marl.recipes.{family}").train(config)

    data = torch.cat(minibatches)
    assert torch.equal(data[CLOCK], data[SEEN])  # The env reports the time that it shows.
    assert torch.equal(data[LATE], 7.0 * data[HAS_LATE])
    assert not minibatches[0][HAS_LATE].any()
    assert data[HAS_LATE].any()
