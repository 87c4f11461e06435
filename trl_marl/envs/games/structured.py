"""Games that need a kind of network: the cue is in a picture, in a set, or with another agent.

Each cue is one fair bit, so the best return is 1 and a guess earns 0.5.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, one_hot

from trl_marl import keys
from trl_marl.envs.games.cues import CueGame, Role
from trl_marl.envs.games.game import Setup, require_count

GROUP = "agents"
CUE = f"{GROUP}/cue"


def _bit_role(n_agents: int, least: int = 1) -> list[Role]:
    require_count("n_agents", n_agents, least)
    return [Role(GROUP, n_agents, choices=2, components=(2,), low=(-1.0,), high=(1.0,))]


class Picture(CueGame):
    """One step. Each agent sees white dots on black, of which just two touch.

    The cue is whether those two lie side by side or one above the other. They can be anywhere.
    """

    def __init__(self, setup: Setup, n_agents: int = 2, side: int = 22) -> None:
        require_count("side", side, least=2)
        seen = {"observation_shape": (side, side, 1), "observation_bytes": (keys.OBSERVATION,)}
        super().__init__(setup, _bit_role(n_agents), seen={"observation_size": side**2, **seen})
        self.headcount, self.side = n_agents, side

    def start(self) -> dict[str, Tensor]:
        world, n, side = super().start(), self.headcount, self.side
        lines = torch.arange(side, device=self.device)
        row, offset = self.roll(side, n, 1, 1), lines - self.roll(side - 1, n, 1, 1)
        pair = (lines[:, None] == row) & (offset >= 0) & (offset < 2)
        # A dot is a pixel that outranks all within two pixels, so that no others touch.
        rank = self.roll(2**30, n, side * side).argsort(dim=-1, stable=True).view_as(pair)
        rank = rank.float().masked_fill(pair, torch.inf)
        dots = rank == max_pool2d(rank, 5, stride=1, padding=2)
        dots = torch.where(world[CUE].bool().unsqueeze(-1), dots.mT, dots)
        return world | {"picture": 255 * dots.to(torch.uint8).unsqueeze(-1)}

    def observe(self) -> dict[str, Any]:
        return {GROUP: {keys.OBSERVATION: self.world["picture"]}}


class Crowd(CueGame):
    """One step. Each agent sees from one to ``slots`` entities, in random slots.

    An entity is three signs. In just one of those present the first two agree, and its third is
    the cue. The empty slots hold random signs, which only the mask tells from an entity.
    """

    def __init__(self, setup: Setup, n_agents: int = 2, slots: int = 16) -> None:
        require_count("slots", slots)
        fields = (("entities", (slots, 3)), ("entities_mask", (slots,)))
        seen = {"observation_size": 4 * slots, "observation_fields": fields}
        super().__init__(setup, _bit_role(n_agents), seen=seen)
        self.headcount, self.slots = n_agents, slots

    def start(self) -> dict[str, Tensor]:
        world, n, slots = super().start(), self.headcount, self.slots
        rank = self.roll(2**30, n, slots).argsort(dim=-1, stable=True)
        present, wanted = rank <= self.roll(slots, n, 1), rank == 0
        first, second, third = self.roll(2, 3, n, slots).unbind(1)
        second = torch.where(present, torch.where(wanted, first, 1 - first), second)
        signs = torch.stack([first, second, torch.where(wanted, world[CUE], third)], -1)
        return world | {"entities": 2.0 * signs - 1, "entities_mask": present.float()}

    def observe(self) -> dict[str, Any]:
        seen = {name: self.world[name] for name in ("entities", "entities_mask")}
        return {GROUP: {keys.OBSERVATION: seen}}


class Message(CueGame):
    """Two steps. Only the first agent sees the cue, and on the second step the others name it.

    Everybody is paid their mean score. The first step gives a delayed message time to arrive.
    """

    def __init__(self, setup: Setup, n_agents: int = 2) -> None:
        super().__init__(setup, _bit_role(n_agents, least=2), length=2, recall=True)
        self.headcount = n_agents

    def start(self) -> dict[str, Tensor]:
        world = super().start()
        return world | {CUE: world[CUE][:, :1].repeat(1, self.headcount, 1)}

    def observe(self) -> dict[str, Any]:
        sees = torch.arange(self.headcount, device=self.device)[:, None] == 0
        clock = self.world["clock"].view(-1, 1, 1).expand(-1, self.headcount, 1)
        cue = one_hot(self.world[CUE].squeeze(-1), 2) * sees
        return {GROUP: {keys.OBSERVATION: torch.cat([cue, clock], -1).float()}}

    def play(self, actions: Mapping[str, Tensor]) -> dict[str, Tensor]:
        of_listeners = super().play(actions)[GROUP][:, 1:].mean(1, keepdim=True)
        return {GROUP: of_listeners.repeat(1, self.headcount)}
