"""A method of one's own: agents that attend to each other, and a loss for a smooth policy.

trl-marl train --config-dir examples/conf algo=attention_ppo task=vmas/navigation
"""

from functools import partial

import torch
from torch import nn

from trl_marl import build, learners, losses


class TeamAttention(nn.Module):
    """From [batch, agents, inputs] to [batch, agents, outputs]. Each agent reads all the others."""

    def __init__(self, inputs, outputs, agents, width=64, heads=2):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(inputs, width), nn.ReLU())
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.head = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, outputs))

    def forward(self, x):
        own = self.encoder(x)
        heard, _ = self.attention(own, own, own)
        return self.head(torch.cat([own, heard], -1))


class SmoothLoss(losses.PolicyGradientLoss):
    """PPO's loss, plus the KL divergence by which a little noise on the observation moves it."""

    def __init__(self, policy, smoothness, **settings):
        super().__init__(policy, **settings)
        self.smoothness = learners.Coefficient(0.0, smoothness)  # It rises over the run.

    def forward(self, data, agents=None):
        terms = super().forward(data, agents)
        key = (self.group.name, "observation")
        noisy = data.copy().set(key, data[key] + 0.02 * torch.randn_like(data[key]))
        kl = self.distribution(data, agents).kl(self.distribution(noisy, agents))
        terms["loss_smooth"] = self.smoothness() * self.masked_mean(kl, data, agents)
        return terms


def train(config):
    algo, loss = config.algo, partial(SmoothLoss, smoothness=config.options["smoothness"])
    env, roster = build.task(config)
    policy = build.policy(config, roster)
    learner = learners.OnPolicyLearner(
        build.policy_gradient_losses(config, policy, loss),
        build.value_losses(config, roster, build.value_critics(config, roster, policy)),
        actor=build.actor_step(config),
        critic=build.descent(config, algo.critic_lr),
        epochs=algo.epochs,
        minibatches=algo.minibatches,
        compile=config.compile is True,
    )
    collector = build.collector(config, env, policy)
    with build.run(config, policy=policy, collector=collector, learner=learner) as run:
        for batch in run:
            learner.set_progress(run.progress)
            run.log(learner.update(batch))
