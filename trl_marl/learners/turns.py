"""The order in which agents are improved."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from trl_marl.errors import UsageError
from trl_marl.functional.ranks import from_first_rank
from trl_marl.learners.optimiser import BaseOptimiser
from trl_marl.learners.torch_optimiser import Update, optimiser_for
from trl_marl.modules.policies import Policy

Order = Literal["simultaneous", "random", "fixed"]


@dataclass(frozen=True)
class Block:
    """Agents that improve together: all of ``groups``, or the index ``agents`` of one group."""

    groups: tuple[str, ...]
    agents: Tensor | None = None

    @property
    def arguments(self) -> tuple[Tensor, ...]:
        return () if self.agents is None else (self.agents,)


class Turns:
    """Draws the blocks of an update: one of everybody, or one per agent."""

    def __init__(self, policies: Sequence[Policy], order: Order) -> None:
        self.order, self.sequential = order, order != "simultaneous"
        self.blocks = [Block(tuple(policy.group.name for policy in policies))]
        if not self.sequential:
            return
        self.blocks = []
        for policy in policies:
            name, size = policy.group.name, policy.group.size
            if policy.mixes_agents:
                raise UsageError(
                    f"The actor of '{name}' mixes agents, so one agent's turn in a sequential "
                    "update cannot leave the others' policies alone. Use an algorithm whose agents "
                    "update together, such as mappo, maddpg or masac, or algo.order=simultaneous."
                )
            device = next(policy.parameters()).device
            self.blocks += [Block((name,), torch.tensor([i], device=device)) for i in range(size)]
            if policy.copies < size:
                warnings.warn(
                    f"The agents of '{name}' share weights, so each turn moves the others and "
                    "sequential updates lose their guarantee. Prefer model.share_params=false.",
                    stacklevel=3,
                )

    def optimiser(self, policy: Policy, update: Update) -> BaseOptimiser:
        """One whose momentum moves no agent outside its turn."""
        lazy = self.sequential and policy.may_hold_separate_weights
        return optimiser_for(policy, update, policy.copies, lazy)

    def draw(self) -> list[Block]:
        if self.order != "random" or len(self.blocks) == 1:
            return self.blocks
        return [self.blocks[i] for i in from_first_rank(torch.randperm(len(self.blocks))).tolist()]
