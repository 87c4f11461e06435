"""What all games share: a batch of tiny worlds with a clock and their own random stream."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from trl_marl import keys
from trl_marl.envs.base import RESET, TeamEnv
from trl_marl.errors import UsageError
from trl_marl.team import ActionKind, ActionSpace, Group

ALL_KINDS: tuple[ActionKind, ...] = ("continuous", "discrete", "multidiscrete")
DISCRETE_KINDS: tuple[ActionKind, ...] = ("discrete", "multidiscrete")


@dataclass(frozen=True)
class Setup:
    """How a game is run. ``kinds`` are the action kinds that it may use, best first."""

    num_envs: int
    device: torch.device
    kinds: tuple[ActionKind, ...]
    max_steps: int | None = None


class Game(TeamEnv):
    """A game with a known solution; ``best_return`` is the return of that solution.

    A game keeps all that changes in ``world``, a dict of ``[num_envs, ...]`` tensors, and writes
    ``start``, ``observe`` and ``play``. ``world["clock"]`` counts the steps of each episode.

    Args:
        length: steps after which the game terminates, or None if only a time limit ends it.
    """

    kinds: tuple[ActionKind, ...] = ALL_KINDS
    best_return: float

    def __init__(
        self,
        groups: Sequence[Group],
        setup: Setup,
        *,
        length: int | None,
        state_size: int = 0,
        teams: Sequence[Sequence[str]] | None = None,
    ) -> None:
        if length is not None and setup.max_steps is not None and setup.max_steps < length:
            raise UsageError(
                f"This game lasts {length} steps, so task.max_steps={setup.max_steps} would cut "
                f"off its solution. Use at least {length}, or leave it out."
            )
        super().__init__(
            groups, num_envs=setup.num_envs, device=setup.device, state_size=state_size, teams=teams
        )
        self.length, self.max_steps = length, setup.max_steps
        self.world: dict[str, Tensor] = {}
        # On the CPU whatever the device, so that a snapshot can move between devices.
        self.stream = torch.Generator()

    def start(self) -> dict[str, Tensor]:
        """The world at the start of an episode, for every env, without the clock."""
        return {}

    def observe(self) -> dict[str, Any]:
        """The nested observations, masks and states of the present world."""
        raise NotImplementedError

    def play(self, actions: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Each group's rewards ``[num_envs, n]``. Replaces the entries of ``world`` that change."""
        raise NotImplementedError

    def roll(self, sides: int, *shape: int) -> Tensor:
        """Uniform integers below ``sides``, of shape ``[num_envs, *shape]``."""
        size = (self.num_envs, *shape)
        return torch.randint(sides, size, generator=self.stream).to(self.device)

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self.stream.manual_seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        clock = torch.zeros(self.num_envs, dtype=torch.long, device=self.device)
        world = {**self.start(), "clock": clock}
        chosen = None if tensordict is None else tensordict.get(RESET, None)
        if chosen is not None and self.world:
            world = {
                name: torch.where(chosen.view(-1, *[1] * (fresh.ndim - 1)), fresh, self.world[name])
                for name, fresh in world.items()
            }
        self.world = world
        return self._report(self.observe())

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        rewards = self.play(self.read_actions(tensordict))
        self.world["clock"] = self.world["clock"] + 1
        entries = self.observe()
        for name, reward in rewards.items():
            entries[name][keys.REWARD] = reward.unsqueeze(-1)
        return self._report(entries)

    def _report(self, entries: dict[str, Any]) -> TensorDictBase:
        clock = self.world["clock"].unsqueeze(-1)
        ended = clock >= (self.length or self.max_steps or 0)
        never = torch.zeros_like(ended)
        entries[keys.DONE] = ended
        entries[keys.TERMINATED] = ended.clone() if self.length else never
        entries[keys.TRUNCATED] = never if self.length else ended.clone()
        return self.pack(entries)

    def snapshot(self) -> dict[str, Any]:
        world = {name: value.clone() for name, value in self.world.items()}
        return {"world": world, "stream": self.stream.get_state()}

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        self.world = {name: value.to(self.device) for name, value in snapshot["world"].items()}
        self.stream.set_state(snapshot["stream"].cpu())


def make_group(
    name: str, size: int, observation_size: int, action: ActionSpace, **traits: Any
) -> Group:
    agents = tuple(f"{name.removesuffix('s')}_{i}" for i in range(size))
    return Group(name, agents, observation_size, action, **traits)


def require_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise UsageError(
            f"task.kwargs.{name} must be an integer of {least} or more, not {value!r}."
        )
