"""Groups of agents by their spaces, and where their data lies in one flat row.

Every external env reports a step as one float32 row per copy. Rows are cheap to stack, to send
from a worker and to check, whatever library the env comes from.
"""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from trl_marl import keys
from trl_marl.envs.external.codec import Codec
from trl_marl.errors import UsageError

_ROOT_KEYS = {
    *(keys.NEXT, keys.STATE, keys.DONE, keys.TERMINATED, keys.TRUNCATED),
    *(keys.IS_INIT, keys.VALID, keys.DISCOUNT, "collector", "index"),
}


@dataclass(frozen=True)
class Block:
    """A group, with its agents under the ids that the env knows them by."""

    name: str
    agents: tuple[Any, ...]
    codec: Codec
    masked: bool = False
    state_size: int = 0

    @cached_property
    def widths(self) -> dict[str, int]:
        """The numbers that each agent has in a row, by key."""
        widths = {
            keys.OBSERVATION: self.codec.observation_size,
            keys.ACTION_MASK: sum(self.codec.action.choices) * self.masked,
            keys.STATE: self.state_size,
            keys.ALIVE: 1,
            keys.REWARD: 1,
        }
        return {key: width for key, width in widths.items() if width}


@dataclass
class Layout:
    """A row is each block's keys in turn, each ``[agents, width]``, then the root's keys."""

    blocks: tuple[Block, ...]
    state_size: int = 0
    columns: dict[tuple[str, ...], slice] = field(init=False)

    def __post_init__(self) -> None:
        sizes: dict[tuple[str, ...], int] = {
            (block.name, key): len(block.agents) * width
            for block in self.blocks
            for key, width in block.widths.items()
        }
        sizes |= {(keys.STATE,): self.state_size, (keys.TERMINATED,): 1, (keys.TRUNCATED,): 1}
        self.columns, self.width = {}, 0
        for key, size in sizes.items():
            self.columns[key] = slice(self.width, self.width + size)
            self.width += size

    def views(self, rows: Any, block: Block) -> dict[str, Any]:
        """A block's parts of arrays or tensors ``[..., row]``, each ``[..., agents, width]``."""
        shape = (*rows.shape[:-1], len(block.agents), -1)
        return {
            key: rows[..., self.columns[block.name, key]].reshape(shape) for key in block.widths
        }

    def blank_row(self) -> np.ndarray:
        """The row in which no agent takes part: zeros, and every action legal."""
        row = np.zeros(self.width, np.float32)
        for key, columns in self.columns.items():
            row[columns] = key[-1] == keys.ACTION_MASK
        return row

    def locate(self, column: int) -> tuple[Any, str]:
        """The agent (None at the root) and the key that a column belongs to."""
        key, span = next(item for item in self.columns.items() if column < item[1].stop)
        if len(key) == 1:
            return None, key[0]
        block = next(block for block in self.blocks if block.name == key[0])
        agent, offset = divmod(column - span.start, block.widths[key[1]])
        if key[1] == keys.OBSERVATION:
            names = [leaf.key for leaf in block.codec.leaves for _ in range(leaf.size)]
            return block.agents[agent], names[offset]
        return block.agents[agent], key[1]


def family_name(agent: Any) -> str:
    """An agent's id without its number: ``scout_2`` and ``scout2`` are both of ``scout``."""
    if isinstance(agent, tuple):
        return "_".join(part for part in agent if isinstance(part, str))
    return re.sub(r"[-_ ]?\d+$", "", str(agent))


def family_names(agents: Sequence[Any], in_teams: Collection[str]) -> list[str]:
    """Each agent's family. One that ``task.teams`` names by its id is a family of its own."""
    families = [family_name(agent) for agent in agents]
    alone = set(in_teams) - set(families)
    return [str(a) if str(a) in alone else name for a, name in zip(agents, families, strict=True)]


def group_agents(traits: Mapping[Any, tuple[str, Hashable]]) -> dict[str, tuple[Any, ...]]:
    """Group agents by (family, spaces). Unlike ones in a family become ``NAME_group0``, ..."""
    members: dict[tuple[str, Hashable], list[Any]] = {}
    for agent, (family, spaces) in traits.items():
        # TorchRL takes a key that starts with "_" as private, and drops it.
        name = re.sub(r"\W", "_", family).lstrip("_") or "agent"
        members.setdefault((name, spaces), []).append(agent)
    total = Counter(family for family, _ in members)
    groups: dict[str, tuple[Any, ...]] = {}
    for (family, _), agents in members.items():
        names = (f"{family}_group{i}" for i in range(len(members)))
        plain = total[family] == 1 and family not in _ROOT_KEYS and family not in groups
        groups[family if plain else next(n for n in names if n not in groups)] = tuple(agents)
    return groups


def common_layout(layouts: Iterable[Layout]) -> Layout:
    first, *others = layouts
    if any(other != first for other in others):
        raise UsageError(
            "The copies of this env differ in their agents, spaces, masks or state. "
            "Make the factory return the same ones every time."
        )
    return first
