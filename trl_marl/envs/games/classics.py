"""Games with a common reward whose exact values tell algorithms, or their mistakes, apart."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from trl_marl import keys
from trl_marl.envs.games.game import DISCRETE_KINDS, Game, Setup, make_group, require_count
from trl_marl.errors import UsageError
from trl_marl.team import ActionSpace

GROUP = "agents"


class CommonGame(Game):
    """One group whose agents have one action component each and are all paid the same.

    The state and every observation are the constant 1, unless a subclass says otherwise.
    """

    def __init__(
        self,
        setup: Setup,
        *,
        n_agents: int = 2,
        choices: int = 2,
        length: int | None = 1,
        observation_size: int = 1,
        state_size: int = 1,
    ) -> None:
        kind = setup.kinds[0]
        space = (
            ActionSpace(kind, low=(-1.0,), high=(1.0,))
            if kind == "continuous"
            else ActionSpace(kind, (choices,))
        )
        group = make_group(GROUP, n_agents, observation_size, space)
        super().__init__([group], setup, length=length, state_size=state_size)
        self.headcount = n_agents

    def payoff(self, joint: Tensor) -> Tensor:
        """The reward ``[num_envs]`` of the joint actions ``[num_envs, n]``."""
        raise NotImplementedError

    def true_state(self) -> Tensor:
        return torch.ones(self.num_envs, 1, device=self.device)

    def views(self) -> Tensor:
        return torch.ones(self.num_envs, self.headcount, 1, device=self.device)

    def state_and_ids(self) -> Tensor:
        ids = torch.eye(self.headcount, device=self.device).expand(self.num_envs, -1, -1)
        return torch.cat([self.true_state().unsqueeze(1).expand(-1, self.headcount, -1), ids], -1)

    def observe(self) -> dict[str, Any]:
        return {keys.STATE: self.true_state(), GROUP: {keys.OBSERVATION: self.views()}}

    def play(self, actions: Mapping[str, Tensor]) -> dict[str, Tensor]:
        reward = self.payoff(actions[GROUP].flatten(1)).float()
        return {GROUP: reward.unsqueeze(-1).repeat(1, self.headcount)}


class Truncation(CommonGame):
    """Every step pays 1 until the time limit (5 by default), so the value is 1 / (1 - gamma)."""

    def __init__(self, setup: Setup, n_agents: int = 2) -> None:
        require_count("n_agents", n_agents)
        limit = setup.max_steps or 5
        super().__init__(replace(setup, max_steps=limit), n_agents=n_agents, length=None)
        self.best_return = float(limit)

    def payoff(self, joint: Tensor) -> Tensor:
        return joint.new_ones(len(joint))


class HiddenBit(CommonGame):
    """The reward is a fair bit that the state shows and no observation does."""

    best_return = 0.5

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, state_size=2)

    def start(self) -> dict[str, Tensor]:
        return {"bit": self.roll(2)}

    def true_state(self) -> Tensor:
        return one_hot(self.world["bit"], 2).float()

    def payoff(self, joint: Tensor) -> Tensor:
        return self.world["bit"]


class Xor(CommonGame):
    """Equal observations; pays 1 if one half of the agents picks 0 and the other half 1."""

    kinds = DISCRETE_KINDS
    best_return = 1.0

    def __init__(self, setup: Setup, n_agents: int = 2) -> None:
        require_count("n_agents", n_agents, least=2)
        if n_agents % 2:
            raise UsageError(f"task.kwargs.n_agents must be even to form halves, not {n_agents}.")
        super().__init__(setup, n_agents=n_agents)

    def payoff(self, joint: Tensor) -> Tensor:
        first, second = joint.chunk(2, -1)
        return (first == joint[:, :1]).all(-1) & (second != joint[:, :1]).all(-1)


class Simultaneous(CommonGame):
    """Agents that best-respond at once fall from 0.75 to -1; taking turns they reach 2."""

    kinds = DISCRETE_KINDS
    best_return = 2.0

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)

    def payoff(self, joint: Tensor) -> Tensor:
        return joint.new_tensor([[0, 2], [2, -1]])[joint.unbind(-1)]


class Product(CommonGame):
    """Pays the product of two actions, which a critic of one action cannot predict."""

    kinds = ("continuous",)
    best_return = 1.0

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)

    def payoff(self, joint: Tensor) -> Tensor:
        return joint.prod(-1)


class TwoStep(CommonGame):
    """The first agent picks the second step: 7 for sure, or the matrix [[0, 1], [1, 8]]."""

    kinds = DISCRETE_KINDS
    best_return = 8.0

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, length=2, observation_size=5, state_size=3)

    def start(self) -> dict[str, Tensor]:
        return {"stage": torch.zeros(self.num_envs, dtype=torch.long, device=self.device)}

    def true_state(self) -> Tensor:
        return one_hot(self.world["stage"], 3).float()

    def views(self) -> Tensor:
        return self.state_and_ids()

    def payoff(self, joint: Tensor) -> Tensor:
        stage = self.world["stage"]
        self.world["stage"] = torch.where(stage == 0, 1 + joint[:, 0], stage)
        tables = joint.new_tensor([[[0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]])
        return tables[stage, joint[:, 0], joint[:, 1]]


class NonMonotonic(CommonGame):
    """The best joint action lies among the worst, so no monotone mixer can fit the table."""

    kinds = DISCRETE_KINDS
    best_return = 8.0

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, choices=3, observation_size=3)

    def views(self) -> Tensor:
        return self.state_and_ids()

    def payoff(self, joint: Tensor) -> Tensor:
        return joint.new_tensor([[8, -12, -12], [-12, 0, 0], [-12, 0, 0]])[joint.unbind(-1)]
