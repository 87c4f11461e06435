"""A game with it all: unlike groups, masks, a death, an image, a list and a position."""

import pytest
import torch

from trl_marl.envs.games import GAMES
from trl_marl.envs.games.cues import UNLIKE_ROLES, CueGame, Role

FIELDS = (("near", (3, 2)), ("near_mask", (3,)), ("pixels", (5, 5, 2)), ("where", (2,)))
SEEN = {"observation_size": 61, "observation_fields": FIELDS, "observation_bytes": ("pixels",)}
ROLES = [Role("scouts", 3, choices=4, components=(3, 3)), UNLIKE_ROLES[1]]


class Rich(CueGame):
    def __init__(self, setup):
        super().__init__(setup, ROLES, length=4, masks=True, deaths=True, seen=SEEN)

    def start(self):
        noise = {f"{name}/noise": self.roll(256, g.size, 61) for name, g in self.groups.items()}
        return super().start() | noise

    def observe(self):
        entries = super().observe()
        for name in self.groups:
            noise = (self.world[f"{name}/noise"] + 37 * self.world["clock"].view(-1, 1, 1)) % 256
            near, mask, pixels, where = noise.split([6, 3, 50, 2], -1)
            entries[name]["observation"] = {
                "near": near.unflatten(-1, (3, 2)) / 128 - 1,
                "near_mask": (mask > 100).float(),
                "pixels": pixels.unflatten(-1, (5, 5, 2)).to(torch.uint8),
                "where": where / 256,
            }
        return entries


@pytest.fixture
def rich_game(monkeypatch):
    """Makes ``game/rich`` a task."""
    monkeypatch.setitem(GAMES, "rich", Rich)
