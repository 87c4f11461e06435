"""One group's deterministic policy as a function of plain tensors."""

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.modules.policies import Policy


class PlainActor(nn.Module):
    """Takes the tensors ``input_names`` and returns ``output_names``, all ``[batch, agents, ...]``.

    The inputs are the flat observation, any action mask, and what the policy carries from step to
    step, which is zero when an episode starts. The outputs are the action and what it carries on.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy, self.group, self.carried = policy, policy.group, list(policy.carried)
        self.widths = {keys.OBSERVATION: self.group.observation_size}
        if self.group.has_action_mask:
            self.widths[keys.ACTION_MASK] = self.group.action.width
        self.widths |= policy.carried
        self.input_names = list(self.widths)
        self.output_names = [keys.ACTION, *(f"next_{key}" for key in self.carried)]

    def blank_inputs(self, batch: int) -> dict[str, Tensor]:
        """Zeros, and a mask that allows everything."""
        device = next(self.parameters()).device
        inputs = {
            key: torch.zeros(batch, self.group.size, width, device=device)
            for key, width in self.widths.items()
        }
        if keys.ACTION_MASK in inputs:
            inputs[keys.ACTION_MASK] = inputs[keys.ACTION_MASK] == 0
        return inputs

    def pack(self, *inputs: Tensor) -> TensorDict:
        """The inputs as the policy reads them. Zeros mark a start, so ``is_init`` is false."""
        entries = dict(zip(self.input_names, inputs, strict=True))
        is_init = torch.zeros_like(inputs[0][:, 0, :1], dtype=torch.bool)
        return TensorDict({self.group.name: entries, keys.IS_INIT: is_init}, is_init.shape[:1])

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        name, data = self.group.name, self.policy.act(self.pack(*inputs), explore=False)
        return data[name, keys.ACTION], *(data[keys.NEXT, name, key] for key in self.carried)
