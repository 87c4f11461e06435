"""State-value critics, and the network that they share with action-value critics."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, Literal

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.modules import recurrent_mode

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.modules.networks import Architecture
from trl_marl.modules.protocol import NO_CONTEXT, Context, Fields, NetworkSpec, advance
from trl_marl.modules.reading import pick, read, read_alive
from trl_marl.modules.views import View
from trl_marl.team import Roster

Payoff = Literal["team", "agent"]


class Critic(TensorDictModuleBase):
    """A network on a ``View``, with a value for the team or one per agent.

    A team's value on a central input is one number, for any number of ``groups``. Every other
    critic serves one group. On a central input, shared parameters mean one network with an
    output per agent, and separate ones a network per agent.
    """

    role: ClassVar[Literal["value", "q"]]

    def __init__(
        self,
        roster: Roster,
        groups: Sequence[str],
        source: str,
        payoff: Payoff,
        architecture: Architecture,
    ) -> None:
        super().__init__()
        self.roster, self.groups, self.payoff = roster, tuple(groups), payoff
        self.group = roster[self.groups[0]]
        self.view = View(roster, self.group.name, source, architecture.normalise_observations)
        if architecture.keeps_structure and self.view.source in ("local", "joined"):
            self.view.normaliser = None  # The encoder normalises each part by its kind.
        self.single = payoff == "team" and not self.view.per_agent
        if len(self.groups) > 1 and not self.single:
            raise UsageError(f"A critic with a value per agent serves one group, not {groups}.")

    def _build(
        self, architecture: Architecture, fields: Fields, outputs: int = 1, **options: Any
    ) -> None:
        central = not self.view.per_agent
        self.output_per_agent = central and not self.single and architecture.share_params
        rows = 1 if self.single or self.output_per_agent else self.group.size
        outputs *= self.group.size if self.output_per_agent else 1
        spec = NetworkSpec(fields, outputs, rows, self.role, architecture.share_params)
        if self.view.source == "local":
            architecture.check_fits([self.group])
            spec = replace(spec, structure=architecture.structure(self.group))
        elif self.view.source == "joined":
            architecture.check_fits(self.roster.values())
            first = self.roster.offset(self.group.name)
            serves = range(0) if self.single else range(first, first + self.group.size)
            spec = replace(spec, members=architecture.members(self.roster), serves=serves)
        else:
            architecture = architecture.flat()
        if central and not architecture.keeps_structure:
            architecture = replace(architecture, agent_ids=False)
        self.network = architecture.build(spec, **options)

    @property
    def recurrent(self) -> bool:
        return bool(self.network.memory_shape)

    @property
    def output_rows(self) -> int:
        """How many agents have last weights of their own; 0 if ``rescale`` cannot reach those."""
        if not hasattr(self.network, "rescale_outputs"):
            return 0
        return self.group.size if self.output_per_agent or self.network.separate_weights else 1

    def rescale(self, scale: Tensor, shift: Tensor) -> None:
        """Make its values ``scale * value + shift``, in place. Both are ``[output_rows, 1]``."""
        changes = (x.mT if self.output_per_agent else x for x in (scale, shift))
        self.network.rescale_outputs(*changes)  # type: ignore[operator]

    def observe(self, data: TensorDictBase) -> None:
        """Add newly collected steps to the normaliser, and show them to the network."""
        self.view.observe(data)
        if self.network.reads_context:
            self.network.observe(self._stored_input(data), self._context(data))

    def _stored_input(self, data: TensorDictBase) -> Tensor:
        return self.view(data)

    def _context(self, step: TensorDictBase) -> Context:
        if not self.network.reads_context:
            return NO_CONTEXT
        raw = self.view.raw(step)
        if self.view.per_agent:
            return Context(raw, read_alive(step, self.group))
        present = self.view.present(step) if self.view.source == "joined" else None
        return Context(raw, torch.ones_like(raw[..., :1], dtype=torch.bool), present=present)

    def _by_agent(self, raw: Tensor, agents: Tensor | None) -> Tensor:
        """The network's output as ``[..., agents or 1, ensemble]``."""
        if not self.output_per_agent:
            return raw
        table = pick(raw.unflatten(-1, (-1, self.group.size)).mT, agents)  # [..., row, agent, twin]
        return table.squeeze(-3) if table.shape[-3] == 1 else table.diagonal(0, -3, -2).mT


class ValueCritic(Critic):
    """Writes ``(group, "state_value")``, ``[..., n, 1]``, for each of ``groups``.

    With memory it reads ``"is_init"`` and, if it is there, ``"critic_memory_GROUP"``,
    ``[..., rows, H]``, and writes that under ``"next"``.

    Args:
        roster: the task's groups.
        groups: the names of those that it serves; several only for a team's value.
        source: the input; see ``View``.
        payoff: whether it predicts the ``team``'s return or each ``agent``'s own.
        architecture: one of our networks, or yours.
    """

    role = "value"
    starts_blank = True  # It needs no memory in the data.

    def __init__(
        self,
        roster: Roster,
        groups: Sequence[str],
        source: str = "auto",
        payoff: Payoff = "agent",
        architecture: Architecture = Architecture(),  # noqa: B008 (frozen)
    ) -> None:
        super().__init__(roster, groups, source, payoff, architecture)
        self._build(architecture, self.view.fields)
        self.memory_key = f"{keys.CRITIC_MEMORY}_{self.group.name}"
        self.in_keys = list(self.view.in_keys)
        self.out_keys = [(name, keys.VALUE) for name in self.groups]
        if self.network.reads_context and self.view.per_agent and self.group.has_alive:
            self.in_keys.append((self.group.name, keys.ALIVE))
        if self.recurrent:
            self.in_keys += [keys.IS_INIT, self.memory_key]
            self.out_keys.append((keys.NEXT, self.memory_key))

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        x, memory, context = self.view(data), None, self._context(data)
        if self.recurrent:
            memory, unroll = data.get(self.memory_key, None), bool(recurrent_mode())
            memory = memory[:, 0] if unroll and memory is not None else memory
            memory = advance(self.network, x, memory, read(data, keys.IS_INIT, 1), context, unroll)
            data.set((keys.NEXT, self.memory_key), memory)
        value = self._by_agent(self.network(x, memory, context), None)
        for name in self.groups:
            data.set((name, keys.VALUE), value.expand(*data.batch_size, self.roster[name].size, 1))
        return data


def previous(x: Tensor, is_init: Tensor) -> Tensor:
    """``x[:, t - 1]`` of ``[batch, time, rows, F]``; zero at the start of a sequence or episode."""
    shifted = torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)
    return torch.where(is_init.unsqueeze(-1), 0.0, shifted)
