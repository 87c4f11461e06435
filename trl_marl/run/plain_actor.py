"""One group's deterministic policy as a function of plain tensors."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.modules.policies import Policy
from trl_marl.modules.reading import unflatten_observation


def plain_actors(policy: Any) -> dict[str, "PlainActor"]:
    """One for each group of a ``TeamPolicy``."""
    if not hasattr(policy, "policies"):
        raise UsageError(
            f"This policy is a {type(policy).__name__}, which does not say what its groups are. "
            "Use load_policy, or have the recipe wrap its actors in modules.TeamPolicy."
        )
    return {name: PlainActor(member) for name, member in policy.policies.items()}


class PlainActor(nn.Module):
    """Takes the tensors ``input_names`` and returns ``output_names``, all ``[batch, agents, ...]``.

    The inputs are the flat observation, any action mask, who is alive if the network reads that,
    and what the policy carries from step to step, which is zero when an episode starts. The
    outputs are the action and what it carries on.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.group, self.carried = policy, policy.group, list(policy.carried)
        self.widths = {keys.OBSERVATION: self.group.observation_size}
        if self.group.has_action_mask:
            self.widths[keys.ACTION_MASK] = self.group.action.width
        if (self.group.name, keys.ALIVE) in policy.in_keys:
            self.widths[keys.ALIVE] = 1
        self.widths |= policy.carried
        for key in policy.in_keys:
            if key != keys.IS_INIT and not (key[0] == self.group.name and key[1] in self.widths):
                raise UsageError(
                    f"The actor of '{self.group.name}' reads {key!r}. Outside TorchRL a policy "
                    "gets only its group's observations, masks and memory. Use load_policy."
                )
        self.input_names = list(self.widths)
        self.output_names = [keys.ACTION, *(f"next_{key}" for key in self.carried)]

    def blank_inputs(self, batch: int) -> dict[str, Tensor]:
        """Zeros, and masks that allow everything."""
        device = next(self.parameters()).device
        inputs = {
            key: torch.zeros(batch, self.group.size, width, device=device)
            for key, width in self.widths.items()
        }
        masks = (keys.ACTION_MASK, keys.ALIVE)
        return {key: x == 0 if key in masks else x for key, x in inputs.items()}

    def pack(self, *inputs: Tensor) -> TensorDict:
        """The inputs as the policy reads them. Zeros mark a start, so ``is_init`` is false."""
        entries: dict[str, Any] = dict(zip(self.input_names, inputs, strict=True))
        if not self.policy.direct:  # A recipe's own module may read single fields.
            entries[keys.OBSERVATION] = unflatten_observation(inputs[0], self.group)
        is_init = torch.zeros_like(inputs[0][:, 0, :1], dtype=torch.bool)
        return TensorDict({self.group.name: entries, keys.IS_INIT: is_init}, is_init.shape[:1])

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        name, data = self.group.name, self.policy.act(self.pack(*inputs), explore=False)
        return data[name, keys.ACTION], *(data[keys.NEXT, name, key] for key in self.carried)
