"""Games in which a policy is only as good as it is with, or against, the others."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trl_marl import keys
from trl_marl.envs.games.classics import CommonGame
from trl_marl.envs.games.game import DISCRETE_KINDS, Game, Setup, make_group
from trl_marl.team import ActionSpace

SIDES = ("first", "second")


class RockPaperScissors(Game):
    """Two teams of one agent. Each choice beats the one before it; a win pays 1, and a loss -1."""

    kinds = DISCRETE_KINDS
    best_return = 0.0

    def __init__(self, setup: Setup) -> None:
        groups = [make_group(name, 1, 1, ActionSpace(setup.kinds[0], (3,))) for name in SIDES]
        super().__init__(groups, setup, length=1, teams=[[name] for name in SIDES])

    def observe(self) -> dict[str, Any]:
        shape = (self.num_envs, 1, 1)
        return {name: {keys.OBSERVATION: torch.ones(shape, device=self.device)} for name in SIDES}

    def play(self, actions: Mapping[str, Tensor]) -> dict[str, Tensor]:
        first, second = (actions[name].flatten(1) for name in SIDES)
        won = ((first - second + 1) % 3 - 1).float()
        return dict(zip(SIDES, (won, -won), strict=True))


class Conventions(CommonGame):
    """Two agents are paid 1 if they make the same of two choices. Nothing favours either."""

    kinds = DISCRETE_KINDS
    best_return = 1.0

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)

    def payoff(self, joint: Tensor) -> Tensor:
        return joint[:, 0] == joint[:, 1]
