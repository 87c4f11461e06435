"""A recipe that builds its own actor, in the way that ``options.actor`` names."""

import torch
from tensordict.nn import TensorDictModule
from torchrl.modules import MultiAgentMLP

from trl_marl import build, modules
from trl_marl.learners import QLearner


class Subclass(modules.Actor):
    pass


def actor_for(group, kind):
    if kind == "subclass":
        return Subclass(group, "values", modules.Architecture(normalise_observations=True))
    sizes = (group.observation_size, group.action.width)
    network = torch.nn.Sequential(torch.nn.Linear(*sizes), torch.nn.Dropout(0.0))
    if kind == "torchrl":
        network = MultiAgentMLP(*sizes, group.size, centralized=False, share_params=False, depth=1)
    return TensorDictModule(network, [(group.name, "observation")], [(group.name, "action_value")])


def train(config):
    env, roster = build.task(config)
    policy = modules.TeamPolicy(
        modules.Policy(actor_for(group, config.options["actor"]), modules.GreedyHead(group))
        for group in roster.values()
    )
    losses = build.q_losses(
        config, roster, policy, build.mixers(config, roster, policy, None), None
    )
    learner = QLearner(losses, descent=build.descent(config, config.algo.lr))
    collector = build.collector(config, env, policy)
    with build.run(config, policy=policy, collector=collector, learner=learner) as run:
        for batch in run:
            learner.observe(batch)
            run.log(learner.update(batch))
