"""A module of the user's takes the place of one of ours in a shipped recipe, and learns."""

from unittest import mock

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import nn
from torchrl.modules import MultiAgentMLP, QMixer, recurrent_mode

from tests.learners.support import moved, train, weights
from trl_marl import build, keys
from trl_marl.functional.relaxations import straight_through
from trl_marl.modules import (
    CategoricalHead,
    GradientEstimator,
    GreedyHead,
    KeyedCritic,
    Policy,
    TeamPolicy,
)

OBSERVATION = ("agents", keys.OBSERVATION)


def solve_with(builder, part, algo, game="match", *overrides, **settings):
    quick = {"actions": "discrete", "num_envs": 32, "iterations": 10, "updates": 12, "steps": 4}
    with mock.patch.object(build, builder, part):
        trial = train(algo, game, *overrides, **quick | settings)
    assert trial.score() > 0.9
    return trial


def mlp(inputs, outputs, centralised=False, share=False):
    layers = {"depth": 1, "num_cells": 48, "activation_class": nn.ReLU}
    return MultiAgentMLP(inputs, outputs, 2, centralized=centralised, share_params=share, **layers)


@pytest.mark.parametrize(
    ("algo", "head"), [("happo", CategoricalHead), ("hatrpo", CategoricalHead), ("vdn", GreedyHead)]
)
def test_torchrls_mlp_as_the_actor(algo, head):
    def policy(config, roster):
        actor = TensorDictModule(mlp(3, 3), [OBSERVATION], [("agents", *head.reads)])
        return TeamPolicy([Policy(actor, head(roster["agents"]))])

    trial = solve_with("policy", policy, algo)
    assert trial.policy["agents"].copies == 2 and trial.policy.describe() is None


class Elman(TensorDictModuleBase):
    def __init__(self, written):
        super().__init__()
        self.cell, self.output = nn.Linear(3 + 8, 8), nn.Linear(8, 2)
        self.in_keys = [OBSERVATION, ("agents", keys.MEMORY), keys.IS_INIT]
        self.out_keys = [("agents", written), (keys.NEXT, "agents", keys.MEMORY)]

    def remember(self, step, memory):
        memory = memory * ~step[keys.IS_INIT][..., None]
        return self.cell(torch.cat([step[OBSERVATION], memory], -1)).tanh()

    def forward(self, data):
        memory = data["agents", keys.MEMORY]
        if recurrent_mode():
            memories = [memory[:, 0]]
            for step in data.unbind(1):
                memories.append(self.remember(step, memories[-1]))
            memory = torch.stack(memories[1:], 1)
        else:
            memory = self.remember(data, memory)
        return data.set(self.out_keys[0], self.output(memory)).set(self.out_keys[1], memory)


@pytest.mark.parametrize(("algo", "head"), [("mappo", CategoricalHead), ("iql", GreedyHead)])
def test_a_recurrent_actor(algo, head):
    def policy(config, roster):
        return TeamPolicy([Policy(Elman(*head.reads), head(roster["agents"]), memory=8)])

    options = {"memory": 8, "sequence_length": 2, "chunk_length": 2, "lr": 0.03}
    solve_with("policy", policy, algo, "memory", "task.kwargs.delay=1", **options)


def test_a_value_critic():
    critic = TensorDictModule(mlp(3, 1, True), [OBSERVATION], [("agents", keys.VALUE)])
    start = weights(critic)
    solve_with("value_critics", lambda *_: [critic], "mappo")
    assert moved(critic, start, 0) and moved(critic, start, 1)


@pytest.mark.parametrize(("algo", "payoff"), [("maddpg", "agent"), ("haddpg", "team")])
def test_an_action_value_critic(algo, payoff):
    network = mlp(3 + 3, 1, centralised=True, share=payoff == "team")
    inputs = [OBSERVATION, ("agents", keys.ENCODED_ACTION)]
    module = TensorDictModule(network, inputs, [("agents", keys.Q_VALUE)])

    def critics(config, roster, policy):
        return [KeyedCritic(module, roster, ["agents"], payoff)]

    solve_with("q_critics", critics, algo, estimator="exact", lr=0.005, critic_lr=0.02)


def test_torchrls_mixer():
    inputs = [keys.UTILITIES, keys.MIXER_STATE]
    mixer = TensorDictModule(QMixer((6,), 8, 2, "cpu"), inputs, [keys.TEAM_VALUE])
    start = weights(mixer)
    solve_with("mixers", lambda *_: {("agents",): mixer}, "qmix")
    assert moved(mixer, start)


class PlainStraightThrough(GradientEstimator):
    calls = steps = 0

    def step(self):
        self.steps += 1

    def forward(self, logits):
        self.calls += 1
        draw = torch.distributions.OneHotCategorical(logits=logits).sample()
        return straight_through(draw, logits.softmax(-1))


def test_an_estimator():
    estimator = PlainStraightThrough()
    solve_with("estimator", lambda _: estimator, "maddpg", lr=0.003, policy_delay=1)
    assert estimator.calls == estimator.steps == 120
