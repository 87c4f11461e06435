"""PopArt: move a critic's last layer against its value normaliser (van Hasselt et al. 2016)."""

from collections.abc import Iterable

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.modules.normalisers import ValueNorm


class WithLastLayer(TensorDictModuleBase):
    """Any critic, followed by a learned scale and shift of its values, which PopArt can rewrite.

    Args:
        critic: all that it writes outside ``"next"`` is values, ``[..., n, width]``.
        copies: 1, or ``n`` if each agent has a network of its own.
    """

    def __init__(self, critic: TensorDictModuleBase, copies: int = 1) -> None:
        super().__init__()
        self.critic, self.output_rows = critic, copies
        self.in_keys, self.out_keys = list(critic.in_keys), list(critic.out_keys)
        device = next(critic.parameters()).device
        self.weight = nn.Parameter(torch.ones(copies, 1, device=device))
        self.bias = nn.Parameter(torch.zeros(copies, 1, device=device))

    @torch.no_grad()
    def rescale(self, scale: Tensor, shift: Tensor) -> None:
        self.weight.mul_(scale)
        self.bias.mul_(scale).add_(shift)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        data = self.critic(data)
        for key in (key for key in self.out_keys if key[0] != keys.NEXT):
            data.set(key, self.weight * data.get(key) + self.bias)
        return data


@torch.no_grad()
def observe_and_preserve(
    norm: ValueNorm, target: Tensor, mask: Tensor, critics: Iterable[nn.Module], fresh: bool = False
) -> tuple[Tensor, Tensor]:
    """Fold the targets into ``norm``, and keep what the critics predict, in reward units.

    ``W <- W std / std'`` and ``b <- (std b + mean - mean') / std'``. Returns that scale and shift.

    Args:
        fresh: the first moments leave the critics alone, since nobody has used their predictions.
    """
    (mean, std), is_kept = norm.mean_and_std(), ~(norm.is_blank & fresh)
    norm.observe(target, mask)
    new_mean, new_std = norm.mean_and_std()
    scale = torch.where(is_kept, std / new_std, 1.0).reshape(-1, 1)
    shift = torch.where(is_kept, (mean - new_mean) / new_std, 0.0).reshape(-1, 1)
    for critic in critics:
        critic.rescale(scale, shift)  # type: ignore[operator]
    return scale, shift
