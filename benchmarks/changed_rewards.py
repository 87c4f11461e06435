"""Stock VMAS scenarios with episodes of fixed length, whose rewards can be scaled, shifted or late.

trl-marl train algo=masac task=vmas/custom task.scenario=benchmarks/changed_rewards.py:Sampling
"""

import torch
from vmas.scenarios import navigation, sampling
from vmas.scenarios.mpe import simple_spread


class Changed:
    """Pays `scale` times the mean of the last `spread` rewards, plus `offset`."""

    def make_world(self, batch_dim, device, scale=1.0, offset=0.0, spread=1, **kwargs):
        world = super().make_world(batch_dim, device, **kwargs)
        self.scale, self.offset = scale, offset
        for agent in world.agents:
            agent.earned = torch.zeros(batch_dim, spread, device=device)
        return world

    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        for agent in self.world.agents:
            agent.earned[slice(None) if env_index is None else env_index] = 0

    def reward(self, agent):
        agent.earned = torch.cat([agent.earned[:, 1:], super().reward(agent)[:, None]], 1)
        return self.scale * agent.earned.mean(1) + self.offset

    def done(self):
        return torch.zeros(self.world.batch_dim, dtype=torch.bool, device=self.world.device)


class Sampling(Changed, sampling.Scenario):
    """Rewards are positive, and come some steps after the action that earns them."""


class Spread(Changed, simple_spread.Scenario):
    """Rewards are negative, and follow from the state."""


class Navigation(Changed, navigation.Scenario):
    """Progress is paid, so a late reward is not seen in the state."""
