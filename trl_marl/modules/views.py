"""What a critic or a mixer sees of a step."""

import math
from collections.abc import Sequence

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.modules.normalisers import RunningMoments
from trl_marl.modules.protocol import Fields
from trl_marl.modules.reading import (
    observation_fields,
    read,
    read_alive,
    read_observation,
    zero_dead,
)
from trl_marl.team import Roster

PER_AGENT_SOURCES = ("local", "agent_state")


class View(nn.Module):
    """Reads ``[..., rows, size]``: a row per agent of ``group``, or one row for everybody.

    Args:
        roster: the task's groups.
        group: the name of the group whose agents the rows belong to.
        source: ``local`` observations or the ``agent_state``, which have a row per agent; the
            ``joined`` observations of all groups; the env's ``state``; or ``auto``, which is the
            state if there is one and else ``joined``.
        normalise: standardise by running moments.
    """

    def __init__(self, roster: Roster, group: str, source: str, normalise: bool = False) -> None:
        super().__init__()
        if source == "auto":
            source = "state" if roster.state_size else "joined"
        self.roster, self.group, self.source = roster, roster[group], source
        self.per_agent = source in PER_AGENT_SOURCES
        self.size, self.in_keys = self._size_and_keys()
        if not self.size:
            raise UsageError(
                f"The input '{source}' was asked for, but the task has no {self.in_keys[0]!r}. "
                "Use 'joined', the observations of all agents."
            )
        self.has_gaps = source == "joined" and any(group.has_alive for group in roster.values())
        self.normaliser = (
            RunningMoments(self.size, mask_features=self.has_gaps) if normalise else None
        )

    def _size_and_keys(self) -> tuple[int, list[NestedKey]]:
        groups = list(self.roster.values())
        if self.source == "joined":
            size = sum(group.size * group.observation_size for group in groups)
            alive = [(group.name, keys.ALIVE) for group in groups if group.has_alive]
            return size, [(group.name, keys.OBSERVATION) for group in groups] + alive
        single = {
            "local": (self.group.observation_size, (self.group.name, keys.OBSERVATION)),
            "agent_state": (self.group.state_size, (self.group.name, keys.STATE)),
            "state": (self.roster.state_size, keys.STATE),
        }
        if self.source not in single:
            raise UsageError(
                f"No input '{self.source}'. Choose from: auto, joined, {', '.join(single)}."
            )
        size, key = single[self.source]
        return size, [key]

    @property
    def fields(self) -> Fields:
        """The parts of a row, in order. Joined observations are ``GROUP.observation``, [n, F]."""
        if self.source == "local":
            return observation_fields(self.group)
        if self.source != "joined":
            return ((keys.STATE, (self.size,)),)
        groups = self.roster.values()
        return tuple((f"{g.name}.{keys.OBSERVATION}", (g.size, g.observation_size)) for g in groups)

    def raw(self, data: TensorDictBase) -> Tensor:
        """``[..., rows, size]``, not normalised."""
        return self._read(data)

    def _read(self, data: TensorDictBase) -> Tensor:
        if self.source == "local":
            return read_observation(data, self.group)
        if self.source == "agent_state":
            return read(data, self.in_keys[0], self.group.size, self.size)
        if self.source == "state":
            return read(data, keys.STATE, self.size).unsqueeze(-2)
        seen = [zero_dead(read_observation(data, g), data, g) for g in self.roster.values()]
        return join(seen)

    def present(self, data: TensorDictBase) -> Tensor:
        """Which agents of all groups are alive: ``[..., 1, all agents]``."""
        return join([read_alive(data, group) for group in self.roster.values()])

    def _of_the_living(self, data: TensorDictBase) -> Tensor:
        """Which of the joined features belong to a live agent."""
        alive = [(read_alive(data, g), g.observation_size) for g in self.roster.values()]
        return join([x.expand(*x.shape[:-1], size) for x, size in alive])

    def observe(self, data: TensorDictBase) -> None:
        """Add newly collected steps to the normaliser."""
        if self.normaliser is None:
            return
        x = self._read(data)
        if self.has_gaps:
            mask = self._of_the_living(data)
        elif self.per_agent:
            mask = read_alive(data, self.group)
        else:
            mask = torch.ones_like(x[..., :1], dtype=torch.bool)
        self.normaliser.observe(x, mask)

    def forward(self, data: TensorDictBase) -> Tensor:
        x = self._read(data)
        if self.normaliser is None:
            return x
        x = self.normaliser(x)
        return torch.where(self._of_the_living(data), x, 0.0) if self.has_gaps else x


class KeyView(View):
    """Any key, flattened to one row. ``agent`` keeps one agent's row of a group's key.

    Args:
        roster: the task's groups.
        key: the entry to read; the result is ``[..., 1, size]``.
        shape: of the key's tensor, after the batch axes.
        agent: an index into the first of those axes; None keeps them all.
        normalise: standardise by running moments.
    """

    def __init__(
        self,
        roster: Roster,
        key: NestedKey,
        shape: Sequence[int],
        agent: int | None = None,
        normalise: bool = False,
    ) -> None:
        self.key, self.shape, self.agent = key, tuple(shape), agent
        super().__init__(roster, next(iter(roster)), "key", normalise)

    def _size_and_keys(self) -> tuple[int, list[NestedKey]]:
        return math.prod(self.shape if self.agent is None else self.shape[1:]), [self.key]

    def _read(self, data: TensorDictBase) -> Tensor:
        x = read(data, self.key, *self.shape)
        x = x if self.agent is None else x.select(data.ndim, self.agent)
        return x.reshape(*data.batch_size, 1, self.size).float()


def join(per_group: Sequence[Tensor]) -> Tensor:
    """Several ``[..., n, F]`` side by side as one row, ``[..., 1, total]``."""
    rows = [x.flatten(-2) for x in per_group]
    return (rows[0] if len(rows) == 1 else torch.cat(rows, -1)).unsqueeze(-2)
