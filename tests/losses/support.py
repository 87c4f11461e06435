"""Actors of free parameters and critics of a formula, for problems with exact answers."""

import torch
from tensordict.nn import TensorDictModule
from torch import nn

from tests.modules.support import sequences
from trl_marl import keys
from trl_marl.learners import Descent
from trl_marl.modules import DeterministicHead, KeyedCritic, Policy

FROZEN = Descent(0.0, rule="sgd")


def sgd(lr):
    return Descent(lr, rule="sgd")


class Free(nn.Module):
    """Ignores the observation, and returns ``function`` of its weights, ``[agents, k]``."""

    def __init__(self, start, function=lambda x: x, share_params=False):
        super().__init__()
        self.weight = nn.Parameter(torch.as_tensor(start, dtype=torch.float32))
        self.function, self.share_params = function, share_params

    def forward(self, observation):
        return self.function(self.weight.expand(*observation.shape[:-1], -1))


def free_module(group, written, *args, **kwargs):
    out_keys = [(group.name, key) for key in written]
    return TensorDictModule(Free(*args, **kwargs), [(group.name, keys.OBSERVATION)], out_keys)


def free_policy(head, *args, **kwargs):
    return Policy(free_module(head.group, head.reads, *args, **kwargs), head)


def free_actions(group, start, **kwargs):
    """A deterministic policy whose weights are its actions."""
    return free_policy(DeterministicHead(group), start, torch.atanh, **kwargs)


def free(policy):
    return policy.actor.module.weight


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.bias = function, nn.Parameter(torch.zeros(()))

    def forward(self, *actions):
        value = self.function(torch.cat(actions, -2)) + self.bias
        return value.expand(*actions[0].shape[:-1], -1)


def formula_critic(roster, function, payoff="team", twins=1):
    """``function`` maps all encoded actions, ``[..., N, W]``, to ``[..., 1 or N, twins]``."""
    actions, value = [(g, keys.ENCODED_ACTION) for g in roster], (next(iter(roster)), keys.Q_VALUE)
    module = TensorDictModule(Formula(function), actions, [value])
    return KeyedCritic(module, roster, list(roster), payoff, twins)


def steps(roster, count, reward=0.0, terminated=True):
    """``count`` transitions with one reward, a number or one for each, for all agents."""
    data = sequences(roster, count, 1)
    data[keys.NEXT, keys.DONE].fill_(terminated)
    data[keys.NEXT, keys.TERMINATED].fill_(terminated)
    for name in roster:
        data[keys.NEXT, name, keys.REWARD][:] = torch.as_tensor(reward).view(-1, 1, 1, 1)
    return data


def total(outputs):
    return sum(value for name, value in outputs.items() if name.startswith("loss"))


def gradients(scalar, module):
    weights = [p for p in module.parameters() if p.requires_grad]
    return torch.autograd.grad(scalar, weights, materialize_grads=True, retain_graph=True)
