"""Untrained policies whose actions depend strongly on every input."""

import torch

from trl_marl.modules import (
    Actor,
    Architecture,
    GaussianHead,
    GreedyHead,
    Policy,
    TeamPolicy,
)

RECURRENT = Architecture(
    hidden=(8,),
    memory=8,
    previous_action=True,
    normalise_observations=True,
    agent_ids=True,
    share_params=False,
)


def lively_policy(env, architecture=RECURRENT):
    policies = []
    for group in env.groups.values():
        output, head = (
            ("gaussian", GaussianHead) if group.action.continuous else ("values", GreedyHead)
        )
        actor = Actor(group, output, architecture)
        for tensor in actor.state_dict().values():
            tensor.copy_(torch.randn_like(tensor) * 0.5)
        if actor.normaliser is not None:
            actor.normaliser.variance.abs_().add_(0.1)
        policies.append(Policy(actor, head(group)))
    return TeamPolicy(policies, explores=False).requires_grad_(False)
