"""A mixer's state from joined observations that hold images or lists of entities."""

from typing import TYPE_CHECKING

from tensordict import TensorDictBase
from torch import Tensor, nn

from trl_marl.modules.encoders.team import MemberEncoder
from trl_marl.modules.protocol import NetworkSpec
from trl_marl.modules.views import View

if TYPE_CHECKING:
    from trl_marl.modules.networks import Architecture


class StateEncoder(nn.Module):
    """Maps steps to ``[..., 1, size]``: each agent's features, side by side.

    They are not pooled, since a mixer has a weight for each agent.

    Args:
        view: the ``joined`` observations, not normalised.
        architecture: the critics'.
    """

    def __init__(self, view: View, architecture: "Architecture") -> None:
        super().__init__()
        members = architecture.members(view.roster)
        spec = NetworkSpec(view.fields, 0, 1, "value", members=members)
        self.view, self.in_keys = view, view.in_keys
        self.encoder = MemberEncoder(spec, architecture)
        self.size = view.roster.n_agents * self.encoder.width

    def observe(self, data: TensorDictBase) -> None:
        """Add newly collected steps to the normalisers."""
        self.encoder.observe(self.view(data), self.view.present(data))

    def forward(self, data: TensorDictBase) -> Tensor:
        rows = self.encoder.rows(self.view(data), self.view.present(data))
        return self.encoder(list(rows)).flatten(-2)


def state_encoder(view: View, architecture: "Architecture") -> StateEncoder | None:
    """None where the mixer's own dense layers suit what the view reads."""
    if view.source != "joined" or architecture.network is not None:
        return None
    if not architecture.keeps_structure:
        architecture.check_fits(view.roster.values())
        return None
    structures = [member.structure for member in architecture.members(view.roster)]
    if not any(each.images or each.entities for each in structures):
        return None
    view.normaliser = None  # The encoder normalises each part by its kind.
    return StateEncoder(view, architecture)
