"""The plain games: each agent sees a cue and is paid for naming it. Their best return is 1.

They are one game, to which each adds a difficulty: memory, masks, deaths or unlike agents.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from trl_marl import keys
from trl_marl.envs.games.game import DISCRETE_KINDS, Game, Setup, make_group, require_count
from trl_marl.errors import RunError
from trl_marl.team import ActionKind, ActionSpace, Group

# Where masks apply, the choice after the cue pays this share of what the cue pays.
RUNNER_UP = 0.5


@dataclass(frozen=True)
class Role:
    """A group's name and size, and its action space for each kind of action."""

    name: str
    size: int
    choices: int = 3
    components: tuple[int, ...] = (2, 3)
    low: tuple[float, ...] = (-1.0, -1.0)
    high: tuple[float, ...] = (1.0, 1.0)

    def space(self, kind: ActionKind) -> ActionSpace:
        if kind == "continuous":
            return ActionSpace(kind, low=self.low, high=self.high)
        return ActionSpace(kind, (self.choices,) if kind == "discrete" else self.components)


UNLIKE_ROLES = (
    Role("scouts", 2, choices=2, components=(2, 2), low=(-1.0,), high=(1.0,)),
    Role("carriers", 1, low=(0.0, -3.0), high=(4.0, 1.0)),
)


def cue_sizes(space: ActionSpace) -> tuple[int, ...]:
    """One cue per component: any of its choices, or a bit for a continuous dimension."""
    return (2,) * space.components if space.continuous else space.choices


class CueGame(Game):
    """Each agent has one cue per action component, drawn at the start of the episode.

    A discrete component scores 1 for naming its cue. A continuous one, with its bounds scaled to
    -1 and 1, scores ``1 - 2 (a - target)**2`` for a target of -0.5 or 0.5. An agent's reward is
    its mean score, scaled so that its best episode sums to 1.

    Args:
        length: steps in an episode.
        recall: show the cue on the first step only, and pay on the last step only.
        masks: after the first step the cue is illegal, and the choice after it is the best left.
        deaths: one agent, drawn at random, dies on the first step.
        state: give the cues of all agents and the clock as a state at the root.
        agent_states: give each agent a state too: its observation and the root state.
        seen: the ``observation_*`` fields of the groups, for a subclass that hides the cue.
    """

    best_return = 1.0

    def __init__(
        self,
        setup: Setup,
        roles: Sequence[Role],
        *,
        length: int = 1,
        recall: bool = False,
        masks: bool = False,
        deaths: bool = False,
        state: bool = False,
        agent_states: bool = False,
        teams: bool = False,
        seen: Mapping[str, Any] | None = None,
    ) -> None:
        spaces = [role.space(kind) for role, kind in zip(roles, _kinds(setup, roles), strict=True)]
        widths = [sum(cue_sizes(space)) + deaths for space in spaces]
        clock_size = int(length > 1)
        state_size = clock_size + sum(r.size * w for r, w in zip(roles, widths, strict=True))
        groups = [
            make_group(
                role.name,
                role.size,
                width + clock_size,
                space,
                has_action_mask=masks and not space.continuous,
                has_alive=deaths,
                state_size=width + clock_size + state_size if agent_states else 0,
            )
            for role, space, width in zip(roles, spaces, widths, strict=True)
        ]
        super().__init__(
            [replace(group, **seen or {}) for group in groups],
            setup,
            length=length,
            state_size=state_size if state else 0,
            teams=[[role.name] for role in roles] if teams else None,
        )
        self.last_step = length - 1
        self.recall, self.deaths, self.has_state = recall, deaths, state

    def start(self) -> dict[str, Tensor]:
        sizes = [group.size for group in self.groups.values()]
        doomed = one_hot(self.roll(sum(sizes)), sum(sizes)).bool() & self.deaths
        world = {}
        for group, fate in zip(self.groups.values(), doomed.split(sizes, -1), strict=True):
            cues = [self.roll(size, group.size) for size in cue_sizes(group.action)]
            world[f"{group.name}/cue"] = torch.stack(cues, -1)
            world[f"{group.name}/doomed"] = fate
        return world

    def observe(self) -> dict[str, Any]:
        clock = self.world["clock"].view(-1, 1, 1)
        progress = [clock / self.last_step] if self.last_step else []
        facts = {group.name: self._facts(group) for group in self.groups.values()}
        state = torch.cat([part.flatten(1) for part in (*facts.values(), *progress)], -1)
        entries: dict[str, Any] = {keys.STATE: state} if self.has_state else {}
        for group in self.groups.values():
            alive = self._alive(group).unsqueeze(-1)
            seen = facts[group.name] * (clock == 0) if self.recall else facts[group.name]
            parts = [seen, *(part.expand(-1, group.size, 1) for part in progress)]
            observation = torch.cat(parts, -1) * alive
            entry = entries[group.name] = {keys.OBSERVATION: observation}
            if group.has_alive:
                entry[keys.ALIVE] = alive
            if group.has_action_mask:
                entry[keys.ACTION_MASK] = ~(self._cues(group).bool() & (clock > 0) & alive)
            if group.state_size:
                shared = state.unsqueeze(1).expand(-1, group.size, -1)
                entry[keys.STATE] = torch.cat([observation, shared], -1)
        return entries

    def play(self, actions: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            group.name: self._score(group, actions[group.name]) * self._weight(group)
            for group in self.groups.values()
        }

    def _alive(self, group: Group) -> Tensor:
        return ~(self.world[f"{group.name}/doomed"] & (self.world["clock"].unsqueeze(-1) > 0))

    def _cues(self, group: Group) -> Tensor:
        cues = zip(self.world[f"{group.name}/cue"].unbind(-1), cue_sizes(group.action), strict=True)
        return torch.cat([one_hot(cue, size) for cue, size in cues], -1).float()

    def _facts(self, group: Group) -> Tensor:
        doomed = [self.world[f"{group.name}/doomed"].unsqueeze(-1)] if self.deaths else []
        return torch.cat([self._cues(group), *doomed], -1)

    def _score(self, group: Group, action: Tensor) -> Tensor:
        cue = self.world[f"{group.name}/cue"]
        space = group.action
        if space.continuous:
            low, high = action.new_tensor(space.low), action.new_tensor(space.high)
            error = 2 * (action - low) / (high - low) - 1 - (cue - 0.5)
            return 1 - 2 * error.square().mean(-1)
        action = action.reshape(cue.shape)
        named = action == cue
        if not group.has_action_mask:
            return named.float().mean(-1)
        illegal = named.any(-1) & self._alive(group) & (self.world["clock"].unsqueeze(-1) > 0)
        if illegal.any():
            env, agent = illegal.nonzero()[0].tolist()
            raise RunError(
                f"Agent '{group.agents[agent]}' of env {env} took the illegal action "
                f"{action[env, agent].tolist()}. The policy must obey '{keys.ACTION_MASK}'."
            )
        runner_up = action == (cue + 1) % cue.new_tensor(space.choices)
        return (named + RUNNER_UP * runner_up).mean(-1)

    def _weight(self, group: Group) -> Tensor:
        """What a score of 1 pays each agent on this step."""
        if self.recall:
            return (self.world["clock"] == self.last_step).unsqueeze(-1)
        later_scores = self.last_step * (RUNNER_UP if group.has_action_mask else 1.0)
        return self._alive(group) / (1 + later_scores * ~self.world[f"{group.name}/doomed"])


