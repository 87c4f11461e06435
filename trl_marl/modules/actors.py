"""The network that turns a group's observations into the parameters of its actions."""

from dataclasses import asdict
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import recurrent_mode

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.functional.discrete import per_component
from trl_marl.functional.objectives import duelling
from trl_marl.modules.networks import AgentNetwork, Architecture
from trl_marl.modules.normalisers import RunningMoments
from trl_marl.modules.reading import pick, read, read_alive, read_observation
from trl_marl.team import Group

ActorOutput = Literal["logits", "gaussian", "state_gaussian", "loc", "values", "duelling_values"]
Outputs = dict[str, Tensor]

OUTPUT_KEYS = {
    "logits": (keys.LOGITS,),
    "gaussian": (keys.LOC, keys.SCALE),
    "state_gaussian": (keys.LOC, keys.SCALE),
    "loc": (keys.LOC,),
    "values": (keys.ACTION_VALUE,),
    "duelling_values": (keys.ACTION_VALUE,),
}
LOG_SCALE_RANGE = (-20.0, 2.0)


class Actor(TensorDictModuleBase):
    """An MLP or GRU for one group.

    Reads ``(group, "observation")``; a recurrent one also ``"is_init"`` and ``(group, "memory")``,
    and writes ``("next", group, "memory")``. In TorchRL's recurrent mode it unrolls over
    ``[batch, time]`` from the first step's memory.

    Args:
        output: what it writes under the group. ``logits``; ``gaussian``: ``loc`` and a learned
            ``scale`` that ignores the state; ``state_gaussian``: both from the network; ``loc``
            alone; ``values`` or ``duelling_values``: ``action_value``.
        log_std: where the log of a ``gaussian`` scale starts.
    """

    def __init__(
        self,
        group: Group,
        output: ActorOutput,
        architecture: Architecture = Architecture(),  # noqa: B008 (frozen)
        log_std: float = -0.5,
    ) -> None:
        super().__init__()
        self.group, self.output, self.architecture = group, output, architecture
        width = group.action.width
        extra = {"state_gaussian": width, "duelling_values": 1}.get(output, 0)
        inputs = group.observation_size + width * architecture.previous_action
        self.network = AgentNetwork(
            inputs, width + extra, group.size, architecture, output_gain=0.01
        )
        if output == "gaussian":
            self.log_std = nn.Parameter(torch.full((self.network.copies, width), log_std))
        normalise = architecture.normalise_observations
        self.normaliser = RunningMoments(group.observation_size) if normalise else None

        self.carried = {keys.MEMORY: architecture.memory} if architecture.memory else {}
        if architecture.previous_action:
            self.carried[keys.PREVIOUS_ACTION] = width
        self.in_keys: list = [(group.name, key) for key in (keys.OBSERVATION, *self.carried)]
        self.out_keys: list = [(group.name, key) for key in OUTPUT_KEYS[output]]
        if self.carried:
            self.in_keys.append(keys.IS_INIT)
        if architecture.memory:
            self.out_keys.append((keys.NEXT, group.name, keys.MEMORY))

    def describe(self) -> dict[str, Any]:
        return {"output": self.output, "architecture": asdict(self.architecture)}

    def observe(self, data: TensorDictBase) -> None:
        """Add newly collected observations to the normaliser."""
        if self.normaliser is not None:
            self.normaliser.observe(
                read_observation(data, self.group), read_alive(data, self.group)
            )

    def _read_carried(self, data: TensorDictBase, key: str, agents: Tensor | None) -> Tensor:
        if data.get((self.group.name, key), None) is None or data.get(keys.IS_INIT, None) is None:
            raise UsageError(
                f"This policy needs 'is_init' and {(self.group.name, key)}, which the env does "
                "not give. Use env = trl_marl.prepare_env(env, policy)."
            )
        return pick(read(data, (self.group.name, key), self.group.size, self.carried[key]), agents)

    def compute(self, data: TensorDictBase, agents: Tensor | None, unroll: bool) -> Outputs:
        """The outputs by name, with the ``memory`` after each step, for ``agents`` or for all."""
        x = pick(read_observation(data, self.group), agents)
        if self.normaliser is not None:
            x = self.normaliser(x)
        if keys.PREVIOUS_ACTION in self.carried:
            previous = self._read_carried(data, keys.PREVIOUS_ACTION, agents)
            starts = read(data, keys.IS_INIT, 1).unsqueeze(-1)
            x = torch.cat([x, torch.where(starts, 0.0, previous)], -1)
        if keys.MEMORY not in self.carried:
            return self._name(self.network(x, agents), agents)

        if not unroll:
            memory = self._read_carried(data, keys.MEMORY, agents)
        elif data.ndim != 2:
            raise UsageError(f"A GRU unrolls over [batch, time], not {list(data.batch_size)}.")
        elif data.get((self.group.name, keys.MEMORY), None) is None:
            memory = None  # Replayed sequences start blank.
        else:
            memory = self._read_carried(data, keys.MEMORY, agents)[:, 0]
        memory = self.network.remember(x, memory, read(data, keys.IS_INIT, 1), agents, unroll)
        return {**self._name(self.network(memory, agents), agents), keys.MEMORY: memory}

    def _name(self, raw: Tensor, agents: Tensor | None) -> Outputs:
        if self.output == "gaussian":
            log_std = pick(self.log_std, agents if self.network.copies > 1 else None)
            return {keys.LOC: raw, keys.SCALE: log_std.clamp(*LOG_SCALE_RANGE).exp().expand_as(raw)}
        if self.output == "state_gaussian":
            loc, log_std = raw.chunk(2, -1)
            return {keys.LOC: loc, keys.SCALE: log_std.clamp(*LOG_SCALE_RANGE).exp()}
        if self.output == "duelling_values":
            value, choices = raw[..., :1], self.group.action.choices
            raw = per_component(lambda part: duelling(value, part), raw[..., 1:], choices)
        return {OUTPUT_KEYS[self.output][0]: raw}

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        outputs = self.compute(data, None, bool(recurrent_mode()))
        for key, value in zip(self.out_keys, outputs.values(), strict=True):
            data.set(key, value)
        return data
