"""The protocol of every actor's and critic's network, ours and the user's."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from trl_marl.modules.structure import Structure

Fields = tuple[tuple[str, tuple[int, ...]], ...]


@dataclass(frozen=True)
class Member:
    """A group whose ``size`` observations are part of a central critic's row."""

    name: str
    size: int
    structure: Structure


@dataclass(frozen=True)
class NetworkSpec:
    """What a network is asked to be.

    Args:
        fields: the name and shape of each part of an agent's input, in the order of its columns.
        outputs: numbers to give for each agent.
        agents: rows of the input: the group's agents, or 1 for a central critic's single input.
        role: whose network it is: an actor's, a state-value critic's or an action-value critic's.
        share_params: whether all agents are to use one set of weights.
        structure: the images, entity lists, position and velocity in the observation that a row
            starts with; None if the row is a state or joins several observations.
        members: the groups whose observations a row joins, in order; else empty.
        serves: the places, among all those groups' agents, of the agents whose own values are
            asked for; empty for a team's value.
    """

    fields: Fields
    outputs: int
    agents: int
    role: Literal["actor", "value", "q"] = "actor"
    share_params: bool = True
    structure: Structure | None = None
    members: tuple[Member, ...] = ()
    serves: range = range(0)

    @property
    def inputs(self) -> int:
        """Columns of the input."""
        return sum(math.prod(shape) for _, shape in self.fields)

    def split(self, x: Tensor) -> dict[str, Tensor]:
        """The input ``[..., inputs]`` as its fields by name, each ``[..., *shape]``."""
        return split_fields(x, self.fields)


def split_fields(x: Tensor, fields: Fields) -> dict[str, Tensor]:
    named = zip(fields, x.split([math.prod(shape) for _, shape in fields], -1), strict=True)
    return {name: part.reshape(*x.shape[:-1], *shape) for (name, shape), part in named}


@dataclass(frozen=True)
class Context:
    """What a network may know of a step besides its input. Each has the input's leading axes.

    Args:
        raw: the input before normalisation, ``[..., agents, inputs]``.
        alive: ``[..., agents, 1]``, bool; all true where nobody dies, and on a central input.
        action_mask: the legal choices, ``[..., agents, action width]``, bool; None for a critic
            and where the task has no masks.
        agents: the group's agents that the rows belong to, as an index; None for all of them,
            which is what a network of the user's always gets.
        present: on joined observations, which of all groups' agents are alive,
            ``[..., rows, all agents]``, bool; else None.
    """

    raw: Tensor | None = None
    alive: Tensor | None = None
    action_mask: Tensor | None = None
    agents: Tensor | None = None
    present: Tensor | None = None

    def map(self, function: Callable[[Tensor], Tensor]) -> "Context":
        """With ``function`` applied to each tensor but ``agents``."""
        given = {name: getattr(self, name) for name in ("raw", "alive", "action_mask", "present")}
        return replace(self, **{name: function(x) for name, x in given.items() if x is not None})


NO_CONTEXT = Context()


class Network(nn.Module):
    """The base class of a network with memory, structured inputs or masks.

    It is built as ``NAME(spec, **kwargs)``. A subclass writes ``forward``, and for memory sets
    ``memory_shape`` and writes ``remember``. Each claim below is checked when it is built.

    Args:
        spec: the sizes and fields to build it for.

    Attributes:
        memory_shape: of one agent's memory, which is zero when an episode starts; () for none.
        separate_weights: true if each parameter has a leading axis with one slice per agent.
            Otherwise ``model.share_params=false`` gives each agent a whole network of its own.
        mixes_agents: whether an agent's output depends on other agents' rows; None to have that
            found out.
        reads_context: false saves gathering the context's tensors.
        copies_inputs: false saves a contiguous copy of each input, if it never changes one in
            place and never calls ``view`` on one.
    """

    takes_spec: ClassVar[bool] = True
    memory_shape: tuple[int, ...] = ()
    separate_weights: bool = False
    mixes_agents: bool | None = None
    reads_context: bool = True
    copies_inputs: bool = True

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, x: Tensor, memory: Tensor | None, context: Context) -> Tensor:
        """The outputs, ``[batch, agents, outputs]``.

        Args:
            x: the normalised input, ``[batch, agents, inputs]``.
            memory: after this step, ``[batch, agents, *memory_shape]``; None without memory.
            context: the step's masks and raw input.
        """
        raise NotImplementedError(f"{type(self).__name__} needs forward(x, memory, context).")

    def remember(self, x: Tensor, memory: Tensor, context: Context) -> Tensor:
        """The memory after a step from the ``memory`` before it, in ``forward``'s shapes.

        In an action-value critic the action fields of ``x`` hold the previous step's actions
        here, and the actions to score in ``forward``.
        """
        raise NotImplementedError(f"{type(self).__name__} needs remember(x, memory, context).")

    def unroll(self, x: Tensor, memory: Tensor, is_init: Tensor, context: Context) -> Tensor:
        """The memory after each step, ``[batch, time, agents, *memory_shape]``.

        It calls ``remember`` once a step. Override it if you have a faster way.

        Args:
            x: ``[batch, time, agents, inputs]``.
            memory: before the first step, ``[batch, agents, *memory_shape]``.
            is_init: ``[batch, time, 1]``, true where the memory is cleared before the step.
            context: with the axes ``[batch, time]``.
        """
        memories = []
        for t, step in enumerate(x.unbind(1)):
            now = context.map(lambda entry: entry[:, t].contiguous())  # noqa: B023 (called at once)
            memory = self.remember(step.contiguous(), cleared(memory, is_init[:, t]), now)
            memories.append(memory)
        return torch.stack(memories, 1)

    def observe(self, x: Tensor, context: Context) -> None:
        """Update a normaliser of the network's own, from ``x``, ``[batch, agents, inputs]``.

        It sees each collected step once, without gradients. Keep the statistics in buffers, which
        checkpoints hold and target networks share.
        """

    def for_export(self) -> Self:
        """The network to trace for a ``pt2`` or ONNX file; it must give the same outputs."""
        return self


def private_copy(x: Tensor) -> Tensor:
    """A copy for a user's network, which may ``view`` it or change it in place."""
    return x.clone(memory_format=torch.contiguous_format)


def cleared(memory: Tensor, is_init: Tensor) -> Tensor:
    """``memory``, ``[..., agents, *shape]``, with zeros where ``is_init``, ``[..., 1]``, holds."""
    starts = is_init.reshape(*is_init.shape, *[1] * (memory.ndim - is_init.ndim))
    return torch.where(starts, 0.0, memory)


def advance(
    network: Network,
    x: Tensor,
    memory: Tensor | None,
    is_init: Tensor,
    context: Context,
    unroll: bool,
) -> Tensor:
    """The memory after each step, ``[..., agents, *memory_shape]``; None starts it blank.

    With ``unroll`` the axes are ``[batch, time]`` and ``memory`` is that before the first step.
    Otherwise every step has its own.
    """
    if memory is None:
        rows = network.spec.agents if context.agents is None else len(context.agents)
        memory = x.new_zeros(*x.shape[: 1 if unroll else -2], rows, *network.memory_shape)
    if unroll:
        return network.unroll(x, memory, is_init, context)
    return network.remember(x, cleared(memory, is_init), context)
