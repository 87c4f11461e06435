"""Action-value critics.

A critic first reads the history, ``critic.scorer(data)``, and the result then scores any actions
one step off it. A hypothetical action therefore never enters the memory.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from trl_marl import keys
from trl_marl.errors import UsageError
from trl_marl.functional.discrete import best_choices
from trl_marl.functional.objectives import duelling
from trl_marl.modules.critics import Critic, Payoff, previous
from trl_marl.modules.lists import ModuleList
from trl_marl.modules.mixers import mix, mixer_state
from trl_marl.modules.networks import Architecture
from trl_marl.modules.normalisers import observers
from trl_marl.modules.protocol import Context, Fields, advance
from trl_marl.modules.reading import ActionCodec, pick, read, zero_dead
from trl_marl.modules.views import View, join
from trl_marl.team import Roster

LARGEST_TABLE = 20_000


@dataclass(frozen=True)
class Deviation:
    """Each of ``agents`` (None: all of ``group``) alone swaps its action for its row of ``own``.

    ``own`` is ``[..., agents, width]``, and may have further leading axes.
    """

    group: str
    own: Tensor
    agents: Tensor | None = None

    def rows(self, actions: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """One joint action per deviating agent: ``[..., agents, n, width]`` for each group."""
        size = actions[self.group].shape[-2]
        slots = pick(torch.eye(size, dtype=torch.bool, device=self.own.device), self.agents)
        rows = {
            name: action.unsqueeze(-3).expand(*self.own.shape[:-1], -1, -1)
            for name, action in actions.items()
        }
        rows[self.group] = torch.where(slots[..., None], self.own.unsqueeze(-2), rows[self.group])
        return rows


Actions = Mapping[str, Tensor]
# Encoded actions by group, ``[..., n, width]``, to values ``[..., rows, twins]``: a row per agent
# of the critic's group or of the deviation, or one row for a team's value.
Scorer = Callable[[Actions, Deviation | None], Tensor]


def _as_rows(actions: Actions, deviation: Deviation | None) -> Actions:
    if deviation is None:
        return {name: action.unsqueeze(-3) for name, action in actions.items()}
    return deviation.rows(actions)


def _one_at_a_time(score: Scorer, actions: Actions, deviation: Deviation) -> Tensor:
    """Score each deviation as a whole joint action, for a critic whose rows read each other."""
    value = score({name: x.movedim(-3, 0) for name, x in deviation.rows(actions).items()}, None)
    if value.shape[-2] == 1:
        return value.squeeze(-2).movedim(0, -2)
    return pick(value, deviation.agents).diagonal(0, 0, -2).mT


def _living_rows(rows: Tensor, step: TensorDictBase, roster: Roster, name: str) -> Tensor:
    """Blank the dead agents in ``[..., rows, n, F]``."""
    return zero_dead(rows.movedim(-3, 0), step, roster[name]).movedim(0, -3)


class QCritic(Critic):
    """Q of a ``View`` and of actions: an agent's own if ``source`` is ``local``, else everybody's.

    As a TensorDict module it scores the stored actions, and writes ``(group, "q_value")``,
    ``[..., n, twins]``. Memory reads the view and the stored actions of the step before.

    Args:
        roster: the task's groups.
        groups: the names of those that it serves; several only for a team's value.
        source: the input besides the actions; see ``View``.
        payoff: whether it predicts the ``team``'s return or each ``agent``'s own.
        architecture: one of our networks, or yours.
        twins: the number of independent networks.
    """

    role = "q"

    def __init__(
        self,
        roster: Roster,
        groups: Sequence[str],
        source: str = "auto",
        payoff: Payoff = "agent",
        architecture: Architecture = Architecture(),  # noqa: B008 (frozen)
        twins: int = 1,
    ) -> None:
        super().__init__(roster, groups, source, payoff, architecture)
        self.local = source == "local"
        if source == "agent_state" and payoff == "agent" and architecture.share_params:
            # Otherwise it cannot tell which part of the joint action is the agent's own.
            architecture = replace(architecture, agent_ids=True)
        seen = [self.group] if self.local else list(roster.values())
        self.codecs = ModuleList(ActionCodec(group) for group in seen)
        self.twins = twins
        if self.local:
            actions: Fields = ((keys.ACTION, (self.group.action.width,)),)
        else:
            actions = tuple((f"{g.name}.{keys.ACTION}", (g.size, g.action.width)) for g in seen)
        self._build_for(architecture, self.view.fields + actions)
        self.in_keys = [*self.view.in_keys, *((group.name, keys.ACTION) for group in seen)]
        self.in_keys += [(group.name, keys.ALIVE) for group in seen if group.has_alive]
        self.in_keys += [keys.IS_INIT] if self.recurrent else []
        self.out_keys = [(name, keys.Q_VALUE) for name in self.groups]

    def _build_for(self, architecture: Architecture, fields: Fields) -> None:
        inputs = sum(math.prod(shape) for _, shape in fields)
        self._build(architecture, fields, twins=self.twins, late_inputs=inputs)

    def _stored(self, data: TensorDictBase) -> dict[str, Tensor]:
        return {codec.group.name: codec.stored(data) for codec in self.codecs}

    def _action_input(
        self, step: TensorDictBase, actions: Actions, deviation: Deviation | None
    ) -> Tensor:
        if self.local and self.network.mixes_agents:
            return zero_dead(actions[self.group.name], step, self.group)
        if self.local:
            return actions[self.group.name] if deviation is None else deviation.own
        rows = _as_rows(actions, deviation)
        return join([_living_rows(rows[g], step, self.roster, g) for g in self.roster]).squeeze(-2)

    def _stored_input(self, data: TensorDictBase) -> Tensor:
        return _side_by_side(self.view(data), self._action_input(data, self._stored(data), None))

    def _history(
        self, data: TensorDictBase, following: bool
    ) -> tuple[Tensor, Tensor | None, Context]:
        """The view of each step, or of what it led to, and the memory and context there."""
        step = data.get(keys.NEXT) if following else data
        view, context = self.view(step), self._context(step)
        if not self.recurrent:
            return view, None, context
        taken = self._action_input(data, self._stored(data), None)
        is_init = read(data, keys.IS_INIT, 1)
        x = _side_by_side(self.view(data) if following else view, previous(taken, is_init))
        memory = advance(self.network, x, None, is_init, self._context(data), unroll=True)
        if following:
            memory = self.network.remember(_side_by_side(view, taken), memory, context)
        return view, memory, context

    def scorer(self, data: TensorDictBase, following: bool = False) -> Scorer:
        """Scores actions at each step of ``data`` or, if ``following``, at what it led to."""
        view, memory, context = self._history(data, following)
        step = data.get(keys.NEXT) if following else data

        def score(actions: Actions, deviation: Deviation | None) -> Tensor:
            if deviation is not None and self.network.mixes_agents:
                return _one_at_a_time(score, actions, deviation)
            agents = None if deviation is None else deviation.agents

            def chosen(x: Tensor) -> Tensor:
                return x if x.shape[-2] == 1 else pick(x, agents)

            x = _side_by_side(chosen(view), self._action_input(step, actions, deviation))
            own = None if memory is None else chosen(memory)
            raw = self.network(x, own, replace(context.map(chosen), agents=agents))
            return self._by_agent(raw, agents)

        return score

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        value = self.scorer(data)(self._stored(data), None)
        for name in self.groups:
            data.set(
                (name, keys.Q_VALUE), value.expand(*data.batch_size, self.roster[name].size, -1)
            )
        return data


def _side_by_side(first: Tensor, second: Tensor) -> Tensor:
    shape = torch.broadcast_shapes(first.shape[:-1], second.shape[:-1])
    return torch.cat([first.expand(*shape, -1), second.expand(*shape, -1)], -1)


class TableCritic(QCritic):
    """HAD3QN's team critic: a duelling network with one output per joint action of the team.

    An entry is trained only when its joint action is sampled, which is seldom. So each agent's
    choice adds an output of its own, and the larger the table, the less its entries weigh.
    It reads and writes ``QCritic``'s keys.

    Args:
        roster: the task's groups.
        groups: the names of the team's, all with discrete actions.
        source: a central input; see ``View``.
        architecture: one of our networks, or yours.
        twins: the number of independent networks.
    """

    def __init__(
        self,
        roster: Roster,
        groups: Sequence[str],
        source: str = "auto",
        architecture: Architecture = Architecture(),  # noqa: B008 (frozen)
        twins: int = 1,
    ) -> None:
        super().__init__(roster, groups, source, "team", architecture, twins)

    def _build_for(self, architecture: Architecture, fields: Fields) -> None:
        entries = table_size(self.roster, self.groups)
        if entries > LARGEST_TABLE or not self.single:
            raise UsageError(
                f"A table critic needs a central input and at most {LARGEST_TABLE:,} joint "
                f"actions; this team has {entries:,}. Use fewer agents, or algo=qmix."
            )
        width = sum(self.roster[name].size * self.roster[name].action.width for name in self.groups)
        self.output_sizes, self.entry_weight = [1, entries, width], min(width / entries, 1) ** 0.5
        options = {"twins": self.twins, "late_inputs": self.view.size, "output_gain": 0.01}
        outputs = sum(self.output_sizes)
        self._build(
            architecture, fields if architecture.memory else self.view.fields, outputs, **options
        )
        if self.recurrent and not architecture.memory:
            # Only memory has a use for the actions, and a user's network has just said it has some.
            self._build(architecture, fields, outputs, **options)

    def _without_actions(self, view: Tensor) -> Tensor:
        """The table scores all actions at once, so their columns, if it has any, are blank."""
        missing = self.network.spec.inputs - view.shape[-1]
        return nn.functional.pad(view, (0, missing)) if missing else view

    def _stored_input(self, data: TensorDictBase) -> Tensor:
        return (
            super()._stored_input(data)
            if self.recurrent
            else self._without_actions(self.view(data))
        )

    def scorer(self, data: TensorDictBase, following: bool = False) -> Scorer:
        view, memory, context = self._history(data, following)
        step = data.get(keys.NEXT) if following else data
        raw = self.network(self._without_actions(view), memory, context)
        raw = raw.unflatten(-1, (self.twins, -1))
        value, entries, by_choice = raw.split(self.output_sizes, -1)
        table = duelling(value, self.entry_weight * entries)  # [..., 1, twins, joint actions]

        def score(actions: Actions, deviation: Deviation | None) -> Tensor:
            rows, terms, stride = _as_rows(actions, deviation), [], 1
            living = [_living_rows(rows[name], step, self.roster, name) for name in self.groups]
            for name, action in zip(self.groups, living, strict=True):
                choices = self.roster[name].action.choices
                chosen, sizes = best_choices(action, choices), choices * self.roster[name].size
                for choice, size in zip(chosen.flatten(-2).unbind(-1), sizes, strict=True):
                    terms.append(choice * stride)
                    stride *= size
            index = torch.stack(terms).sum(0)[..., None, None]
            spread = table.expand(*index.shape[:-2], -1, -1)
            entry = spread.gather(-1, index.expand(*spread.shape[:-1], 1)).squeeze(-1)
            return entry + (join(living) * by_choice).sum(-1)

        return score


def table_size(roster: Roster, groups: Sequence[str]) -> int:
    """The number of joint actions of discrete groups."""
    return math.prod(math.prod(roster[name].action.choices) ** roster[name].size for name in groups)


class MixedCritic(nn.Module):
    """FACMAC's team critic: local critics, one per group, whose values a mixer joins.

    Args:
        utilities: a ``QCritic`` with the source ``local`` for each of the team's groups.
        mixer: reads ``"utilities"``, ``[..., agents, 1]``, and ``"mixer_state"``, and writes
            ``"team_value"``, ``[..., 1]``.
        view: a central view, which gives the mixer its state.
    """

    payoff: Payoff = "team"
    single = True

    def __init__(
        self, utilities: Sequence[QCritic], mixer: TensorDictModuleBase, view: View
    ) -> None:
        super().__init__()
        self.utilities, self.mixer, self.view = ModuleList(utilities), mixer, view
        self.roster = utilities[0].roster
        self.groups = tuple(critic.group.name for critic in utilities)
        self.in_keys = [*(key for part in utilities for key in part.in_keys), *view.in_keys]

    def observe(self, data: TensorDictBase) -> None:
        self.view.observe(data)
        for part in (*self.utilities, *observers(self.mixer)):
            part.observe(data)

    def scorer(self, data: TensorDictBase, following: bool = False) -> Scorer:
        step = data.get(keys.NEXT) if following else data
        local = {critic.group.name: critic.scorer(data, following) for critic in self.utilities}
        state = mixer_state(self.mixer, self.view, step).unsqueeze(-2)

        def score(actions: Actions, deviation: Deviation | None) -> Tensor:
            if deviation is not None and any(c.network.mixes_agents for c in self.utilities):
                return _one_at_a_time(score, actions, deviation)
            values = {name: scorer(actions, None) for name, scorer in local.items()}
            if deviation is not None:
                own = local[deviation.group](actions, deviation)
                deviation = Deviation(deviation.group, own, deviation.agents)
            rows = _as_rows(values, deviation)
            living = [_living_rows(rows[name], step, self.roster, name) for name in self.groups]
            utilities = torch.cat(living, -2).mT.unsqueeze(-1)  # [..., rows, twins, agents, 1]
            states = state.expand(*utilities.shape[:-2], -1)
            return mix(self.mixer, {keys.UTILITIES: utilities, keys.MIXER_STATE: states}).squeeze(
                -1
            )

        return score


class KeyedCritic(nn.Module):
    """Lets a feed-forward TensorDict module of your own serve as an action-value critic.

    The module reads any keys of a step and ``(group, "encoded_action")`` of any groups, and writes
    ``(groups[0], "q_value")``, ``[..., n, twins]``. A team's value is repeated for each agent.

    Args:
        module: your module. For memory, use a ``QCritic`` with a ``Network`` instead.
        roster: the task's groups.
        groups: the names of those that it serves.
        payoff: whether it predicts the ``team``'s return or each ``agent``'s own.
        twins: the values that it gives for each agent.
    """

    def __init__(
        self,
        module: TensorDictModuleBase,
        roster: Roster,
        groups: Sequence[str],
        payoff: Payoff = "agent",
        twins: int = 1,
    ) -> None:
        super().__init__()
        if keys.IS_INIT in module.in_keys or any(k[0] == keys.NEXT for k in module.out_keys):
            raise UsageError(
                "A KeyedCritic scores actions that were never taken, which must not enter a "
                "memory. For a recurrent critic subclass modules.Network, and use "
                "QCritic(..., architecture=Architecture(network=YourNetwork))."
            )
        self.module, self.roster, self.groups, self.twins = module, roster, tuple(groups), twins
        self.payoff, self.single = payoff, payoff == "team"
        self.in_keys = [key for key in module.in_keys if key[-1] != keys.ENCODED_ACTION]

    def scorer(self, data: TensorDictBase, following: bool = False) -> Scorer:
        step = data.get(keys.NEXT) if following else data
        lead = self.roster[self.groups[0]]

        def score(actions: Actions, deviation: Deviation | None) -> Tensor:
            if deviation is not None:
                return _one_at_a_time(score, actions, deviation)
            axes = torch.broadcast_shapes(*(x.shape[:-2] for x in actions.values()))
            given = step.expand(axes).copy()
            for name, x in actions.items():
                given.set((name, keys.ENCODED_ACTION), x.expand(*axes, -1, -1))
            value = read(self.module(given), (lead.name, keys.Q_VALUE), lead.size, self.twins)
            return value[..., :1, :] if self.single else value

        return score


ActionCritic = QCritic | MixedCritic | KeyedCritic


def require_action_critic(critic: object, user: str) -> None:
    if not hasattr(type(critic), "scorer"):
        raise UsageError(
            f"{user} needs a critic that scores any joint action, not a {type(critic).__name__}. "
            "Wrap it as modules.KeyedCritic(module, roster, [GROUP]), or use QCritic."
        )
