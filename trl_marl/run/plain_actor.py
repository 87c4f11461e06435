"""One group's deterministic policy as a function of plain tensors."""

from collections.abc import Mapping
from itertools import takewhile
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.modules.policies import Policy
from trl_marl.modules.reading import unflatten_observation
from trl_marl.team import Group


def plain_actors(policy: Any) -> dict[str, "PlainActor"]:
    """One for each group of a ``TeamPolicy`` that has a network."""
    if not hasattr(policy, "policies"):
        raise UsageError(
            f"This policy is a {type(policy).__name__}, which does not say what its groups are. "
            "Use load_policy, or have the recipe wrap its actors in modules.TeamPolicy."
        )
    members = {name: x for name, x in policy.policies.items() if not x.is_scripted}
    if not members:
        raise UsageError(f"Scripts play {list(policy.groups)}, so there is no network to take.")
    return {name: PlainActor(member, policy.groups) for name, member in members.items()}


class PlainActor(nn.Module):
    """Takes the tensors ``input_names`` and returns ``output_names``, all ``[batch, agents, ...]``.

    The inputs are the flat observation, any action mask, who is alive if the network reads that,
    and what the policy carries from step to step, which is zero when an episode starts. The
    outputs are the action and what it carries on.

    An actor that reads other ``groups``, as MAT's does, also takes ``GROUP.observation`` and
    ``GROUP.alive``, and ``GROUP.action`` of a group that comes before its own.
    """

    def __init__(self, policy: Policy, groups: Mapping[str, Group] | None = None) -> None:
        super().__init__()
        self.policy, self.group, self.carried = policy, policy.group, list(policy.carried)
        self.widths = {keys.OBSERVATION: self.group.observation_size}
        if self.group.has_action_mask:
            self.widths[keys.ACTION_MASK] = self.group.action.width
        if (self.group.name, keys.ALIVE) in policy.in_keys:
            self.widths[keys.ALIVE] = 1
        self.widths |= policy.carried
        self.of_others: dict[str, tuple[Group, str]] = {}
        others = {name: x for name, x in (groups or {}).items() if name != self.group.name}
        earlier = list(takewhile(others.__contains__, groups or ()))
        readable = [(name, key) for name in others for key in (keys.OBSERVATION, keys.ALIVE)]
        for key in policy.in_keys:
            if key in [*readable, *((name, keys.ACTION) for name in earlier)] and policy.direct:
                self.of_others[".".join(key)] = others[key[0]], key[1]
            elif key != keys.IS_INIT and not (key[0] == self.group.name and key[1] in self.widths):
                raise UsageError(
                    f"The actor of '{self.group.name}' reads {key!r}. Outside TorchRL a policy "
                    "gets only its group's observations, masks and memory. Use load_policy."
                )
        self.input_names = [*self.widths, *self.of_others]
        self.output_names = [keys.ACTION, *(f"next_{key}" for key in self.carried)]

    def blank_inputs(self, batch: int) -> dict[str, Tensor]:
        """Zeros, and masks that allow everything."""
        device = next(self.parameters()).device
        inputs = {
            key: torch.zeros(batch, self.group.size, width, device=device)
            for key, width in self.widths.items()
        }
        masks = (keys.ACTION_MASK, keys.ALIVE)
        inputs = {key: x == 0 if key in masks else x for key, x in inputs.items()}
        return inputs | {name: _blank(*x, batch).to(device) for name, x in self.of_others.items()}

    def pack(self, *inputs: Tensor) -> TensorDict:
        """The inputs as the policy reads them. Zeros mark a start, so ``is_init`` is false."""
        entries: dict[str, Any] = dict(zip(self.input_names, inputs, strict=True))
        if not self.policy.direct:  # A recipe's own module may read single fields.
            entries[keys.OBSERVATION] = unflatten_observation(inputs[0], self.group)
        is_init = torch.zeros_like(inputs[0][:, 0, :1], dtype=torch.bool)
        others: dict[Any, Any] = {
            (g.name, k): entries.pop(x) for x, (g, k) in self.of_others.items()
        }
        step: dict[Any, Any] = {self.group.name: entries, **others, keys.IS_INIT: is_init}
        return TensorDict(step, is_init.shape[:1])

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        name, data = self.group.name, self.policy.act(self.pack(*inputs), explore=False)
        return data[name, keys.ACTION], *(data[keys.NEXT, name, key] for key in self.carried)


def _blank(group: Group, key: str, batch: int) -> Tensor:
    if key == keys.ALIVE:
        return torch.ones(batch, group.size, 1, dtype=torch.bool)
    if key == keys.OBSERVATION:
        return torch.zeros(batch, group.size, group.observation_size)
    action = torch.zeros(batch, group.size, group.action.components)
    action = action if group.action.continuous else action.long()
    return action.squeeze(-1) if group.action.kind == "discrete" else action
