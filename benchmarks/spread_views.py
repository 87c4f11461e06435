"""VMAS's simple_spread, observed as a set or as a picture. It needs only torch and VMAS."""

import torch
from vmas.scenarios.mpe.simple_spread import Scenario as Spread

SIDE = 7


class AsSet(Spread):
    def observation(self, agent):
        own, offsets = super().observation(agent).tensor_split([4], -1)
        return {"own": own, "things": offsets.unflatten(-1, (-1, 2))}


class AsPicture(Spread):
    """A channel for each of the first three things in sight, bright near where it lies."""

    def observation(self, agent):
        offsets = super().observation(agent)[:, 4:10].unflatten(-1, (3, 2))
        grid = torch.linspace(-2, 2, SIDE, device=offsets.device)[:, None]
        across = (offsets[:, None, None, :, 0] - grid[:, None]).square()
        along = (offsets[:, None, None, :, 1] - grid).square()
        return {"picture": (1 - across - along).clamp_min(0)}