def _kinds(setup: Setup, roles: Sequence[Role]) -> list[ActionKind]:
    """The best kind for the first group; the others differ from it if both families are open."""
    best = setup.kinds[0]
    other = [kind for kind in setup.kinds if (kind == "continuous") != (best == "continuous")]
    return [best] + [other[0] if other else best] * (len(roles) - 1)


class Match(CueGame):
    """One step: name the cue."""

    def __init__(self, setup: Setup, n_agents: int = 2) -> None:
        require_count("n_agents", n_agents)
        super().__init__(setup, [Role("agents", n_agents)])


class Memory(CueGame):
    """A fair bit shows on the first step, and naming it ``delay`` steps later pays.

    No observation depends on an action, so a policy without memory earns 0.5 at best.
    """

    def __init__(self, setup: Setup, n_agents: int = 2, delay: int = 4, state: bool = True) -> None:
        require_count("n_agents", n_agents)
        require_count("delay", delay)
        role = Role("agents", n_agents, choices=2, components=(2, 2), low=(-1.0,), high=(1.0,))
        super().__init__(setup, [role], length=delay + 1, recall=True, state=state)


class Masks(CueGame):
    """Two steps. On the second, the choice that pays most is illegal, and taking it raises."""

    kinds = DISCRETE_KINDS

    def __init__(self, setup: Setup, n_agents: int = 2) -> None:
        require_count("n_agents", n_agents)
        role = Role("agents", n_agents, components=(3, 4))
        super().__init__(setup, [role], length=2, masks=True)


class Dying(CueGame):
    """Two steps. One agent, drawn at random, dies on the first."""

    def __init__(self, setup: Setup, n_agents: int = 2) -> None:
        require_count("n_agents", n_agents, least=2)
        super().__init__(setup, [Role("agents", n_agents)], length=2, deaths=True)


class Unlike(CueGame):
    """One step for two groups that differ in size, observations, actions and bounds."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup, UNLIKE_ROLES)


class Mixed(CueGame):
    """Unlike groups, masks, a death and both kinds of state; ``teams`` makes the groups rivals."""

    def __init__(self, setup: Setup, teams: bool = False) -> None:
        # With two choices, the mask would leave a scout nothing to choose.
        scouts = replace(UNLIKE_ROLES[0], choices=4, components=(3, 3))
        super().__init__(
            setup,
            [scouts, UNLIKE_ROLES[1]],
            length=2,
            masks=True,
            deaths=True,
            state=True,
            agent_states=True,
            teams=teams,
        )
