"""The network that turns a group's observations into the parameters of its actions."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torchrl.modules import recurrent_mode

from trl_marl import keys
from trl_marl.errors import UsageError, blamed
from trl_marl.functional.discrete import per_component
from trl_marl.functional.objectives import duelling
from trl_marl.modules.networks import Architecture
from trl_marl.modules.normalisers import RunningMoments
from trl_marl.modules.protocol import NO_CONTEXT, Context, NetworkSpec, advance
from trl_marl.modules.reading import (
    observation_fields,
    pick,
    read,
    read_alive,
    read_legal,
    read_observation,
)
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
    """A group's network, with its normaliser, as a TensorDict module.

    Reads ``(group, "observation")``, ``[..., n, F]``. With memory it also reads ``"is_init"`` and
    ``(group, "memory")``, ``[..., n, H]``, and writes ``("next", group, "memory")``. In TorchRL's
    recurrent mode it unrolls over ``[batch, time]`` from the first step's memory.

    Args:
        group: whose observations it reads.
        output: what it writes under the group. ``logits``; ``gaussian``: ``loc`` and a learned
            ``scale`` that ignores the state; ``state_gaussian``: both from the network; ``loc``
            alone; ``values`` or ``duelling_values``: ``action_value``. Each is
            ``[..., n, action width]``.
        architecture: one of our networks, or yours.
        log_std: where the log of a ``gaussian`` scale starts.
        output_gain: of the first weights of our last layer.
        role: what its network is told that it is for.
    """

    def __init__(
        self,
        group: Group,
        output: ActorOutput,
        architecture: Architecture = Architecture(),  # noqa: B008 (frozen)
        log_std: float = -0.5,
        *,
        output_gain: float = 0.01,
        role: Literal["actor", "value", "q"] = "actor",
    ) -> None:
        super().__init__()
        self.group, self.output, self.architecture = group, output, architecture
        width = group.action.width
        extra = {"state_gaussian": width, "duelling_values": 1}.get(output, 0)
        fields = observation_fields(group)
        fields += ((keys.PREVIOUS_ACTION, (width,)),) if architecture.previous_action else ()
        architecture.check_fits([group])
        shared, structure = architecture.share_params, architecture.structure(group)
        spec = NetworkSpec(fields, width + extra, group.size, role, shared, structure)
        masked = group.has_action_mask and not group.action.continuous
        self.network = architecture.build(spec, mask_width=width * masked, output_gain=output_gain)
        self.copies = group.size if self.network.separate_weights else 1
        self.mixes_agents = bool(self.network.mixes_agents)
        if output == "gaussian":
            self.log_std = nn.Parameter(torch.full((self.copies, width), log_std))
        normalise = architecture.normalises_flat
        self.normaliser = RunningMoments(group.observation_size) if normalise else None

        memory = self.network.memory_shape
        self.carried = {keys.MEMORY: memory[0]} if memory else {}
        if architecture.previous_action:
            self.carried[keys.PREVIOUS_ACTION] = width
        self.in_keys: list = [(group.name, key) for key in (keys.OBSERVATION, *self.carried)]
        self.out_keys: list = [(group.name, key) for key in OUTPUT_KEYS[output]]
        if self.carried:
            self.in_keys.append(keys.IS_INIT)
        if keys.MEMORY in self.carried:
            self.out_keys.append((keys.NEXT, group.name, keys.MEMORY))
        if self.network.reads_context:
            masks = {keys.ALIVE: group.has_alive, keys.ACTION_MASK: masked}
            self.in_keys += [(group.name, key) for key, present in masks.items() if present]

    @property
    def computes_directly(self) -> bool:
        """Whether ``compute`` gives all that ``forward`` does, which a subclass may change."""
        return type(self).forward is Actor.forward

    def describe(self) -> dict[str, Any] | None:
        """Plain data from which to build it again; None where that takes a recipe's code."""
        architecture = self.architecture.describe()
        if architecture is None or type(self) is not Actor:
            return None
        return {"output": self.output, "architecture": architecture}

    @classmethod
    def from_description(cls, group: Group, description: Mapping[str, Any]) -> Self:
        """An untrained actor. This imports any network of the user's that is named there."""
        return cls(group, description["output"], Architecture(**description["architecture"]))

    def for_group(self, group: Group) -> Self:
        """An actor like this one, with new weights, for another group."""
        with blamed(f"{type(self).__name__} cannot be built for another group"):
            return type(self)(group, self.output, self.architecture)

    def user_networks(self) -> list[nn.Module]:
        """The instances of your network: one if it is shared, else one per agent; none of ours.

        With ``network_input``, this lets a loss use a layer that the policy's output does not.
        """
        return self.network.user_networks() if self.architecture.network else []  # type: ignore[operator]

    def network_input(self, data: TensorDictBase) -> Tensor:
        """What a network of yours is given for the steps of ``data``: ``[..., n, inputs]``."""
        x, size = self._inputs(data, None)[0], self.group.size
        if not (self.architecture.agent_ids and size > 1):
            return x
        return torch.cat([x, torch.eye(size, device=x.device).expand(*x.shape[:-1], size)], -1)

    def observe(self, data: TensorDictBase) -> None:
        """Add newly collected observations to the normaliser, and show them to the network."""
        if self.normaliser is not None:
            self.normaliser.observe(
                read_observation(data, self.group), read_alive(data, self.group)
            )
        if self.network.reads_context:
            self.network.observe(*self._inputs(data, None))

    def _read_carried(self, data: TensorDictBase, key: str, agents: Tensor | None) -> Tensor:
        if data.get((self.group.name, key), None) is None or data.get(keys.IS_INIT, None) is None:
            raise UsageError(
                f"This policy needs 'is_init' and {(self.group.name, key)}, which the env does "
                "not give. Use env = trl_marl.prepare_env(env, policy)."
            )
        return pick(read(data, (self.group.name, key), self.group.size, self.carried[key]), agents)

    def _inputs(self, data: TensorDictBase, agents: Tensor | None) -> tuple[Tensor, Context]:
        raw = pick(read_observation(data, self.group), agents)
        x = raw if self.normaliser is None else self.normaliser(raw)
        if keys.PREVIOUS_ACTION in self.carried:
            previous = self._read_carried(data, keys.PREVIOUS_ACTION, agents)
            starts = read(data, keys.IS_INIT, 1).unsqueeze(-1)
            x = torch.cat([x, torch.where(starts, 0.0, previous)], -1)
        if not self.network.reads_context:
            return x, NO_CONTEXT if agents is None else Context(agents=agents)
        legal = read_legal(data, self.group)
        legal = None if legal is None else pick(legal, agents)
        return x, Context(raw, pick(read_alive(data, self.group), agents), legal, agents)

    def compute(self, data: TensorDictBase, agents: Tensor | None, unroll: bool) -> Outputs:
        """The outputs by name, with the ``memory`` after each step, for ``agents`` or for all."""
        if agents is not None and self.mixes_agents:
            return {key: pick(x, agents) for key, x in self.compute(data, None, unroll).items()}
        x, context = self._inputs(data, agents)
        memory = self._remember(data, x, context, unroll)
        outputs = self._name(self.network(x, memory, context), agents)
        return outputs if memory is None else {**outputs, keys.MEMORY: memory}

    @property
    def feature_size(self) -> int:
        """The width of the network's last hidden layer; 0 if it does not show that layer."""
        return getattr(self.network, "feature_size", 0)

    def compute_with_features(self, data: TensorDictBase, unroll: bool) -> Outputs:
        """As ``compute`` for all agents, and that layer as ``features``."""
        x, context = self._inputs(data, None)
        memory = self._remember(data, x, context, unroll)
        raw, features = self.network.with_features(x, memory, context)  # type: ignore[operator]
        outputs = {**self._name(raw, None), keys.FEATURES: features}
        return outputs if memory is None else {**outputs, keys.MEMORY: memory}

    def _remember(
        self, data: TensorDictBase, x: Tensor, context: Context, unroll: bool
    ) -> Tensor | None:
        agents = context.agents
        if keys.MEMORY not in self.carried:
            return None
        if not unroll:
            memory = self._read_carried(data, keys.MEMORY, agents)
        elif data.ndim != 2:
            raise UsageError(f"Memory unrolls over [batch, time], not {list(data.batch_size)}.")
        elif data.get((self.group.name, keys.MEMORY), None) is None:
            memory = None  # Replayed sequences start blank.
        else:
            memory = self._read_carried(data, keys.MEMORY, agents)[:, 0]
        return advance(self.network, x, memory, read(data, keys.IS_INIT, 1), context, unroll)

    def _name(self, raw: Tensor, agents: Tensor | None) -> Outputs:
        if self.output == "gaussian":
            log_std = pick(self.log_std, agents if self.copies > 1 else None)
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
