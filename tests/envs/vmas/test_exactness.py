"""Two places where a kernel must ask the host to give VMAS's answer: far pairs, and ties."""

import pytest
import torch

from tests.envs.vmas.helpers import assert_follows, raw_env
from trl_marl.envs.vmas import make_vmas_env

# The agents start 0.05 from touching: near enough for the penalty, too far for world.collides.
NEAR_MISS = """
apart = 0.25 / 2**0.5
def reward(self, agent):
    a, b = self.world.agents
    pay, near = torch.zeros(self.world.batch_dim), self.world.get_distance(a, b) < 0.1
    {}
    return pay
"""


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize(
    "penalty",
    ["if self.world.collides(a, b): pay[near] -= 1", "if self.world.collides(a, b): pay = pay - 1"],
)
def test_a_penalty_behind_collides_pays_as_in_vmas(scenario, penalty, num_envs):
    path = scenario(NEAR_MISS.format(penalty))
    env = make_vmas_env(path, num_envs=num_envs, max_steps=9, kwargs={"spread": 0})
    assert "compiled whole" in env.route and "differ" not in env.route
    outcomes = assert_follows(env, raw_env(path, num_envs, 9, spread=0), steps=60)
    rewards = torch.stack([outcome["agents", "reward"] for outcome in outcomes])
    assert rewards[1].max() == 0 and rewards.min() == -1


def test_a_use_of_collides_that_cannot_be_switched_off_is_declared(scenario):
    path = scenario(NEAR_MISS.format("pay += 2 if self.world.collides(a, b) else 3"))
    route = make_vmas_env(path, num_envs=2).route
    assert "rewards can differ from VMAS's" in route and "task.compile=false" in route


@pytest.mark.parametrize(
    "order",
    [
        "x.topk(3).indices",
        "x.topk(3, largest=False).indices",
        "x.argsort(1)[:, :3]",
        "x.sort(1, descending=True).indices[:, :3]",
        "torch.stack([x.argmax(1), x.argmin(1), x.min(1).indices], 1)",
    ],
)
def test_ties_break_as_in_torch(scenario, order):
    path = scenario(f"""
        def observation(self, agent):
            x = (agent.state.pos[:, :1] * torch.linspace(-1, 2, 7)).round().abs()
            return {order}.float()
    """)
    env = make_vmas_env(path, num_envs=9, max_steps=4, resets="vmas")
    assert "compiled whole" in env.route
    assert_follows(env, raw_env(path, 9, 4))
